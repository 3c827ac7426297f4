"""What `update_weights` takes, checked on all ranks before it becomes values for each rank's shards."""

import dataclasses
import json
from collections.abc import Container, Iterable, Iterator, Mapping
from os import PathLike
from typing import Any

import torch
from torch import Tensor

from megaroll.base.errors import CheckpointError, InvalidInputError, MegarollError, RankError
from megaroll.checkpoints import unknown_settings
from megaroll.checkpoints.checkpoint import WEIGHT_DTYPES, Checkpoint
from megaroll.checkpoints.huggingface import mtp as hf_mtp
from megaroll.checkpoints.huggingface import names as hf_names
from megaroll.checkpoints.huggingface import speech as hf_speech
from megaroll.checkpoints.huggingface import vision_names
from megaroll.checkpoints.lazy import LazyTensor, in_memory, looks_equal, zeros
from megaroll.checkpoints.megatron import mtp as megatron_mtp
from megaroll.checkpoints.megatron import names as megatron_names
from megaroll.checkpoints.megatron import native_vision
from megaroll.checkpoints.megatron.live import LiveModel
from megaroll.checkpoints.source import Source, open_checkpoint
from megaroll.models import weights
from megaroll.models.architecture import Architecture, NativeVision
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel import resharding
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.shapes import Shapes, tensor_shapes
from megaroll.models.weights import Part, Shard

Values = Iterable[tuple[Shard, Tensor]]

EMBEDDING = "embedding.word_embeddings.weight"
HEAD = "output_layer.weight"
KEPT = "The old weights stay in use."
_LOST = "The engine refuses requests until an update succeeds."
STREAM = "an iterator of tensors"


def open_together(
    ranks: Ranks, source: Source, iteration: int | str | None, overrides: Mapping[str, Any] | None
) -> Checkpoint:
    """Rank 0 opens first: it alone downloads, and it decides which iteration of a growing run is the newest."""
    first = ranks.me == ranks.world[0]
    with ranks.together(ranks.world):
        checkpoint = open_checkpoint(source, iteration=iteration, config_overrides=overrides) if first else None
    newest = ranks.exchange(ranks.world, checkpoint.iteration if checkpoint else None)[0]
    with ranks.together(ranks.world):
        return checkpoint or open_checkpoint(source, iteration=newest, config_overrides=overrides)


