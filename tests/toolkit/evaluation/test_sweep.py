"""Sweeps: swapping weights, resuming, damage and watching."""

import json
import shutil
import signal
import time
import types

import pytest
from support import forked
from support.command import MEGAROLL, assert_one_line, finish, wait_until
from support.evaluation import add_iteration, contents, figures, samples, write_lines
from support.tiny_hf import TEXT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megaroll.evaluation import sweep
from megaroll.evaluation.iterations import Selection


@pytest.fixture
def loss(tmp_path):
    return ["--loss", write_lines(tmp_path / "text.jsonl", [{"text": TEXT[:80]}, {"text": TEXT[80:]}])]


@pytest.fixture
def run(training_run, tmp_path):
    return shutil.copytree(training_run, tmp_path / "exp" / "checkpoints")


def iterations(output):
    return list(dict.fromkeys(iteration for iteration, _, _ in figures(output)))


def failures(output):
    return {row["iteration"]: row["error"] for row in map(json.loads, (output / "failures.jsonl").open())}


def test_one_engine_gives_each_iteration_the_bits_of_a_fresh_one(
    training_run, tiny, evaluate, task_folder, loss, tmp_path, weight_loads
):
    tasks = [*loss, "--tasks", "choice,write", "--include-path", task_folder, "--num-fewshot", 2]
    printed = evaluate(training_run, *tasks, "--iterations", "all", "--tensorboard", tmp_path / "logs").stdout
    assert weight_loads == ["build", 20, 30]
    found = figures(tmp_path / "out")
    evaluate(tiny(seed=30), *tasks, output="alone")
    assert {(None, *key[1:]): value for key, value in found.items() if key[0] == 30} == figures(tmp_path / "alone")
    for name in ("choice", "write"):
        swept = [row | {"iteration": None} for row in samples(tmp_path / "out", 30, name)]
        assert swept == samples(tmp_path / "alone", "model", name)

    losses = {iteration: found[iteration, "text", "loss"] for iteration in (10, 20, 30)}
    assert len(set(losses.values())) == 3
    assert "{:.4f} ± {:.4f}  ".format(*min(losses.values())) in printed  # with no *, as its lead is within the noise
    evaluate(training_run, *tasks, "--iterations", "all", "--tensorboard", tmp_path / "logs")
    scalars = EventAccumulator(str(tmp_path / "logs" / "eval-out")).Reload().Scalars("eval/text/loss")
    assert [(each.step, each.value) for each in scalars] == [(step, pytest.approx(losses[step][0])) for step in losses]


@pytest.mark.parametrize(
    ("text", "selected"),
    [("ALL", ["release", 0, 10, 20, 30]), ("30, release", ["release", 30]), ("10-20", [10, 20]), ("0-:20", [0, 20])],
)
def test_selections(text, selected):
    assert [each for each in ("release", 0, 10, 20, 30) if each in Selection.parse(text)] == selected


def test_only_missing_work_is_done(run, tiny, evaluate, loss, tmp_path, weight_loads):
    evaluate(run.parent, *loss)
    assert iterations(tmp_path / "out") == [30]
    evaluate(run.parent, *loss, "--iterations", "20-")
    evaluate(run.parent, *loss, "--iterations", "20,30", "--max-batch-size", 3)
    assert weight_loads == ["build", "build"]

    before = figures(tmp_path / "out")
    (tmp_path / "other.txt").write_text(TEXT)
    log = evaluate(run.parent, *loss, "--loss", tmp_path / "other.txt", "--iterations", 20).stderr
    assert "20, other: done" in log and "text: done" not in log
    assert before.items() < figures(tmp_path / "out").items()

    # Training goes back, saves iteration 20 again, and deletes 30.
    for name in ("iter_0000020", "iter_0000030"):
        shutil.rmtree(run / name)
    add_iteration(run, 20, tiny(seed=30))
    evaluate(run.parent, *loss, "--iterations", "20,30")
    after = figures(tmp_path / "out")
    assert after[20, "text", "loss"] == after[30, "text", "loss"] == before[30, "text", "loss"]
    assert (20, "other", "loss") not in after


