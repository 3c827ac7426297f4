"""Saved on any layout by stock Megatron's ranks, run on another; and SmolLM2's way through torch_dist and back."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from support import checkpoint_runs, forked, stock_layouts
from support import stock_megatron as stock
from support.checkpoint_runs import assert_matches, greedy

from megaroll.base.errors import CheckpointError
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.describe import describe
from megaroll.checkpoints.source import open_checkpoint

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_PROMPT = [504, 3575, 282, 4649, 314]
TP, PP, VIRTUAL, EP = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "virtual_pipeline", "expert"))
LLAMA = stock.LLAMA_ARGS | {"num_layers": 4, "softmax_type": "learnable", "qk_layernorm": True, "add_qkv_bias": True}
GPT = stock.GPT_ARGS | {"num_layers": 4}
MOE = stock.MOE_ARGS | {"moe_layer_freq": [0, 1], "moe_shared_expert_intermediate_size": 24}
LAYOUTS = {
    "tp2-pp2": (LLAMA, {TP: 2, PP: 2}),
    "tp4-over-2-query-groups": (LLAMA, {TP: 4}),
    "virtual": (LLAMA, {TP: 2, PP: 2, VIRTUAL: 2}),
    "uneven": (LLAMA, {PP: 2, "decoder_first_pipeline_num_layers": 3}),
    "tied-tp2-pp2": (GPT, {TP: 2, PP: 2}),
    "latent-tp2-pp2": (stock.LATENT_ARGS, {TP: 2, PP: 2}),
    "tp2-ep2": (MOE, {TP: 2, EP: 2}),
    "pp2-ep2": (MOE, {PP: 2, EP: 2}),
    "tp2-ep4-whole-experts": (MOE, {TP: 2, EP: 4, "expert_tensor_parallel_size": 1}),
}
# What two ranks of ours load: a checkpoint of LAYOUTS, or one saved by a single rank.
LOADS = [
    ("one-rank", "pipeline_parallel"),
    ("virtual/legacy", "pipeline_parallel"),
    ("uneven/torch_dist", "pipeline_parallel"),
    ("tied-tp2-pp2/legacy", "pipeline_parallel"),
    ("tp4-over-2-query-groups/legacy", "tensor_parallel"),
    ("uneven/torch_dist", "tensor_parallel"),
    ("tp2-ep4-whole-experts/torch_dist", "expert_parallel"),
    ("pp2-ep2/legacy", "tensor_parallel"),
]


@pytest.fixture(scope="module")
def saved(trained, tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    jobs = {
        name: (4, stock_layouts.resave, trained(args).folder, args | layout, root / name)
        for name, (args, layout) in LAYOUTS.items()
    }
    forked.run(root, jobs)
    shutil.copytree(trained(LLAMA).run, root / "one-rank")
    return root


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    """The original's folder and its torch_dist copy, or None if it cannot be downloaded."""
    try:
        original = open_checkpoint(SMOLLM2).path
    except CheckpointError:
        yield None
        return
    root = tmp_path_factory.mktemp("smollm2")
    yield original, convert(SMOLLM2, root / "run", to="megatron")
    shutil.rmtree(root)


@pytest.fixture(scope="module")
def two_ranks(saved):
    """Each job's result on both ranks of one launch."""
    jobs = {str(case): {"source": str(saved / case[0]), case[1]: 2} for case in LOADS}
    # Every file has its length, so only the rank that reads the wiped one can notice.
    wiped = shutil.copytree(saved / "tp2-pp2" / "torch_dist", saved / "wiped")
    file = max(wiped.glob("*/__3_*.distcp"), key=lambda path: path.stat().st_size)
    file.write_bytes(bytes(file.stat().st_size))
    jobs["wiped"] = {"source": str(wiped), "pipeline_parallel": 2}
    return on_two_ranks(saved, jobs)


