"""What each rank runs for tests/engines/test_precision.py."""

import torch

from megaroll import rl

TRUNK = list(range(3, 24))  # longer than a cache block, and it ends inside a pair of positions
PROMPTS = [TRUNK, TRUNK, [11, 3]]
CONTINUATIONS = [list(range(30, 50)), [30, 31, 7], [7, 7, 90]]


def frugal_pass(folder, layout):
    """In bfloat16: the log-probabilities, and the gradients of the norms, which every rank has whole."""
    model = rl.training_model(folder, compute_dtype="bfloat16", **layout)
    values = rl.log_probs(model, PROMPTS, CONTINUATIONS, recompute=True, sequence_parallel=True, max_batch_tokens=42)
    torch.cat(values).sum().backward()
    rl.finalize_grads(model)
    grads = {name: weight.grad.tolist() for name, weight in model.named_parameters() if "layernorm" in name}
    return [each.tolist() for each in values], grads
