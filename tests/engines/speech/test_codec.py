"""The codec against one that keeps no state, and audio files in and out."""

import io
import os
import sys
import wave

import av
import numpy as np
import pytest
import soundfile
import soxr
import torch
from support.limits import limit
from support.tiny_speech import CODES, PlainCodec, bits, chirp, lasting

from megaroll import MegarollError, VoiceReference
from megaroll.controllers.speech import reading
from megaroll.controllers.speech.writing import FORMATS, Writer
from megaroll.models.speech.codec import Codec


def saved(samples, rate, container, encoding=None, varying=False, **options):
    buffer = io.BytesIO()
    if container.isupper():
        soundfile.write(buffer, samples, rate, encoding, format=container)
        return buffer.getvalue()
    with av.open(buffer, "w", format=container, options=options) as file:
        stream = file.add_stream(encoding, rate=rate, layout="stereo")
        if varying:  # the bit rate
            stream.codec_context.qscale, stream.codec_context.global_quality = True, 236
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples.T), format="fltp", layout="stereo")
        frame.sample_rate, frame.pts = rate, 0
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return buffer.getvalue()


def likeness(found, expected):
    """Their correlation at the best delay, since lossy formats add one."""
    size = 1 << 17
    products = np.fft.irfft(np.fft.rfft(found, size) * np.fft.rfft(expected, size).conj())
    return products.max() / (expected**2).sum()


def test_decoding_in_any_pieces_past_the_window(new, talker):
    codec, generator = new().model.codec, np.random.default_rng(0)
    frames = generator.integers(CODES, size=(150, 10))  # the later codebooks are smaller, and clamp
    expected = PlainCodec(talker).decode(frames)
    assert expected.std() > 0.05
    for cuts in ([], [1, 2, 3, 20, 127, 128, 129]):
        state = {}
        found = [samples for part in np.split(frames, cuts) for samples in codec.decode(part, state)]
        np.testing.assert_allclose(np.concatenate(found), expected, rtol=0, atol=1e-5)


def test_encoding_past_the_encoder_s_window_of_512(new, talker):
    engine, noise = new(), np.random.default_rng(0).normal(0, 0.3, 140 * 2048 - 77).astype(np.float32)
    plain, state = PlainCodec(talker), {}
    expected = plain.latent(noise)
    pieces = torch.tensor(np.pad(noise, (0, 77)))[None].split(9 * 2048, dim=1)
    found = torch.cat([engine.model.codec._encoder(piece, state) for piece in pieces], dim=1)
    assert (found - expected).abs().max() < 2e-5
    assert all((found - PlainCodec(talker, window).latent(noise)).abs().max() > 2e-4 for window in (511, 513))
    assert (engine.encode_audio((noise, 44100)) == plain.quantize(expected)).all(0).mean() > 0.98  # but for near ties


@pytest.mark.parametrize(
    ("container", "encoding", "rate"),
    [
        *[("WAV", "PCM_16", 8000), ("WAV", "PCM_U8", 22050), ("WAVEX", "PCM_24", 96000), ("WAV", "FLOAT", 44100)],
        *[("FLAC", None, 48000), ("AIFF", None, 44100), ("MP3", None, 24000), ("OGG", "VORBIS", 16000)],
        *[("OGG", "OPUS", 48000), ("ipod", "aac", 44100), ("adts", "aac", 32000), ("webm", "libopus", 48000)],
    ],
)
def test_usual_formats_rates_and_channels(container, encoding, rate):
    sound = chirp(0.5, rate)
    found = reading.mono(saved(np.stack([1.5 * sound, 0.5 * sound], 1), rate, container, encoding), 44100)
    assert found.dtype == np.float32 and abs(len(found) - 22050) < 3000
    assert likeness(found, chirp(0.5)) == pytest.approx(1, abs=0.06)


