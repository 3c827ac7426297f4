import random
from collections import Counter

import pytest
import torch

from megaroll import SamplingParams
from megaroll.controllers.logits_processing import LogitsProcessing, shared_stop_tokens

VOCAB_SIZE = 50


def one_token_at_a_time(params, stop_tokens, prompt, generated, logits):
    for token, bias in params.logit_bias.items():
        logits[token] += torch.tensor(bias)
    penalty = torch.tensor(params.repetition_penalty)
    for token in {token for token in prompt + generated if token >= 0}:
        logits[token] = logits[token] / penalty if logits[token] > 0 else logits[token] * penalty
    for token, count in Counter(generated).items():
        logits[token] -= torch.tensor(params.presence_penalty + params.frequency_penalty * count)
    if len(generated) < params.min_tokens:
        logits[[token for token in stop_tokens if token < VOCAB_SIZE]] = -torch.inf


@pytest.mark.parametrize("seed", range(4))
def test_the_edits_are_bitwise_those_of_a_plain_loop(seed):
    rng = random.Random(seed)
    bias = {token: rng.choice([rng.gauss(0, 3), -float("inf"), -1e299]) for token in rng.sample(range(VOCAB_SIZE), 20)}
    penalties = {f"{name}_penalty": rng.uniform(0.1, 2) for name in ("presence", "frequency", "repetition")}
    params = SamplingParams(logit_bias=bias, min_tokens=5, **penalties)
    stop_tokens = frozenset({3, 4, VOCAB_SIZE + 1})
    prompt, generated = [-200, *rng.choices(range(VOCAB_SIZE), k=20)], []
    processing = LogitsProcessing(params, stop_tokens, VOCAB_SIZE)
    for _ in range(12):
        logits = torch.tensor([rng.gauss(0, 5) for _ in range(VOCAB_SIZE)])
        expected = logits.clone()
        one_token_at_a_time(params, stop_tokens, prompt, generated, expected)
        processing.apply(prompt, generated, logits)
        assert torch.equal(logits, expected)
        generated += rng.choices(range(8), k=rng.randint(1, 3))


def test_samples_share_their_arrays_and_a_step_walks_neither_the_bias_nor_the_prompt():
    params = SamplingParams(logit_bias=dict.fromkeys(range(VOCAB_SIZE), 1.0), min_tokens=9, repetition_penalty=2)
    first, second = (
        LogitsProcessing(params, shared_stop_tokens((1, 2), frozenset(), VOCAB_SIZE), VOCAB_SIZE) for _ in range(2)
    )
    assert first._bias is second._bias and first._stop_tokens is second._stop_tokens
    first.apply([5], [], torch.zeros(VOCAB_SIZE))
    params.logit_bias.clear()
    first.apply(None, [6], logits := torch.zeros(VOCAB_SIZE))
    assert logits[:7].tolist() == [1, -torch.inf, -torch.inf, 1, 1, 0.5, 0.5]


def test_a_bias_that_is_edited_between_calls_takes_effect():
    params = SamplingParams(logit_bias={0: 1.0})
    for value in (1.0, 2.0):
        params.logit_bias[0] = value
        LogitsProcessing(params, frozenset(), VOCAB_SIZE).apply([0], [], logits := torch.zeros(VOCAB_SIZE))
        assert logits[0] == value
