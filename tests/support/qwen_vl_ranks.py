"""What each rank of test_qwen_vl.py runs."""

import torch
from support.results import bits
from support.tiny_vlm import chat, picture

import megaroll
from megaroll import SamplingParams, rl

IMAGES = [[picture(0, 57, 35), picture(1, 9, 20)], [], [{"video": [picture(seed, 20, 17) for seed in range(3)]}]]


def run(folder, layout):
    """The engine's results, the trainer's log-probabilities of them, and the norm of the tower's gradient."""
    with megaroll.load(folder, max_batch_tokens=11, block_size=4, **layout) as engine:
        results = engine.generate([chat("Why?")] * 3, IMAGES, SamplingParams(seed=0, max_tokens=4, ignore_eos=True))
    trainer = rl.training_model(folder, **layout)
    for name, parameter in trainer.named_parameters():
        parameter.requires_grad_(name.startswith("vision_model."))
    prompts, tokens = ([getattr(each, name) for each in results] for name in ("prompt_tokens", "generated_tokens"))
    values = rl.log_probs(trainer, prompts, tokens, images=IMAGES, sequence_parallel=True, recompute=bool(layout))
    torch.cat(values).sum().backward()
    rl.finalize_grads(trainer)
    return bits(results), [each.tolist() for each in values], float(rl.clip_grad_norm(trainer, 1.0))
