"""The dense MLP block."""

import copy
from typing import Any, ClassVar

from megaroll.models import compat
from megaroll.models.architecture import Architecture
from megaroll.models.executors.protocol import Executor, Value
from megaroll.models.layers.activation import Function
from megaroll.models.layers.block import Block, Shapes, linear_shapes, under
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.ops.interface import Activation

LINEARS = compat.MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear)


class MLP(compat.MLP, Block):
    """A gated `linear_fc1` holds all gate rows, then all up rows. Each rank has its share of both."""

    tp_axes: ClassVar = {"linear_fc1.weight": 0, "linear_fc1.bias": 0, "linear_fc2.weight": 1}

    @classmethod
    def tensor_shapes(cls, architecture: Architecture) -> Shapes:
        return mlp_shapes(architecture, architecture.ffn_hidden_size)

    @classmethod
    def sharded_sizes(cls, architecture: Architecture, tp: int) -> dict[str, int]:
        return {"MLP channels": architecture.ffn_hidden_size}

    def __init__(
        self,
        config: compat.TransformerConfig,
        *,
        architecture: Architecture,
        pg_collection: compat.ProcessGroupCollection,
        **_: Any,
    ) -> None:
        config = with_our_activation(config, architecture)
        super().__init__(config, LINEARS, ffn_hidden_size=config.ffn_hidden_size, tp_group=pg_collection.tp)

    def emit(self, ex: Executor[Value], x: Value) -> Value:
        activated = ex.column_linear(x, self.linear_fc1, activation_of(self))
        return ex.row_linear(activated, self.linear_fc2)


def mlp_shapes(architecture: Architecture, width: int) -> Shapes:
    hidden_size = architecture.hidden_size
    bias = architecture.add_bias_linear
    first = linear_shapes(width * (2 if architecture.gated_linear_unit else 1), hidden_size, bias)
    return under("linear_fc1", first) | under("linear_fc2", linear_shapes(hidden_size, width, bias))


def with_our_activation(config: compat.TransformerConfig, architecture: Architecture) -> compat.TransformerConfig:
    """A copy of `config` under which Megatron's MLPs call our activation, and fuse nothing themselves."""
    config = copy.copy(config)
    config.activation_func = Function(architecture.activation)
    config.bias_activation_fusion = config.use_te_activation_func = config.moe_shared_expert_overlap = False
    return config


def activation_of(mlp: compat.MLP) -> Activation:
    """All that Megatron's MLP does between its two products."""
    config = mlp.config
    return Activation(
        config.activation_func.name, mlp.linear_fc1.gated, config.activation_func_clamp_value, config.glu_linear_offset
    )
