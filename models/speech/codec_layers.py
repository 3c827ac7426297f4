"""The codec's causal layers. Each maps float32 [channels, time], and keeps what it needs of the past in `state`.

A signal may so be fed in pieces of any length, and nothing is computed twice.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from megaroll.models.architecture import Rope
from megaroll.models.layers import rope

State = dict[object, Any]  # by layer; empty at a signal's start

_HEAD_SIZE = 64
_ROPE = Rope(base=10000.0, interleaved=True, bfloat16=True)
_WEIGHT_NORMS = (("parametrizations.weight.original0", "parametrizations.weight.original1"), ("weight_g", "weight_v"))


class Layer(Protocol):
    def __call__(self, x: Tensor, state: State, /) -> Tensor: ...


class Weights:
    """The tensors under a prefix. Each is read once, and leaves `unread`."""

    def __init__(self, unread: dict[str, Callable[[], Tensor]], device: torch.device, prefix: str = "") -> None:
        self._unread = unread
        self._device = device
        self._prefix = prefix

    def under(self, name: object) -> "Weights":
        return Weights(self._unread, self._device, f"{self._prefix}{name}.")

    def numbered(self, name: str) -> list["Weights"]:
        """Those under `name.0`, `name.1` and so on. There is at least one."""
        count = 1
        while self._has(f"{name}.{count}."):
            count += 1
        return [self.under(f"{name}.{number}") for number in range(count)]

    def take(self, name: str) -> Tensor:
        return self._unread.pop(self._prefix + name)().to(self._device, torch.float32)

    def weight(self) -> Tensor:
        """With its weight norm, if any, folded in."""
        for magnitude, direction in _WEIGHT_NORMS:
            if self._prefix + direction in self._unread:
                weight = self.take(direction)
                return weight * (self.take(magnitude) / torch.linalg.vector_norm(weight, dim=(1, 2), keepdim=True))
        return self.take("weight")

    def _has(self, start: str) -> bool:
        return any(name.startswith(self._prefix + start) for name in self._unread)


class Chain:
    def __init__(self, *layers: Layer) -> None:
        self._layers = layers

    def __call__(self, x: Tensor, state: State) -> Tensor:
        for layer in self._layers:
            x = layer(x, state)
        return x


class Residual(Chain):
    def __call__(self, x: Tensor, state: State) -> Tensor:
        return super().__call__(x, state).add_(x)


class Convolution:
    """The input's length must be a multiple of `stride`."""

    def __init__(self, weights: Weights, stride: int = 1, dilation: int = 1) -> None:
        self._weight = weights.weight()
        self._bias = weights.take("bias")
        self._stride = stride
        self._dilation = dilation

    def __call__(self, x: Tensor, state: State) -> Tensor:
        _, inputs, taps = self._weight.shape
        if reach := (taps - 1) * self._dilation + 1 - self._stride:
            x = torch.cat([state[self] if self in state else x.new_zeros(len(x), reach), x], dim=1)
            state[self] = x[:, -reach:].clone()
        return F.conv1d(x, self._weight, self._bias, self._stride, 0, self._dilation, groups=len(x) // inputs)


class TransposedConvolution(Convolution):
    """As a plain one with a channel for each of the `stride` samples that an input gives, so with the same state."""

    def __init__(self, weights: Weights, stride: int) -> None:
        super().__init__(weights)
        by_tap = self._weight.unflatten(2, (-1, stride)).flip(2)  # [inputs, outputs, taps from the oldest, samples]
        self._weight = by_tap.permute(1, 3, 0, 2).flatten(0, 1).contiguous()
        self._bias = self._bias.repeat_interleave(stride)
        self._samples = stride

    def __call__(self, x: Tensor, state: State) -> Tensor:
        return super().__call__(x, state).unflatten(0, (-1, self._samples)).transpose(1, 2).flatten(1)


class Snake:
    def __init__(self, weights: Weights) -> None:
        self._alpha = weights.take("alpha").view(-1, 1)
        self._inverse = 1 / (self._alpha + 1e-9)

    def __call__(self, x: Tensor, state: State) -> Tensor:
        wave = (x * self._alpha).sin_().square_()
        return torch.addcmul(x, wave, self._inverse, out=wave)


class ConvNeXt:
    def __init__(self, weights: Weights) -> None:
        self._depthwise = Convolution(weights.under("dwconv.conv"))
        self._gamma = weights.take("gamma")
        self._norm, self._up, self._down = (
            (weights.take(f"{name}.weight"), weights.take(f"{name}.bias")) for name in ("norm", "pwconv1", "pwconv2")
        )

    def __call__(self, x: Tensor, state: State) -> Tensor:
        normed = F.layer_norm(self._depthwise(x, state).T, (len(x),), *self._norm, eps=1e-6)
        return x + (F.linear(F.gelu(F.linear(normed, *self._up)), *self._down) * self._gamma).T


class Transformer:
    """A position sees `window` positions, its own included."""

    def __init__(self, weights: Weights, window: int) -> None:
        self._layers = [_TransformerLayer(layer, window) for layer in weights.numbered("layers")]
        self._norm = weights.take("norm.weight")
        self._window = window

    def __call__(self, x: Tensor, state: State) -> Tensor:
        start = state.get(self, 0)
        end = state[self] = start + x.shape[1]
        turns = _turns(1 << max(12, end.bit_length()), x.device)[start:end]
        keys = torch.arange(max(0, start - self._window + 1), end, device=x.device)
        distances = torch.arange(start, end, device=x.device)[:, None] - keys
        visible = (distances >= 0) & (distances < self._window)
        x = x.T
        for layer in self._layers:
            x = layer(x, turns, visible, state)
        return _normalize(x, self._norm).T


class _TransformerLayer:
    def __init__(self, weights: Weights, window: int) -> None:
        names = ("attention_norm", "attention.wqkv", "attention.wo", "ffn_norm", *(f"feed_forward.w{n}" for n in "123"))
        self._weights: Mapping[str, Tensor] = {name: weights.take(f"{name}.weight") for name in names}
        self._gammas = weights.take("attention_layer_scale.gamma"), weights.take("ffn_layer_scale.gamma")
        self._window = window

    def __call__(self, x: Tensor, turns: Tensor, visible: Tensor, state: State) -> Tensor:
        """On [time, channels]."""
        weights = self._weights
        attended = self._attend(_normalize(x, weights["attention_norm"]), turns, visible, state)
        x = x + self._gammas[0] * F.linear(attended, weights["attention.wo"])
        normed = _normalize(x, weights["ffn_norm"])
        gated = F.silu(F.linear(normed, weights["feed_forward.w1"])) * F.linear(normed, weights["feed_forward.w3"])
        return x + self._gammas[1] * F.linear(gated, weights["feed_forward.w2"])

    def _attend(self, x: Tensor, turns: Tensor, visible: Tensor, state: State) -> Tensor:
        heads = F.linear(x, self._weights["attention.wqkv"]).view(len(x), 3, -1, _HEAD_SIZE).permute(1, 2, 0, 3)
        queries, keys = torch.view_as_real(torch.view_as_complex(heads[:2].unflatten(3, (-1, 2))) * turns).flatten(3)
        seen = torch.stack([keys, heads[2]])  # [2, head, time, size]
        if self in state:
            seen = torch.cat([state[self], seen], dim=2)
        state[self] = seen[:, :, 1 - self._window :]
        return F.scaled_dot_product_attention(queries, seen[0], seen[1], visible).transpose(0, 1).flatten(1)


def _normalize(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-5)


@functools.lru_cache(4)
def _turns(positions: int, device: torch.device) -> Tensor:
    """RoPE as complex factors [position, pair]."""
    return torch.complex(*rope.RotaryEmbedding(_ROPE, _HEAD_SIZE).table(positions, device).unbind(1))
