"""`deterministic=False`: the GPU's executor over vendor kernels, which are not batch-invariant.

Products go to cuBLAS, or to Transformer Engine's layers, and norms to Transformer Engine or Apex. Megatron's spec
providers name those layers, and they read the model's own weights. Attention, experts and sampling stay ours.
"""

import copy
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megaroll.models import compat
from megaroll.models.executors.cuda import CudaExecutor, CudaValue, finished
from megaroll.models.layers.decoder_layer import DecoderLayer
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.norm import L2Norm, Norm
from megaroll.models.lora import active
from megaroll.models.parallel import collectives
from megaroll.models.parallel.cuda_collectives import PartialSums
from megaroll.ops.cuda import rowwise
from megaroll.ops.interface import Activation


class Specs(NamedTuple):
    """Megatron's classes for a linear layer and a norm. Without them, cuBLAS and our own norm serve."""

    linear: Any = None
    norm: Any = None


def installed_specs(config: compat.TransformerConfig) -> Specs:
    with compat.quietly():
        if _imports("transformer_engine.pytorch"):
            provider = importlib.import_module("megatron.core.extensions.transformer_engine_spec_provider")
            return Specs(provider.TESpecProvider().linear(), provider.TESpecProvider().layer_norm())
        # Megatron has no spec for Apex's RMSNorm. PyPI's `apex` is another package, without this extension.
        if config.normalization == "LayerNorm" and _imports("fused_layer_norm_cuda"):
            return Specs(norm=importlib.import_module("megatron.core.models.backends").LocalSpecProvider().layer_norm())
    return Specs()


class VendorExecutor(CudaExecutor):
    def __init__(self, layers: Sequence[DecoderLayer], graph_tokens: int = 0) -> None:
        super().__init__(layers, graph_tokens)
        self._config = copy.copy(layers[0].config)
        self.specs = installed_specs(self._config)
        self._vendor_modules: dict[torch.nn.Module, torch.nn.Module] = {}
        # The vendor's layers get no memory of their own, and know of no other ranks.
        self._config.use_cpu_initialization = False
        self._config.init_model_with_meta_device = True
        self._config.perform_initialization = self._config.sequence_parallel = False
        self._config.gradient_accumulation_fusion = self._config.tp_comm_overlap = False

    def logits(self, hidden: Tensor, output_layer: ColumnLinear) -> Tensor:
        return F.linear(hidden, output_layer.matrix.weight)

    def release(self) -> None:
        self._vendor_modules.clear()

    def add_norm(self, branch: CudaValue, residual: CudaValue | None, norm: Norm) -> tuple[CudaValue, Tensor]:
        if self.specs.norm is None:
            return super().add_norm(branch, residual, norm)
        total = self.add(branch, residual)
        return total, self.norm(total, norm)

    def norm(self, x: CudaValue, norm: Norm) -> Tensor:
        if self.specs.norm is None or isinstance(norm, L2Norm):
            return super().norm(x, norm)
        if norm not in self._vendor_modules:
            with compat.quietly(), torch.device("meta"):
                theirs = self.specs.norm(config=self._config, hidden_size=len(norm.weight), eps=norm.eps)
            self._adopt(norm, theirs, norm.weight, norm.bias)
        return self._vendor_modules[norm](finished(x))

    def column_linear(self, x: CudaValue, linear: ColumnLinear, activation: Activation | None = None) -> Tensor:
        x = finished(x)
        out = active.adapt(linear, x, self._multiply(x, linear, linear.bias))
        return out if activation is None else rowwise.activate(out, activation)

    def row_linear(self, x: CudaValue, linear: RowLinear) -> PartialSums:
        x = finished(x)
        partial = self._multiply(x, linear, None)
        if collectives.size_of(linear.tp_group) > 1:
            dist.all_reduce(partial, group=linear.tp_group)
        return PartialSums(active.adapt(linear, x, partial)[None], linear.bias, x.dtype)

    def _multiply(self, x: Tensor, linear: ColumnLinear | RowLinear, bias: Tensor | None) -> Tensor:
        weight = linear.matrix.weight
        if self.specs.linear is None:
            return F.linear(x, weight, bias)
        if linear not in self._vendor_modules:
            with compat.quietly():
                theirs = self.specs.linear(
                    weight.shape[1],
                    weight.shape[0],
                    parallel_mode="duplicated",
                    config=self._config,
                    init_method=self._config.init_method,
                    bias=bias is not None,
                    skip_bias_add=False,
                    skip_weight_param_allocation=False,
                )
            self._adopt(linear, theirs, weight, bias)
        return self._vendor_modules[linear](x)[0]

    def _adopt(self, ours: torch.nn.Module, theirs: torch.nn.Module, weight: Tensor, bias: Tensor | None) -> None:
        theirs.weight = torch.nn.Parameter(weight.detach(), requires_grad=False)
        if bias is not None:
            theirs.bias = torch.nn.Parameter(bias.detach(), requires_grad=False)
        self._vendor_modules[ours] = theirs.eval()


def _imports(name: str) -> bool:
    try:
        importlib.import_module(name)
    except (ImportError, OSError, RuntimeError):  # a broken install fails as it loads its libraries
        return False
    return True
