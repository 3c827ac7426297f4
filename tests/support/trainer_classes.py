"""The Gemma, OLMoE and MiniMax-M2 of Megatron-Bridge and slime on a CPU, from the trainers' own source.

Plain torch stands in for Transformer Engine's layers, and the local spec for its spec.
"""

import contextlib
import importlib
import inspect
import os
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Generic, TypeVar
from unittest import mock

import torch
import torch.nn.functional as F
from megatron.core.extensions import transformer_engine
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import transformer_block
from megatron.core.transformer.dot_product_attention import DotProductAttention
from support import live_checks
from support import stock_megatron as stock

from megaroll import rl

# A folder with `megatron/bridge` and `slime_plugins`. scripts/test-frameworks puts the first there.
SOURCES = Path(os.environ.get("MEGAROLL_TRAINER_SOURCES") or Path(sys.prefix, "sources"))
BRIDGE, SLIME = SOURCES / "megatron" / "bridge", SOURCES / "slime_plugins"
_PACKAGES = ("", ".utils", ".models", *(f".models.{name}" for name in ("common", "gemma", "olmoe", "minimax_m2")))
_ABSENT = ("bridge.utils.cuda_graph", "bridge.utils.vocab_utils", "core.post_training.modelopt.gpt.model_specs")
_EPSILON = inspect.signature(transformer_engine.TENorm.__new__).parameters["eps"].default
_SHAPE = {
    "num_layers": 3,
    "hidden_size": 32,
    "ffn_hidden_size": 48,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "kv_channels": 16,
    "vocab_size": 384,
    "seq_length": 64,
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "add_bias_linear": False,
    "position_embedding_type": "rope",
    "use_cpu_initialization": True,
    "perform_initialization": False,
    "masked_softmax_fusion": False,
    "bf16": False,
    "params_dtype": torch.float32,
}
_EXPERTS = {"num_moe_experts": 4, "moe_ffn_hidden_size": 16, "qk_layernorm": True, "activation_func": F.silu}
_EXPERTS |= {"moe_token_dispatcher_type": "allgather"}  # the other needs a CUDA stream
_MINIMAX = _EXPERTS | {"rotary_percent": 0.5, "moe_router_score_function": "sigmoid"}
_FIELDS = {
    "gemma2": {"window_size": (3, 0), "query_pre_attn_scalar": 12}
    | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3": {"window_size": 4, "interleaved_attn_pattern": (1, 1), "softmax_scale": 0.3}
    | {"rotary_base": (50, 1000), "rope_scaling_factor": 4.0},
    "olmoe": _EXPERTS | {"num_query_groups": 4, "moe_router_pre_softmax": True},
    "minimax_m2": _MINIMAX,
    "slime": _MINIMAX,
}


def _normalized(x, weight, eps, config):
    return F.rms_norm(x, weight.shape, weight + float(config.layernorm_zero_centered_gamma), eps)


@rl.preserves_outputs
class Norm(torch.nn.Module):
    def __init__(self, config, hidden_size, eps=_EPSILON):
        super().__init__()
        self.config, self.eps, self.weight = config, eps, torch.nn.Parameter(torch.ones(hidden_size))

    def forward(self, x):
        return _normalized(x, self.weight, self.eps, self.config)


@rl.preserves_outputs
class NormedColumn(ColumnParallelLinear):
    def __init__(self, inputs, outputs, **more):
        super().__init__(inputs, outputs, **more)
        self.layer_norm_weight = torch.nn.Parameter(torch.ones(inputs))

    def forward(self, x):
        return super().forward(_normalized(x, self.layer_norm_weight, self.config.layernorm_epsilon, self.config))


@rl.preserves_outputs
class WindowedAttention(DotProductAttention):
    """Like Transformer Engine's, it makes its own mask."""

    def forward(self, query, key, value, attention_mask, **more):
        return super().forward(query, key, value, None, **more)


class _Provider(Generic[TypeVar("T")]):
    """Bridge's base class that distributes a model."""


def _local_spec(num_experts, moe_grouped_gemm, qk_layernorm, **_):
    return gpt_layer_specs.get_gpt_layer_local_spec(num_experts, False, qk_layernorm, normalization="RMSNorm")


@contextlib.contextmanager
def installed(**layout):
    """Without the packages' `__init__.py`, which import every model and Transformer Engine."""
    folders = {f"megatron.bridge{name}": BRIDGE.joinpath(*name.split(".")) for name in _PACKAGES}
    modules = {f"megatron.{name}": mock.MagicMock() for name in _ABSENT}
    modules["megatron.bridge.models.model_provider"] = SimpleNamespace(ModelProviderMixin=_Provider)
    for name, folder in (folders | {"slime_plugins": SLIME, "slime_plugins.models": SLIME / "models"}).items():
        modules[name] = ModuleType(name)
        modules[name].__path__ = [str(folder)]
    layers = {"TENorm": Norm, "TELayerNormColumnParallelLinear": NormedColumn}
    layers |= {"TERowParallelLinear": RowParallelLinear, "TEDotProductAttention": WindowedAttention}
    # GPTModel notes its attention backend there, and refuses another.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NVTE_")}
    sys.modules.update(modules)
    try:
        with (
            stock.on_cpu(**layout),
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch.multiple(transformer_engine, create=True, **layers),
            mock.patch.object(transformer_block, "LayerNormImpl", Norm),
            mock.patch.object(gpt_layer_specs, "get_gpt_layer_with_transformer_engine_spec", _local_spec),
        ):
            yield
    finally:
        for name in {*modules, *(name for name in sys.modules if name.startswith(("megatron.bridge", "slime_")))}:
            del sys.modules[name]


def build(kind, **fields):
    """Within `installed`."""

    def code(name):
        return importlib.import_module(f"megatron.bridge.models.{name}_provider")

    if kind.startswith("gemma"):
        provider = getattr(code(f"gemma.{kind}"), f"{kind.title()}ModelProvider")
    else:
        provider = code("gpt").GPTModelProvider
    if kind in ("olmoe", "minimax_m2"):
        fields["transformer_layer_spec"] = getattr(code(f"{kind}.{kind}"), f"{kind}_layer_spec")
    config = provider(**_SHAPE | _FIELDS[kind] | fields)
    config.finalize()
    config._pg_collection = ProcessGroupCollection.use_mpu_process_groups()
    if kind != "slime":
        return live_checks.shake(config.provide())
    spec = importlib.import_module("slime_plugins.models.minimax_m2").get_minimax_m2_layer_spec
    layers = spec(SimpleNamespace(transformer_impl="local"), config)
    model = GPTModel(config, layers, config.vocab_size, 64, position_embedding_type="rope", rotary_percent=0.5)
    return live_checks.shake(model)


def check(kind, folder, tp):
    with installed(tensor_model_parallel_size=tp):
        return live_checks.check(build(kind, tensor_model_parallel_size=tp), folder)
