"""The Triton kernels of the gated delta net and Mamba-2."""

import pytest
import torch
from support import recurrence_cases as cases
from support.recurrence_cases import SHAPES, SMALL_SHAPES

from megaroll.ops.recurrence import RecurrentShape

pytest.importorskip("triton")
from megaroll.ops.cuda import recurrence
from megaroll.ops.training import cuda_recurrence

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("few_programs")]


@pytest.mark.parametrize("name", SMALL_SHAPES)
def test_outputs_and_gradients_match_a_plain_loop(device, name, monkeypatch):
    if name == "delta net":  # several tiles a head
        monkeypatch.setattr(recurrence, "_ELEMENTS", 32)
        monkeypatch.setattr(cuda_recurrence, "_ELEMENTS", 32)
    cases.check_gradients(SMALL_SHAPES[name], device, length=5)


@pytest.mark.parametrize(("name", "dtype"), [("delta net", torch.bfloat16), ("mamba", torch.float32)])
def test_a_state_may_be_stored_at_any_token_and_read_by_any_chunk(device, name, dtype):
    cases.check_slots(SMALL_SHAPES[name], device, steps=4 if device.type == "cpu" else 25, dtype=dtype)


REAL_HEADS = {"qwen": RecurrentShape(True, 2, 4, 128, 128, 4), "nemotron": RecurrentShape(False, 2, 4, 128, 80, 4)}


def test_heads_that_several_warps_share(gpu):
    for shape in (SHAPES | REAL_HEADS).values():
        cases.check_gradients(shape, gpu, length=40)
        cases.check_slots(shape, gpu, steps=10)
