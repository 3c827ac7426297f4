"""report.html, from results that are made up to have known changes."""

import json
import types
from contextlib import closing

import lxml.html
import pytest
from support.evaluation import in_browser

from megaroll.evaluation import changes, chart
from megaroll.evaluation.curves import Checkpoint, Curve, Point
from megaroll.evaluation.report import Report
from megaroll.evaluation.store import Store
from megaroll.evaluation.tasks import Figure, Outcome, Sample

HTML = "</script><!--<img src=x onerror=\"document.title='run'\"> &amp; <b>bold</b>"
NAME = "<i>sums</i>"
ANSWERS = {
    "release": [("same", 1), ("old", 1), ("wrong", 0), ("one way", 0), ("no", 0)],
    100: [("same", 1), ("lost", 0), (HTML, 1), ("another way", 0), ("yes", 1)],
    300: [("same", 1), ("lost", 0), ("wrong", 0), ("one way", 0), ("no", 0)],
}


def write_report(folder):
    task = types.SimpleNamespace(name=NAME, parts=[NAME], settings={"stop": HTML})
    with closing(Store(folder, {"source": HTML}, [task])) as store:
        for iteration, answers in ANSWERS.items():
            accuracy = sum(score for _, score in answers) / 5
            figures = [
                Figure(task=NAME, metric="acc", value=accuracy, stderr=0.01, higher_is_better=True),
                Figure(task=NAME, metric="loss", value=1 - accuracy, stderr=None, higher_is_better=False),
                Figure(task="part", metric="acc", value=None, stderr=None, higher_is_better=True, group=NAME),
            ]
            samples = [
                Sample(task=NAME, id=index, prompt=HTML, target=HTML, answer=answer, score=score)
                for index, (answer, score) in enumerate(answers)
            ]
            store.save(iteration, NAME, "stamp", Outcome(figures, samples))
        store.failures[200] = HTML
        store.publish(Report(store).html())
    return folder / "report.html"


def parse(text):
    page = lxml.html.fromstring(text)
    assert not page.xpath("//img | //i | //link | //*[@src or @href] | //b[text()='bold']")
    return page


def test_the_page_has_curves_error_bars_and_the_best_checkpoint(tmp_path):
    page = parse(write_report(tmp_path).read_text(encoding="utf-8"))
    assert page.get_element_by_id("best").text == "100"
    assert HTML in page.find_class("failures")[0].text_content()
    accuracy, loss = page.xpath("//svg")
    assert (len(accuracy.find_class("bar")), len(loss.find_class("bar"))) == (3, 0)
    assert [dot.text_content() for dot in accuracy.find_class("best")] == ["100: 0.6000 ± 0.0100"]
    assert not loss.find_class("best")  # nothing is known of its noise
    first, second, third = ((float(dot.get("cx")), float(dot.get("cy"))) for dot in accuracy.iter("circle"))
    assert first[0] < second[0] < third[0] and second[1] < first[1] < third[1]
    (task,) = json.loads(page.get_element_by_id("data").text)
    assert [row["id"] for row in task["rows"]] == [1, 2, 4, 3] and task["rows"][1]["answers"] == ["wrong", HTML]


def test_a_browser_shows_changed_answers_as_text(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "_MAX_CHARACTERS", 7 * len(HTML) + 30)  # too few for the last changed sample
    page = parse(in_browser(write_report(tmp_path / "out"), tmp_path))
    assert page.findtext(".//title") == f"Evaluation of {HTML}"
    assert page.get_element_by_id("counts").text == (
        "4 of 5 answers changed: 2 better, 1 worse, 1 with the same score. "
        "This page holds the text of 3; samples/ has them all."
    )
    rows = [[cell.text_content() for cell in row] for row in page.xpath("//table[@id='changes']/tbody/tr")]
    assert rows[:2] == [["1", HTML, HTML, "rightold", "wronglost"], ["2", HTML, HTML, "wrongwrong", f"right{HTML}"]]


@pytest.mark.parametrize("values", [[0.0], [1.0, 1.0], [-3.0, 1e300], [2.50001, 2.50002], [0.0, 1e-9], [-2.0, -2.0]])
def test_any_values_lie_inside_the_chart(values):
    curve = Curve("task", "metric", True, None, {Checkpoint(at): Point(each, 0.0) for at, each in enumerate(values)})
    for mark in chart.lay_out([curve], list(curve.points)).lines[0].marks:
        assert chart.LEFT <= mark.x <= chart.RIGHT and chart.TOP <= mark.y <= chart.BOTTOM
