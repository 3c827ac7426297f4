"""All that we import from megatron-core, and all that differs between 0.16 and the newest release."""

import faulthandler
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from typing import Any

from megaroll.base import collector


class _Silence(logging.Filter):
    def filter(self, record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING


_QUIET = threading.RLock()  # blocks that overlapped in two threads would put back each other's warning filters


@contextmanager
def quietly() -> Iterator[None]:
    """Import or build without Megatron's advice on Apex, Transformer Engine and classes that it means to retire.

    Building a model also writes attention settings to the environment, and asserts against those of
    a trainer. We use none of them, so they are hidden meanwhile and put back.
    """
    with _QUIET, _silenced():
        yield


@contextmanager
def _silenced() -> Iterator[None]:
    names = ("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN")
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    loggers = [logging.getLogger(name) for name in ("megatron.core.models.gpt.gpt_model", "torch.utils.cpp_extension")]
    silence = _Silence()
    for logger in loggers:
        logger.addFilter(silence)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(silence)
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(hidden)


@contextmanager
def _keeping_signals() -> Iterator[None]:
    """Importing Megatron's engines makes Ctrl-C and SIGTERM print the stack. Undo that, if the import is ours."""
    culprit = "megatron.core.inference.data_parallel_inference_coordinator"
    was_imported = culprit in sys.modules
    with redirect_stderr(sys.__stderr__):  # it also fails on a stream that is no file, such as a notebook's
        yield
    if not was_imported and culprit in sys.modules:
        faulthandler.unregister(signal.SIGINT)
        faulthandler.unregister(signal.SIGTERM)


def trainer_global(name: str) -> object:
    """Megatron-LM's `get_NAME()`, such as its tokenizer. None unless this process is one of its training scripts."""
    module = sys.modules.get("megatron.training.global_vars")
    return None if module is None else getattr(module, f"get_{name}")()


with quietly(), _keeping_signals(), collector.paused():
    from megatron.core.dist_checkpointing.utils import apply_prefix_mapping
    from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
    from megatron.core.inference.async_stream import AsyncStream
    from megatron.core.inference.engines.abstract_engine import AbstractEngine
    from megatron.core.inference.inference_request import InferenceRequest, Status
    from megatron.core.inference.sampling_params import SamplingParams
    from megatron.core.inference.scheduler import Scheduler
    from megatron.core.models.gpt.gpt_model import GPTModel
    from megatron.core.models.vision.clip_vit_model import CLIPViTModel
    from megatron.core.models.vision.multimodal_projector import MultimodalProjector
    from megatron.core.process_groups_config import ProcessGroupCollection
    from megatron.core.tensor_parallel.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
    from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
    from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.identity_op import IdentityOp
    from megatron.core.transformer.mlp import MLP, MLPSubmodules
    from megatron.core.transformer.module import MegatronModule
    from megatron.core.transformer.moe.experts import SequentialMLP
    from megatron.core.transformer.moe.moe_layer import BaseMoELayer, MoELayer
    from megatron.core.transformer.moe.router import Router
    from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
    from megatron.core.transformer.spec_utils import ModuleSpec, build_module
    from megatron.core.transformer.transformer_block import (
        TransformerBlock,
        TransformerBlockSubmodules,
        get_num_layers_to_build,
    )
    from megatron.core.transformer.transformer_config import TransformerConfig
    from megatron.core.transformer.transformer_layer import (
        TransformerLayer,
        TransformerLayerSubmodules,
        get_transformer_layer_offset,
    )
    from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint

__all__ = [
    "MLP",
    "AbstractEngine",
    "AsyncStream",
    "AttnMaskType",
    "BaseMoELayer",
    "CLIPViTModel",
    "ColumnParallelLinear",
    "GPTModel",
    "IdentityOp",
    "InferenceRequest",
    "MLPSubmodules",
    "MegatronModule",
    "MoELayer",
    "ModuleSpec",
    "MultimodalProjector",
    "ProcessGroupCollection",
    "Router",
    "RowParallelLinear",
    "SamplingParams",
    "Scheduler",
    "SelfAttention",
    "SelfAttentionSubmodules",
    "SequentialMLP",
    "SharedExpertMLP",
    "Status",
    "TransformerBlock",
    "TransformerBlockSubmodules",
    "TransformerConfig",
    "TransformerLayer",
    "TransformerLayerSubmodules",
    "VocabParallelEmbedding",
    "apply_prefix_mapping",
    "build_module",
    "get_bias_dropout_add",
    "get_cuda_rng_tracker",
    "get_num_layers_to_build",
    "get_transformer_layer_offset",
    "is_hybrid_model",
    "layer_pattern",
    "make_sharded_tensors_for_checkpoint",
    "quietly",
    "split_sharded_tensor",
    "trainer_global",
]


def split_sharded_tensor(sharded: Any, parts: Mapping[str, int]) -> Any:
    """Have a distributed checkpoint store each of these runs of a ShardedTensor's rows under a key of its own."""
    with quietly():
        try:
            from megatron.core.ssm.utils import _split_tensor_factory
        except ImportError:
            from megatron.core.ssm.gated_delta_net import _split_tensor_factory
    return _split_tensor_factory(sharded, list(parts.values()), list(parts), 0)


def is_hybrid_model(module: object) -> bool:
    """Megatron's HybridModel, which is MambaModel in 0.16. Whoever has one has imported it."""
    kinds = ("megatron.core.models.hybrid.hybrid_model", "megatron.core.models.mamba.mamba_model")
    return any(kind.__module__ in kinds for kind in type(module).__mro__)


def layer_pattern(model: Any) -> str | None:
    """Of all stages of a HybridModel. None if it was given each layer's config in its place."""
    if hasattr(model, "hybrid_layer_pattern"):
        return model.hybrid_layer_pattern
    if model.hybrid_override_pattern:
        return model.hybrid_override_pattern
    from megatron.core.ssm.mamba_hybrid_layer_allocation import allocate_layers

    return "".join(allocate_layers(model.config.num_layers, model.hybrid_attention_ratio, model.hybrid_mlp_ratio))
