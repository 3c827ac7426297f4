"""/v1/audio/speech on a real server, through the openai package."""

import asyncio
import base64
import io
import time
import wave
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import openai
import psutil
import pytest
import requests
import soundfile
from support.command import assert_one_line, run_here
from support.router import routing
from support.server import MODEL, serving
from support.tiny_speech import END, chirp, frames_only, lasting, voice

from megaroll import SpeechParams, VoiceReference
from megaroll.controllers.speech.writing import Writer
from megaroll.engines.frontend.outputs import Delta, Finish
from megaroll.models.speech.codec import PIECE_FRAMES
from megaroll.server import voices as server_voices
from megaroll.server.messages import FinishStats, GenerationRequest
from megaroll.server.output_stream import OutputStream
from megaroll.server.routes.speech import _Audio
from megaroll.web.bodies import HttpError

PATH = "/v1/audio/speech"
SHORT = {"seed": 0, "top_k": 6, "max_frames": 17}
ENDLESS = {"input": "Hi.", "temperature": 0, "ras_temperature": 0, "max_frames": 8000}


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    path = tmp_path_factory.mktemp("voices") / "anna.wav"
    soundfile.write(path, chirp(0.3, 22050), 22050)
    path.with_suffix(".txt").write_text("Said.\r\n", encoding="utf-8-sig")
    return path


