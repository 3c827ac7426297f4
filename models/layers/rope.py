"""RoPE's cosines and sines."""

import math

import numpy as np
import torch

from megaroll.models.architecture import Llama3Scaling, Rope, YarnScaling
from megaroll.ops.interface import CosSin


def rotations(rope: Rope, head_size: int, positions: int, device: torch.device) -> CosSin:
    """The table for the first `positions`.

    Angles are rounded to float32, as in training. Powers, cosines and sines are taken in float64 and
    rounded once, which gives the same table on every processor.
    """
    size = int(head_size * min(rope.percent, 1))
    exponents = np.arange(0, size, 2, dtype=np.float32) / np.float32(size)
    frequencies = 1 / (float(rope.base) ** exponents.astype(np.float64)).astype(np.float32)
    amplitude = 1.0
    if isinstance(rope.scaling, Llama3Scaling):
        frequencies = _llama3(frequencies, rope.scaling)
    elif isinstance(rope.scaling, YarnScaling):
        frequencies, amplitude = _yarn(frequencies, rope.scaling, rope.base, size), rope.scaling.attention_factor
    places = np.arange(positions, dtype=np.float32) * np.float32(1 / (rope.interpolation_factor or 1))
    angles = np.outer(places, frequencies.astype(np.float32)).astype(np.float64)
    table = (np.stack([np.cos(angles), np.sin(angles)], axis=1) * amplitude).astype(np.float32)
    rounded = torch.from_numpy(table).bfloat16().float() if rope.bfloat16 else torch.from_numpy(table)
    return CosSin(rounded.to(device), rope.interleaved)


def _llama3(frequencies: np.ndarray, scaling: Llama3Scaling) -> np.ndarray:
    turns = scaling.original_max_positions * frequencies / (2 * math.pi)
    width = max(scaling.high_freq_factor - scaling.low_freq_factor, 1e-9)
    kept = np.clip((turns - scaling.low_freq_factor) / width, 0, 1)
    return _blend(frequencies, kept, scaling.factor)


def _yarn(frequencies: np.ndarray, scaling: YarnScaling, base: float, size: int) -> np.ndarray:
    def pair_with(turns: float) -> float:
        return size * math.log(scaling.original_max_positions / (turns * 2 * math.pi)) / (2 * math.log(base))

    low, high = pair_with(scaling.beta_fast), pair_with(scaling.beta_slow)
    if scaling.round_range:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, size - 1)
    kept = 1 - np.clip((np.arange(len(frequencies), dtype=np.float32) - low) / ((high - low) or 0.001), 0, 1)
    return _blend(frequencies, kept, scaling.factor)


def _blend(frequencies: np.ndarray, kept: np.ndarray, factor: float) -> np.ndarray:
    return (1 - kept) * frequencies / factor + kept * frequencies