def test_an_mp3_file_is_read_whole_and_without_gaps():
    found = reading.mono(saved(sound := chirp(2), 44100, "MP3"), 44100)
    assert np.abs(found - sound)[3000:-3000].max() < 0.1
    sound[:9000] = np.random.default_rng(0).normal(0, 0.2, 9000)  # by its first packets, the file would be short
    headless = saved(np.stack([sound] * 2, 1), 44100, "mp3", "libmp3lame", varying=True, write_xing="0")
    assert 0 <= len(reading.mono(headless, 44100)) - len(sound) < 3000


def test_a_tag_that_is_not_utf_8_does_no_harm():
    clean = saved(np.stack([chirp(0.1)] * 2, 1), 44100, "WAV", "PCM_16")
    tagged = clean.replace(b"data", b"LIST\x10\0\0\0INFOINAM\4\0\0\0caf\xe9data", 1)
    assert np.array_equal(reading.mono(tagged, 44100), reading.mono(clean, 44100))


def test_files_with_tags_or_without_a_length_read_like_clean_ones():
    sound, tag = np.stack([chirp(0.3)] * 2, 1), b"ID3\x04\0\0\0\0\0\x14" + bytes(20)
    wav, aac, mp3 = saved(sound, 44100, "WAV"), saved(sound, 44100, "adts", "aac"), saved(sound, 44100, "MP3")
    pairs = [(wav, wav[:40] + size + wav[44:]) for size in (bytes(4), b"\xff" * 4)]
    pairs += [(aac, tag + aac), (mp3, tag + mp3 + b"TAG" + bytes(125))]
    for clean, other in pairs:
        assert np.array_equal(reading.mono(other, 44100), reading.mono(clean, 44100))


def test_a_playlist_is_not_followed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("voice.wav", chirp(0.1), 44100)
    with pytest.raises(MegarollError, match="save it as WAV"):
        reading.mono(b"ffconcat version 1.0\nfile voice.wav\n", 44100)


