"""tests/faults/version1 was written by the first release. Never write it again: later releases must open it whole."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from support.command import assert_one_line, parse_rows, run_here
from support.tiny_speech import never_ending, save_tiny_speech

import megaroll
from megaroll import Regex, SamplingParams, rl
from megaroll.base.errors import UnsupportedError

SAMPLES = Path(__file__).with_name("version1")
GENERATE = "generate run --input rows.jsonl --output samples.jsonl -n 2 --max-tokens 4 --device cpu --resume"
EVAL = "eval run --answers rows.jsonl --max-tokens 2 --device cpu --output evals"
SPEAK = (
    "speak speaker -i texts.jsonl --reference codes.npy --reference-text Said. --max-frames 1 --device cpu -o spoken"
)
SPEAK += " --resume"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """A copy. The records hold the run's absolute path, and a sweep goes by its files' times."""
    shutil.copytree(SAMPLES, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    for name in ("samples.jsonl.run.json", "evals/settings.json", "spoken/results.jsonl.run.json"):
        Path(name).write_text(Path(name).read_text().replace("/somewhere", str(tmp_path.resolve())))
    for path in Path("run").rglob("*"):
        os.utime(path, ns=(0, 0))


def rows_in(path):
    return parse_rows(path.read_text())


def assert_holds(now, then):
    """Later releases may add fields."""

    def known(new, old):
        return {name: known(new[name], old[name]) for name in old} if isinstance(old, dict) else new

    assert [known(row, old) for row, old in zip(now, then, strict=True)] == then


def test_a_converted_checkpoint_gives_the_same_bits():
    rows = rows_in(SAMPLES / "samples.jsonl")
    with megaroll.load("run", device="cpu") as engine:
        results = engine.score([row["input"]["prompt"] for row in rows], [row["tokens"] for row in rows])
        (ended,) = engine.generate("a", sampling_params=SamplingParams.greedy(logit_bias={0: 100}))
    assert [result.generated_log_probs for result in results] == [row["logprobs"] for row in rows]
    assert ended.finish_reason == "stop"


def test_generate_resumes(capfd):
    lines = Path("samples.jsonl").read_bytes().splitlines(keepends=True)
    Path("samples.jsonl").write_bytes(b"".join(lines[:3]))
    assert "Resuming: 1 of 3 prompts" in run_here(capfd, *GENERATE.split()).stderr
    assert_holds(rows_in(Path("samples.jsonl")), rows_in(SAMPLES / "samples.jsonl"))


def test_speak_resumes(capfd):
    """The sample has the first of two texts. Its model is made anew, so only that text's bits are known."""
    save_tiny_speech(Path("speaker"), change=never_ending)
    assert "1 text (0 failed" in run_here(capfd, *SPEAK.split()).stderr
    kept, added = rows_in(Path("spoken/results.jsonl"))
    assert [kept] == rows_in(SAMPLES / "spoken/results.jsonl") and added.keys() >= kept.keys()
    assert Path("spoken/000000.wav").read_bytes() == (SAMPLES / "spoken/000000.wav").read_bytes()
    assert Path("spoken", added["audio"]).stat().st_size == Path("spoken/000000.wav").stat().st_size

    Path("spoken/results.jsonl.run.json").write_text('{"version": 2}\n')
    assert_one_line(run_here(capfd, *SPEAK.split()), "has format version 2")


def test_eval_resumes(capfd):
    Path("evals/results.jsonl").unlink()
    result = run_here(capfd, *EVAL.split())
    assert result.returncode == 0 and "done in" not in result.stderr
    assert_holds(rows_in(Path("evals/results.jsonl")), rows_in(SAMPLES / "evals/results.jsonl"))

    shutil.rmtree("evals/figures")
    assert "done in" in run_here(capfd, *EVAL.split()).stderr
    for name in ("evals/results.jsonl", "evals/samples/0/rows.jsonl"):
        then = rows_in(SAMPLES / name)
        assert_holds(rows_in(Path(name))[: len(then)], then)


def test_stored_answers_are_graded_again(capfd):
    path = Path("evals/samples/0/rows.jsonl")
    first, *others = rows_in(path)
    first["details"] |= {"responses": [rf"\boxed{{{first['target']}\sqrt{{2}}}}"], "scores": {"numeric_match": 1.0}}
    for row in others:
        row["details"]["responses"] = [f"#### Step 9: add\nIt is {row['target']}."]
    path.write_text("".join(json.dumps(row) + "\n" for row in (first, *others)))
    old = shutil.copytree("evals", "old")
    compared = run_here(capfd, "compare", "old", "evals")
    assert f"{len(others) / (len(others) + 1):.4f}" in compared.stdout
    assert path.read_bytes() == Path(old, "samples/0/rows.jsonl").read_bytes()

    assert "done in" not in run_here(capfd, *EVAL.split()).stderr
    assert [row["score"] for row in rows_in(path)] == [0] + [1] * len(others)
    assert rows_in(path)[0]["details"]["old_scores"] == {"numeric_match": 1.0}
    assert rows_in(Path("evals/figures/0/rows.json"))[0]["version"] == 2

    shutil.rmtree("old/samples")
    assert "done in" not in run_here(capfd, *EVAL.replace("evals", "old").split()).stderr
    then = [(row["metric"] + " (old grader)", row["value"]) for row in rows_in(SAMPLES / "evals/results.jsonl")]
    assert [(row["metric"], row["value"]) for row in rows_in(Path("old/results.jsonl"))] == then


def test_json_lines_under_another_suffix_resume(capfd):
    Path("samples.jsonl").rename("samples.json")
    Path("samples.jsonl.run.json").rename("samples.json.run.json")
    assert run_here(capfd, *GENERATE.replace("samples.jsonl", "samples.json").split()).returncode == 0
    assert_holds(json.loads(Path("samples.json").read_text()), rows_in(SAMPLES / "samples.jsonl"))


def test_rollouts_resume():
    saved, expected = pickle.loads(Path("rollouts.pkl").read_bytes()), json.loads(Path("rollouts.json").read_text())
    assert saved.tokens == expected["finished"] and saved.unfinished[0][0].tokens
    assert saved.samples[0].sampling_params.structured_output == Regex("[a-z]{2}")
    with megaroll.load("run", device="cpu") as engine:
        resumed = rl.rollout(engine, [], sampling_params=SamplingParams(), resume=saved)
    assert (resumed.tokens, resumed.log_probs.tolist()) == (expected["resumed"], expected["log_probs"])


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (GENERATE, "samples.jsonl.run.json"),
        (EVAL, "evals/settings.json"),
        (EVAL, "evals/figures/0/rows.json"),
        (EVAL, "evals/samples/0/rows.jsonl"),
    ],
)
def test_newer_results_are_refused(command, name, capfd):
    newest = 2 if "figures" in name else 1
    Path(name).write_text(newer := f'{{"version": {newest + 1}}}\n')
    cause = f"{name} has format version {newest + 1}, and this megaroll reads up to {newest}; upgrade"
    assert_one_line(run_here(capfd, *command.split()), cause)
    assert Path(name).read_text() == newer


def test_a_newer_checkpoint_and_newer_rollouts_are_refused():
    torch.save({"megaroll": {"version": 4}}, "run/iter_0000000/common.pt")
    with pytest.raises(UnsupportedError, match="iter_0000000 has format version 4"):
        megaroll.load("run")
    data = Path("rollouts.pkl").read_bytes().replace(b"K\x01", b"K\x04", 1).replace(b"Sample", b"Future")
    with pytest.raises(UnsupportedError, match="Rollouts has format version 4"):
        pickle.loads(data)
