"""Converting between Hugging Face and `torch_dist`, in bounded memory."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints import generation_config, image_processors
from megaroll.checkpoints.architectures import differences
from megaroll.checkpoints.checkpoint import Checkpoint
from megaroll.checkpoints.huggingface.writer import save_huggingface
from megaroll.checkpoints.layer_pairs import paired
from megaroll.checkpoints.lazy import as_bytes
from megaroll.checkpoints.megatron.writer import save_iteration
from megaroll.checkpoints.source import Source, open_checkpoint
from megaroll.checkpoints.staging import staged
from megaroll.models.architecture import NativeVision

logger = logging.getLogger(__name__)


def convert(
    source: Source,
    dest: str | PathLike[str],
    *,
    to: Literal["hf", "megatron"],
    iteration: int | str | None = None,
    tokenizer: str | PathLike[str] | None = None,
    config_overrides: Mapping[str, Any] | None = None,
) -> Path:
    """Write the model and its tokenizer to `dest`, which appears only after it has read back equal.

    For "megatron", `dest` is a run folder with one iteration: the source's, or 0 if it has none.
    """
    checks.one_of("to", to, ("hf", "megatron"))
    dest = Path(dest).expanduser()
    checkpoint = open_checkpoint(source, iteration=iteration, config_overrides=config_overrides)
    checkpoint.architecture.require_text("convert")
    checkpoint.warn()
    loaded = checkpoint.load_tokenizer(tokenizer)
    checkpoint = checkpoint.with_tokenizer(loaded).keeping_mtp()
    eos = getattr(loaded, "eos_token_id", None)
    end_tokens = list(checkpoint.end_tokens or ([] if eos is None else [eos]))
    defaults = generation_config.for_end_tokens(generation_config.read(checkpoint.path, loaded), end_tokens)
    with staged(dest) as folder:
        if to == "hf":
            checkpoint = _with_exact_gelu(_with_image_token(paired(checkpoint), loaded))
            save_huggingface(checkpoint, folder, loaded, end_tokens, defaults)
        else:
            step = checkpoint.iteration or 0
            save_iteration(
                checkpoint.architecture,
                checkpoint.read,
                folder,
                step,
                loaded,
                end_tokens,
                checkpoint.image_settings,
                defaults,
            )
        check_copy(checkpoint, open_checkpoint(folder).with_mtp())
    return dest


def _with_image_token(checkpoint: Checkpoint, tokenizer: Any) -> Checkpoint:
    """transformers needs a placeholder that is a token of the vocabulary, which Megatron's -200 is not."""
    architecture = checkpoint.architecture
    if architecture.vision is None or architecture.vision.image_token >= 0:
        return checkpoint
    token = image_processors.placeholder_token(tokenizer)
    if token is None or token >= architecture.vocab_size:
        raise UnsupportedError(
            "A Hugging Face model needs <image> in its vocabulary; name a tokenizer that has it, "
            "or give image_token_index in config_overrides."
        )
    vision = replace(architecture.vision, image_token=token)
    return replace(checkpoint, architecture=replace(architecture, vision=vision))


def _with_exact_gelu(checkpoint: Checkpoint) -> Checkpoint:
    """transformers has no setting for the activation of Qwen-VL's mergers."""
    vision = checkpoint.architecture.vision
    if not isinstance(vision, NativeVision) or vision.merger_activation == "gelu":
        return checkpoint
    if vision.merger_activation != "gelu_tanh":
        raise UnsupportedError(f"transformers' mergers use GELU, not {vision.merger_activation}; keep this checkpoint.")
    logger.warning(
        "The tower's mergers were trained with GELU's tanh approximation, as in Megatron-Bridge. transformers uses "
        "exact GELU, and so does megaroll for this copy, unless you override projector_hidden_act=gelu_pytorch_tanh."
    )
    vision = replace(vision, merger_activation="gelu")
    return replace(checkpoint, architecture=replace(checkpoint.architecture, vision=vision))


def check_copy(original: Checkpoint, copy: Checkpoint) -> None:
    """Raise unless `copy` has the architecture and the bits of `original`, apart from dropped padding rows."""
    changed = differences(original.architecture, copy.architecture) or [
        name
        for name, tensor in copy.tensors.items()
        if any(
            _bits(name, block, copy) != _bits(name, original.read(name, rows), copy) for rows, block in tensor.blocks()
        )
    ]
    if changed:
        raise CheckpointError(
            f"The copy of {original.path} differs in {changed[0]}, so it was not kept; check the disk."
        )


def _bits(name: str, values: Tensor, checkpoint: Checkpoint) -> bytes:
    """Of a delta net's zero-centred norm, transformers stores the gain that the kernels would compute."""
    is_gain = name.endswith(".out_norm.weight") and checkpoint.architecture.layernorm_zero_centered_gamma
    return as_bytes(values.float() + 1 if is_gain else values).tobytes()