def on_two_ranks(folder, jobs):
    (path := folder / "loads.json").write_text(json.dumps(jobs))
    done = forked.run_ranks(2, checkpoint_runs.__file__, path)
    assert done.returncode == 0, done.stderr[-6000:]
    ranks = [json.loads(path.with_suffix(f".{rank}.json").read_text()) for rank in range(2)]
    return {name: [rank[name] for rank in ranks] for name in jobs}


@pytest.mark.parametrize("form", ["torch_dist", "legacy"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_one_process_runs_any_saved_layout(name, form, saved, trained):
    args, layout = LAYOUTS[name]
    checkpoint = open_checkpoint(saved / name / form)
    weights = {key: tensor for key, tensor in trained(args).state.items() if key in checkpoint.tensors}
    torch.testing.assert_close({key: checkpoint.read(key) for key in checkpoint.tensors}, weights, rtol=0, atol=0)
    assert greedy(saved / name / form) == trained(args).output
    facts = describe(saved / name / form)
    assert (facts["format"], facts["saved_layout"]["tensor_parallel"]) == (form, layout.get(TP, 1))


def test_a_missing_legacy_rank(saved, tmp_path):
    run = shutil.copytree(saved / "tp2-pp2" / "legacy", tmp_path / "run")
    shutil.rmtree(run / "iter_0000001" / "mp_rank_01_001")
    with pytest.raises(CheckpointError, match=r"mp_rank_01_001/model_optim_rng\.pt is missing"):
        greedy(run)


@pytest.mark.parametrize("case", LOADS, ids="-as-".join)
def test_two_ranks_run_any_saved_layout(case, two_ranks, trained):
    args = LAYOUTS.get(case[0].partition("/")[0], [LLAMA])[0]
    assert two_ranks[str(case)] == [trained(args).output] * 2


def test_damage_that_one_rank_reads_is_reported_on_both(two_ranks):
    first, second = two_ranks["wiped"]
    assert second.startswith("CheckpointError: ") and ".distcp is damaged" in second
    assert first == second.replace(": ", ": On rank 1: ", 1)


@pytest.mark.heavy
class TestSmolLM2:
    @pytest.fixture(scope="class")
    def output(self, smollm2):
        if smollm2 is None:
            pytest.skip(f"{SMOLLM2} cannot be downloaded here")
        return greedy(smollm2[0], SMOLLM2_PROMPT)

    def test_stock_megatron_loads_it(self, output, smollm2):
        folder = smollm2[1] / "iter_0000000"
        args = vars(torch.load(folder / "common.pt", weights_only=False)["args"])
        with stock.on_cpu():
            model = stock.build(args, seed=None)
            stock.load_dist(model, folder)
            assert_matches(output, partial(stock.log_probs, model), 5e-4, SMOLLM2_PROMPT)

    def test_two_stages_give_the_bits_of_the_original(self, output, smollm2, tmp_path):
        job = {"source": str(smollm2[1]), "prompt": SMOLLM2_PROMPT, "pipeline_parallel": 2}
        assert on_two_ranks(tmp_path, {"smollm2": job})["smollm2"] == [output, output]

    def test_converted_back(self, output, smollm2):
        original, run = smollm2
        back = convert(run, run.with_name("back"), to="hf")
        models = [transformers.AutoModelForCausalLM.from_pretrained(path, dtype="auto") for path in (back, original)]
        ours, theirs = (model.state_dict() for model in models)
        assert ours.keys() == theirs.keys()
        assert all(ours[name].dtype == torch.bfloat16 and torch.equal(ours[name], theirs[name]) for name in theirs)
        assert models[0].config.rope_parameters == models[1].config.rope_parameters
        chat = [{"role": "user", "content": "Is 12 + 30 = 42?"}]
        tokenizers = [transformers.AutoTokenizer.from_pretrained(path) for path in (back, original)]
        assert tokenizers[0].apply_chat_template(chat) == tokenizers[1].apply_chat_template(chat)
