"""Audio as frames arrive, aborts, and failures."""

import asyncio
import threading
from collections import Counter

import numpy as np
import pytest
from support.tiny_speech import bits, lasting, voice

from megaroll import SpeechParams


def count_closes(engine, monkeypatch):
    counts, close = Counter(), engine.scheduler._close
    monkeypatch.setattr(engine.scheduler, "_close", lambda r, *rest: (counts.update([r.request_id]), close(r, *rest)))
    return counts


@pytest.mark.parametrize(
    ("ends", "frames"), [(False, 30), (True, 30), pytest.param(False, 132, marks=pytest.mark.heavy)]
)
def test_streamed_audio_equals_whole_audio(new, ends, frames):
    engine, texts = new(ends), ["One.", "Two.", ""]
    params = [SpeechParams(seed=1, temperature=3, top_p=1) if ends else lasting(frames), lasting(5), lasting(5)]
    whole = engine.generate(texts, references=voice(), sampling_params=params)
    chunks = list(engine.stream(texts, references=voice(), sampling_params=params))
    for result in whole:
        *early, last = ours = [chunk for chunk in chunks if chunk.prompt_index == result.prompt_index]
        assert bits([last.result]) == bits([result]) and not any(chunk.finish_reason for chunk in early)
        for name, field in {"tokens": "generated_tokens", "frames": "frames", "frame_log_probs": None}.items():
            assert [item for chunk in ours for item in getattr(chunk, name)] == getattr(result, field or name)
        assert all(len(chunk.audio) == 2048 * len(chunk.frames) and chunk.sample_rate == 44100 for chunk in ours)
        if result.error is None:
            audio = np.concatenate([chunk.audio for chunk in ours])
            np.testing.assert_allclose(audio, result.audio, rtol=0, atol=1e-5)
            assert np.array_equal(audio, last.result.audio)
    assert [result.finish_reason for result in whole[::2]] == ["stop" if ends else "length", "error"]


def test_only_a_stream_gets_audio_as_its_frames_arrive(new, decoded):
    engine = new()
    other = engine.scheduler.requests[engine.scheduler.add_request("Other.", inference_parameters=lasting(50))]
    chunks = engine.stream("Hi.", sampling_params=lasting(51))
    first = next(chunks)
    assert len(first.frames) == len(engine.scheduler.requests[first.request_id].frames) == len(other.frames) == 1
    pieces = [first.frames, *(chunk.frames for chunk in chunks)]
    assert decoded == pieces and max(map(len, pieces)) == 8  # each frame once, and none of the other request's
    assert len(engine.scheduler.completed_request_pool.pop(other.request_id).frames) == 50
    decoded.after_piece = lambda: left.append(len(engine.scheduler.requests))
    left = []
    engine.generate("Hi.", sampling_params=lasting(20))
    assert left == [0, 0]


def test_the_codec_runs_outside_the_scheduler_s_lock(new, decoded):
    engine, others = new(), []

    def another_call():
        decoded.after_piece = lambda: None
        thread = threading.Thread(target=lambda: others.extend(engine.generate("Other.", sampling_params=lasting(2))))
        thread.start()
        thread.join(120)
        assert not thread.is_alive()

    for call in (engine.generate, engine.stream):
        decoded.after_piece = another_call
        assert list(call("Hi.", sampling_params=lasting(2)))[-1].finish_reason == "length"
    assert [len(result.audio) for result in others] == [4096, 4096]


@pytest.mark.parametrize("when", ["between chunks", "in a step", "in the codec"])
def test_after_an_abort_nothing_more_goes_to_the_codec_or_the_stream(new, decoded, monkeypatch, when):
    engine, seen = new(), []
    closes, runner = count_closes(engine, monkeypatch), engine._driver.loop.runner
    chunks = engine.stream(["One.", "Two."], sampling_params=[lasting(16), lasting(16, seed=1)])
    while sum(len(chunk.frames) for chunk in seen) < 20 or seen[-1].prompt_index == 0:
        seen.append(next(chunks))
    victim, launch = seen[0].request_id, runner.launch

    def abort():
        if not marks:
            marks.append(len(decoded))
        engine.abort(victim)  # again and again

    marks = []
    if when == "between chunks":
        abort()
    elif when == "in a step":
        monkeypatch.setattr(runner, "launch", lambda model_input: (launch(model_input), abort()))
    else:
        decoded.after_piece = abort
    later = list(chunks)
    assert {chunk.prompt_index for chunk in later} == {1} and later[-1].finish_reason == "length"
    assert decoded[marks[0] :] == [chunk.frames for chunk in later]
    assert sorted(closes.values()) == [1, 1]
    assert bits([later[-1].result]) == bits(new().generate("Two.", sampling_params=lasting(16, seed=1)))


def test_an_abort_stops_the_codec_of_a_whole_result(new, decoded):
    engine = new()
    decoded.after_piece = lambda: engine.abort(0)
    aborted, other = engine.generate(["One.", "Two."], sampling_params=[lasting(50), lasting(3)])
    assert (aborted.finish_reason, aborted.audio, len(other.audio)) == ("abort", None, 3 * 2048)
    assert list(map(len, decoded)) == [16, 3]


def test_closing_a_stream_or_the_engine_aborts(new, decoded, monkeypatch):
    engine = new()
    closes = count_closes(engine, monkeypatch)

    async def first_chunk():
        chunks = engine.astream(["One.", "Two."], references=voice(), sampling_params=lasting(2000))
        await anext(chunks)
        await chunks.aclose()

    asyncio.run(first_chunk())
    assert len(decoded) == 1 and sorted(closes.values()) == [1, 1]
    decoded.after_piece = engine.close
    results = engine.generate(["One.", "Two."], sampling_params=lasting(40))
    assert len(decoded) == 2 and [result.finish_reason for result in results] == ["abort"] * 2


@pytest.mark.parametrize("part", ["slow", "fast"])
def test_a_failed_batch_reports_an_error_to_each_of_its_requests(new, decoded, monkeypatch, part):
    engine, texts = new(max_batch_size=3), ["One.", "Two.", "Three.", "Waiting."]
    runner, closes = engine._driver.loop.runner, count_closes(engine, monkeypatch)
    chunks = engine.stream(texts, sampling_params=lasting(4))
    assert [next(chunks).prompt_index for _ in range(3)] == [0, 1, 2]
    stage = (runner if part == "slow" else runner._fast).stage

    def fail_once(*_):
        del stage.forward
        raise RuntimeError("out of order")

    stage.forward = fail_once
    *failed, waited = [chunk for chunk in chunks if chunk.finish_reason]
    assert [("out of order" in chunk.error, chunk.result.audio) for chunk in failed] == [(True, None)] * 3
    assert sum(map(len, decoded)) == 3 + 4 and sorted(closes.values()) == [1] * 4
    assert bits([waited.result]) == bits(new().generate("Waiting.", sampling_params=lasting(4)))


def test_a_failure_of_the_codec_is_its_request_s_alone(new, decoded):
    engine = new()

    def fail_once():
        del decoded.after_piece
        raise MemoryError

    for call in (engine.generate, engine.stream):
        decoded.after_piece = fail_once
        bad, good = [each for each in call(["One.", "Two."], sampling_params=lasting(6)) if each.finish_reason]
        assert (bad.finish_reason, good.finish_reason) == ("error", "length") and "The codec failed" in bad.error
