"""An executor that computes nothing, and finds the submodules of a layer that no executor would run."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module

from megaroll.base.errors import UnsupportedError
from megaroll.models import compat, foreign_code
from megaroll.models.layers.core_attention import CoreAttention
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.norm import Norm
from megaroll.models.layers.recurrent_core import RecurrentCore
from megaroll.ops.interface import Activation


class ModuleTracer:
    """An `Executor` whose values are all None."""

    def __init__(self, calls_modules: bool) -> None:
        # Unless it calls a module, an executor reads its weights and does what this class's `forward` would.
        self._calls_modules = calls_modules
        self._run_as: dict[Module, type[Module]] = {}
        self._never_called: set[Module] = set()  # every executor only reads their weights

    def check(self, module: Module, path: str) -> None:
        """Raise UnsupportedError unless the operations so far have covered every submodule of `module`."""
        for name, child in module.named_children():
            kind = self._run_as.get(child)
            if is_identity(child) and kind is None:
                continue
            if child in self._never_called:
                foreign_code.check_tree(child, f"{path}.{name}")
            if kind is None and any(each in self._run_as for each in child.modules()):
                self.check(child, f"{path}.{name}")
            elif kind is None or not (self._calls_modules or type(child).forward is kind.forward):
                raise unknown_submodule(f"{path}.{name}", child)

    def add(self, branch: None, residual: None) -> None:
        pass

    def add_norm(self, branch: None, residual: None, norm: Norm) -> tuple[None, None]:
        self._run_as[norm] = Norm
        return None, None

    def norm(self, x: None, norm: Norm) -> None:
        self._run_as[norm] = Norm

    def scale(self, x: None, factor: float) -> None:
        pass

    def column_linear(self, x: None, linear: ColumnLinear, activation: Activation | None = None) -> None:
        self._run_as[linear] = ColumnLinear

    def row_linear(self, x: None, linear: RowLinear) -> None:
        self._run_as[linear] = RowLinear

    def attention(self, qkv: None, core: CoreAttention, query_norm: Norm | None, key_norm: Norm | None) -> None:
        self._run_as[core] = CoreAttention
        self._run_as |= {norm: Norm for norm in (query_norm, key_norm) if norm is not None}

    def split_gates(self, qkv: None, core: CoreAttention) -> tuple[None, None]:
        return None, None

    def gate(self, x: None, gates: None) -> None:
        pass

    def recur(self, projected: None, core: RecurrentCore) -> None:
        self._run_as |= {holder: type(holder) for holder in core.weight_holders}

    def latent_attention(
        self, queries: None, keys: None, core: CoreAttention, norm: Norm | None, up: ColumnLinear
    ) -> None:
        self.attention(None, core, None, norm)
        self.column_linear(None, up)
        self._never_called.add(up)

    def experts(self, x: None, layer: Module) -> None:
        for part in (layer.router, layer.experts, layer.shared_experts, layer.fc1_latent_proj, layer.fc2_latent_proj):
            if isinstance(part, Module):
                self._run_as[part] = type(part)

    def call(self, function: Callable[[Tensor], Tensor], x: None, width: int) -> None:
        if isinstance(function, Module):
            self._run_as |= {module: type(module) for module in function.modules()}


def is_identity(module: object) -> bool:
    """Megatron fills the empty slots of a spec with these."""
    return isinstance(module, compat.IdentityOp | torch.nn.Identity)


def unknown_submodule(path: str, module: Module) -> UnsupportedError:
    return UnsupportedError(
        f"The model has a {type(module).__name__} at {path}, which megaroll's layer does not run; "
        "remove it, or its outputs would differ from the trainer's."
    )
