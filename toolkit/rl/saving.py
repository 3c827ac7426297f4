"""Saving a run, and resuming it on any layout."""

import dataclasses
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaroll.base.errors import CheckpointError, InvalidInputError, RankError
from megaroll.base.writing import replace_file
from megaroll.checkpoints import generation_config, training_state
from megaroll.checkpoints.adapter_writer import write_peft
from megaroll.checkpoints.adapters import read_adapter
from megaroll.checkpoints.files import parsing
from megaroll.checkpoints.megatron import runs
from megaroll.checkpoints.megatron.live import LiveModel
from megaroll.checkpoints.megatron.writer import save_iteration
from megaroll.checkpoints.staging import staged
from megaroll.checkpoints.training_state import Outline, TrainingState
from megaroll.controllers import structures
from megaroll.controllers.lora import LoRARequest
from megaroll.controllers.params import SamplingParams
from megaroll.controllers.tokenizer import Tokenizer
from megaroll.engines.weights.sources import Values, from_checkpoint, open_together
from megaroll.models import weights
from megaroll.models.language_model import LanguageModel
from megaroll.models.lora.trained import TrainedAdapter
from megaroll.models.parallel import resharding
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.shapes import Shapes, tensor_shapes
from megaroll.rl import master_weights, optimizer_state
from megaroll.rl.samples import Rollouts, Sample, carried_by

# All that a saved Rollouts may hold beside plain values. Saved runs name these classes, so none of them may move.
_STRUCTURES = [getattr(structures, name) for name in ("JsonSchema", "JsonObject", "Regex", "Choice", "Grammar")]
_CLASSES = [Sample, SamplingParams, LoRARequest, range, *_STRUCTURES]


class Resumed(NamedTuple):
    iteration: int | str
    rollouts: Rollouts | None
    extra: Any


def save_checkpoint(
    model: Any,
    run_folder: str | PathLike[str],
    iteration: int,
    *,
    optimizer: torch.optim.Optimizer | None = None,
    rollouts: Rollouts | None = None,
    extra: Any = None,
    tokenizer: Any = None,
    vocab_size: int | None = None,
) -> Path:
    """Add an iteration to a run folder, and return it: Megatron's `torch_dist`, or for a model with an adapter PEFT's.

    `rollouts` and `extra` are each replica's own. All ranks must call; rank 0 writes.
    """
    live = LiveModel(model)
    inference_model = live.with_mtp()
    ranks = inference_model.ranks
    adapter = live.adapter
    tokenizer = inference_model.tokenizer if tokenizer is None else tokenizer
    architecture = dataclasses.replace(inference_model.architecture, vocab_size=live.vocab_size(vocab_size, tokenizer))
    live.finish_gathers()
    shards = live.shards(inference_model)
    shapes = _all_shapes(inference_model, adapter)
    with ranks.together(ranks.world):
        ours = _encode_replica(rollouts, extra)
        trained = [shard.name for shard in shards if shard.tensor.requires_grad]
        if adapter is not None and (others := [name for name in trained if name not in adapter.shapes]):
            raise InvalidInputError(f"{others[0]} is trained beside the adapter, which alone is saved; freeze it.")
    reports = _agree(ranks, (iteration, optimizer is None), ours if ranks.is_leader else None)
    has_state = optimizer is not None or any(reports)
    outline: Outline = {}
    optimized = None
    if optimizer is not None:
        optimized, outline, held = optimizer_state.collect(optimizer, shards, shapes, ranks)
        shards += held
    state = TrainingState(optimized, [reports[leader] for leader in ranks.leaders])

    # One stream brings rank 0 the weights and then the optimizer's tensors, in the order in which it writes them.
    saved = (shapes if adapter is None else adapter.shapes) | {name: shape for name, (shape, _) in outline.items()}
    writes = ranks.me == ranks.world[0]
    wanted = {name: weights.Part.whole(shape) for name, shape in saved.items()} if writes else {}
    tensors = resharding.fetch_shards(shards, saved, wanted, ranks, inference_model.device)

    def add_state(folder: Path) -> None:
        if has_state:
            training_state.write(folder, state, outline, tensors)

    folder = None
    with resharding.to_the_end(tensors, ranks):
        if writes and adapter is not None:
            run = Path(run_folder).expanduser()
            step = runs.parse_iteration(iteration)
            with staged(folder := run / runs.folder_name(step)) as staging:
                factors = dict(next(tensors) for _ in adapter.shapes)
                write_peft(staging, architecture, factors, adapter.rank, adapter.alpha)
                add_state(staging)
            replace_file(run / runs.TRACKER, [str(step).encode()])
        elif writes:
            end_tokens = sorted({*inference_model.end_tokens, *Tokenizer(tokenizer).end_tokens})
            defaults = inference_model.generation_config or generation_config.read(None, tokenizer)
            folder = save_iteration(
                architecture,
                _Rows(tensors),
                run_folder,
                iteration,
                tokenizer,
                end_tokens,
                inference_model.image_settings,
                generation_config.for_end_tokens(defaults, end_tokens),
                add_state,
            )
    return Path(ranks.exchange(ranks.world, str(folder))[0])


