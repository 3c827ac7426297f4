"""What the gated delta net and Mamba-2 have in common, as the kernels take it, and its parts in plain torch.

Each head keeps a matrix S [key, value]. A token decays it, adds `key x update`, and reads it with its query:

    update = strength * (value - key @ (decay * S))    in a delta net
    update = strength * value                          in Mamba-2, whose B, C, x and dt these are
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megaroll.base.rounding import round_up
from megaroll.ops import memory

NO_STATE = -1  # in `reads`: go on from the token before. In `writes`: store nothing
ZERO_STATE = -2  # in `reads`: the token is its sequence's first
L2_EPSILON = 1e-6


class RecurrentShape(NamedTuple):
    """A token's projection is [queries, keys, values, gates, strengths, steps] in a delta net, and in Mamba-2
    [gates, values, keys, queries, steps]. The convolution runs over the queries, keys and values.
    """

    delta: bool
    groups: int  # the heads of a group share a query and a key
    heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def keys(self) -> int:
        return self.groups * self.key_size

    @property
    def values(self) -> int:
        return self.heads * self.value_size

    @property
    def channels(self) -> int:
        return 2 * self.keys + self.values

    @property
    def convolved_parts(self) -> tuple[int, ...]:
        return (self.keys, self.keys, self.values) if self.delta else (self.values, self.keys, self.keys)

    @property
    def projected_parts(self) -> tuple[int, ...]:
        if self.delta:
            return *self.convolved_parts, self.values, self.heads, self.heads
        return self.values, *self.convolved_parts, self.heads

    @property
    def width(self) -> int:
        return sum(self.projected_parts)

    @property
    def firsts(self) -> tuple[int, int, int]:
        """Where the queries, the keys and the values start among the convolved channels."""
        return (0, self.keys, 2 * self.keys) if self.delta else (self.values + self.keys, self.values, 0)

    @property
    def first_channel(self) -> int:
        return 0 if self.delta else self.values

    @property
    def first_gate(self) -> int:
        return self.channels if self.delta else 0

    @property
    def first_step(self) -> int:
        return self.width - self.heads

    @property
    def first_strength(self) -> int:
        return self.first_step - self.heads

    @property
    def norm_size(self) -> int:
        """A delta net normalizes each head and then gates it. Mamba-2 gates, and then normalizes each group."""
        return self.value_size if self.delta else self.values // self.groups

    @property
    def matrix_floats(self) -> int:
        """Of all heads. How they lie in memory is up to the kernels."""
        return self.heads * self.key_size * round_up(self.value_size, 16)

    @property
    def state_floats(self) -> int:
        """The matrices, and then the convolution's last inputs."""
        return self.matrix_floats + round_up((self.taps - 1) * self.channels, 16)


class RecurrentWeights(NamedTuple):
    conv_weight: Tensor  # [channels, 1, taps]
    conv_bias: Tensor | None
    log_rates: Tensor  # A_log: decay = exp(-exp(log_rate) * softplus(step + step_bias))
    step_bias: Tensor
    skips: Tensor | None  # Mamba-2's D, which adds a token's own value to its output
    norm_weight: Tensor  # that of a head in a delta net, and of all groups in Mamba-2


class Recurrence(NamedTuple):
    """All of a block that lies between its two projections."""

    shape: RecurrentShape
    weights: RecurrentWeights
    epsilon: float
    weight_offset: float  # of the norm


class StateMetadata(NamedTuple):
    """All are int32. A chunk of a sequence starts at each token that reads.

    No slot is written twice, or read by one chunk and written by another.
    """

    reads: Tensor  # [tokens]: the slot with the state before the token, NO_STATE or ZERO_STATE
    writes: Tensor  # [tokens]: the slot for the state after it, or NO_STATE
    starts: Tensor | None = None  # the tokens that read, where the host knows them: a GPU then launches less


class ScanInputs(NamedTuple):
    """Or their gradients. All are float32."""

    convolved: Tensor  # [tokens, channels]; in a delta net, with its queries and keys at their final lengths
    decays: Tensor  # [tokens, heads]
    strengths: Tensor


class StateSlots:
    """The float32 states of layers of one shape. A slot's layers lie together, and take no memory until it is used."""

    def __init__(self, layers: int, shape: RecurrentShape, slots: int) -> None:
        self.sizes = max(1, slots), layers, shape.state_floats
        self.stride = layers * shape.state_floats
        self.floats: Tensor | None = None
        self.allocate()

    def allocate(self) -> None:
        if self.floats is None:
            self.floats = memory.zeros(self.sizes[0] * self.stride, torch.float32).view(self.sizes)

    def release(self) -> None:
        self.floats = None


def scan_inputs(projected: Tensor, earlier: Tensor, recurrence: Recurrence) -> ScanInputs:
    """`earlier` [taps - 1, tokens] has the rows before each token, farthest first; `len(projected)` is none."""
    shape, weights = recurrence.shape, recurrence.weights
    projected = projected.float()
    x = projected.narrow(1, shape.first_channel, shape.channels)
    taps = weights.conv_weight[:, 0].float().T.contiguous()
    total = x * taps[-1] if weights.conv_bias is None else torch.addcmul(weights.conv_bias.float(), x, taps[-1])
    padded = F.pad(x, (0, 0, 0, 1))
    for rows, tap in zip(earlier, taps, strict=False):
        # On each device, the form whose backward pass adds in a fixed order.
        total = torch.addcmul(total, padded[rows] if x.is_cuda else padded.index_select(0, rows), tap)
    convolved = F.silu(total)
    steps = F.softplus(projected[:, shape.first_step :] + weights.step_bias.float())
    decays = torch.exp(-weights.log_rates.float().exp() * steps)
    if not shape.delta:
        return ScanInputs(convolved, decays, steps)
    both, values = convolved.split([2 * shape.keys, shape.values], 1)
    heads = both.unflatten(1, (2, shape.groups, -1))
    queries, keys = torch.rsqrt(heads.square().sum(-1, keepdim=True) + L2_EPSILON).unbind(1)
    heads = heads * torch.stack([queries * shape.key_size**-0.5, keys], 1)
    strengths = projected[:, shape.first_strength : shape.first_step].sigmoid()
    return ScanInputs(torch.cat([heads.flatten(1), values], 1), decays, strengths)


def gated_norm(scanned: Tensor, projected: Tensor, recurrence: Recurrence) -> Tensor:
    shape = recurrence.shape
    gates = F.silu(projected.narrow(1, shape.first_gate, shape.values).float())
    weight = (recurrence.weights.norm_weight.float() + recurrence.weight_offset).view(-1, shape.norm_size)
    parts = (scanned if shape.delta else scanned * gates).unflatten(1, (-1, shape.norm_size))
    normed = (F.rms_norm(parts, (shape.norm_size,), eps=recurrence.epsilon) * weight).flatten(1)
    return normed * gates if shape.delta else normed


def joined_grads(shape: RecurrentShape, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """That of `convolved`, from the heads' shares [tokens, heads, ..., key size] of the queries' and keys'."""
    queries, keys = (x.view(len(x), shape.groups, -1, shape.key_size).sum(2).flatten(1) for x in (queries, keys))
    return torch.cat([queries, keys, values] if shape.delta else [values, keys, queries], 1)