def test_results_of_other_settings_are_never_mixed_in(training_run, tiny, evaluate, loss, task_folder, tmp_path):
    tasks = [*loss, "--tasks", "pairs", "--include-path", task_folder]
    evaluate(training_run, *tasks)
    before = contents(tmp_path / "out")
    for arguments, cause in [
        ([tiny(), *loss], "with source"),
        ([training_run, *loss, "--dtype", "bfloat16"], "with dtype 'auto', not 'bfloat16'"),
        ([training_run, *loss, "--limit", 1], "of text with other data"),
        ([training_run, *tasks, "--chat"], "of pairs with chat False, not True"),
        ([training_run, "--tasks", "both", "--include-path", task_folder], "pairs would be reported twice"),
        ([training_run, *loss, "--iterations", "10,15"], "has no iteration 15; choose among those it has: 10, 20, 30"),
        ([tmp_path / "absent", *loss, "--overwrite"], "does not exist"),
    ]:
        assert_one_line(evaluate(*arguments, succeeds=False), cause)
    assert contents(tmp_path / "out") == before

    evaluate(training_run, *loss, "--limit", 1, "--iteration", 10, "--overwrite")
    assert sorted(contents(tmp_path / "out")) == ["results.jsonl", "samples/10/text.jsonl"]
    settings = tmp_path / "out" / "settings.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"version": 2}))
    assert_one_line(evaluate(training_run, *loss, succeeds=False), "format version 2")
    settings.unlink()
    assert_one_line(evaluate(training_run, *loss, "--overwrite", succeeds=False), "choose another --output")


def test_damaged_checkpoints_are_reported_and_the_sweep_goes_on(run, tiny, evaluate, loss, tmp_path):
    add_iteration(run, 5, tiny(), edit=lambda tensor: tensor * float("nan"))
    add_iteration(run, 25, tiny(), edit=lambda tensor: tensor * float("nan"))
    add_iteration(run, 27, tiny("qwen3"))
    (data,) = (run / "iter_0000020").glob("*.distcp")
    whole = data.read_bytes()
    data.write_bytes(whole[:1000])

    log = evaluate(run, *loss, "--iterations", "all").stderr
    assert iterations(tmp_path / "out") == [10, 27, 30]
    errors = failures(tmp_path / "out")
    assert list(errors) == [5, 20, 25] and "NaN" in errors[5] and "NaN" in errors[25] and "1,000 of its" in errors[20]
    assert "Iteration 20 is left out" in log and "1,000 of its" in (tmp_path / "out" / "report.html").read_text()
    assert "No checkpoint could be evaluated" in evaluate(run, *loss, "--iterations", 20, succeeds=False).stderr

    data.write_bytes(whole)
    evaluate(run, *loss, "--iterations", "10-20")
    assert iterations(tmp_path / "out") == [10, 20, 27, 30] and not failures(tmp_path / "out")


def test_watch_takes_each_checkpoint_only_when_it_is_complete(training_run, evaluate, loss, tmp_path, monkeypatch):
    run, output = tmp_path / "live", tmp_path / "out"
    run.mkdir()

    def training():
        """Goes on by one file whenever the sweep sleeps. It never finishes iteration 20."""
        for iteration in (10, 20, 30):
            source = training_run / f"iter_{iteration:07d}"
            shutil.copytree(source / "tokenizer", run / source.name / "tokenizer")
            files = sorted(filter(lambda file: file.is_file(), source.iterdir()), key=lambda file: file.stat().st_size)
            for file in files[:-1]:
                shutil.copy(file, run / source.name)
                yield
            (run / source.name / files[-1].name).write_bytes(files[-1].read_bytes()[:5000])
            yield
            assert not output.joinpath("results.jsonl").exists() or (iterations(output), failures(output)) == ([10], {})
            if iteration != 20:
                shutil.copy(files[-1], run / source.name)
            yield

    steps = training()
    monkeypatch.setattr(sweep, "time", types.SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: next(steps)))
    evaluate(run, *loss, "--watch", "--iterations", "0-30")
    assert iterations(output) == [10, 30] and list(failures(output)) == [20]
    evaluate(run, *loss, "--watch", "--patience-seconds", 0)


def test_a_killed_sweep_resumes_to_the_same_files(training_run, evaluate, loss, tmp_path):
    rows = [{"prompt": f"Story {number}", "answer": "x"} for number in range(8)]
    tasks = [*loss, "--answers", write_lines(tmp_path / "stories.jsonl", rows), "-n", 4, "--max-tokens", 60]
    output = tmp_path / "out"
    with forked.started(MEGAROLL, "eval", training_run, *tasks, "--watch", "--output", output) as process:
        wait_until((output / "figures" / "10" / "text.json").exists, process)
        process.send_signal(signal.SIGSTOP)
        assert_one_line(evaluate(training_run, *tasks, succeeds=False), "Another sweep is writing")
        process.kill()
        finish(process)
    num_done = len(list(output.glob("figures/*/*.json")))
    assert evaluate(training_run, *tasks, "--iterations", "all").stderr.count(": done in") == 6 - num_done
    evaluate(training_run, *tasks, "--iterations", "all", output="unbroken")
    assert contents(output) == contents(tmp_path / "unbroken")