@torch.no_grad()
def load_checkpoint(
    model: Any,
    run_folder: str | PathLike[str],
    iteration: int | None = None,
    *,
    optimizer: torch.optim.Optimizer | None = None,
) -> Resumed:
    """Put an iteration, by default the latest, into a model and its optimizer. Returns (iteration, rollouts, extra).

    All ranks must call. If anything does not fit, all raise and nothing has changed.
    """
    live = LiveModel(model)
    inference_model = live.with_mtp()
    ranks = inference_model.ranks
    adapter = live.adapter
    live.finish_gathers()
    run = Path(run_folder).expanduser()
    with ranks.together(ranks.world):
        if any(getattr(shard.tensor, "main_param", None) is not None for shard in live.shards(inference_model)):
            raise InvalidInputError("Megatron's optimizer has copies of the weights; load them before building it.")
        chosen = runs.choose(run, None if iteration is None else runs.parse_iteration(iteration))
    step, folder = _agree(ranks, (iteration, optimizer is None), chosen)[0]
    with ranks.together(ranks.world):
        if (folder / "adapter_config.json").exists() != (adapter is not None):
            remedy = "call rl.add_lora first" if adapter is None else "load it before rl.add_lora"
            raise CheckpointError(f"{folder} holds {'an' if adapter is None else 'no'} adapter; {remedy}.")
        state, tensors = training_state.read(folder)
        with parsing(folder / training_state.FOLDER):
            rollouts, extra = _decode_replica(state.replicas, ranks.replica_index, len(ranks.leaders))
        install = None
        if optimizer is not None:
            if state.optimizer is None:
                raise CheckpointError(f"{folder} was saved without an optimizer; leave it out to load the weights.")
            shards, shapes = live.shards(inference_model), _all_shapes(inference_model, adapter)
            install = optimizer_state.prepare(optimizer, shards, shapes, state.optimizer, tensors)
        values: Values = [] if adapter is None else list(_adapter_values(adapter, inference_model, folder))
    if adapter is None:
        checkpoint = open_together(ranks, run, step, None)
        values = from_checkpoint(inference_model, checkpoint, checks_vocab_size=False)
    with ranks.together(ranks.world):
        for shard, value in live.for_trainer(values):
            shard.tensor[: len(value)].copy_(value)
            master_weights.reset(shard.tensor)
        if install is not None:
            install()
    return Resumed(step, rollouts, extra)


class _Rows:
    """Serves `save_iteration` from a stream of whole tensors."""

    def __init__(self, tensors: Iterator[tuple[str, Tensor]]) -> None:
        self._tensors = tensors
        self._current: dict[str, Tensor] = {}

    def __call__(self, name: str, rows: slice) -> Tensor:
        if name not in self._current:
            self._current.clear()
            self._current.update([next(self._tensors)])
        return self._current[name][rows]


def _all_shapes(model: LanguageModel, adapter: TrainedAdapter | None) -> Shapes:
    return tensor_shapes(model.architecture) | ({} if adapter is None else adapter.shapes)


def _agree(ranks: Ranks, arguments: object, value: Any) -> list[Any]:
    """Every rank's `value`, if all have the same `arguments`."""
    reports = ranks.exchange(ranks.world, (repr(arguments), value))
    if len({theirs for theirs, _ in reports}) > 1:
        raise RankError("The ranks made different calls; pass the same iteration, and an optimizer on all or on none.")
    return [theirs for _, theirs in reports]


def _adapter_values(adapter: TrainedAdapter, model: LanguageModel, folder: Path) -> Values:
    saved = read_adapter(folder, model.architecture, 2**31, 0).factors
    if {f"{name}.lora_a" for name in saved} != {name for name in adapter.shapes if name.endswith("_a")}:
        raise CheckpointError(f"The adapter in {folder} has other targets; pass the run's arguments to rl.add_lora.")
    wholes: dict[str, Tensor] = {}
    for name, (a, b, parts) in saved.items():
        forms = {(part.rank, part.scale) for part in parts if part.rank}
        copies = a.split(adapter.rank)
        if forms != {(adapter.rank, adapter.alpha / adapter.rank)} or not all(map(copies[0].equal, copies)):
            raise CheckpointError(
                f"The adapter in {folder} has another rank or alpha, or was not trained here; "
                "pass the run's arguments to rl.add_lora."
            )
        wholes |= {f"{name}.lora_a": copies[0], f"{name}.lora_b": b}
    for shard in adapter.shards():
        parts_read = [shard.read(lambda name, *box: wholes[name][box], run) for run in shard.part.rows]
        yield shard, torch.cat(parts_read)


def _encode_replica(rollouts: Rollouts | None, extra: Any) -> bytes:
    """Empty if there is nothing to save."""
    if not isinstance(rollouts, Rollouts | None):
        raise InvalidInputError(f"rollouts must be the result of rl.rollout, not a {type(rollouts).__name__}.")
    if rollouts is None and extra is None:
        return b""
    groups = rollouts and (rollouts.groups, rollouts.unfinished)
    return training_state.encode_checked("rollouts or extra", (groups, extra), _CLASSES)


def _decode_replica(saved: list[bytes], replica: int, num_replicas: int) -> tuple[Rollouts | None, Any]:
    """With another number of replicas, each saved group still goes to exactly one."""
    decoded = {data: training_state.decode(data, _CLASSES) if data else (None, None) for data in saved}
    if not saved:
        return None, None
    extra = decoded[saved[replica % len(saved)]][1]
    everyones = [pair for pair, _ in decoded.values() if pair is not None]
    if not everyones:
        return None, extra
    # Replicas of an engine that shares its prompts have saved the same groups.
    inherited = (saved if len(saved) == num_replicas else list(decoded))[replica::num_replicas]
    pairs = [pair for data in inherited if (pair := decoded[data][0]) is not None]
    groups, unfinished = ([group for pair in pairs for group in pair[kind]] for kind in (0, 1))
    samples = (sample for pair in everyones for kind in pair for group in kind for sample in group)
    newest = max((version for sample in samples for version in sample.weight_versions), default=-1)
    rollouts = Rollouts(groups, unfinished)
    carried_by(rollouts).weight_version = newest + 1
    return rollouts, extra
