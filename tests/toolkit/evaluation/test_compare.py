"""Paired intervals, and one report of several runs."""

import json
import types
from contextlib import closing

import lxml.html
import numpy as np
import pytest
from scipy import stats
from support.command import assert_one_line, run_here
from support.evaluation import figures, in_browser, samples, write_lines
from support.tiny_hf import TEXT

from megaroll.evaluation import curves, grading, paired
from megaroll.evaluation.curves import Checkpoint, Curves
from megaroll.evaluation.grading import Grader, Response
from megaroll.evaluation.store import Results, Store
from megaroll.evaluation.tasks import Figure, Outcome, Sample


def point(values):
    return paired.Point(float(np.mean(values)), stats.sem(values), paired.PerSample(values, np.ones(len(values))))


@pytest.mark.parametrize("count", [5, 30, 1000])
def test_the_interval_is_that_of_a_paired_t_test(count):
    rng = np.random.default_rng(count)
    before = rng.normal(3, 1, count)
    after = before + rng.normal(0, 0.01, count)
    low, high = stats.ttest_rel(after, before).confidence_interval()
    gap = paired.difference(point(after), point(before))
    assert gap == (pytest.approx((low + high) / 2), pytest.approx((high - low) / 2, rel=0.02), True)


def test_equal_checkpoints_are_told_apart_in_under_one_of_twenty_trials():
    rng = np.random.default_rng(0)
    for count in (5, 20, 200):
        trials = (rng.integers(0, 2, (2, count)).astype(float) for _ in range(400))
        assert sum(paired.difference(point(ours), point(theirs)).is_clear for ours, theirs in trials) <= 28


def test_losses_are_paired_by_window(training_run, evaluate, tmp_path):
    texts = write_lines(tmp_path / "texts.jsonl", [{"text": TEXT[at : at + 40]} for at in range(0, 160, 20)])
    evaluate(training_run, "--iterations", "10,20", "--loss", texts)
    loss, perplexity, _ = Curves(Results.read(tmp_path / "out")).by_task()["texts"]
    gap = loss.difference(Checkpoint(20), Checkpoint(10))
    found = figures(tmp_path / "out")
    assert gap.is_paired and gap.value == found[20, "texts", "loss"][0] - found[10, "texts", "loss"][0]
    windows = ([each["details"]["loss"] for each in samples(tmp_path / "out", at, "texts")] for at in (20, 10))
    low, high = stats.ttest_rel(*windows).confidence_interval()
    assert gap.margin == pytest.approx((high - low) / 2, rel=0.25)  # ours weighs windows by their tokens
    assert perplexity.difference(Checkpoint(20), Checkpoint(10)).is_paired


def write_run(folder, right_by_iteration, data="same"):
    """The first so many of 40 questions are answered right, by both samples."""
    task = types.SimpleNamespace(name="sums", parts=["sums"], settings={"kind": "answers", "data": data})
    with closing(Store(folder, {"source": folder.name}, [task])) as store:
        for iteration, num_right in right_by_iteration.items():
            texts = [str(int(index < num_right)) for index in range(40)]
            graded = [Grader("numeric_match").details([Response(text, text)] * 2, ["1"]) for text in texts]
            found = [
                Sample(task="sums", id=index, prompt="?", target="1", answer=text, score=float(text), details=details)
                for index, (text, details) in enumerate(zip(texts, graded, strict=True))
            ]
            store.save(iteration, "sums", "stamp", grading.outcome("sums", found))
    return folder


def test_a_lead_within_the_noise_is_no_lead(tmp_path):
    close = Curves(Results.read(write_run(tmp_path / "close", {1: 10, 2: 20, 3: 21}))).by_task()
    assert curves.verdict(close) == (Checkpoint(3), [Checkpoint(2)]) and not close["sums"][0].is_best(Checkpoint(3))
    # Their error bars overlap, but eight answers got better and none worse.
    clear = Curves(Results.read(write_run(tmp_path / "clear", {1: 10, 2: 16, 3: 24}))).by_task()
    assert curves.verdict(clear) == (Checkpoint(3), []) and clear["sums"][0].is_best(Checkpoint(3))


