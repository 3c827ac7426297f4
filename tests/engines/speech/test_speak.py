"""`megaroll speak`, and the other commands on a speech model."""

import json
import sys

import numpy as np
import pytest
import soundfile
from support import command
from support.command import assert_one_line, parse_rows, run_here
from support.tiny_speech import chirp, lasting, voice

from megaroll import VoiceReference

FLAGS = ["--seed", 0, "--top-k", 6, "--max-frames", 3, "--kv-cache-tokens", 2048]


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("voice.flac", np.stack([chirp(0.3, 16000)] * 2, 1), 16000)
    np.save("codes.npy", voice().codes)
    return tmp_path


def assert_holds(path, result):
    samples, rate = soundfile.read(path)
    assert rate == 44100
    np.testing.assert_allclose(samples, result.audio, rtol=0, atol=1e-4)


def test_one_text(capfd, talker, here, new):
    arguments = "speak", talker, "--text", "Hello.", "--reference", "voice.flac", "--reference-text", "Said.", *FLAGS
    done = run_here(capfd, *arguments, "--output", "hello.wav")
    assert (done.returncode, done.stdout) == (0, "") and "cut off after 3 frames" in done.stderr
    (result,) = new().generate("Hello.", references=VoiceReference("Said.", "voice.flac"), sampling_params=lasting(3))
    assert_holds("hello.wav", result)
    assert_one_line(run_here(capfd, *arguments, "--output", "hello.wav"), "--overwrite")
    assert run_here(capfd, *arguments, "--output", "hello.wav", "--overwrite", "--format", "flac").returncode == 0
    assert soundfile.info("hello.wav").format == "FLAC"
    assert {path.name for path in here.iterdir()} == {"voice.flac", "codes.npy", "hello.wav"}


def test_a_file_of_texts_and_resuming_it(capfd, talker, here, new, monkeypatch):
    rows = [
        "Text;Reference;Reference Text",
        "One.;;",
        "",
        "Two.;../voice.flac;Said.",
        ";;x",
        "Four.;gone.wav;x",
        "Five.",
    ]
    (here / "in").mkdir()
    (here / "in" / "texts.csv").write_text("\r\n".join(rows), encoding="utf-8-sig")
    arguments = (
        "speak",
        talker,
        "-i",
        "in/texts.csv",
        "--reference",
        "codes.npy",
        "--reference-text",
        "A sample.",
        *FLAGS,
    )
    done = run_here(capfd, *arguments, "-o", "whole")
    assert done.returncode == 0 and "5 texts (2 failed, 3 cut off)" in done.stderr
    found = parse_rows((here / "whole" / "results.jsonl").read_text())
    assert [row["audio"] for row in found] == ["000000.wav", "000001.wav", None, None, "000004.wav"]
    assert found[2]["error"].startswith("line 5: the row has no text") and "gone.wav" in found[3]["error"]
    voices = [voice(), VoiceReference("Said.", "voice.flac"), voice()]
    results = new().generate(["One.", "Two.", "Five."], references=voices, sampling_params=lasting(3))
    for row, result in zip([row for row in found if row["audio"]], results, strict=True):
        assert (row["frames"], row["logprobs"]) == (result.frames, result.frame_log_probs)
        assert_holds(here / "whole" / row["audio"], result)

    speak = sys.modules["megaroll.cli.speak"]
    saved, save = [], speak._save

    def interrupted(result, *rest):
        saved.append(result.prompt_index)
        if len(saved) == 2:
            raise KeyboardInterrupt
        return save(result, *rest)

    monkeypatch.setattr(speak, "_save", interrupted)
    assert run_here(capfd, *arguments, "-o", "parts").returncode == 130
    assert_one_line(run_here(capfd, *arguments, "-o", "parts"), "not empty")
    assert_one_line(run_here(capfd, *arguments, "-o", "parts", "--resume", "--top-k", 5), "top_k 6, not 5")
    assert run_here(capfd, *arguments, "-o", "parts", "--resume").returncode == 0 and saved.count(saved[0]) == 1
    for name in ("results.jsonl", "000000.wav", "000001.wav", "000004.wav"):
        assert (here / "parts" / name).read_bytes() == (here / "whole" / name).read_bytes()

    (here / "in" / "texts.csv").write_text("text\nOne.\n<|voice|>\n")
    (here / "parts" / "mine.wav").touch()
    assert run_here(capfd, *arguments, "-o", "parts", "--overwrite").returncode == 0
    assert {path.name for path in (here / "parts").glob("*.wav")} == {"000000.wav", "mine.wav"}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o a.wav", "--text TEXT or --input FILE"),
        ("--text Hi -o a.txt", "must end in"),
        ("--text Hi -o gone/a.wav", "folder is missing"),
        ("--text Hi -o a.wav --top-k 31", "top_k must be at most 30"),
        ("--text Hi -o a.wav --max-loras 2", "No such option"),
        ("--text Hi -o a.wav --reference voice.flac", "go together"),
        ("--text Hi -o a.wav --reference gone.wav --reference-text Hi", "gone.wav"),
        ("--text Hi -o a.wav --reference texts.txt --reference-text Hi", "save it as WAV"),
        ("--text Hi -o a.wav --reference texts.npy --reference-text Hi", "numpy.save"),
        ("--input texts.txt -o a.wav", "is a folder"),
        ("--input texts.txt -o texts.txt/out", "Cannot write texts.txt/out"),
        ("--input texts.txt -o . --resume", "not empty"),
    ],
)
def test_mistakes_are_one_line_and_write_nothing(capfd, talker, here, flags, cause):
    for name in ("texts.txt", "texts.npy"):
        (here / name).write_text("Hi.\n")
    assert_one_line(run_here(capfd, "speak", talker, *flags.split()), cause)
    assert len(list(here.iterdir())) == 4


