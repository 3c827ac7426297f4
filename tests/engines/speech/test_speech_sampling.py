import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from support.limits import limit
from support.tiny_speech import CODES, END, FIRST, Reference, frames_only, lasting

from megaroll import MegarollError, SpeechParams
from megaroll.controllers.sampling import as_array
from megaroll.controllers.speech import sampling
from megaroll.controllers.speech.request import SpeechRequest
from megaroll.ops import cpu

SEEDS = 20_000
LOGITS = torch.linspace(1.5, -1.5, CODES + 1)


def distribution(logits, params, history):
    """The rule, one token at a time."""
    logits, factor = [float(logit) for logit in logits], params.repetition_penalty
    for code in set(history[-16:]):
        logits[code] = logits[code] / factor if logits[code] > 0 else logits[code] * factor
    repeats = len(set(history[-4:])) < len(history[-4:])
    temperature, top_p = (params.ras_temperature, params.ras_top_p) if repeats else (params.temperature, params.top_p)
    best = sorted(range(len(logits)), key=lambda code: -logits[code])[: params.top_k]
    masses = np.cumsum([math.exp(logits[code]) for code in best])
    kept = [code for code, mass in zip(best, masses, strict=True) if mass <= top_p * masses[-1]] or best[:1]
    weights = {code: math.exp(logits[code] / temperature) for code in kept} if temperature else {best[0]: 1}
    return {code: weight / sum(weights.values()) for code, weight in weights.items()}


def assert_drawn_from(codes, expected):
    """Pearson's test. Of this file's 15 or so, a right sampler fails one for about 1 in 60,000 sets of seeds."""
    counts = Counter(codes)
    assert counts.keys() <= expected.keys() and len(codes) * min(expected.values()) > 10
    chi_square = sum((counts[code] - len(codes) * p) ** 2 / (len(codes) * p) for code, p in expected.items())
    assert len(expected) == 1 or torch.special.gammaincc(*torch.tensor([len(expected) - 1, chi_square]) / 2) > 1e-6


def drawn_at(positions, params, history):
    """The draws of each of SEEDS seeds, at each position."""
    request = SpeechRequest(request_id=0, prompt="", sampling_params=params, frames=[[code] * 10 for code in history])
    logits, found = LOGITS.expand(SEEDS, -1).contiguous(), []
    for position in positions:
        draw, penalty = sampling.metadata_to_sample(request, 0, position)
        draws = as_array([draw]).repeat(SEEDS)
        draws["seed"] = draws["row"] = draws["edited_row"] = np.arange(SEEDS)
        found.append(sampling.sample(cpu, logits, draws, [penalty] * SEEDS))
    return found


def test_the_defaults():
    assert (
        vars(SpeechParams(top_k=-1))
        == vars(SpeechParams())
        == {
            **{"temperature": 0.8, "top_p": 0.8, "top_k": 30, "repetition_penalty": 1.1},
            **{"ras_temperature": 1.0, "ras_top_p": 0.9, "seed": None, "max_frames": 2048, "priority": 0},
        }
    )
    with limit("top_k of SpeechParams") as most, pytest.raises(MegarollError, match=f"at most {most}, not"):
        SpeechParams(top_k=most + 1)


@pytest.mark.parametrize(
    "fields",
    [
        *({name: value} for name in ("top_k", "top_p", "ras_top_p", "max_frames") for value in (0, -2, "1")),
        *({name: value} for name in ("temperature", "ras_temperature", "repetition_penalty") for value in (-1, np.nan)),
        {"seed": 0.5},
        {"max_tokens": 5},
    ],
    ids=str,
)
def test_bad_parameters_are_refused_by_name(fields):
    with pytest.raises(MegarollError, match=next(iter(fields))):
        SpeechParams(**fields)


