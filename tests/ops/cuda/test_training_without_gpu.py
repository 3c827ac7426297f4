"""The training pass on meta tensors, at real sizes: its memory, its launches, and that its kernels compile."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support.ledger import Ledger

from megaroll import loading, rl
from megaroll.base.options import Layout
from megaroll.checkpoints.source import open_checkpoint
from megaroll.models.parallel.ranks import Ranks
from megaroll.ops.interface import Softmax
from megaroll.ops.recurrence import RecurrentShape, ScanInputs, StateMetadata

pytest.importorskip("triton")
from support.triton_compiler import compiling_for

from megaroll.ops.cuda import runtime
from megaroll.ops.cuda.recurrence import StateSlots
from megaroll.ops.training import cuda

pytestmark = [pytest.mark.triton, pytest.mark.heavy]
META = torch.device("meta")
LLAMA_8B = {
    "num_layers": 32,
    "hidden_size": 4096,
    "ffn_hidden_size": 14336,
    "num_attention_heads": 32,
    "num_query_groups": 8,
    "kv_channels": 128,
    "vocab_size": 128256,
    "padded_vocab_size": 128256,
}


@pytest.fixture
def model_of(tiny, monkeypatch):
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda _, enabled: autocast("cpu", enabled=enabled))
    monkeypatch.setattr(runtime.Download, "wait", lambda it: np.ones(it._host.shape, np.int32))

    def build(family, num_experts=None, **sizes):
        checkpoint = open_checkpoint(tiny(family))
        if num_experts:
            sizes["experts"] = dataclasses.replace(checkpoint.architecture.experts, num_experts=num_experts)
        vars(checkpoint)["architecture"] = dataclasses.replace(checkpoint.architecture, **sizes)  # no tensor is read
        model = loading.build_model(checkpoint, Layout(), Ranks(beats=False), META, torch.bfloat16, lambda *_: None)
        model.embedding.requires_grad_(False)  # the shape of its sparse gradient depends on the tokens
        for parameter in model.parameters():
            parameter.main_grad = torch.empty_like(parameter, dtype=torch.float32)
        return model

    return build


def test_an_8b_model_keeps_under_half_a_megabyte_a_token(model_of):
    model, length = model_of("llama", **LLAMA_8B), 32768
    with compiling_for(90, compile=False), Ledger() as ledger:
        values, entropies = rl.log_probs(model, [[1]], [[2] * length], recompute=True, return_entropy=True)
        kept = ledger.bytes
        (values[0] + entropies[0]).sum().backward()
    assert 32 * 4096 * 2 < kept / length < 0.5e6
    assert ledger.peak < 20e9


def test_more_experts_take_no_more_operations(model_of):
    found = []
    for num_experts in (4, 32):
        model = model_of("qwen3_moe", num_experts)
        with compiling_for(90, compile=False), pytest.MonkeyPatch.context() as patch:
            launches = []
            patch.setattr(runtime, "launch", lambda kernel, *_, to=launches, **__: to.append(kernel))
            with Ledger() as ledger:
                (values,) = rl.log_probs(model, [[1]], [[2] * 100])
            values.sum().backward()
        found.append((len(launches), ledger.operations))
    (launches, operations), (more_launches, more_operations) = found
    assert launches == more_launches and more_operations < operations + 32


@pytest.mark.parametrize("capability", [86, 90])
def test_every_kernel_compiles_within_shared_memory(capability):
    def blank(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device=META)

    with compiling_for(capability) as compiled:
        counts, logits = blank(8, dtype=torch.int64), blank(16, 128256, dtype=torch.float32)
        cuda.grouped_input_grad(blank(512, 1536), [blank(1536, 2048)] * 8, counts)
        totals = [blank(1536, 2048, dtype=torch.float32)] * 8
        cuda.grouped_weight_grads(blank(512, 1536), blank(512, 2048), counts, totals)
        cuda.swiglu_grad(blank(16, 768), blank(16, 1536))
        cuda.softmax_grad(logits, blank(16, 4, dtype=torch.float32), 128256, 1.5)
        cuda.softmax_statistics(logits, 128256, 1.5)
        plan, queries, keys = cuda.attention_plan([np.arange(512)], [0], META), blank(512, 32, 128), blank(512, 8, 128)
        cuda.attention_grads(queries, queries, keys, keys, None, Softmax(0.1, 100, blank(32)), plan)
        wide = blank(512, 4, 256, dtype=torch.float32)
        cuda.attention_grads(wide, wide, wide, wide, None, Softmax(0.1), plan)
        for shape in (RecurrentShape(True, 16, 32, 128, 128, 4), RecurrentShape(False, 8, 128, 128, 80, 4)):
            widths = shape.values, shape.matrix_floats, shape.channels, shape.heads, shape.heads
            grad, of_states, *inputs = (blank(512, width, dtype=torch.float32) for width in widths)
            state = StateSlots(1, shape, 1, META), StateMetadata(*blank(2, 512, dtype=torch.int32))
            cuda.scan_grads(grad, ScanInputs(*inputs), shape, *state, torch.tensor([0, 512]).int(), of_states)
    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    assert {kernel.name for kernel in compiled.values()} == set(re.findall(r"launch\(\s*(_\w+),", sources))
