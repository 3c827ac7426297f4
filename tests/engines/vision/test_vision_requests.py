"""Adapters and structured output beside images."""

import pytest
import torch
import transformers
from support.lora import quietly
from support.results import bits
from support.tiny_vlm import chat, picture

import megaroll
from megaroll import Choice, LoRARequest, MegarollError, SamplingParams


def test_an_adapter_and_a_choice_work_with_an_image(tiny_vlm_folder, tmp_path):
    import peft

    base = tiny_vlm_folder("idefics3")
    for name, targets in [("tower", ["q_proj"]), ("text", r".*(text|language)_model.*\.(q|v|down)_proj")]:
        with quietly():
            torch.manual_seed(0)
            model = transformers.AutoModelForImageTextToText.from_pretrained(base)
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, init_lora_weights=False))
            model.save_pretrained(tmp_path / name)
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    prompts, lora = [chat("What is the sky", picture(0))] * 2, LoRARequest("text", 1, tmp_path / "text")
    fields = {"seed": 1, "structured_output": Choice(["the light of the sun", "blue"])}
    with megaroll.load(base) as engine:
        params = [SamplingParams(lora=each, **fields) for each in (lora, None)]
        adapted, plain = engine.generate(prompts, sampling_params=params)
        with pytest.raises(MegarollError, match=r"Unknown LoRA target .*vision"):
            engine.add_lora(LoRARequest("tower", 2, tmp_path / "tower"))
        engine.update_weights(tmp_path / "merged")
        (merged,) = engine.generate(prompts[:1], sampling_params=params[1])
    assert adapted.generated_text == merged.generated_text in ("the light of the sun", "blue")
    assert adapted.generated_log_probs == pytest.approx(merged.generated_log_probs, abs=1e-4)
    assert bits([adapted]) != bits([plain])
