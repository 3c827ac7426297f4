"""An opened checkpoint of any format: its architecture, and its weights still on disk."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, MegarollError, UnsupportedError
from megaroll.checkpoints import unknown_settings
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.checkpoints.tokenizers import TokenizerSource, listed_end_tokens
from megaroll.models.architecture import Architecture, NativeVision, Vision
from megaroll.models.layers.registry import BLOCKS, blocks_in
from megaroll.models.shapes import Shapes, tensor_shapes

logger = logging.getLogger(__name__)

WEIGHT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_LAYERS, MAX_EXPERTS = 1024, 4096  # far above any model, and low enough that a damaged number fails fast


@dataclass(frozen=True, kw_only=True, eq=False)
class Checkpoint:
    """Names and layouts are those of `tensor_shapes`. No file is kept open."""

    path: Path
    format: str  # huggingface, torch_dist, legacy, megatron_bridge or nemo2
    architecture: Architecture
    tensors: Mapping[str, LazyTensor] = field(repr=False)
    tokenizer_source: TokenizerSource
    codec_tensors: Mapping[str, LazyTensor] = field(default_factory=dict, repr=False)  # of a speech model
    # The MTP layers' tensors, if any. Only `with_mtp` looks at them, so a fault in them stops nothing else.
    find_mtp: Callable[[], Mapping[str, LazyTensor]] = field(default=dict, repr=False)
    iteration: int | str | None = None
    iteration_folder: Path | None = None  # the run's folder for that iteration: `path`, or one above it
    end_tokens: tuple[int, ...] = ()  # those that the settings name; a tokenizer may add its own
    saved_layout: Mapping[str, int] | None = None
    knows_vocab_size: bool = True  # if not, `with_tokenizer` tells the tokens from the padding rows
    image_settings: Mapping[str, Any] | None = None  # of a vision-language model; see image_processors.py
    unknown_settings: Mapping[str, str] = field(default_factory=dict)  # what `unknown_settings.find` gives the reader
    warnings: tuple[str, ...] = ()  # where the reader did not take a setting as it was saved
    length_warning: str | None = None  # if `max_positions` may be less than the model's limit

    def __post_init__(self) -> None:
        check_architecture(self.architecture)
        check_tensors(self.tensors, tensor_shapes(self.architecture), self.path)

    @property
    def dtype(self) -> torch.dtype:
        """The precision of most of the matrices' bytes."""
        sizes: Counter[torch.dtype] = Counter()
        for tensor in self.tensors.values():
            if len(tensor.shape) == 2:
                sizes[tensor.dtype] += tensor.num_bytes
        return sizes.most_common(1)[0][0]

    def read(self, name: str, rows: slice = slice(None), columns: slice = slice(None)) -> torch.Tensor:
        """A part of one tensor, on the CPU and in its stored precision."""
        return self.tensors[name].read(rows, columns)

    def with_mtp(self, most: int = MAX_LAYERS) -> "Checkpoint":
        """With its first multi-token prediction layers as a part of the model, if it has any."""
        found = self.find_mtp()
        count = min(most, len({name.split(".")[2] for name in found}))
        tensors = {name: tensor for name, tensor in found.items() if int(name.split(".")[2]) < count}
        if not count or self.architecture.mtp_layers:
            return self
        architecture = replace(self.architecture, mtp_layers=count)
        return replace(self, architecture=architecture, tensors={**self.tensors, **tensors})

    def keeping_mtp(self) -> "Checkpoint":
        """`with_mtp`, for a caller that only passes the layers on."""
        try:
            return self.with_mtp()
        except MegarollError as error:
            logger.warning("The multi-token prediction layers are left out, as megaroll cannot read them. %s", error)
            return self

    def warn(self, max_length: int | None = None) -> None:
        """Log what a user must know about the settings. Called once a load, as a command may open a folder often."""
        unknown_settings.warn(self.unknown_settings)
        for warning in self.warnings:
            logger.warning("%s", warning)
        if self.length_warning and max_length is None:
            logger.warning("%s", self.length_warning)

    def load_tokenizer(self, override: str | PathLike[str] | Any = None) -> Any:
        """The tokenizer that `override` names or is, else the checkpoint's own, else None with a warning."""
        if override is not None:
            return self.tokenizer_source.at(override).load() if isinstance(override, str | PathLike) else override
        try:
            return self.tokenizer_source.load()
        except MegarollError as error:
            logger.warning("%s Until then, prompts must be token ids.", error)
            return None

    def with_tokenizer(self, tokenizer: Any) -> "Checkpoint":
        """Megatron-LM saves only the padded size of the vocabulary, and no end tokens; `tokenizer` tells both."""
        sized = self._sized_by(tokenizer)
        listed = [] if self.format == "huggingface" else listed_end_tokens(tokenizer)
        more = [token for token in listed if token < sized.architecture.vocab_size and token not in self.end_tokens]
        return replace(sized, end_tokens=(*self.end_tokens, *more)) if more else sized

    def _sized_by(self, tokenizer: Any) -> "Checkpoint":
        if self.knows_vocab_size:
            return self
        if tokenizer is None:
            logger.warning(
                "Without a tokenizer, all %d rows of the vocabulary count as tokens, padding included; "
                "give vocab_size in config_overrides to leave the padding out.",
                self.architecture.vocab_size,
            )
            return self
        null = self.tokenizer_source.null
        if null and not hasattr(tokenizer, "__len__") and not hasattr(tokenizer, "vocab_size"):
            tokenizer = null  # a user's own class need not tell its size
        size = min(count_tokens(tokenizer), self.architecture.padded_vocab_size)
        end_tokens = self.end_tokens
        if null:
            if size > null.vocab_size:  # it stood in for this tokenizer, so its end token is an ordinary one
                end_tokens = tuple(token for token in end_tokens if token != null.eod)
            size = max(size, self.architecture.vocab_size)
        architecture = replace(self.architecture, vocab_size=size)
        return replace(self, architecture=architecture, end_tokens=end_tokens, knows_vocab_size=True)


