"""The C++ kernels of the gated delta net and Mamba-2."""

import numpy as np
import psutil
import pytest
import torch
from support import recurrence_cases as cases
from support.recurrence_cases import SHAPES

from megaroll.models.training.recurrence import ChunkTree
from megaroll.ops import native
from megaroll.ops.recurrence import RecurrentShape

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", SHAPES)
def test_outputs_and_gradients_match_a_plain_loop(name):
    cases.check_gradients(SHAPES[name], CPU, length=23)


@pytest.mark.parametrize("name", SHAPES)
def test_a_state_may_be_stored_at_any_token_and_read_by_any_chunk(name):
    cases.check_slots(SHAPES[name], CPU, steps=25)


@pytest.mark.parametrize("name", SHAPES)
def test_bits_depend_on_neither_instruction_set_nor_threads(name, monkeypatch):
    case = cases.random_case(SHAPES[name], 19)
    expected = cases.whole(*case)
    for kernels, threads in [*((each, 2) for each in native.available()), ("", 3)]:
        monkeypatch.setenv(native.VARIABLE, kernels)
        with native.using_threads(threads):
            assert torch.equal(cases.whole(*case), expected)
            cases.check_gradients(SHAPES[name], CPU, length=4)


@pytest.mark.parametrize("value", [-1e4, -30.0, 30.0, 1e4])
def test_extreme_gates_stay_finite(value):
    for shape in SHAPES.values():
        projected, recurrence = cases.random_case(shape, 6)
        projected[:, shape.first_step :] = value
        expected = cases.plain(projected, recurrence).float()
        torch.testing.assert_close(cases.whole(projected, recurrence), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.heavy
def test_the_backward_pass_keeps_far_fewer_states_than_tokens():
    """A state for each token would take 2 GB. The kernel's scratch memory outlives it, so the process shows it."""
    projected, recurrence = cases.random_case(RecurrentShape(True, 1, 1, 256, 64, 4), 32768)
    out = ChunkTree([np.arange(len(projected))], [0], CPU).recur(projected.requires_grad_(), recurrence)
    before = psutil.Process().memory_info().rss
    out.sum().backward()
    assert psutil.Process().memory_info().rss - before < 500e6 and projected.grad.isfinite().all()