def test_every_form_of_a_voice_is_the_same_voice_and_is_encoded_once(new, tmp_path, monkeypatch):
    engine, sound, calls, encode = new(), chirp(0.31), [], Codec.encode
    monkeypatch.setattr(Codec, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    (path := tmp_path / "no suffix").write_bytes(saved(sound, 44100, "WAV", "FLOAT"))
    six = np.stack([sound] * 2)
    forms = [path, str(path), path.read_bytes(), (sound, 44100), (six.T, 44100), (torch.tensor(six), 44100)]
    codes = engine.encode_audio(path)
    given = [VoiceReference("Said.", each) for each in forms]
    given += [VoiceReference("Said.", codes=each) for each in (codes, codes.tolist(), torch.tensor(codes))]
    results = bits(engine.generate(["Hi."] * len(given), references=given, sampling_params=lasting(2)))
    assert codes.shape == (10, 7) and results == results[:1] * len(given) and results[0][2]
    assert len(calls) == 2  # the file, and the samples
    path.write_bytes(saved(sound[::-1], 44100, "WAV"))
    assert not np.array_equal(engine.encode_audio(path), codes)


def test_a_bad_text_or_reference_fails_alone(new, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    sound = chirp(0.1)
    audios = [
        (tmp_path / "missing.wav", "No such file"),
        (tmp_path / "pipe", "not a regular file"),
        (b"not audio", "save it as WAV"),
        (b"\0\0\0\x18ftypM4A ", "save it as WAV"),
        (saved(sound[:0], 44100, "WAV"), "no samples"),
        ((sound * np.nan, 44100), "NaN"),
        ((sound * 32767, 44100), "from -1 to 1"),
        ((sound, 10), "sample rate"),
        (((sound * 9).astype(int), 44100), "must be floats"),
        (sound, "sample_rate"),
    ]
    codes = [([[1] * 3] * 9, "shape"), ([[0.5]] * 10, "integers"), ([[CODES]] * 10, "0 to 40"), ([[1], []], "length")]
    codes += [([[1] * 10] * 3, "transpose frames")]
    cases = [("Hi.", VoiceReference("Said.", audio), cause) for audio, cause in audios]
    cases += [("Hi.", VoiceReference("Said.", codes=each), cause) for each, cause in codes]
    cases += [(text, None, "not blank") for text in ("", " \n", None, [1, 2])]
    cases += [(f"a{mark}", None, mark) for mark in ("<|im_end|>", "<|semantic:3|>")]
    cases += [("Hi.", VoiceReference("<|voice|>", codes=[[1]] * 10), "reserves"), ("Hi.", "a.wav", "VoiceReference")]
    texts, references, causes = zip(*cases, strict=True)
    *bad, good = new().generate([*texts, "Hi."], references=[*references, None], sampling_params=lasting(2))
    for result, cause in zip(bad, causes, strict=True):
        assert result.finish_reason == "error" and cause in result.error and result.audio is None
    assert len(good.audio) == 4096


def test_the_limits_of_a_reference(new, tmp_path):
    controller = new().text_generation_controller
    with limit("Seconds of a voice reference") as most:
        assert len(reading.samples_of(saved(np.zeros(most * 8000), 8000, "FLAC")).values) == most * 8000
        with pytest.raises(MegarollError, match=f"longer than {most} seconds"):
            controller.encode(saved(np.zeros(most * 8000 + 1), 8000, "FLAC"))
    with limit("Frames of a voice reference") as most:
        assert len(controller.frames_of(VoiceReference("Said.", codes=np.zeros((10, most), int)))) == most
        with pytest.raises(MegarollError, match="shorten"):
            controller.frames_of(VoiceReference("Said.", codes=np.zeros((10, most + 1), int)))
    with limit("Bytes of a voice reference's file") as most, open(tmp_path / "large.wav", "wb") as file:
        file.truncate(most + 1)
        with pytest.raises(MegarollError, match=f"the most is {most:,}"):
            controller.encode(file.name)
    with limit("Sample rate of a voice reference") as most, pytest.raises(MegarollError, match=f"at most {most},"):
        controller.encode((chirp(0.1), most + 1))


def test_damaged_files_are_read_or_refused():
    generator, sound = np.random.default_rng(0), np.stack([chirp(0.2)] * 2, 1)
    for whole in (saved(sound, 44100, *kind) for kind in (["WAV"], ["FLAC"], ["OGG"], ["ipod", "aac"])):
        for _ in range(15):
            data = bytearray(whole[: generator.integers(60, 2 * len(whole))])
            data[generator.integers(60)] = generator.integers(256)
            try:
                assert np.isfinite(reading.mono(bytes(data), 44100)).all()
            except MegarollError as error:
                assert "recording" in str(error)


@pytest.mark.parametrize("name", FORMATS)
def test_written_formats_read_back_whole_or_in_pieces(name):
    sound, writer = chirp(0.5), Writer(name, 44100)
    pieces = b"".join(writer.write(part, last=not len(part)) for part in np.split(sound, [100, 9000, len(sound)]))
    for data in (Writer(name, 44100).write(sound, last=True), pieces):
        raw = {"format": "RAW", "subtype": "PCM_16", "samplerate": 24000, "channels": 1} if name == "pcm" else {}
        found, rate = soundfile.read(io.BytesIO(data), **raw)
        assert len(found) == rate // 2
        assert likeness(soxr.resample(found, rate, 44100), sound) == pytest.approx(1, abs=0.06)


def test_wav_needs_no_extra_and_the_rest_names_it(monkeypatch):
    for name in ("soundfile", "soxr", "av"):
        monkeypatch.setitem(sys.modules, name, None)
    with wave.open(io.BytesIO(data := Writer("wav", 44100).write(np.array([2, -2, 0.5]), last=True))) as file:
        assert np.frombuffer(file.readframes(file.getnframes()), "<i2").tolist() == [32767, -32767, 16384]
    resample = reading.fetch((chirp(0.1), 8000))
    for call in (
        lambda: Writer("mp3", 44100),
        lambda: reading.mono(data, 44100),
        lambda: reading.mono(resample, 44100),
    ):
        with pytest.raises(MegarollError, match=r"pip install 'megaroll\[speech\]'"):
            call()
