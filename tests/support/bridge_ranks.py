"""What each of two ranks of frameworks/test_bridge_vision.py runs."""

import logging
from unittest import mock

import torch
from support import bridge_files, bridge_qwen_vl, stock_megatron, tiny_qwen_vl
from support.bridge_checks import PARAMS, QUESTION
from support.results import bits

import megaroll
from megaroll import rl


def run(folder, layout, names, run_folder):
    """`names` are those that Bridge's mappings should know."""
    rl.preserves_outputs(bridge_qwen_vl.PackedAttention)  # it stands in for Transformer Engine's
    with bridge_qwen_vl.installed(**layout):
        imported = bridge_qwen_vl.Imported(folder, **layout)
        model = imported.model
        bridge_files.save(stock_megatron.sharded(model), imported.fields, run_folder)
        options = {"tokenizer": tiny_qwen_vl.tokenizer(), "processor_options": tiny_qwen_vl.PIXELS}
        with (
            mock.patch.object(logging.Logger, "warning") as warning,
            megaroll.attach(model, **options) as engine,
        ):
            (result,) = engine.generate(QUESTION, None, PARAMS)
            prompt, pixels = engine.text_generation_controller.tokenize_prompt(QUESTION)
            max_positions = engine.model.architecture.max_positions
        tower = list((model.visual if hasattr(model, "visual") else model.vision_model).parameters())
        with torch.enable_grad():
            theirs = bridge_qwen_vl.log_probs(model, prompt, result.generated_tokens, pixels)
            (ours,) = rl.log_probs(model, [prompt], [result.generated_tokens], images=[pixels])
            grads = [torch.autograd.grad(each.sum(), tower) for each in (theirs, ours)]
        return {
            "results": bits([result]),
            "theirs": theirs.tolist(),
            "trained": ours.tolist(),
            "gradient error": max(float((a - b).abs().max() / a.abs().max()) for a, b in zip(*grads, strict=True)),
            "warnings": [str(call.args) for call in warning.call_args_list],
            "max_positions": max_positions,
            "fields": imported.fields,
            "unknown names": [name for name in names if imported.mappings.megatron_to_hf_lookup(name) is None],
        }
