"""Two ranks under torchrun give the bits of one: over NCCL on two GPUs, or over gloo on the interpreter."""

import json
import sys

import pytest
import torch
from support import command, cuda_ranks

pytestmark = pytest.mark.gpu


def test_layouts_give_the_bits_of_one_process(device, tiny, tmp_path):
    if device.type == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    dense = str(tiny("qwen3", num_key_value_heads=1))  # at TP 2, both ranks hold the one query group
    sparse = str(tiny("mixtral", num_hidden_layers=1))
    layouts = [(dense, "tensor"), (dense, "pipeline"), (sparse, "tensor"), (sparse, "expert")]
    path = tmp_path / "jobs.json"
    path.write_text(json.dumps([{"folder": folder, f"{kind}_parallel": 2} for folder, kind in layouts]))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    with command.started(*torchrun, cuda_ranks.__file__, path) as process:
        alone = {folder: cuda_ranks.run(folder) for folder in (dense, sparse)}
        result = command.finish(process)
    assert result.returncode == 0, result.stderr
    assert all(error is None for results in alone.values() for *_, error, _ in results)
    for rank in range(2):
        assert json.loads(path.with_suffix(f".{rank}.json").read_text()) == [alone[folder] for folder, _ in layouts]