def test_a_text_that_fails_writes_nothing(capfd, talker, here):
    done = run_here(capfd, "speak", talker, "--text", "Hi<|im_end|>", "-o", "a.wav", *FLAGS)
    assert_one_line(done, "reserves")
    assert not (here / "a.wav").exists()


def test_a_missing_extra_is_one_line(capfd, talker, here, monkeypatch):
    for name in ("soundfile", "av"):
        monkeypatch.setitem(sys.modules, name, None)
    for flags in ("-o a.mp3", "-o a.wav --reference voice.flac --reference-text Hi"):
        assert_one_line(run_here(capfd, "speak", talker, "--text", "Hi", *flags.split()), "megaroll[speech]")


def test_the_other_commands(capfd, talker, tiny, here):
    facts = json.loads(run_here(capfd, "inspect", talker, "--json").stdout)
    assert facts["architecture"]["speech"]["num_codebooks"] == 10 and facts["layouts"]["tensor_parallel"] == [1, 2, 4]
    (here / "task.jsonl").write_text('{"prompt": "a", "answer": "b"}\n')
    for name, flags in {"generate": "-p Hi", "convert": "out --to hf", "eval": "--answers task.jsonl -o evals"}.items():
        assert_one_line(run_here(capfd, name, talker, *flags.split()), "This is a speech model")
    assert_one_line(run_here(capfd, "speak", tiny(), "--text", "Hi", "-o", "a.wav"), "no speech model")


@pytest.mark.heavy
@pytest.mark.parametrize("layout", ["--tp", "--dp"])
def test_on_two_ranks(talker, here, new, layout):
    (here / "texts.txt").write_text("One.\nTwo.\nThree.\n")
    done = command.run(command.MEGAROLL, "speak", talker, "-i", "texts.txt", "-o", "out", layout, 2, *FLAGS)
    assert done.returncode == 0, done.stderr
    for result in new().generate(["One.", "Two.", "Three."], sampling_params=lasting(3)):
        assert_holds(f"out/{result.prompt_index:06d}.wav", result)
