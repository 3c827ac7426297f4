"""Against Megatron-Bridge's own Qwen2.5-VL and Qwen3-VL: their checkpoints, and attaching to them."""

import pytest
import torch
from support import bridge_qwen_vl, bridge_ranks, forked
from support.paths import needs
from support.results import bits
from support.tiny_qwen_vl import Reference
from support.tiny_vlm import chat, picture

import megaroll
from megaroll import SamplingParams
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.describe import describe


@needs(bridge_qwen_vl.SOURCE)
@pytest.mark.heavy
def test_checkpoints_and_live_models_at_tp_2(qwen, tmp_path, caplog):
    kinds = ["qwen2_5_vl", "qwen3_vl"]
    found = forked.run(tmp_path, {kind: (2, bridge_ranks.run, kind, tmp_path / kind) for kind in kinds})
    for kind, (ours, _) in found.items():
        (result,) = ours["results"]
        assert result[1] == ours["trained"] == pytest.approx(ours["theirs"], abs=2e-5)
        assert max(each["gradient error"] for each in found[kind]) < 1e-3
        assert not describe(tmp_path / kind)["unknown_settings"]
        options = {"tokenizer": qwen(kind), "processor_options": bridge_ranks.OPTIONS}
        with megaroll.load(tmp_path / kind, **options) as engine:
            assert bits(engine.generate(bridge_ranks.QUESTION, None, bridge_ranks.PARAMS)) == [result]
            prompt, pixels = engine.text_generation_controller.tokenize_prompt(bridge_ranks.QUESTION)
        converted = Reference(convert(tmp_path / kind, tmp_path / f"{kind}.hf", to="hf", tokenizer=qwen(kind)))
        assert converted.log_probs(prompt, result[0], pixels).tolist() == pytest.approx(result[1], abs=5e-3)
        assert ("tanh approximation" in caplog.text) == (kind == "qwen3_vl")


def test_an_update_in_the_names_of_bridges_qwen2_5_vl(qwen):
    """Its language model is Megatron's, and its tower transformers'."""
    question, params = chat("Why?", picture(0)), SamplingParams(seed=0, max_tokens=3)
    with megaroll.load(qwen("qwen2_5_vl")) as first, megaroll.load(qwen("qwen2_5_vl", 1)) as second:
        tensors = {f"language_model.{name}": value for name, value in first.model.state_dict().items()}
        tensors = {name: value for name, value in tensors.items() if torch.is_tensor(value) and "vision_" not in name}
        tower = Reference(qwen("qwen2_5_vl")).model.model.visual
        second.update_weights(tensors | tower.state_dict(prefix="visual."))
        assert bits(second.generate(question, None, params)) == bits(first.generate(question, None, params))
