"""`megaroll.load`: from a checkpoint on disk to an engine."""

from collections.abc import Callable
from typing import Any

import torch

from megaroll.assembly import new_engine
from megaroll.base import checks
from megaroll.base.options import EngineOptions, Layout, Precision
from megaroll.checkpoints.checkpoint import Checkpoint
from megaroll.checkpoints.codec import load_codec
from megaroll.checkpoints.source import Source
from megaroll.engines import sizing
from megaroll.engines.core import EngineCore
from megaroll.engines.text import TextEngine
from megaroll.engines.weights.sources import open_together
from megaroll.models import weights
from megaroll.models.config import transformer_config
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel.groups import check_world, new_groups
from megaroll.models.parallel.ranks import Ranks, join_world
from megaroll.models.precision import set_precision, weight_dtype
from megaroll.models.shapes import check_layout
from megaroll.models.speech.model import SpeechModel
from megaroll.models.vision.model import model_class
from megaroll.ops.backends import choose_device

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def load(
    source: Source,
    *,
    iteration: int | str | None = None,
    tokenizer: Any = None,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "auto",
    tensor_parallel: int = 1,
    pipeline_parallel: int = 1,
    expert_parallel: int = 1,
    **options: Any,
) -> TextEngine:
    """An engine for a run folder, an iteration folder, a Hugging Face folder or a hub name.

    Under torchrun every rank must call, and a failure on one is raised on all.
    """
    timeout_seconds = EngineOptions.timeout_in(options)
    join_world(timeout_seconds)
    ranks = Ranks(timeout_seconds)
    try:
        with ranks.together(ranks.world):
            chosen = EngineOptions.from_keywords(options)
            layout = Layout(
                tensor_parallel=tensor_parallel, pipeline_parallel=pipeline_parallel, expert_parallel=expert_parallel
            )
            place = choose_device(device)
            stored = choose_dtype(dtype)
        checkpoint, tokenizer = open_for(
            layout, ranks, source, iteration, chosen.config_overrides, tokenizer, options.get("max_length")
        )
        if chosen.speculation == "mtp":
            with ranks.together(ranks.world):
                checkpoint = checkpoint.with_mtp(most=1)
        # Before the weights load, since memory lies on the NUMA node that first touches it.
        ranks.pin(sizing.num_threads(chosen) if place.type == "cpu" else None)
        model = build_model(checkpoint, layout, ranks, place, stored, precision=chosen.precision)
        engine = new_engine(model, tokenizer, options)
    except BaseException:
        ranks.close()
        raise
    EngineCore.of(engine).close_callbacks.append(ranks.close)
    return engine


def open_for(
    layout: Layout,
    ranks: Ranks,
    source: Source,
    iteration: int | str | None,
    overrides: Any,
    tokenizer: Any,
    max_length: int | None = None,
) -> tuple[Checkpoint, Any]:
    """A checkpoint that `layout` fits, and its tokenizer."""
    checkpoint = open_together(ranks, source, iteration, overrides)
    checkpoint.warn(max_length)
    with ranks.together(ranks.world):
        check_layout(checkpoint.architecture, layout)
        check_world(layout)
        tokenizer = checkpoint.load_tokenizer(tokenizer)
    return checkpoint.with_tokenizer(tokenizer), tokenizer


@torch.inference_mode(False)
def build_model(
    checkpoint: Checkpoint,
    layout: Layout,
    ranks: Ranks,
    device: torch.device,
    dtype: torch.dtype | None,
    load_weights: Callable[..., None] = weights.load,
    precision: Precision = LanguageModel.precision,
) -> LanguageModel:
    dtype = weight_dtype(precision, device, dtype)
    groups, owned = new_groups(layout, "nccl" if device.type == "cuda" else "gloo", ranks.group_timeout)
    ranks.locate(groups, owned)
    with ranks.together(ranks.world):
        config = transformer_config(checkpoint.architecture, layout, dtype or checkpoint.dtype)
        make = model_class(checkpoint.architecture) if checkpoint.architecture.speech is None else SpeechModel
        model = make(checkpoint.architecture, config, groups, ranks, device, checkpoint.end_tokens)
        model.image_settings = checkpoint.image_settings
        model.unknown_settings = frozenset(checkpoint.unknown_settings)
        if isinstance(model, SpeechModel):
            model.codec = load_codec(checkpoint.path, checkpoint.codec_tensors, model.speech, device)
        set_precision(model, precision)
        load_weights(model, checkpoint.read, dtype)
    return model


def choose_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """None keeps each tensor's stored precision."""
    name = str(dtype).removeprefix("torch.")
    checks.one_of("dtype", name, ["auto", *DTYPES])
    return DTYPES.get(name)