def count_tokens(tokenizer: Any) -> int:
    """Transformers leaves added tokens out of `vocab_size`; Megatron's tokenizers have no length."""
    return len(tokenizer) if hasattr(tokenizer, "__len__") else tokenizer.vocab_size


def check_architecture(architecture: Architecture) -> None:
    """Refuse numbers that no model has, as a damaged config or a slip in an override gives."""
    checks.integer("num_layers", architecture.num_layers, 1, MAX_LAYERS)
    sizes = ("hidden_size", "num_attention_heads", "num_query_groups", "kv_channels", "ffn_hidden_size", "vocab_size")
    for name in (*sizes, "max_positions"):
        checks.integer(name, getattr(architecture, name), 1, 2**31 - 1)
    checks.number("layernorm_epsilon", architecture.layernorm_epsilon, 0)
    for name, value in architecture.multipliers.items():
        checks.positive(name, value)
    if architecture.num_attention_heads % architecture.num_query_groups:
        raise CheckpointError("num_query_groups does not divide num_attention_heads; correct the model's settings.")
    if architecture.blocks and len(architecture.blocks) != architecture.num_layers:
        raise CheckpointError("The model's list of layers is not as long as num_layers; correct its settings.")
    if unknown := {name for blocks in architecture.blocks for name in blocks} - {None, *BLOCKS}:
        raise UnsupportedError(
            f"The model has a block {unknown.pop()!r:.40} that this release lacks; upgrade megaroll."
        )
    if architecture.window is not None:
        checks.integer("the attention window", architecture.window, 1)
    for name in ("attn_logit_softcapping", "final_logit_softcapping", "post_norm_epsilon"):
        if getattr(architecture, name) is not None:
            checks.positive(name, getattr(architecture, name))
    for rope in filter(None, (architecture.rope, architecture.window_rope)):
        checks.positive("the RoPE base", rope.base)
        checks.positive("rotary_percent", rope.percent, 1)
        checks.positive("the RoPE scaling factor", rope.scaling.factor if rope.scaling else 1)
    if experts := architecture.experts:
        checks.integer("the number of experts", experts.num_experts, 1, MAX_EXPERTS)
        checks.integer("the router's top-k", experts.topk, 1, experts.num_experts)
    for block in blocks_in(architecture):
        block.check(architecture)
    if isinstance(architecture.vision, NativeVision):
        _check_native_vision(architecture.vision, architecture)
    elif architecture.vision is not None:
        _check_vision(architecture.vision, architecture.padded_vocab_size)
    if architecture.speech is not None:
        check_architecture(architecture.speech.fast)


