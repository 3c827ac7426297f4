"""Megatron-Bridge's own Qwen-VL models on two ranks: attaching to them, and their checkpoints."""

import pytest
import torch
from support import bridge_files, bridge_qwen_vl, bridge_ranks, forked
from support.bridge_checks import QUESTION, assert_opens, results_and_tensors
from support.paths import needs
from support.tiny_qwen_vl import MODELS, Reference, save_tiny_qwen_vl

from megaroll.checkpoints.convert import convert

pytestmark = needs(bridge_qwen_vl.SOURCE)


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """For each model: its folder, its results there, and what each rank found."""
    jobs, models = {}, {}
    for kind in MODELS:
        folder = tmp_path_factory.mktemp(kind)
        expected, tensors = results_and_tensors(save_tiny_qwen_vl(kind, folder / "hf"), kind)
        # Under TP this provider turns sequence parallelism on, which Megatron's local norms refuse.
        layout = {"expert_model_parallel_size" if kind == "qwen3_vl_moe" else "tensor_model_parallel_size": 2}
        jobs[kind] = 2, bridge_ranks.run, folder / "hf", layout, list(tensors), folder / "run"
        models[kind] = folder, expected
    return {kind: (*models[kind], ranks) for kind, ranks in forked.run(tmp_path_factory.mktemp("ranks"), jobs).items()}


@pytest.mark.parametrize("kind", MODELS)
def test_rollouts_and_gradients_are_those_of_its_forward_pass(played, kind):
    _, expected, ranks = played[kind]
    tolerance = 5e-4 if "qwen3_5" in kind else 2e-5  # Megatron computes the delta net in chunks
    for found in ranks:
        assert found["results"] == expected
        assert expected[0][1] == found["trained"] == pytest.approx(found["theirs"], abs=tolerance)
        assert found["gradient error"] < 1e-3
        assert (found["warnings"], found["max_positions"]) == ([], 1024)


@pytest.mark.parametrize("kind", MODELS)
def test_its_checkpoint_opens_and_converts(played, caplog, kind):
    folder, expected, (found, _) = played[kind]
    assert_opens(folder / "run" / "iter_0000001", found["fields"], folder / "hf", expected)
    back = convert(folder / "run", folder / "back", to="hf", tokenizer=folder / "hf")
    original, converted = Reference(folder / "hf"), Reference(back)
    prompt, pixels = original.inputs(QUESTION)
    torch.testing.assert_close(*(each.log_probs(prompt, expected[0][0], pixels) for each in (original, converted)))
    assert ("tanh approximation" in caplog.text) == (kind != "qwen2_5_vl")


@pytest.mark.parametrize("kind", MODELS)
def test_the_other_tests_have_its_names_and_settings(played, kind):
    found, _ = played[kind][2]
    ours = bridge_files.provider_fields(kind)
    del ours["vision_config"]
    assert ours == {name: found["fields"][name] for name in ours} and not found["unknown names"]
