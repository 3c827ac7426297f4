"""Seeded requests, and results in a form that compares bit for bit."""

import random

from megaroll import SamplingParams


def random_prompt(rng, low=1, high=40, vocab_size=320):
    return [rng.randrange(vocab_size) for _ in range(rng.randint(low, high))]


def mixed_requests(count, seed=0, **fixed):
    """Prompts, of which some share a prefix, and parameters of every kind."""
    rng = random.Random(seed)
    stems = [random_prompt(rng, 20, 50), []]
    kinds = [
        {"temperature": 0},
        {"temperature": 0.7, "n": 3},
        {"top_k": 5, "logprobs_mode": "sampled", "top_logprobs": 2},
        {"top_p": 0.8, "prompt_logprobs": True},
        {"min_p": 0.1, "repetition_penalty": 1.3, "presence_penalty": 0.5, "n": 2},
        {"stop": ["e"], "min_tokens": 2},
    ]
    prompts = [rng.choice(stems) + random_prompt(rng) for _ in range(count)]
    params = [
        SamplingParams(**{"seed": index, "max_tokens": rng.randint(2, 20)} | kinds[index % len(kinds)] | fixed)
        for index in range(count)
    ]
    return prompts, params


def bits(results):
    """Floats stay exact, through JSON too."""
    fields = ("generated_tokens", "generated_log_probs", "generated_text", "prompt_log_probs", "finish_reason", "error")
    return [[getattr(result, name) for name in fields] + [repr(result.generated_top_logprobs)] for result in results]
