"""The signatures that every back end implements, and the plain values that they take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from megaroll.ops.adapters import Bank, Groups
from megaroll.ops.recurrence import Recurrence, RecurrentShape, StateMetadata, StateSlots
from megaroll.ops.sampler_types import SamplerOutput


@dataclass(frozen=True)
class Activation:
    """`function(x)`, or when gated `function(min(gate, clamp)) * (clip(up, clamp) + linear_offset)`."""

    function: str = "identity"
    gated: bool = False
    clamp: float | None = None
    linear_offset: float = 0.0


class Norm(NamedTuple):
    """RMSNorm, or LayerNorm when `centered`. The scale is `weight + weight_offset`, or 1 with no weight."""

    weight: Tensor | None
    bias: Tensor | None
    epsilon: float
    centered: bool = False
    weight_offset: float = 0.0


class CosSin(NamedTuple):
    """RoPE's rotation of each token. A head's channels past the pairs stay as they are."""

    rows: Tensor  # float32 [tokens, (cosines, sines), pairs]
    interleaved: bool = False


class AttentionMetadata(NamedTuple):
    """Where a step's tokens lie in the paged KV cache. All are int32; tokens of one sequence are adjacent."""

    positions: Tensor  # [tokens]: the index in the sequence, which gives the slot and the causal mask, but not RoPE
    table_starts: Tensor  # [tokens]: where the block table of the token's sequence starts in `tables`
    tables: Tensor  # all block tables, end to end


class Softmax(NamedTuple):
    """How attention weighs the positions up to a token's own."""

    scale: float
    window: int | None = None  # positions seen, the token's own included
    sinks: Tensor | None = None  # [heads]: a score that joins the softmax and has no value
    # The length of every sequence, if tokens also see the positions after their own. Never with a window.
    length: int | Tensor | None = None  # where lengths differ, int32 [tokens]: that of each token's sequence
    softcap: float = 0.0  # unless it is 0, a scaled score becomes `softcap * tanh(score / softcap)`; sinks do not


class Operands(NamedTuple):
    """What a matrix and its inputs are rounded to before they are multiplied. Sums across groups stay float32."""

    precision: str | None = None  # "bfloat16" or "int8"; None rounds nothing
    leaves: int = 1  # that its products will have: no pair or group of inputs straddles two


UNROUNDED = Operands()


class HeadRows(NamedTuple):
    """Some rows of each head of a weight [heads * rows, inputs]: a matrix for each head, or its transpose."""

    heads: int
    rows: range
    transposed: bool = False
    passed: int = 0  # channels of a head that follow the matrix's inputs, and then follow its outputs unchanged

    def of(self, weight: Tensor) -> Tensor:
        """A view [heads, outputs, inputs]."""
        matrices = weight.unflatten(0, (self.heads, -1))[:, self.rows.start : self.rows.stop]
        return matrices.mT if self.transposed else matrices


class Matrix(Protocol):
    """A weight [outputs, inputs] in the form that its back end multiplies fastest."""

    def write(self, first_row: int, rows: Tensor) -> None: ...

    def unpack(self) -> Tensor: ...


class KVCache(Protocol):
    """The keys and values of layers of one shape, in blocks. Memory is committed as blocks are first written."""

    def release(self) -> None:
        """Give back the memory."""

    def allocate(self) -> None:
        """Take new memory after `release`; otherwise do nothing."""

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy each (source, destination) block in all layers."""


class Kernels(Protocol):
    """A row's result depends on that row alone: never on the batch, the threads or the vector width."""

    ADAPTER_TILE: int  # outputs that a `Bank` keeps together

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        """The precision of activations, and by default of the KV cache."""

    def empty_matrix(
        self, outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False, operands: Operands = UNROUNDED
    ) -> Matrix:
        """A matrix of zeros. `gated` says that its first half are gate rows, and its second their up rows."""

    def wrap_matrix(self, weight: Tensor, gated: bool = False) -> Matrix | None:
        """A matrix that reads `weight` in place, or None if this back end needs a packed copy."""

    def kv_cache(
        self,
        layers: int,
        groups: int,
        head_size: int,
        blocks: int,
        block_size: int,
        dtype: torch.dtype,
        latent_size: int = 0,
    ) -> KVCache:
        """With a `latent_size` it holds only keys: so many of their channels are the value, and RoPE turns the rest."""

    def kv_bytes_per_token(
        self, layers: int, groups: int, head_size: int, dtype: torch.dtype, latent_size: int = 0
    ) -> int: ...

    def embed(self, table: Any, ids: Tensor, first_id: int = 0) -> Tensor:
        """Rows `ids - first_id` of a matrix; zeros where that is out of range."""

    def linear(self, x: Tensor, matrix: Any, bias: Tensor | None = None, leaves: int = 1, wide: bool = False) -> Tensor:
        """`x @ W.T + bias`, summed over `leaves` (1, 2, 4 or 8) equal runs of inputs that meet in a balanced tree.

        The result is rounded to the precision of `x`, unless `wide` keeps it in float32.
        """

    def head_linear(self, x: Tensor, matrix: Any, part: HeadRows) -> Tensor:
        """Each head of `x` [tokens, heads, size] times its own matrix."""

    def shrink(self, x: Tensor, bank: Bank, groups: Groups, leaves: int = 1) -> Tensor:
        """Each row of `x` times its adapter's first factor, summed as in `linear`: float32 [rows, bank.width]."""

    def expand(self, x: Tensor, bank: Bank, groups: Groups, out: Tensor) -> None:
        """Add each row of `x`, from `shrink`, times its adapter's second factor to the adapted parts of `out`."""

    def normalize(self, x: Tensor, norm: Norm) -> Tensor: ...

    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        cos_sin: CosSin | None,
        cache: Any,
        layer: int,
        metadata: AttentionMetadata,
        softmax: Softmax,
    ) -> Tensor:
        """Rotate, write keys and values [tokens, groups, size] to the cache, and attend over it.

        `queries` are [tokens, heads, size], and so is the result. A latent cache ignores `values`, and the result
        has the latent's size.
        """

    def state_slots(self, layers: int, shape: RecurrentShape, slots: int) -> StateSlots: ...

    def scan(
        self, projected: Tensor, recurrence: Recurrence, slots: Any, layer: int, metadata: StateMetadata
    ) -> Tensor:
        """Convolve `projected` [tokens, width], and run the recurrence. The result is float32 [tokens, values]."""

    def gated_norm(self, scanned: Tensor, projected: Tensor, recurrence: Recurrence) -> Tensor:
        """What follows `scan`, in the precision of `projected`."""

    def sample(
        self,
        logits: Tensor,
        metadata: np.ndarray,
        vocab_size: int,
        softmax_size: int,
        edited: Tensor | None = None,
        masks: np.ndarray | None = None,
    ) -> SamplerOutput:
        """Sample a token for each row of `metadata` (see `SAMPLING_METADATA`), from the first `vocab_size` columns.

        The first `softmax_size` count in reported log-probabilities. `edited` is [rows, vocab_size].
        `masks` is uint32 [rows, words] on the host, with token t at bit `t % 32` of word `t // 32`.
        """
