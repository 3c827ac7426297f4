"""A mixer with settings of its own that the source knows nothing of. It takes one line in `BLOCKS`."""

from dataclasses import dataclass, replace
from typing import ClassVar

import torch.nn.functional as F

from megaroll.base import checks
from megaroll.models.architecture import MixerSettings
from megaroll.models.layers.attention import Attention
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.norm import Norm


@dataclass(frozen=True, kw_only=True)
class Bottleneck(MixerSettings):
    block: str = "bottleneck"
    bottleneck_rank: int  # an argument
    bottleneck_gain: float  # a config field that no argument sets
    bottleneck_epsilon: float = 1e-3  # and one that Megatron's module has in its code

    switch = "bottleneck"
    defaults: ClassVar = {"bottleneck": False, "bottleneck_rank": 16, "bottleneck_gain": 1.0}
    refused = "add_bias_linear"
    harmless = "bottleneck_fusion"

    @classmethod
    def read(cls, model, config):
        return replace(model, mixer=cls(**{name: config[name] for name in ("bottleneck_rank", "bottleneck_gain")}))

    def to_args(self, model):
        return {"bottleneck_rank": self.bottleneck_rank}, {"bottleneck_gain": self.bottleneck_gain}

    def copied(self, theirs, model, config):
        yield "gain", theirs.gain, self.bottleneck_gain


class BottleneckAttention(Attention):
    """Attention's output is normalized, passes through a narrow layer, and is scaled."""

    settings = Bottleneck
    tp_axes: ClassVar = {"linear_down.weight": 0, "linear_up.weight": 1}
    fused_norms: ClassVar = Attention.fused_norms | {
        "self_attention.linear_down.layer_norm_": "self_attention.down_layernorm."
    }

    @classmethod
    def check(cls, architecture):
        checks.positive("bottleneck_gain", architecture.mixer.bottleneck_gain)

    @classmethod
    def tensor_shapes(cls, architecture):
        size, rank = architecture.hidden_size, architecture.mixer.bottleneck_rank
        own = {"down_layernorm.weight": (size,), "linear_down.weight": (rank, size), "linear_up.weight": (size, rank)}
        return super().tensor_shapes(architecture) | own

    def __init__(self, config, *, architecture, **more):
        super().__init__(config, architecture=architecture, **more)
        size, own = config.hidden_size, architecture.mixer
        shared = {"config": config, "init_method": config.init_method, "bias": False, "tp_group": self.tp_group}
        self.gain = own.bottleneck_gain
        self.down_layernorm = Norm(config, size, own.bottleneck_epsilon)
        self.linear_down = ColumnLinear(size, own.bottleneck_rank, **shared)
        self.linear_up = RowLinear(own.bottleneck_rank, size, input_is_parallel=True, skip_bias_add=True, **shared)

    def emit(self, ex, x):
        narrow = ex.column_linear(ex.norm(super().emit(ex, x), self.down_layernorm), self.linear_down)
        return ex.scale(ex.row_linear(narrow, self.linear_up), self.gain)

    def forward(self, *args, **kwargs):
        """The trainer's: Megatron's attention, and then plain torch."""
        out, _ = super().forward(*args, **kwargs)
        out = F.rms_norm(out, out.shape[-1:], self.down_layernorm.weight, self.down_layernorm.eps)
        return self.gain * out @ self.linear_down.weight.T @ self.linear_up.weight.T, None
