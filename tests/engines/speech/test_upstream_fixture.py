"""Against what fish-speech computed from the same random weights."""

import json

import numpy as np
import pytest
from support.paths import FIXTURES, needs

import megaroll
from megaroll import SpeechParams, VoiceReference
from megaroll.controllers.speech import sampling
from megaroll.engines.speech.runner import FastDecoder

FOLDER = FIXTURES / "speech_s2"
pytestmark = needs(FOLDER)


@pytest.fixture(scope="module")
def expected():
    return json.loads((FOLDER / "expected.json").read_text())


@pytest.fixture(scope="module")
def engine():
    with megaroll.load(FOLDER, kv_cache_tokens=2048, block_size=4) as engine:
        yield engine


def reference_of(case):
    return case["reference_text"] and VoiceReference(case["reference_text"], codes=case["reference_codes"])


@pytest.mark.parametrize("number", range(4))
def test_prompt_tokens_frames_and_logits(engine, expected, number, monkeypatch):
    """In one engine, so that the third case meets the second's cache with other residual codes."""
    case, slow, fast = expected["cases"][number], [], []
    sample, likeliest = sampling.sample, FastDecoder._likeliest

    def watch_slow(kernels, logits, *rest):
        slow.extend(logits.tolist())
        return sample(kernels, logits, *rest)

    def watch_fast(runner, hidden, draws):
        fast.extend(runner.stage.logits(hidden).tolist())
        return likeliest(runner, hidden, draws)

    monkeypatch.setattr(sampling, "sample", watch_slow)
    monkeypatch.setattr(FastDecoder, "_likeliest", watch_fast)
    params = SpeechParams.greedy(max_frames=expected["max_new_tokens"])
    (result,) = engine.generate(case["text"], references=reference_of(case), sampling_params=params)
    assert result.prompt_tokens == case["prompt_token_ids"]
    assert result.generated_tokens == case["semantic_tokens"]
    assert (result.frames, result.finish_reason) == (case["frames"], case["finish_reason"])
    np.testing.assert_allclose(slow, case["slow_logits"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(fast[:9], case["fast_logits_first_frame"], rtol=0, atol=1e-4)


def test_all_cases_in_one_batch(engine, expected):
    cases, params = expected["cases"], SpeechParams.greedy(max_frames=8)
    texts, references = [case["text"] for case in cases], list(map(reference_of, cases))
    results = engine.generate(texts, references=references, sampling_params=params)
    assert [result.frames for result in results] == [case["frames"] for case in cases]
    np.testing.assert_allclose(results[1].audio, expected["codec"]["decode"]["waveform"], rtol=0, atol=1e-5)


def test_the_codec(engine, expected):
    codec, time = expected["codec"], np.arange(9000) / 44100
    audio = engine.decode_audio(codec["decode"]["codes"])
    np.testing.assert_allclose(audio, codec["decode"]["waveform"], rtol=0, atol=2e-6)
    audio = engine.decode_audio(codec["decode_past_window"]["codes"])
    np.testing.assert_allclose(audio[-512:], codec["decode_past_window"]["waveform_tail"], rtol=0, atol=2e-6)
    sound = 0.5 * np.sin(2 * np.pi * (200 * time + 4000 * time**2))
    assert engine.encode_audio((sound, 44100)).tolist() == codec["encode"]["codes"]
