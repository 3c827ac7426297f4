"""Slices of lazy tensors against torch's own indexing."""

import random

import pytest
import torch

from megaroll.checkpoints import lazy
from megaroll.checkpoints.pickles import load_archive


def some_range(rng, size):
    return slice(*sorted(rng.choices(range(size + 1), k=2)))


@pytest.mark.parametrize(("buffer", "skip"), [(4 << 20, 1024), (64, 8)])
def test_any_slice_of_any_view(buffer, skip, tmp_path, monkeypatch):
    monkeypatch.setattr(lazy, "_BUFFER_BYTES", buffer)
    monkeypatch.setattr(lazy, "_SKIP_BYTES", skip)
    rng, base = random.Random(0), torch.arange(4 * 12 * 18.0).view(4, 12, 18)
    stored = [base[1], base[2].T, base[:, 3], base[3, ::2, 1::3], base[0, :1], base[0].bfloat16()]
    torch.save(stored, tmp_path / "tensors.pt")
    for _ in range(300):
        expected, tensor = rng.choice(list(zip(stored, load_archive(tmp_path / "tensors.pt"), strict=True)))
        for step in rng.choices(["transpose", "rows", 0, 1], k=3):
            if step == "transpose":
                expected, tensor = expected.T, tensor.transposed()
            elif step == "rows":
                first = rng.randrange(len(expected))
                expected, tensor = expected[first:], tensor.rows(first, len(expected) - first)
            else:
                parts = [tensor, lazy.in_memory(-expected), tensor]
                expected, tensor = torch.cat([expected, -expected, expected], step), lazy.concatenate(parts, step)
        rows, columns = (some_range(rng, size) for size in expected.shape)
        assert torch.equal(tensor.read(rows, columns), expected[rows, columns])


def test_alternating_rows():
    rng, whole = random.Random(0), torch.arange(60.0).view(12, 5)
    parts = lazy.in_memory(whole).deinterleave(3)
    for _ in range(50):
        rows, columns = some_range(rng, 12), some_range(rng, 5)
        assert torch.equal(lazy.interleave(parts).read(rows, columns), whole[rows, columns])
        assert torch.equal(parts[1].read(rows, columns), whole[1::3][rows, columns])
