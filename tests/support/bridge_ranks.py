"""What each of two ranks of test_bridge_qwen_vl.py runs."""

import torch
from support import bridge_qwen_vl, tiny_qwen_vl
from support.results import bits
from support.tiny_vlm import chat, picture

import megaroll
from megaroll import SamplingParams, rl

QUESTION = chat("Why?", picture(0, 57, 35), picture(1, 9, 20))
PARAMS = SamplingParams(seed=0, max_tokens=5, ignore_eos=True)
OPTIONS = {"min_pixels": 128, "max_pixels": 3840}


def run(kind, folder):
    rl.preserves_outputs(bridge_qwen_vl.PackedAttention)  # it stands in for Transformer Engine's
    with bridge_qwen_vl.installed(tensor_model_parallel_size=2):
        model = bridge_qwen_vl.build(kind, tensor_model_parallel_size=2)
        bridge_qwen_vl.save(model, folder)
        with megaroll.attach(model, tokenizer=tiny_qwen_vl.tokenizer(), processor_options=OPTIONS) as engine:
            (result,) = engine.generate(QUESTION, None, PARAMS)
            prompt, pixels = engine.text_generation_controller.tokenize_prompt(QUESTION)
        tower = list((model.visual if kind == "qwen2_5_vl" else model.vision_model).parameters())
        with torch.enable_grad():
            theirs = bridge_qwen_vl.log_probs(model, prompt, result.generated_tokens, pixels)
            (ours,) = rl.log_probs(model, [prompt], [result.generated_tokens], images=[pixels])
            grads = [torch.autograd.grad(each.sum(), tower) for each in (theirs, ours)]
    error = max(float((a - b).abs().max() / a.abs().max()) for a, b in zip(*grads, strict=True))
    return {"results": bits([result]), "theirs": theirs.tolist(), "trained": ours.tolist(), "gradient error": error}