@pytest.mark.parametrize("count", [1000, pytest.param(SEEDS, marks=pytest.mark.slow)])
def test_seeded_first_tokens_keep_their_distribution(new, speaker, count):
    engine = new(ends=True, block_size=1, max_batch_size=256)
    tokens, _ = engine.text_generation_controller.tokenize_prompt("Hello.")
    results = []
    for first in range(0, count, 1000):
        params = (SpeechParams(seed=seed, max_frames=1) for seed in range(first, first + 1000))
        ids = [engine.scheduler.add_request(None, tokens, None, each) for each in params]
        engine.run_engine()
        results += map(engine.scheduler.completed_request_pool.pop, ids)
    codes = [CODES if token == END else token - FIRST for result in results for token in result.generated_tokens]
    assert_drawn_from(codes, distribution(Reference(speaker).logits(results[0])[0][0], SpeechParams(), []))


@pytest.mark.parametrize(
    ("fields", "history"),
    [
        ({"temperature": 2.5, "top_p": 1, "top_k": 7}, []),
        ({"temperature": 0.4, "top_p": 0.5}, [0, 1, 2, 3, 0]),  # the duplicate is five back
        ({"temperature": 0.4, "top_p": 0.5}, [5, 0, 1, 2, 0]),
        ({"ras_temperature": 3, "ras_top_p": 0.4}, [1, 1]),
        ({"repetition_penalty": 3, "top_p": 1}, [0, 1, *range(10, 25)]),  # 0 has left the window, and 1 has not
        ({"top_p": 0.01}, []),
    ],
    ids=str,
)
def test_each_setting_keeps_its_distribution(fields, history):
    params = SpeechParams(**fields)
    (drawn,) = drawn_at([7], params, history)
    assert_drawn_from(drawn.tokens.tolist(), distribution(LOGITS, params, history))
    np.testing.assert_allclose(drawn.log_probs, LOGITS.log_softmax(0)[drawn.tokens], atol=1e-5)


def test_positions_draw_alike_and_independently():
    params = SpeechParams(top_k=4, top_p=1)
    expected = distribution(LOGITS, params, [])
    tokens = [drawn.tokens.tolist() for drawn in drawn_at([6, 7, 8, 100, 32_000], params, [])]
    pairs = {(a, b): expected[a] * expected[b] for a in expected for b in expected}
    for earlier, later in itertools.pairwise(tokens):
        assert_drawn_from(list(zip(earlier, later, strict=True)), pairs)
    assert_drawn_from(np.ravel(tokens).tolist(), expected)
    with pytest.raises(AssertionError):  # a temperature that is off by a half shows
        assert_drawn_from(np.ravel(tokens).tolist(), distribution(LOGITS * 1.5, params, []))


def test_each_request_of_a_batch_follows_its_own_settings(new, speaker):
    params = [
        SpeechParams.greedy(max_frames=24),
        SpeechParams.greedy(max_frames=24, repetition_penalty=4),
        SpeechParams(max_frames=24, seed=1, temperature=0, repetition_penalty=0.3, ras_temperature=5),
        SpeechParams(max_frames=24, seed=2, temperature=5, top_k=2),
        SpeechParams(max_frames=24, seed=3, temperature=5, top_p=0.3, ras_top_p=0.2),
    ]
    reference, surprises = Reference(speaker), []
    for result, each in zip(frames_only(new(ends=True), ["Hello."] * 5, params), params, strict=True):
        assert {*result.generated_tokens} <= {END, *range(FIRST, FIRST + CODES)}
        codes = [CODES if token == END else token - FIRST for token in result.generated_tokens]
        rows = reference.logits(result)[0]
        assert all(code in distribution(rows[step], each, codes[:step]) for step, code in enumerate(codes))
        surprises.append(codes != rows.argmax(1).tolist())
    assert surprises == [False, True, True, True, True]


def test_unseeded_requests_follow_the_engine_s_seed(new):
    def frames(seed):
        results = new(random_seed=seed).generate(["Hi."] * 2, sampling_params=lasting(4, seed=None))
        return [result.frames for result in results]

    assert frames(0) == frames(0) != frames(1) and frames(0)[0] != frames(0)[1]
