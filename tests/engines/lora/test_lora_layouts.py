"""Adapters and structured output on two ranks give every rank the bits of one process."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from support import forked, lora_ranks
from support.lora import PROJECTIONS, save_megatron, save_peft
from support.paths import FIXTURES

from megaroll.checkpoints.source import open_checkpoint

FIXTURE = FIXTURES / "llama_tp2pp2_dist"
TP, PP = {"tensor_parallel": 2}, {"pipeline_parallel": 2}
CASES = {
    "llama, TP 2": ("llama", TP),
    "llama, PP 2": ("llama", PP),
    "llama, DP 2": ("llama", {}),
    "gpt2, TP 2": ("gpt2", TP),  # biases, tied embeddings, and a vocabulary that TP pads
    "one query group, TP 2": ("one group", TP),
    "experts, EP 2": ("experts", {"expert_parallel": 2}),
    "fixture, TP 2": ("fixture", TP),
}


@pytest.fixture(scope="module")
def jobs(tiny, tmp_path_factory):
    def job(base, *configs, **more):
        folders = [tmp_path_factory.mktemp("adapter") for _ in configs]
        for seed, (folder, config) in enumerate(zip(folders, configs, strict=True)):
            save_peft(base, folder, seed=seed, **config)
        return {"model": str(base), "adapters": list(map(str, folders))} | more

    tables = {"target_modules": [*PROJECTIONS, "embed_tokens", "lm_head"], "new_tokens": ["<a>", "<b>"]}
    gpt2 = {"target_modules": ["c_attn", "c_proj", "c_fc", "wte", "lm_head"], "new_tokens": ["<a>"]}
    found = {
        "llama": job(tiny(), {"r": 20}, tables, {"target_modules": ["v_proj", "up_proj"]}, guided=True),
        "gpt2": job(tiny("gpt2", vocab_size=321), gpt2),
        "one group": job(tiny(num_key_value_heads=1), {}),
        "experts": job(tiny("qwen3_moe"), {"target_modules": PROJECTIONS[:4]}),
    }
    (trained,) = found["llama"]["refused"] = job(tiny(), tables)["adapters"]
    tensors = load_file(path := Path(trained) / "adapter_model.safetensors")
    tensors["base_model.model.lm_head.base_layer.weight"][319] += 1  # a row that only the last rank has
    save_file(tensors, path)
    if FIXTURE.is_dir():
        save_megatron(open_checkpoint(FIXTURE).architecture, folder := tmp_path_factory.mktemp("bridge"))
        found["fixture"] = {"model": str(FIXTURE), "adapters": [str(folder)]}
    return found


@pytest.fixture(scope="module")
def launched(jobs, tmp_path_factory):
    path = tmp_path_factory.mktemp("ranks") / "jobs.json"
    path.write_text(json.dumps({name: jobs[job] | {"load": cut} for name, (job, cut) in CASES.items() if job in jobs}))
    done = forked.run_ranks(2, lora_ranks.__file__, path)
    assert done.returncode == 0, done.stderr
    return [json.loads(path.with_suffix(f".{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_layout_gives_the_bits_of_one_process(jobs, launched, case):
    if (job := jobs.get(CASES[case][0])) is None:
        pytest.skip("the reference checkpoints in ../shared are absent")
    expected = json.loads(json.dumps(lora_ranks.run(job)))
    assert all(row[4] in ("stop", "length") for row in expected if isinstance(row, list))
    assert "refused" not in job or all("output_layer differs" in text for text in expected[-3:-1])
    assert [rank[case] for rank in launched] == [expected] * 2