def agreed_kind(ranks: Ranks, source: Any, iteration: int | str | None) -> str:
    """What `source` is, in words. All ranks must call."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    if isinstance(source, str | PathLike):
        kind = "a checkpoint"
    elif isinstance(first, torch.nn.Module) and not hasattr(first, "save_pretrained"):
        kind = "a live model"
    else:
        kind = STREAM if isinstance(source, Iterator) else "tensors"
    if len(set(ranks.exchange(ranks.world, (kind, str(iteration))))) > 1:
        raise RankError(f"The ranks passed different sources or iterations to update_weights. {KEPT}")
    if iteration is not None and kind != "a checkpoint":
        raise InvalidInputError(f"Only a checkpoint has iterations, but this is {kind}; leave iteration out.")
    return kind


def checked_values(
    model: LanguageModel, source: Any, kind: str, iteration: int | str | None, overrides: Mapping[str, Any] | None
) -> Values:
    """Check `source`, and return its values. All ranks must call, and then iterate over the result to its end."""
    if kind == "a checkpoint":
        return from_checkpoint(model, open_together(model.ranks, source, iteration, overrides))
    return _from_live_model(model, source) if kind == "a live model" else _from_pairs(model, source)


def say_what_is_left(error: BaseException, has_weights: bool) -> None:
    """End the message of a failed update with the state that the engine is in."""
    if isinstance(error, MegarollError):
        cause = str(error).removesuffix(KEPT).removesuffix(_LOST).rstrip()
        error.args = (f"{cause} {KEPT if has_weights else _LOST}",)


def megatron_tensors(tensors: Mapping[str, LazyTensor], architecture: Architecture) -> dict[str, LazyTensor]:
    """Whole tensors in Megatron's or Hugging Face's names, as those of `architecture`. Raises unless they fit.

    Its MTP layers may be left out altogether.
    """
    main, layers = hf_mtp.split(tensors, architecture.num_layers)
    main = {name: tensor for name, tensor in main.items() if not megatron_names.is_mtp(name)}
    without_mtp = dataclasses.replace(architecture, mtp_layers=0)
    found = _main_tensors(main, without_mtp)
    if not architecture.mtp_layers or len(main) == len(tensors):
        return found
    if any("decoder.layers." in name for name in main):
        mtp = megatron_mtp.normalize(tensors, architecture.experts.num_experts if architecture.experts else 0)
    else:
        model_type = hf_names.spelled_like(main, without_mtp)
        assert model_type is not None
        mtp = hf_mtp.megatron_tensors(layers[: architecture.mtp_layers], model_type, architecture, "the update")
    shapes = {name: shape for name, shape in tensor_shapes(architecture).items() if name.startswith("mtp.")}
    mtp = {name: tensor for name, tensor in mtp.items() if int(name.split(".")[2]) < architecture.mtp_layers}
    _check_tensors(mtp, shapes, set(), architecture.vocab_size)
    return found | mtp


def is_optional(name: str, architecture: Architecture) -> bool:
    """Whether an update is whole without this tensor, and gives the same outputs."""
    is_mtp = megatron_names.is_mtp(name) or hf_mtp.follows_the_model(name, architecture.num_layers)
    is_tied_head = architecture.tied_embeddings and name.endswith((HEAD, "lm_head.weight"))
    return is_mtp or is_tied_head or megatron_names.is_harmless(name)


def _main_tensors(tensors: Mapping[str, LazyTensor], architecture: Architecture) -> dict[str, LazyTensor]:
    if architecture.speech is not None and "codebook_embeddings.weight" not in tensors:
        return hf_speech.megatron_tensors(tensors, architecture, "the update")
    if any("decoder.layers." in name for name in tensors):
        found = megatron_names.normalize(tensors, architecture.experts.num_experts if architecture.experts else 0)
        found = vision_names.used(found, architecture.vision)
        if isinstance(architecture.vision, NativeVision):
            found = native_vision.with_our_names(found, architecture.vision, architecture.hidden_size)
        if architecture.tied_embeddings:
            _drop_tied_head(found, HEAD, EMBEDDING, architecture.vocab_size)
        _check_tensors(found, tensor_shapes(architecture), {EMBEDDING, HEAD}, architecture.vocab_size)
        return found
    if (model_type := hf_names.spelled_like(tensors, architecture)) is None:
        raise CheckpointError(f"These names are not Megatron's, and transformers has no such model. {KEPT}")
    found = hf_names.normalize(tensors, model_type, architecture)
    rules = hf_names.name_table(architecture, model_type)
    shapes = {name: shape for rule in rules for name, shape in rule.source_shapes.items()}
    if architecture.tied_embeddings:
        _drop_tied_head(found, "lm_head.weight", rules[0].sources[0], architecture.vocab_size)
    # Megatron has one switch for all biases, where a Llama has one for attention and one for the MLP.
    for block in (".self_attn.", ".mlp.", ".block_sparse_moe.") if architecture.add_bias_linear else ():
        biases = [name for name in shapes if block in name and name.startswith("model.") and name.endswith(".bias")]
        if not found.keys() & biases and any(name.endswith("_proj.bias") for name in found):
            found |= {name: zeros(shapes[name], torch.float32) for name in biases}
    _check_tensors(found, shapes, {rules[0].sources[0], "lm_head.weight"}, architecture.vocab_size)
    return {rule.name: rule.join(found) for rule in rules}


def from_checkpoint(model: LanguageModel, checkpoint: Checkpoint, checks_vocab_size: bool = True) -> Values:
    """All values are read before any is used, because files can fail or vanish halfway."""
    with model.ranks.together(model.ranks.world):
        _check_architecture(
            model.architecture, checkpoint.architecture, checks_vocab_size and checkpoint.knows_vocab_size
        )
        if model.architecture.mtp_layers:
            checkpoint = checkpoint.with_mtp(model.architecture.mtp_layers)
        staged = list(_read(model, checkpoint.tensors, torch.device("cpu")))
        check_finite(model, staged)
    # Every update of a run has the same settings, so each is reported once.
    unknown = checkpoint.unknown_settings
    unknown_settings.warn({name: value for name, value in unknown.items() if name not in model.unknown_settings})
    model.unknown_settings = model.unknown_settings.union(unknown)
    return staged


def _from_pairs(model: LanguageModel, source: Any) -> Values:
    with model.ranks.together(model.ranks.world):
        tensors = megatron_tensors(_collect(source), model.architecture)
        check_finite(model, _read(model, tensors, model.device))
    return _read(model, tensors, model.device)


def readable_model(
    source: Any, ranks: Ranks, earlier: LanguageModel | None = None, its_shards: Iterable[Shard] = ()
) -> LanguageModel:
    """Our model over a live one's present weights. All ranks must call. `earlier` is what the last call returned."""
    with ranks.together(ranks.world):
        live = LiveModel(source)
        if live.adapter is not None and live.adapter.enabled:
            raise InvalidInputError(
                f"This model trains an adapter; save it with rl.save_checkpoint, and use it as a LoRARequest. {KEPT}"
            )
    live.finish_gathers()
    live.share_ends(ranks)
    with ranks.together(ranks.world):
        # Another engine's model holds packed matrices in place of Parameters, so it is read as it is.
        if live.own and any(parameter.is_meta for parameter in live.first.parameters()):
            model = live.own
        elif earlier is None:
            model = live.new_model_keeping_mtp(ranks)
        else:
            model = earlier
            live.bind(model, list(its_shards))
        live.check_foreign_code()
    return model


