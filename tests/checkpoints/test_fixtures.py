"""Checkpoints that Megatron-LM's own training code wrote, against the outputs recorded with them."""

import json
import shutil

import pytest
import torch
from support.checkpoint_runs import greedy
from support.paths import FIXTURES, needs

import megaroll
from megaroll.checkpoints.describe import describe

NAMES = ["llama_tp2pp2_dist", "llama_tp2pp2_legacy", "gpt_tp2_dist", "moe_ep2_dist", "qwen3_dist_021"]

pytestmark = needs(FIXTURES)


def expected_of(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


@pytest.mark.parametrize("name", NAMES)
def test_expected_outputs(name):
    expected = expected_of(name)
    for case in expected["cases"]:
        tokens, log_probs = greedy(FIXTURES / name, case["prompt_tokens"], len(case["greedy_tokens"]))
        assert tokens == case["greedy_tokens"]
        assert log_probs == pytest.approx(case["logprobs"], abs=1e-4)
    facts = describe(FIXTURES / name)
    assert list(facts["saved_layout"].values()) == [expected["saved_with"][kind] for kind in ("tp", "pp", "ep")]
    assert facts["architecture"]["vocab_size"] == expected["vocab_size"]
    with megaroll.load(FIXTURES / name, device="cpu") as engine:
        assert engine.model.end_tokens == (expected["eod"],)


def test_softmax_over_padding():
    case = expected_of("gpt_tp2_dist")["cases"][0]
    output = greedy(FIXTURES / "gpt_tp2_dist", case["prompt_tokens"], 16, softmax_over_padding=True)
    assert output == [case["greedy_tokens"], pytest.approx(case["logprobs_padded_vocab"], abs=1e-4)]


def test_run_config_alone_describes_the_model(tmp_path):
    """Megatron-LM 0.21 saves both arguments and a run_config.yaml. An empty common.pt hides the arguments."""
    folder = shutil.copytree(FIXTURES / "qwen3_dist_021" / "iter_0000010", tmp_path / "iter_0000010")
    folder.chmod(0o700)
    torch.save({}, folder / "common.pt")
    assert greedy(folder) == greedy(FIXTURES / "qwen3_dist_021")
