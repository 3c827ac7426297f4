"""The CPU's training kernels: against torch, and bit for bit on every instruction set."""

import pytest
import torch
from support import gradient_cases as cases

from megaroll.ops import native

CASES = [
    (cases.dense, 1, 1, 1),
    (cases.dense, 55, 301, 77),
    (cases.dense, 270, 50, 1350),
    (cases.grouped, [3, 0, 70, 1], 37, 50),
    (cases.grouped, [0, 0], 8, 8),
    (cases.rowwise, 130, 37, False),
    (cases.rowwise, 3, 64, True),
    (cases.softmax, 1100, 1111),
    (cases.softmax, 5, 5),
    (cases.attention, 150, 3, 64, None, False, "halves"),
    (cases.attention, 200, 1, 22, 70, True, "interleaved"),
    (cases.attention, 20, 50, 8, 1, True, None),
    (cases.attention, 70, 2, 80, None, False, None, False),
    (cases.attention, 70, 2, 24, 30, True, "halves", True, 0.8),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, (case[0].__name__, *case[1:]))))
def test_gradients_are_torchs_with_the_same_bits_everywhere(case, monkeypatch):
    function, *arguments = case
    first, expected = function(torch.device("cpu"), torch.float32, *arguments)
    cases.assert_close(first, expected, 1e-5)
    for threads, name in enumerate(native.available(), 2):
        monkeypatch.setenv(native.VARIABLE, name)
        with native.using_threads(threads):
            found, _ = function(torch.device("cpu"), torch.float32, *arguments)
        assert all(map(torch.equal, found, first)), name


def test_attention_is_shared_among_more_threads_than_groups(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    cases.assert_close(*cases.attention(torch.device("cpu"), torch.float32, 150, 3, 16, None, True, "halves"), 1e-5)
