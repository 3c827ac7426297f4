"""What each of two ranks of test_megatron_llava.py runs. `vision_ranks.py DIR` writes DIR/RANK.json.

DIR/KIND/whole holds a stock LLaVAModel, which stock Megatron saves again at TP 2 as `torch_dist` and `legacy`.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from support import stock_llava, stock_megatron
from support.results import bits
from support.tiny_vlm import picture

import megaroll
from megaroll import SamplingParams, rl

PROMPTS = [[5, -200, 7, 8], [-200, 3, -200], [9, 10, 11], [5, -200, 7, 9]]
IMAGES = [[picture(0)], [picture(1), picture(0)], [], [picture(0)]]
PARAMS = SamplingParams.greedy(max_tokens=5, ignore_eos=True, repetition_penalty=1.2)
SMALL = {"max_batch_tokens": 11, "kv_cache_tokens": 512, "block_size": 4}  # so that steps cut through images
LAYOUTS = {"tensor": "tensor_model_parallel_size", "pipeline": "pipeline_model_parallel_size"}


def loaded(source, kind, **layout):
    with megaroll.load(source, config_overrides=stock_llava.OVERRIDES[kind], **SMALL | layout) as engine:
        return bits(engine.generate(PROMPTS, IMAGES, PARAMS))


def attached(model):
    """The engine's results, the trainer's log-probabilities of them, and a gradient that every layout holds whole."""
    with megaroll.attach(model, vocab_size=stock_megatron.VOCAB_SIZE, **SMALL) as engine:
        results = engine.generate(PROMPTS, IMAGES, PARAMS)
    with torch.enable_grad():
        prompts, tokens = ([getattr(r, name) for r in results] for name in ("prompt_tokens", "generated_tokens"))
        values = rl.log_probs(model, prompts, tokens, images=IMAGES)
        torch.cat(values).sum().backward()
    grad = None if model.vision_model is None else model.vision_model.conv1.weight.grad.flatten().tolist()
    return {"log_probs": [each.tolist() for each in values], "bits": bits(results), "grad": grad}


def run(folder, kind):
    found = {}
    for name, size in LAYOUTS.items():
        with stock_megatron.on_cpu(**{size: 2}):
            model = stock_llava.build(kind, seed=1, **{size: 2})
            stock_megatron.load_dist(model, folder / "whole" / "iter_0000001")
            if name == "tensor":
                args = stock_llava.ARGS[kind] | {size: 2}
                stock_megatron.save_dist(model, args, folder / "torch_dist")
                state = model.state_dict_for_save_checkpoint()
                stock_megatron.save_legacy(state, args, folder / "legacy", rank=f"mp_rank_{dist.get_rank():02d}")
                dist.barrier()
            found[f"attached {name}"] = attached(model)
        found[f"loaded {name}"] = loaded(folder / "torch_dist", kind, **{f"{name}_parallel": 2})
    return found


if __name__ == "__main__":
    dist.init_process_group("gloo")
    root = Path(sys.argv[1])
    (root / f"{dist.get_rank()}.json").write_text(
        json.dumps({kind: run(root / kind, kind) for kind in stock_llava.ARGS})
    )
    dist.barrier()
    dist.destroy_process_group()
