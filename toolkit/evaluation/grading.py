"""From a question's responses to its scores, and from those to a task's figures."""

import dataclasses
import logging
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from megaroll.evaluation import matching
from megaroll.evaluation.matching import Verdict
from megaroll.evaluation.scorers import Scorer
from megaroll.evaluation.tasks import Figure, Outcome, Sample, mean_figure

logger = logging.getLogger(__name__)

_NOT_RANKED = ("mean_length", "truncated")
_OLD = " (old grader)"
_START, _END = "<think>", "</think>"


class Response(NamedTuple):
    text: str
    content: str  # what follows the reasoning; empty if that never ends
    is_truncated: bool = False
    num_tokens: int | None = None  # None for a stored response of the first release
    finish_reason: str | None = None


class Grader(NamedTuple):
    math_metric: str | None  # numeric_match or math_match, if answers are compared as mathematics
    scorer: Scorer | None = None

    def details(
        self, responses: Sequence[Response], answers: Sequence[str], given: Any = None, row: Any = None
    ) -> dict[str, Any]:
        """`given` is the row's answer as it stands in the file. The first score is the main one."""
        count = len(responses)
        if self.scorer is not None:
            scores, verdicts = _scored(self.scorer, responses, given, row)
        else:
            verdicts = [matching.exact_verdict(each.content, answers) for each in responses]
            scores = {"exact_match": _share_right(verdicts)}
            if self.math_metric is not None:
                verdicts = [matching.math_verdict(each.content, answers) for each in responses]
                scores = {self.math_metric: _share_right(verdicts)} | scores
        if count > 1:
            sizes = sorted({count, *(2**power for power in range(count.bit_length()))})
            num_right = sum(verdict.is_right for verdict in verdicts)
            scores |= {f"pass@{k}": matching.pass_at(k, count, num_right) for k in sizes}
            scores |= {f"avg@{count}": next(iter(scores.values())), f"maj@{count}": matching.majority(verdicts)}
        details: dict[str, Any] = {"scores": scores, "responses": [each.text for each in responses]}
        if responses[0].num_tokens is not None:
            scores["mean_length"] = statistics.fmean(each.num_tokens or 0 for each in responses)
            scores["truncated"] = statistics.fmean(each.is_truncated for each in responses)
            details["finish_reasons"] = [each.finish_reason for each in responses]
            details["lengths"] = [each.num_tokens for each in responses]
        if timed_out := [index for index, verdict in enumerate(verdicts) if verdict.timed_out]:
            details["timed_out"] = timed_out
        return details


def outcome(task: str, samples: list[Sample]) -> Outcome:
    if num_timed_out := sum(len(sample.details.get("timed_out", ())) for sample in samples):
        logger.warning("%s: %d responses took math-verify too long, and count as wrong.", task, num_timed_out)
    scores = [sample.details["scores"] for sample in samples]
    names = [name for name in scores[0] if all(name in each for each in scores)]
    figures = [mean_figure(task, name, [each[name] for each in scores]) for name in names]
    unranked = [dataclasses.replace(each, higher_is_better=None) for each in figures if each.metric in _NOT_RANKED]
    return Outcome([each for each in figures if each.metric not in _NOT_RANKED] + unranked, samples)


def math_metric(is_numeric: bool, answers: Iterable[str]) -> str | None:
    return "numeric_match" if is_numeric else "math_match" if any(map(matching.has_notation, answers)) else None


def graded_again(figures: list[Figure], stored: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> Outcome:
    """The first release's results of --answers, by today's grader. Without samples they only get other names."""
    if not stored:
        return Outcome(
            [dataclasses.replace(each, metric=each.metric + _OLD, higher_is_better=None) for each in figures], []
        )
    all_answers = [(sample["target"] or "").split(" | ") for sample in stored]
    metric = math_metric(settings["numeric"], (answer for answers in all_answers for answer in answers))
    if "math" in settings and not settings["numeric"]:  # the command that adds to the folder has chosen
        metric = "math_match" if settings["math"] else None
    grader = Grader(metric)
    # There is no tokenizer here to show that the template opened the reasoning, but the responses that close it do.
    texts = [text for sample in stored for text in sample["details"]["responses"]]
    is_opened = any(_END in text and _START not in text for text in texts)
    samples = []
    for sample, answers in zip(stored, all_answers, strict=True):
        reasons = is_opened or (sample["prompt"] or "").rstrip().endswith(_START)
        responses = [Response(text, _stored_content(text, reasons)) for text in sample["details"]["responses"]]
        details = sample["details"] | grader.details(responses, answers)
        details.setdefault("old_scores", sample["details"]["scores"])
        samples.append(Sample(**{**sample, "score": next(iter(details["scores"].values())), "details": details}))
    return outcome(samples[0].task, samples)


def _stored_content(text: str, is_opened: bool) -> str:
    is_unclosed = _END not in text and (is_opened or text.lstrip().startswith(_START))
    return "" if is_unclosed else text.rpartition(_END)[2]


def _share_right(verdicts: Sequence[Verdict]) -> float:
    return sum(verdict.is_right for verdict in verdicts) / len(verdicts)


def _scored(
    scorer: Scorer, responses: Sequence[Response], given: Any, row: Any
) -> tuple[dict[str, float], list[Verdict]]:
    found = [scorer(each.text, each.content, given, row) for each in responses]
    verdicts = [
        Verdict(scores.get("acc", scores["score"]) >= 1, prediction or matching.normalized(response.content) or None)
        for (scores, prediction), response in zip(found, responses, strict=True)
    ]
    names = [name for name in found[0][0] if all(name in scores for scores, _ in found)]
    return {name: statistics.fmean(scores[name] for scores, _ in found) for name in names}, verdicts