@pytest.mark.parametrize(("num_right", "is_marked"), [(21, False), (39, True)])
def test_the_mark_is_explained_only_where_a_value_has_it(capfd, tmp_path, num_right, is_marked):
    folders = [write_run(tmp_path / name, {1: right}) for name, right in (("base", 20), ("run", num_right))]
    result = run_here(capfd, "compare", *folders, "-o", tmp_path / "report.html")
    assert result.returncode == 0 and ("A * marks" in result.stdout) == is_marked


def test_runs_and_a_baseline_in_a_browser(capfd, tmp_path):
    runs = {"base": {None: 10}, "<b>one": {100: 11, 200: 39}, "two": {100: 10, 200: 20}}
    folders = [write_run(tmp_path / name, right) for name, right in runs.items()]
    result = run_here(capfd, "compare", *folders, "-o", tmp_path / "report.html")
    assert "Best checkpoint: <b>one 200." in result.stdout and "+0.7250 [" in result.stdout
    page = lxml.html.fromstring(in_browser(tmp_path / "report.html", tmp_path))
    table = page.xpath("//table | //svg | //*[@class='verdict']")[0]
    names = ["base", "<b>one 100", "<b>one 200", "two 100", "two 200"]
    assert [row[0].text_content() for row in table.iter("tr")] == ["Checkpoint", *names]
    assert [cell.get("class") for cell in table.xpath(".//tr/td[1]/small")] == ["", "right", "", "right"]
    (chart,) = page.xpath("//svg[contains(@aria-label, 'pass@')]")
    assert len(chart.findall(".//polyline")) == 6 and len(chart.find_class("level")) == 2
    assert [each.text for each in chart.getnext().find_class("dashed")] == ["base pass@1", "base pass@2"]
    assert "its difference from base, with" in page.text_content()
    assert chart.xpath("text[@text-anchor='end']")[-1].text == "1"
    assert page.get_element_by_id("counts").text.startswith("29 of 40 answers changed: 29 better")
    assert json.loads(page.get_element_by_id("data").text)[0]["iterations"] == names


def test_other_questions_are_not_compared(capfd, tmp_path):
    folders = write_run(tmp_path / "a", {1: 5}), write_run(tmp_path / "b", {1: 5}, data="other")
    assert_one_line(run_here(capfd, "compare", *folders), "sums of b is left out, since it had other data")
    assert_one_line(run_here(capfd, "compare", folders[0], tmp_path), "has no settings.json")


def write_loss(folder, num_tokens, loss):
    """Of one text of 1,000 bytes."""
    task = types.SimpleNamespace(name="wiki", parts=["wiki"], settings={"kind": "text loss", "data": "same"})
    values = {"loss": loss, "perplexity": np.exp(loss), "bits_per_byte": loss * num_tokens / 1000 / np.log(2)}
    found = [Figure(task="wiki", metric=k, value=v, stderr=0.01, higher_is_better=False) for k, v in values.items()]
    with closing(Store(folder, {"source": folder.name}, [task])) as store:
        store.save(None, "wiki", "stamp", Outcome(found, []))
    return folder


def test_losses_per_token_of_two_tokenizers_are_not_compared(capfd, tmp_path):
    words = write_loss(tmp_path / "words", 250, 3.0)
    result = run_here(capfd, "compare", words, write_loss(tmp_path / "letters", 1000, 1.5))
    assert "only its bits per byte" in result.stderr and "perplexity" not in result.stdout
    assert "Best checkpoint: words." in result.stdout
    result = run_here(capfd, "compare", words, write_loss(tmp_path / "later", 250, 2.7))
    assert "tokenizers" not in result.stderr and "perplexity" in result.stdout


def test_another_definition_or_length_is_named(capfd, tmp_path):
    folders = write_run(tmp_path / "a", {1: 5}), write_run(tmp_path / "b", {1: 5})
    settings = json.loads((path := folders[1] / "settings.json").read_text())
    settings["model"]["max_length"], settings["tasks"]["sums"]["definition"] = 64, "edited"
    path.write_text(json.dumps(settings))
    notes = run_here(capfd, "compare", *folders).stderr
    assert "sums had another definition in b" in notes and "sums had max_length 64 in b" in notes