@pytest.fixture(scope="module")
def server(talker, recording):
    with serving(talker, "--voice", f"anna={recording}", "--enable-control", "--kv-cache-tokens", 16384) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def speech(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client.audio.speech


def assert_holds(data, result):
    samples, rate = soundfile.read(io.BytesIO(data))
    assert rate == 44100
    np.testing.assert_allclose(samples, result.audio, rtol=0, atol=1e-4)


def cpu_seconds_in_a_second(server):
    process = psutil.Process(server.process.pid)
    before = sum(process.cpu_times()[:2])
    time.sleep(1)
    return sum(process.cpu_times()[:2]) - before


def test_the_openai_package_gets_a_valid_wav_file(speech, new, tmp_path):
    answer = speech.create(model=MODEL, voice="alloy", input="Hello.", response_format="wav", extra_body=SHORT)
    answer.write_to_file(path := tmp_path / "hello.wav")
    with wave.open(str(path)) as file:
        assert file.getparams()[:4] == (1, 2, 44100, 17 * 2048)
    assert [answer.response.headers[name] for name in ("content-type", "x-finish-reason")] == ["audio/wav", "length"]
    assert_holds(path.read_bytes(), *new().generate("Hello.", sampling_params=lasting(17)))


def test_voices_by_name_data_url_and_codes_at_once(speech, new, recording):
    url = "data:audio/wav;base64," + base64.b64encode(recording.read_bytes()).decode()
    asked = [("anna", {}), ({"id": "anna"}, {}), ("default", {"reference": url, "reference_text": "Said."})]
    asked += [("anna", {"reference": voice().codes.tolist(), "reference_text": voice().text})]

    def ask(case):
        return speech.create(model=MODEL, voice=case[0], input="Hi.", extra_body=SHORT | case[1]).content

    voices = [VoiceReference("Said.", recording)] * 3 + [voice()]
    results = new().generate(["Hi."] * 4, references=voices, sampling_params=lasting(17))
    with ThreadPoolExecutor(4) as threads:
        for data, result in zip(threads.map(ask, asked), results, strict=True):
            assert_holds(data, result)


def test_recordings_that_wait_for_the_codec_hold_up_no_other_request(new):
    controller, client = new().text_generation_controller, SimpleNamespace(receive=lambda: asyncio.Event().wait())
    recording = VoiceReference("Said.", (chirp(0.01), 44100))

    async def main():
        with controller._encoding:  # as while a long one is encoded
            waiting = [asyncio.create_task(server_voices.as_codes(recording, controller, client)) for _ in range(40)]
            await asyncio.sleep(0)
            await asyncio.wait_for(server_voices.as_codes(voice(), controller, client), 60)
            assert not any(task.done() for task in waiting)
        await asyncio.gather(*waiting)

    asyncio.run(main())


def test_streamed_and_other_formats(speech, new):
    call = {"model": MODEL, "voice": "default", "input": "Hello.", "extra_body": SHORT}
    with speech.with_streaming_response.create(**call, stream_format="audio") as answer:
        assert "content-length" not in answer.headers
        assert_holds(answer.read(), *new().generate("Hello.", sampling_params=lasting(17)))
    whole, streamed = (
        np.frombuffer(speech.create(**call, response_format="pcm", **more).content, "<i2")
        for more in ({}, {"stream_format": "audio"})
    )
    assert len(whole) == round(17 * 2048 * 24000 / 44100) and np.abs(whole - streamed).max() <= 1
    for name in ("flac", "mp3", "opus"):
        info = soundfile.info(io.BytesIO(speech.create(**call, response_format=name).content))
        assert info.duration == pytest.approx(17 * 2048 / 44100, abs=0.01)


def test_a_client_that_leaves_stops_the_frames_and_the_codec(server):
    before = server.metrics()["generation_tokens_total"]
    with server.send(PATH, ENDLESS | {"stream": True}, stream=True) as answer:
        assert next(answer.iter_content(4)) == b"RIFF"
    server.wait_until_idle()
    assert server.metrics()["generation_tokens_total"] - before < 8000
    assert any(cpu_seconds_in_a_second(server) < 0.1 for _ in range(5))


@pytest.mark.parametrize("streamed", [False, True])
def test_the_codec_decodes_no_further_piece_once_the_client_has_left(new, streamed):
    engine = new()
    generation = GenerationRequest(prompts=["Hi."], params=SpeechParams(), streamed=streamed)
    frames = [[0] * engine.model.speech.num_codebooks] * 10 * PIECE_FRAMES
    decoded = []

    async def main():
        stream = OutputStream(0, generation, {0: 1})
        loop = asyncio.get_running_loop()

        def decode(*arguments):
            for piece in engine.model.codec.decode(*arguments):
                decoded.append(piece)
                loop.call_soon_threadsafe(stream.fail, 400, "The client has left.")
                yield piece

        last = Delta(0, "", [], [], [], [], frames, [], finish=Finish("stop", None, len(frames), None))
        stream.add(last, FinishStats("0", 0, 0))
        stream.finish()
        answer = _Audio(None, generation, SimpleNamespace(decode=decode), Writer("wav", 44100), "audio/wav")
        with pytest.raises(HttpError, match="has left"):
            async for _ in answer._pieces(stream):
                pass

    asyncio.run(main())
    assert len(decoded) == 1


def test_an_abort_is_never_taken_for_the_whole_audio(server):
    with ThreadPoolExecutor(1) as thread, server.send(PATH, ENDLESS | {"stream": True}, stream=True) as streamed:
        whole = thread.submit(server.send, PATH, ENDLESS)
        server.wait_for(num_requests_running=2)
        assert server.send("/abort_request", {"abort_all": True}).ok
        assert whole.result().status_code == 503
        with pytest.raises(requests.exceptions.ChunkedEncodingError):
            list(streamed.iter_content(None))
    server.wait_until_idle()


def test_through_the_router(server, new):
    (result,) = new().generate("Hello.", sampling_params=SpeechParams(**SHORT))
    with routing([server.url]) as router:
        whole, streamed = (router.post(PATH, SHORT | {"input": "Hello.", "stream": each}) for each in (False, True))
        assert_holds(whole.content, result), assert_holds(streamed.content, result)
        assert whole.headers["x-finish-reason"] == "length"
        with router.post(PATH, ENDLESS | {"stream": True}, stream=True) as aborted:
            assert router.post("/abort_request", {"abort_all": True}).ok
            with pytest.raises(requests.exceptions.ChunkedEncodingError):
                list(aborted.iter_content(None))
    server.wait_until_idle()


def test_bad_requests(server, recording, new):
    wild = {"temperature": 9, "top_p": 1, "max_frames": 1}
    results = frames_only(new(), ["Hi."] * 200, [SpeechParams(seed=seed, **wild) for seed in range(200)])
    silent = wild | {"seed": [result.generated_tokens for result in results].index([END])}
    cases = [
        ({"input": " "}, "blank"),
        ({"input": ["Hi."]}, "input must be a string"),
        ({"top_k": 31}, "at most 30"),
        ({"voice": str(recording)}, "choose from anna, default"),
        ({"reference": str(recording), "reference_text": "a"}, "data URL"),
        ({"reference": "data:audio/wav;base64,AAAA", "reference_text": "a"}, "save it as WAV"),
        ({"reference": [[99]] * 10, "reference_text": "a"}, "from 0 to 40"),
        ({"reference": [[1]] * 10}, "go together"),
        ({"response_format": "aac"}, "response_format"),
        ({"response_format": "mp3", "stream": True}, "cannot be streamed"),
        ({"stream_format": "sse"}, "stream_format"),
        ({"speed": 2}, "speed is not supported"),
        ({"max_tokens": 2}, "Unknown field"),
        (silent, "before its first frame"),
        (silent | {"stream": True}, "before its first frame"),
    ]
    for fields, cause in cases:
        answer = server.send(PATH, {"input": "Hi."} | fields)
        assert answer.status_code == 400 and cause in answer.json()["error"]["message"], fields
    for path in ("/v1/completions", "/v1/chat/completions", "/generate"):
        answer = server.send(path, {"prompt": "Hi."})
        assert answer.status_code == 400 and PATH in answer.text
    assert server.get("/v1/models")["data"][0]["id"] == MODEL and server.get("/server_info")


def test_a_bad_voice_stops_the_server_from_starting(capfd, talker, tiny, recording, tmp_path):
    (tmp_path / "noise.txt").write_text("Said.")
    cases = [
        (talker, "anna", "NAME=FILE"),
        (talker, f"anna={tmp_path}/other.wav", "transcript"),
        (talker, f"anna={tmp_path}/noise.wav", "--voice anna: Cannot read the recording"),
        (tiny(), f"anna={recording}", "for speech models"),
    ]
    for source, pair, cause in cases:
        assert_one_line(run_here(capfd, "serve", source, "--port", 0, "--kv-cache-tokens", 512, "--voice", pair), cause)


@pytest.mark.heavy
@pytest.mark.parametrize("layout", ["--tp", "--dp"])
def test_on_two_ranks(talker, recording, new, layout):
    (result,) = new().generate("Hi.", references=VoiceReference("Said.", recording), sampling_params=lasting(17))
    with serving(talker, layout, 2, "--voice", f"anna={recording}") as server, ThreadPoolExecutor(4) as threads:
        bodies = [SHORT | {"input": "Hi.", "voice": "anna", "stream": each > 1} for each in range(4)]
        for answer in threads.map(lambda body: server.send(PATH, body), bodies):
            assert_holds(answer.content, result)
