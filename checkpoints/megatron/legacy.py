"""Reading Megatron-LM's legacy format: a `torch.save` file for each rank, under `mp_rank_*`."""

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.files import parsing
from megaroll.checkpoints.lazy import LazyTensor, concatenate, looks_equal
from megaroll.checkpoints.megatron import args as megatron_args
from megaroll.checkpoints.megatron import mtp as megatron_mtp
from megaroll.checkpoints.megatron import settings as megatron_settings
from megaroll.checkpoints.megatron.names import EXPERT, LAYER, normalize, renumbered
from megaroll.checkpoints.pickles import load_archive, refuse_tensor_object
from megaroll.models.layers.registry import mixer_settings
from megaroll.models.shapes import tp_axis
from megaroll.ops.recurrence import RecurrentShape

Tensors = dict[str, LazyTensor]

_FILE = "model_optim_rng.pt"
_PARAMETER = re.compile(r"(weight|bias)\d*$")


def is_legacy(folder: Path) -> bool:
    return any(folder.glob("mp_rank_*"))


def open_legacy(folder: Path) -> tuple[Tensors, dict[str, Any]]:
    """The model's whole tensors under local names, and the rest of the first rank's state."""
    first = min(folder.glob("mp_rank_*")) / _FILE
    with parsing(first):
        state = dict(load_archive(first))
        if "args" not in state:
            raise CheckpointError(f"{first} holds no training arguments, so its layout is unknown; save it with them.")
        args = getattr(state["args"], "state", state["args"])
        return _Ranks(folder, megatron_args.to_config(args)).assemble(), state


class _Ranks:
    def __init__(self, folder: Path, config: Mapping[str, Any]) -> None:
        self._folder, self._config = folder, config
        layout = megatron_settings.saved_layout(config)
        self._tp, self._pp, self._ep = (layout[f"{kind}_parallel"] for kind in ("tensor", "pipeline", "expert"))
        num_experts = config.get("num_moe_experts") or 0
        self._expert_tp = (num_experts and config.get("expert_tensor_parallel_size")) or self._tp
        self._local_experts = num_experts // self._ep
        sizes = megatron_settings.with_defaults(config)
        self._whole_rows: dict[str, int | None] = {}
        for mixer in mixer_settings():
            self._whole_rows |= mixer.optionally_sharded(sizes)
        if self._expert_tp > self._tp:
            raise UnsupportedError("Legacy files cannot hold an expert_tensor_parallel_size above TP; use torch_dist.")

    def assemble(self) -> Tensors:
        """Stages number their layers from 0. Counting them in pipeline order covers uneven and virtual stages."""
        ranks = range(max(self._tp, self._expert_tp * self._ep))
        # [stage][virtual stage][rank]
        stages = [list(zip(*(self._chunks(stage, rank) for rank in ranks), strict=True)) for stage in range(self._pp)]
        tensors: Tensors = {}
        num_layers = 0
        for round_ in zip(*stages, strict=True):
            for shards in round_:
                chunk = self._join_ranks(shards)
                tensors = {renumbered(name, LAYER, num_layers): tensor for name, tensor in chunk.items()} | tensors
                num_layers += len({found[0] for name in chunk if (found := LAYER.search(name))})
        # pretrain_vlm.py never ties them, whatever its arguments say.
        never_tied = "vision_model.conv1.weight" in tensors and not self._config.get("language_model_type")
        if self._config["share_embeddings_and_output_weights"] and not (never_tied and _has_own_head(tensors)):
            tensors.pop("output_layer.weight", None)  # the last stage's copy of the embeddings
        return tensors

    def _chunks(self, stage: int, rank: int) -> list[Tensors]:
        """One rank's tensors, for each of its virtual stages."""
        name = f"mp_rank_{rank % self._tp:02d}"
        name += f"_{stage:03d}" if self._pp > 1 else ""
        name += f"_{rank // self._expert_tp % self._ep:03d}" if self._ep > 1 else ""
        path = self._folder / name / _FILE
        state = load_archive(path)
        count = sum(bool(re.fullmatch(r"model\d+", key)) for key in state)
        models = [state[f"model{index}"] for index in range(count)] or [state["model"]]
        if any(isinstance(model.get("language_model"), dict) for model in models):
            raise UnsupportedError(f"{path} was trained with use_legacy_models; convert it to megatron-core first.")
        for model in models:
            for key in filter(_PARAMETER.search, model):
                refuse_tensor_object(model[key], key, path)
        found = ({key: value for key, value in model.items() if isinstance(value, LazyTensor)} for model in models)
        return [
            normalize(each, self._local_experts) | megatron_mtp.normalize(each, self._local_experts) for each in found
        ]

    def _join_ranks(self, shards: Sequence[Tensors]) -> Tensors:
        tensors = {name: self._join(name, shards[: self._tp]) for name in shards[0] if not EXPERT.search(name)}
        for group in range(self._ep):
            owners = shards[group * self._expert_tp : (group + 1) * self._expert_tp]
            for name in filter(EXPERT.search, owners[0]):
                tensors[renumbered(name, EXPERT, group * self._local_experts)] = self._join(name, owners)
        return tensors

    def _join(self, name: str, shards: Sequence[Tensors]) -> LazyTensor:
        if any(name not in shard for shard in shards):
            raise CheckpointError(f"Only some ranks of {self._folder} hold {name}; copy the checkpoint again.")
        parts = [shard[name] for shard in shards]
        axis = tp_axis(name)
        rows = self._whole_rows.get(name.removesuffix(".weight").rpartition(".")[2])
        if rows and parts[0].shape[0] != rows:
            axis = 0
        if axis is None:
            return parts[0]
        if axis == 1:
            return concatenate(parts, axis=1)
        if sizes := _recurrent_parts(name, shards[0]):
            firsts = itertools.accumulate(sizes, initial=0)
            return concatenate([part.rows(*run) for run in zip(firsts, sizes, strict=False) for part in parts])
        fc2 = shards[0].get(name.rpartition("linear_fc1.")[0] + "linear_fc2.weight")
        if fc2 is not None and parts[0].shape[0] == 2 * fc2.shape[1]:  # each rank has its gate, then its up
            parts = [half for halves in zip(*(part.split(2) for part in parts), strict=True) for half in halves]
        return concatenate(parts)


def _recurrent_parts(name: str, shard: Tensors) -> tuple[int, ...]:
    """The rows that one rank has of each part of a recurrent block's fused tensor."""
    block, module, _ = name.rsplit(".", 2) if name.count(".") > 1 else ("", "", "")
    if module not in ("in_proj", "conv1d"):
        return ()
    heads = shard[f"{block}.A_log"].shape[0]
    values = shard[f"{block}.out_proj.weight"].shape[1]
    keys = (shard[f"{block}.conv1d.weight"].shape[0] - values) // 2
    shape = RecurrentShape(f"{block}.D" not in shard, 1, heads, keys, values // heads, 1)
    return shape.projected_parts if module == "in_proj" else shape.convolved_parts


def _has_own_head(tensors: Tensors) -> bool:
    """Whether there is an output layer that is no copy of the embeddings."""
    head, table = tensors.get("output_layer.weight"), tensors["embedding.word_embeddings.weight"]
    return head is not None and not looks_equal(head, table, table.shape[0])
