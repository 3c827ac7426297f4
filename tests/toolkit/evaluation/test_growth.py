"""A checkpoint costs the same, however many came before it."""

from unittest import mock

from support.evaluation import figures, write_lines

from megaroll.evaluation import curves, publisher
from megaroll.evaluation.answers import AnswersTask
from megaroll.evaluation.publisher import Publisher


def sizes_written(monkeypatch, num_tasks, seconds_per_task):
    """On a clock of its own, by which writing takes a millisecond for each result."""
    now = [0.0]
    sizes = []

    def write():
        sizes.append(num_done)
        now[0] += num_done / 1000

    monkeypatch.setattr(publisher, "monotonic", lambda: now[0])
    sweep = Publisher(write, 0)
    for num_done in range(1, num_tasks + 1):  # noqa: B007
        now[0] += seconds_per_task
        sweep.changed()
    sweep.flush()
    return sizes


def test_quick_tasks_are_published_in_linear_time_and_slow_ones_at_once(monkeypatch):
    for num_tasks in (220, 2200):
        sizes = sizes_written(monkeypatch, num_tasks, 0.01)
        assert sizes[-1] == num_tasks and sum(sizes) < 10 * num_tasks
    assert sizes_written(monkeypatch, 220, 60) == list(range(1, 221))


def test_finding_the_best_looks_at_each_point_a_few_times():
    steps = list(map(curves.Checkpoint, range(220)))
    curve = curves.Curve("task", "acc", True, None, {step: curves.Point(step[0] % 200, 0.1) for step in steps})
    with mock.patch.object(curve, "merit", wraps=curve.merit) as merit:
        assert curves.verdict({"task": [curve]}) == (steps[199], [])
        assert [step for step in steps if curve.is_best(step)] == [steps[199]]
    assert merit.call_count <= 9 * 220


def test_an_interrupted_sweep_publishes_what_it_had_put_off(evaluate, training_run, tmp_path, monkeypatch):
    monkeypatch.setattr(publisher, "_GROWTH", 0)
    monkeypatch.setattr(publisher, "_TIME_FACTOR", 1e9)
    run = AnswersTask.run
    runs = []

    def twice(task, model):
        if len(runs) == 2:
            raise KeyboardInterrupt
        runs.append(task)
        return run(task, model)

    monkeypatch.setattr(AnswersTask, "run", twice)
    questions = write_lines(tmp_path / "sums.jsonl", [{"prompt": "1 + 1", "answer": 2}])
    evaluate(training_run, "--iterations", "all", "--answers", questions, "--max-tokens", 1, succeeds=False)
    assert {iteration for iteration, _, _ in figures(tmp_path / "out")} == {10, 20}
