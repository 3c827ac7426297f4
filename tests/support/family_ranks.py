"""What one rank makes of a family's model."""

import torch
from support.new_blocks import sample

import megaroll
from megaroll import rl


def run(folder, layout):
    """Samples, the training pass's log-probabilities of them, and the norm of its gradient. Or else the refusal."""
    try:
        with megaroll.load(folder, device="cpu", kv_cache_tokens=512, **layout) as engine:
            samples = sample(engine)
        model = rl.training_model(folder, device="cpu", **layout)
        prompts, continuations, _ = zip(*samples, strict=True)
        values = rl.log_probs(model, list(prompts), list(continuations), sequence_parallel=True, recompute=True)
    except megaroll.MegarollError as error:
        return str(error)
    torch.cat(values).sum().backward()
    rl.finalize_grads(model)
    return samples, [each.tolist() for each in values], float(rl.clip_grad_norm(model, 1.0))
