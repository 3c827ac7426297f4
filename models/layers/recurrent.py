"""The recurrent blocks: the gated delta net and Mamba-2.

Megatron's own modules cannot be built without CUDA packages, so these have their names, shapes and sharding.
"""

import contextlib
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.models import compat
from megaroll.models.architecture import Architecture
from megaroll.models.executors.autograd import AutogradExecutor
from megaroll.models.executors.protocol import Executor, Value
from megaroll.models.layers.block import Block, Shapes
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.parallel import collectives
from megaroll.models.state import Recurrent
from megaroll.models.training.sequences import WholeSequences
from megaroll.ops.recurrence import Recurrence, RecurrentShape, RecurrentWeights


class Weights(Module):
    """Stands for Megatron's convolution or gated norm, whose arithmetic is in the recurrence's kernels."""

    tp_parts: tuple[int, ...] | None = None
    keeps_precision = False
    eps: float

    def __init__(self, weight: Parameter, bias: Parameter | None = None) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias


class RecurrentMixer(Module, Block):
    """`in_proj` and `conv1d` are made of parts (see `RecurrentShape`), and each rank has its share of every part."""

    keeps_precision = True
    tp_axes: ClassVar = {
        f"self_attention.{name}": int(name == "out_proj.weight")
        for name in ("in_proj.weight", "conv1d.weight", "conv1d.bias", "A_log", "dt_bias", "out_proj.weight")
    }
    fused_norms: ClassVar = {"self_attention.in_proj.layer_norm_": "input_layernorm."}
    extra_modules = ("act", "split_conv1d_scan")  # SiLU, and Mamba's kernel
    field: ClassVar[str]  # of the Architecture, with its sizes
    # What Megatron's distributed checkpoints call the parts.
    projected_names: ClassVar[tuple[str, ...]]
    convolved_names: ClassVar[tuple[str, ...]]

    @classmethod
    def shape(cls, architecture: Architecture) -> RecurrentShape:
        """Unsharded."""
        raise NotImplementedError

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        name = cls.field
        if getattr(architecture, name) is None:
            raise CheckpointError(f"The model has {name} layers, but not their sizes; correct its settings.")
        shape = cls.shape(architecture)
        for size in ("groups", "heads", "key_size", "value_size", "taps"):
            checks.integer(f"{size} of the {name} layers", getattr(shape, size), 1, 64 if size == "taps" else 4096)
        if shape.heads % shape.groups:
            raise CheckpointError(f"{shape.groups} groups do not divide {shape.heads} {name} heads; correct them.")
        if shape.delta and (architecture.activation, architecture.normalization) != ("silu", "RMSNorm"):
            raise UnsupportedError("A gated delta net is supported only with SiLU as the activation, and RMSNorm.")

    @classmethod
    def tensor_shapes(cls, architecture: Architecture) -> Shapes:
        shape = cls.shape(architecture)
        return {
            "in_proj.weight": (shape.width, architecture.hidden_size),
            "conv1d.weight": (shape.channels, 1, shape.taps),
            "A_log": (shape.heads,),
            "dt_bias": (shape.heads,),
            "out_proj.weight": (architecture.hidden_size, shape.values),
        }

    @classmethod
    def stored_parts(cls, architecture: Architecture) -> dict[str, dict[str, int]]:
        return cls._parts(cls.shape(architecture))

    @classmethod
    def _parts(cls, shape: RecurrentShape) -> dict[str, dict[str, int]]:
        convolved = dict(zip(cls.convolved_names, shape.convolved_parts, strict=True))
        projected = dict(zip(cls.projected_names, shape.projected_parts, strict=True))
        return {"in_proj.weight": projected, "conv1d.weight": convolved, "conv1d.bias": convolved}

    def __init__(
        self,
        config: compat.TransformerConfig,
        *,
        architecture: Architecture,
        pg_collection: compat.ProcessGroupCollection,
        **_: Any,
    ) -> None:
        super().__init__()
        self.config = config
        self.tp_group = pg_collection.tp
        tp = collectives.size_of(self.tp_group)
        whole = self.shape(architecture)
        shape = whole._replace(groups=whole.groups // tp, heads=whole.heads // tp)
        self._state = Recurrent(shape)
        shared = {"config": config, "bias": False, "tp_group": self.tp_group}
        self.in_proj = ColumnLinear(config.hidden_size, whole.width, init_method=config.init_method, **shared)
        self.in_proj.tp_parts = shape.projected_parts
        self.conv1d = Weights(self._sharded(shape.channels, 1, shape.taps))
        self.conv1d.tp_parts = shape.convolved_parts
        self.A_log = self._sharded(shape.heads)
        self.dt_bias = self._sharded(shape.heads, value=1)
        self.out_proj = RowLinear(
            whole.values,
            config.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            skip_bias_add=True,
            **shared,
        )
        if config.perform_initialization:
            self._initialize()

    @property
    def state(self) -> Recurrent:
        return self._state

    @property
    def recurrence(self) -> Recurrence:
        raise NotImplementedError

    @property
    def weight_holders(self) -> tuple[Module, ...]:
        return tuple(child for child in self.children() if isinstance(child, Weights))

    def emit(self, ex: Executor[Value], x: Value) -> Value:
        return ex.row_linear(ex.recur(ex.column_linear(x, self.in_proj), self), self.out_proj)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *,
        inference_context: Any = None,
        packed_seq_params: Any = None,
        **_: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """For Megatron's own layer, on [length, batch, hidden size]."""
        if inference_context is not None:
            raise UnsupportedError("Megatron's engines cannot run these recurrent layers; use megaroll.attach.")
        projected = self.in_proj(hidden_states)[0]
        length, batch_size, _width = projected.shape
        sequences = WholeSequences.of_megatron(length, batch_size, attention_mask, packed_seq_params, projected.device)
        return self.out_proj(AutogradExecutor(sequences).recur(projected, self))

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        groups = {"tp_group": self.tp_group, "dp_cp_group": (metadata or {}).get("dp_cp_group")}
        axes = {name.removeprefix("self_attention."): axis for name, axis in self.tp_axes.items()}
        state = self.state_dict(keep_vars=True)
        sharded = compat.make_sharded_tensors_for_checkpoint(state, prefix, axes, sharded_offsets, **groups)
        for name, parts in self._parts(self.state.shape).items():
            if name in state:
                sharded[prefix + name] = compat.split_sharded_tensor(sharded[prefix + name], parts)
        return sharded

    def _sharded(self, *shape: int, value: float = 0) -> Parameter:
        parameter = Parameter(
            torch.full(shape, value, dtype=self.config.params_dtype, device=self.in_proj.weight.device)
        )
        vars(parameter).update(tensor_model_parallel=True, partition_dim=0, partition_stride=1)
        return parameter

    @torch.no_grad()
    def _initialize(self) -> None:
        """As Megatron's gated delta net does."""
        bound = self.state.shape.taps**-0.5
        with compat.get_cuda_rng_tracker().fork() if self.A_log.is_cuda else contextlib.nullcontext():
            self.conv1d.weight.uniform_(-bound, bound)
            self.A_log.uniform_(1, 16).log_()


class DeltaNetMixer(RecurrentMixer):
    """Megatron's GatedDeltaNet."""

    field = "delta_net"
    lora_targets = ("in_proj", "out_proj")
    projected_names = ("query", "key", "value", "z", "beta", "alpha")
    convolved_names = ("query", "key", "value")

    @classmethod
    def shape(cls, architecture: Architecture) -> RecurrentShape:
        sizes = architecture.delta_net
        assert sizes is not None
        heads = sizes.num_key_heads, sizes.num_value_heads
        return RecurrentShape(True, *heads, sizes.key_head_dim, sizes.value_head_dim, sizes.conv_kernel_dim)

    @classmethod
    def tensor_shapes(cls, architecture: Architecture) -> Shapes:
        return super().tensor_shapes(architecture) | {"out_norm.weight": (cls.shape(architecture).value_size,)}

    @classmethod
    def sharded_sizes(cls, architecture: Architecture, tp: int) -> dict[str, int]:
        return {"delta net key heads": cls.shape(architecture).groups}

    def __init__(self, config: compat.TransformerConfig, **more: Any) -> None:
        super().__init__(config, **more)
        self._weight_offset = float(config.layernorm_zero_centered_gamma)
        ones = self.A_log.detach().new_ones(self.state.shape.value_size)
        self.out_norm = Weights(Parameter(ones - self._weight_offset))
        self.out_norm.eps = config.layernorm_epsilon
        self.out_norm.keeps_precision = True  # transformers stores 1 + weight, which 16 bits do not hold both ways

    @property
    def recurrence(self) -> Recurrence:
        weights = RecurrentWeights(self.conv1d.weight, None, self.A_log, self.dt_bias, None, self.out_norm.weight)
        return Recurrence(self.state.shape, weights, self.out_norm.eps, self._weight_offset)


class MambaMixer(RecurrentMixer):
    """A HybridModel has it at `mixer`, where our layers have `self_attention`."""

    tp_axes: ClassVar = RecurrentMixer.tp_axes | {"self_attention.D": 0, "self_attention.norm.weight": 0}
    field = "mamba"
    lora_targets = ("in_proj",)  # PEFT would refuse an adapter of `out_proj`
    projected_names = ("z", "x", "B", "C", "dt")
    convolved_names = ("x", "B", "C")
    saved_as = "mixer."

    @classmethod
    def shape(cls, architecture: Architecture) -> RecurrentShape:
        sizes = architecture.mamba
        assert sizes is not None
        heads = sizes.num_groups, sizes.num_heads
        return RecurrentShape(False, *heads, sizes.state_dim, sizes.head_dim, sizes.conv_kernel_dim)

    @classmethod
    def tensor_shapes(cls, architecture: Architecture) -> Shapes:
        shape = cls.shape(architecture)
        own: Shapes = {"conv1d.bias": (shape.channels,), "D": (shape.heads,), "norm.weight": (shape.values,)}
        return super().tensor_shapes(architecture) | own

    @classmethod
    def sharded_sizes(cls, architecture: Architecture, tp: int) -> dict[str, int]:
        return {"Mamba groups": cls.shape(architecture).groups}

    def __init__(self, config: compat.TransformerConfig, *, architecture: Architecture, **more: Any) -> None:
        super().__init__(config, architecture=architecture, **more)
        assert architecture.mamba is not None
        shape = self.state.shape
        self.conv1d.bias = self._sharded(shape.channels)
        self.D = self._sharded(shape.heads, value=1)
        self.norm = Weights(self._sharded(shape.values, value=1))
        self.norm.eps = architecture.mamba.norm_epsilon

    @property
    def recurrence(self) -> Recurrence:
        conv = self.conv1d
        weights = RecurrentWeights(conv.weight, conv.bias, self.A_log, self.dt_bias, self.D, self.norm.weight)
        return Recurrence(self.state.shape, weights, self.norm.eps, 0.0)