def _check_vision(vision: Vision, rows: int) -> None:
    check_architecture(vision.tower)
    checks.integer("the patch size", vision.patch_size, 1, 2**15)
    for size in (vision.image_height, vision.image_width):
        checks.integer("the image size", size, vision.patch_size, 2**15)
    checks.integer("the image token", vision.image_token, -(2**31), rows - 1)
    side = checks.integer("the pixel shuffle's factor", vision.shuffle, 1)
    if side > 1 and (vision.class_tokens != vision.dropped_tokens or any(size % side for size in vision.grid)):
        raise CheckpointError(
            f"A pixel shuffle by {side} needs a grid of patches that it divides, and no class token; "
            "correct the model's settings."
        )


def _check_native_vision(vision: NativeVision, language: Architecture) -> None:
    check_architecture(vision.tower)
    for name in ("patch_size", "temporal_patch_size", "merge_size"):
        checks.integer(name, getattr(vision, name), 1, 2**10)
    for name in ("image_token", "video_token", "start_token", "end_token"):
        checks.integer(name, getattr(vision, name), 0, language.padded_vocab_size - 1)
    checks.positive("the tower's RoPE base", vision.rope_base)
    if vision.window is not None:
        checks.integer("the tower's window, in tokens,", vision.window, 1)
    section = [checks.integer("an entry of mrope_section", count, 0, 2**15) for count in vision.mrope_section]
    layers = list(vision.deepstack_layers)
    faults = {
        "The tower's head size must be a multiple of 4": vision.tower.kv_channels % 4,
        "The image and video tokens must differ": vision.image_token == vision.video_token,
        f"mrope_section={section} must share the language model's {language.num_rope_pairs} RoPE pairs among 3 axes": (
            len(section) != 3 or len(vision.mrope_axes(language.num_rope_pairs)) != language.num_rope_pairs
        ),
        f"deepstack_visual_indexes={layers} must be the tower's layers, ascending, and fewer than the decoder's": (
            layers != sorted({*layers} & {*range(vision.tower.num_layers)}) or len(layers) >= language.num_layers
        ),
    }
    for fault in filter(faults.get, faults):
        raise CheckpointError(f"{fault}; correct the model's settings.")


def check_tensors(tensors: Mapping[str, LazyTensor], shapes: Shapes, where: Path | str) -> None:
    """Raise unless `tensors` are exactly those of `shapes`, in a precision that we can run."""
    for name, tensor in tensors.items():
        if name in shapes and tensor.dtype not in WEIGHT_DTYPES:
            raise UnsupportedError(
                f"{name} in {where} is stored as {tensor.dtype}; use a bfloat16, float16 or float32 checkpoint."
            )
    faults = {
        "missing": [name for name in shapes if name not in tensors],
        "unused": sorted(name for name in tensors if name not in shapes),
        "wrong shape": [
            f"{name} is {list(tensors[name].shape)}, not {list(shape)}"
            for name, shape in shapes.items()
            if name in tensors and tensors[name].shape != shape
        ],
    }
    if found := [f"{kind}: {_some(names)}" for kind, names in faults.items() if names]:
        raise CheckpointError(
            f"The tensors of {where} do not match its architecture ({'; '.join(found)}). "
            "Copy it again, or correct a wrong setting with config_overrides."
        )


def _some(names: Sequence[str], limit: int = 4) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")