def _from_live_model(model: LanguageModel, source: Any) -> Values:
    ranks = model.ranks
    inference_model = readable_model(source, ranks)
    with ranks.together(ranks.world):
        _check_architecture(model.architecture, inference_model.architecture, knows_vocab_size=False)
        check_finite(model, ((shard, shard.value()) for shard in weights.shards(inference_model)))
    offered = tensor_shapes(inference_model.architecture)
    shards = {shard.name: shard for shard in weights.shards(model) if shard.name in offered or not shard.is_mtp}
    fetched = resharding.fetch(inference_model, {name: shard.part for name, shard in shards.items()}, ranks)
    return ((shards[name], value) for name, value in fetched)


def unchecked_pairs(source: Any) -> Iterator[object]:
    source = source.state_dict() if isinstance(source, torch.nn.Module) else source
    if not isinstance(source, Iterable):
        raise InvalidInputError(
            f"Cannot take weights from a {type(source).__name__}; pass a checkpoint, (name, tensor) pairs or a model."
        )
    yield from source.items() if isinstance(source, Mapping) else source


def checked_pair(pair: object, earlier: Container[str]) -> tuple[str, Tensor] | None:
    """None for an entry that is no weight, such as Transformer Engine's extra state."""
    name, tensor = pair if isinstance(pair, tuple | list) and len(pair) == 2 else (None, None)
    if isinstance(name, str) and megatron_names.is_harmless(name):
        return None
    if not isinstance(name, str) or not isinstance(tensor, Tensor) or tensor.is_meta:
        raise InvalidInputError(f"Weights come as pairs of a name and a tensor, but one is {pair!r:.60}. {KEPT}")
    if name in earlier:
        raise InvalidInputError(f"{name} is given twice; pass each tensor once. {KEPT}")
    return name, tensor


def _collect(source: Any) -> dict[str, LazyTensor]:
    tensors: dict[str, LazyTensor] = {}
    for pair in unchecked_pairs(source):
        if (checked := checked_pair(pair, tensors)) is not None:
            tensors[checked[0]] = in_memory(checked[1])
    return tensors


