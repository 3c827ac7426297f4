"""The training pass on the Triton kernels."""

import pytest
import torch
from support import gradient_cases as cases

pytest.importorskip("triton")
pytestmark = pytest.mark.gpu

CASES = [
    (cases.dense, torch.bfloat16, 5, 30, 7),
    (cases.grouped, torch.float32, [3, 0, 70, 1], 37, 70),
    (cases.grouped, torch.bfloat16, [0, 5], 70, 16),
    (cases.rowwise, torch.float32, 3, 37, True),
    (cases.softmax, torch.float32, 2100, 2111),
    (cases.attention, torch.float32, 140, 1, 22, 70, True, "interleaved"),
    (cases.attention, torch.bfloat16, 70, 2, 16, None, False, "halves"),
    (cases.attention, torch.float32, 70, 1, 16, None, False, None, False),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, (case[0].__name__, *case[1:]))))
def test_gradients_are_torchs(device, case):
    function, dtype, *arguments = case
    cases.assert_close(*function(device, dtype, *arguments), 1e-5 if dtype == torch.float32 else 1e-2)
