"""Mathematics, reasoning, users' scorers, and the metrics of several samples."""

import dataclasses

import datasets
import pytest
from support.command import assert_one_line
from support.evaluation import figures, samples, write_lines
from support.limits import documented

from megaroll import Choice
from megaroll.evaluation import matching, math_verifier
from megaroll.evaluation.matching import Verdict
from megaroll.evaluation.model import Model


@pytest.mark.parametrize(
    ("answer", "text", "is_right"),
    [
        ("2", r"\boxed{2\sqrt{2}}", False),
        ("2", r"The side is $2\sqrt{2}$.", False),
        ("2", r"\boxed{2x}", False),
        ("3", r"\boxed{10^3}", False),
        ("3", r"\boxed{1+3}", False),
        ("3", r"\boxed{x+3}", False),
        ("3", r"\boxed{x > 3}", False),
        ("2", r"\boxed{sqrt(2)}", False),
        ("2", r"\boxed{(1, 2)}", False),
        ("3", r"\boxed{2 or 3}", False),
        ("4", r"\boxed{3:4}", False),
        ("-1200", "#### It is -1,200 km/h", True),
        ("2.5", r"\boxed{2\frac{1}{2}}", True),
        (r"1\frac{4}{5}", r"\boxed{\frac{9}{5}}", True),
        (r"1\frac{4}{5}", r"\boxed{\frac{14}{5}}", False),
        ("18", "#### Final answer: 18\n\nChecked in 2 ways.", True),
        ("18", "#### **18**", True),
        ("1000", r"\boxed{10^3}", True),
        ("1000", r"\boxed{1{,}000}", True),
        ("42", "#### Step 1: multiply\n6 times 7 is 42.", True),
        ("1", "#### 1. Multiply\n6 times 7 is 42.", False),
        ("18", "#### 18 eggs\nQuestion: 5 more", True),
        ("7", r"\boxed{3}, no: \boxed{7}", True),
        ("5", r"\boxed{x = 5 \text{ cm}}", True),
        ("0.0000001", r"\boxed{0.0000002}", False),
        ("0.001", "It is 1e-3.", True),
        ("-5", "So -$5", True),
        (r"\frac{\sqrt{2}}{2}", r"\boxed{\dfrac{1}{\sqrt{2}}}", True),
        (r"\frac{\sqrt{2}}{2}", r"\boxed{\frac{\sqrt{3}}{2}}", False),
        ("x^2 + 2x + 1", r"So $(x+1)^2$.", True),
        ("(1, 2]", r"\boxed{(1, 2)}", False),
        (r"\sqrt{4}", "#### 2", True),
        ("2", "", False),
        ("2", r"\boxed{" * 20_000, False),
    ],
    ids=lambda value: str(value)[:24],
)
def test_mathematics(answer, text, is_right):
    assert matching.math_verdict(text, [answer]).is_right == is_right


def test_an_endless_computation_is_wrong_and_harms_no_other(monkeypatch):
    assert documented()["CPU seconds for math-verify to grade one response"] == math_verifier.MAX_SECONDS
    with monkeypatch.context() as patch:
        patch.setattr(math_verifier, "MAX_SECONDS", 0.3)
        assert matching.math_verdict(r"\boxed{9^{9^{9^9}}}", ["2"]) == Verdict(False, None, timed_out=True)
    assert matching.math_verdict(r"\boxed{\sqrt{4}}", ["2"]).is_right


@pytest.mark.parametrize(("votes", "share"), [("rrw", 1), ("rww", 0), ("rwx", 1 / 3), ("r--", 1), ("---", 0)])
def test_the_majority(votes, share):
    assert matching.majority([Verdict(vote == "r", None if vote == "-" else vote) for vote in votes]) == share


@pytest.fixture
def scripted(monkeypatch):
    """The real engine, held by a grammar to the text after each prompt's bar."""
    complete = Model.completions

    def completions(model, prompts, params, **inputs):
        texts = [prompt if isinstance(prompt, str) else prompt[-1]["content"] for prompt in prompts]
        choices = [Choice([text.split("|")[1]]) for text in texts]
        params = [dataclasses.replace(each, structured_output=own) for each, own in zip(params, choices, strict=True)]
        return complete(model, prompts, params, **inputs)

    monkeypatch.setattr(Model, "completions", completions)


def test_only_what_follows_the_reasoning_is_graded(tiny, evaluate, scripted, tmp_path):
    prompts = [
        "|<think>maybe it is 18",
        "|<think>#### 7\n</think>It is 18.",
        "|it is 18|<think>",
        "|18 and so on" + "!" * 40,
    ]
    rows = write_lines(tmp_path / "sums.jsonl", [{"prompt": prompt, "answer": 18} for prompt in prompts])
    evaluate(tiny(), "--answers", rows, "-n", 2, "--max-tokens", 40)
    details = [sample["details"] for sample in samples(tmp_path / "out", "model", "sums")]
    assert [(each["scores"]["numeric_match"], each["scores"]["truncated"]) for each in details] == [
        (0, 1),
        (1, 0),
        (0, 1),
        (1, 1),
    ]
    assert [each["finish_reasons"][0] for each in details] == ["stop", "stop", "stop", "length"]
    found = {metric: value for (_, _, metric), (value, _) in figures(tmp_path / "out").items()}
    assert (found["avg@2"], found["maj@2"], found["truncated"]) == (0.5, 0.5, 0.75)
    assert found["mean_length"] == sum(sum(each["lengths"]) for each in details) / 8


def test_verl_files_and_scorers(tiny, evaluate, scripted, tmp_path):
    rows = [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"|<think>Hm.</think>{text}"}],
            "reward_model": {"style": "rule", "ground_truth": r"\sqrt{9}"},
            "extra_info": {"index": index},
        }
        for index, text in enumerate(["#### 3", "#### 4"])
    ]
    datasets.Dataset.from_list(rows).to_parquet(data := tmp_path / "sums.parquet")
    (scorer := tmp_path / "reward.py").write_text(
        "def compute_score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    assert (data_source, ground_truth) == ('sums', r'\\sqrt{9}') and solution_str.startswith('<think>')\n"
        "    return {'score': 2 * extra_info['index'] - 1, 'acc': '4' in solution_str, 'pred': 'x'}\n"
        "def plain(output, answer):\n"
        "    return output == '#### 3'\n"
        "def broken(output, answer):\n"
        "    return 1 / ('3' in output)\n"
    )

    def scores(output, *flags):
        evaluate(tiny(), "--answers", data, *flags, output=output)
        return [sample["score"] for sample in samples(tmp_path / output, "model", "sums")]

    assert scores("built-in") == scores("plain", "--scorer", f"{scorer}:plain") == [1, 0]
    assert scores("verl", "--scorer", scorer) == [-1, 1]
    assert figures(tmp_path / "built-in")[None, "sums", "math_match"][0] == 0.5
    assert figures(tmp_path / "verl")[None, "sums", "acc"][0] == 0.5
    failed = evaluate(tiny(), "--answers", data, "--scorer", f"{scorer}:broken", succeeds=False)
    assert_one_line(failed, "sums.parquet, row 2: the scorer failed with ZeroDivisionError")
    scorer.write_text(scorer.read_text().replace("#### 3", "#### 3."))
    edited = evaluate(tiny(), "--answers", data, "--scorer", f"{scorer}:plain", output="plain", succeeds=False)
    assert_one_line(edited, "has results of sums with scorer")