def _read(model: LanguageModel, tensors: Mapping[str, LazyTensor], device: torch.device) -> Values:
    for shard in weights.shards(model):
        if shard.name in tensors or not shard.is_mtp:
            yield shard, read_part(tensors[shard.name], shard.part, device)


def read_part(tensor: LazyTensor, part: Part, device: torch.device) -> Tensor:
    rank = len(tensor.shape)
    shape = part.shape if rank == 2 else (part.shape[0], *tensor.shape[1:])
    value = torch.empty(shape, dtype=tensor.dtype, device=device)
    for run, out in zip(part.rows, value.split([len(run) for run in part.rows]), strict=True):
        stored = max(0, min(run.stop, tensor.shape[0]) - run.start)  # the vocabulary may be padded less
        out[stored:] = 0
        if stored:
            tensor.fill(out[:stored], (run.start, part.columns.start, 0, 0, 0)[:rank])
    return value


def _drop_tied_head(tensors: dict[str, LazyTensor], head_name: str, table_name: str, vocab_size: int) -> None:
    if (head := tensors.pop(head_name, None)) is None:
        return
    table = tensors.setdefault(table_name, head)
    if not looks_equal(head, table, vocab_size):
        raise CheckpointError(f"This model ties {head_name} to {table_name}, but the two differ. {KEPT}")


def _check_tensors(tensors: Mapping[str, LazyTensor], shapes: Shapes, tables: set[str], vocab_size: int) -> None:
    faults = [f"{name} is missing" for name in shapes if name not in tensors]
    for name, tensor in tensors.items():
        if (shape := shapes.get(name)) is None:
            faults.append(f"{name} is unknown")
        elif tensor.shape != shape and not (name in tables and tensor.shape[1:] == shape[1:]):
            faults.append(f"{name} is {list(tensor.shape)}, not {list(shape)}")
        elif name in tables and tensor.shape[0] < vocab_size:
            faults.append(f"{name} has {tensor.shape[0]} rows for {vocab_size} tokens")
        elif tensor.dtype not in WEIGHT_DTYPES:
            faults.append(f"{name} is {tensor.dtype}")
    if faults:
        more = f" and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise CheckpointError(
            f"The tensors do not fit this model ({'; '.join(faults[:3])}{more}); pass all of them, unsharded. {KEPT}"
        )


def describe(architecture: Architecture) -> dict[str, Any]:
    """As plain JSON values, which another job can be sent."""

    def plain(value: object) -> object:
        return sorted(value) if isinstance(value, set | frozenset) else str(value)

    description: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(architecture), default=plain))
    if architecture.post_norm_epsilon == architecture.layernorm_epsilon:
        description["post_norm_epsilon"] = None
    if description["vision"]:
        del description["vision"]["image_token"]  # it has no bearing on the weights
    mixer = description.pop("mixer")
    return description | (mixer or {})


def check_description(ours: Architecture, theirs: Mapping[str, Any], knows_vocab_size: bool) -> None:
    free = {"padded_vocab_size", "mtp_layers"} | (set() if ours.learned_positions else {"max_positions"})
    if not knows_vocab_size and theirs["padded_vocab_size"] >= ours.vocab_size:
        free.add("vocab_size")
    if not ours.has_dense_mlp:
        free.add("ffn_hidden_size")
    described = describe(ours)
    for name in {**described, **theirs}:
        if name not in free and described.get(name) != theirs.get(name):
            raise CheckpointError(
                f"The new weights are of another model: its {name} is {theirs.get(name)}, "
                f"not {described.get(name)}; load an engine for it. {KEPT}"
            )


def _check_architecture(ours: Architecture, theirs: Architecture, knows_vocab_size: bool) -> None:
    check_description(ours, describe(theirs), knows_vocab_size)


def check_finite(model: LanguageModel, values: Values) -> None:
    for shard, value in values:
        dtype = weights.precision_for(model, shard, value.dtype)
        if value.numel() and not torch.stack(value.aminmax()).to(dtype).isfinite().all():
            raise CheckpointError(f"{shard.name} holds NaN or infinity as {dtype}; check the training run. {KEPT}")
