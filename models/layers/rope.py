"""RoPE's cos/sin cache. Attention gets a row of it for each token, so a position need not be a slot of the KV cache."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaroll.models.architecture import Llama3Scaling, Rope, YarnScaling
from megaroll.ops.interface import CosSin

OTHER_FREQUENCIES = (
    "The model's RoPE frequencies are not those that its settings give; describe them in config_overrides."
)


@dataclass(frozen=True)
class RotaryEmbedding:
    """A layer's RoPE. Layers with equal ones share a table."""

    rope: Rope
    head_size: int

    def table(self, num_positions: int, device: torch.device) -> Tensor:
        """float32 [position, (cosines, sines), pair].

        Angles are rounded to float32, as in training. Powers, cosines and sines are taken in float64 and
        rounded once, which gives the same table on every processor.
        """
        rope = self.rope
        size = int(self.head_size * min(rope.percent, 1))
        exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
        frequencies = 1 / (float(rope.base) ** exponents.astype(np.float64)).astype(np.float32)
        amplitude = 1.0
        if isinstance(rope.scaling, Llama3Scaling):
            frequencies = _llama3(frequencies, rope.scaling)
        elif isinstance(rope.scaling, YarnScaling):
            frequencies = _yarn(frequencies, rope.scaling, rope.base, size)
            amplitude = rope.scaling.attention_factor
        positions = np.arange(num_positions, dtype=np.float32) * np.float32(1 / (rope.interpolation_factor or 1))
        angles = np.outer(positions, frequencies.astype(np.float32)).astype(np.float64)
        table = torch.from_numpy((np.stack([np.cos(angles), np.sin(angles)], axis=1) * amplitude).astype(np.float32))
        return (table.bfloat16().float() if rope.bfloat16 else table).to(device)

    def frequencies(self) -> Tensor:
        """float64. As in Megatron's `inv_freq`, positions are not interpolated."""
        plain = replace(self, rope=replace(self.rope, interpolation_factor=None))
        cosines, sines = plain.table(2, torch.device("cpu"))[1].double()
        return torch.atan2(sines, cosines)

    def matches(self, theirs: Any) -> bool:
        """Whether Megatron's module has these frequencies."""
        return torch.allclose(self.frequencies(), theirs.inv_freq.cpu().double(), rtol=1e-5, atol=0)

    def gather(self, table: Tensor, position_ids: Tensor) -> CosSin:
        """`position_ids` are [tokens], or [tokens, pairs] where pairs turn with different axes, as in mRoPE."""
        if position_ids.ndim == 2:
            return CosSin(table.gather(0, position_ids.long()[:, None].expand(-1, 2, -1)), self.rope.interleaved)
        return CosSin(table.index_select(0, position_ids), self.rope.interleaved)


class CosSinCache:
    """The tables of a stage's layers. They grow on demand: one for a million positions is large, and rarely used."""

    def __init__(self, ropes: Iterable[RotaryEmbedding], device: torch.device, first_size: int) -> None:
        self._ropes = list(dict.fromkeys(ropes))
        self._device = device
        self._first_size = first_size
        self._size = 0
        self.tables: dict[RotaryEmbedding, Tensor] = {}

    def reserve(self, last_position: int) -> bool:
        """Make the tables reach `last_position`. Returns whether that replaced them."""
        if last_position < self._size or not self._ropes:
            return False
        size = max(self._first_size, 1 << last_position.bit_length())
        self.tables = {rope: rope.table(size, self._device) for rope in self._ropes}
        self._size = size
        return True

    def gather(self, position_ids: Tensor) -> dict[RotaryEmbedding, CosSin]:
        return {rope: rope.gather(table, position_ids) for rope, table in self.tables.items()}


def _llama3(frequencies: np.ndarray, scaling: Llama3Scaling) -> np.ndarray:
    turns = scaling.original_max_positions * frequencies / (2 * math.pi)
    width = max(scaling.high_freq_factor - scaling.low_freq_factor, 1e-9)
    kept = np.clip((turns - scaling.low_freq_factor) / width, 0, 1)
    return _blend(frequencies, kept, scaling.factor)


def _yarn(frequencies: np.ndarray, scaling: YarnScaling, base: float, size: int) -> np.ndarray:
    def pair_with(turns: float) -> float:
        return size * math.log(scaling.original_max_positions / (turns * 2 * math.pi)) / (2 * math.log(base))

    low = pair_with(scaling.beta_fast)
    high = pair_with(scaling.beta_slow)
    if scaling.round_range:
        low = math.floor(low)
        high = math.ceil(high)
    low = max(low, 0)
    high = min(high, size - 1)
    kept = 1 - np.clip((np.arange(len(frequencies), dtype=np.float32) - low) / ((high - low) or 0.001), 0, 1)
    return _blend(frequencies, kept, scaling.factor)


def _blend(frequencies: np.ndarray, kept: np.ndarray, factor: float) -> np.ndarray:
    return (1 - kept) * frequencies / factor + kept * frequencies
