"""The samples whose answer changed between checkpoints, in the compact form that the report's script reads."""

import zlib
from dataclasses import dataclass, field
from typing import Any

from megaroll.evaluation.curves import Checkpoint, in_order, records_of
from megaroll.evaluation.store import Record, Results

_MAX_CHARACTERS = 8_000_000  # of all the samples' texts in a report
_PROMPT_CHARACTERS = 500
_ANSWER_CHARACTERS = 800

_Answer = tuple[str, float | None]  # with its score


@dataclass
class _History:
    prompt: str
    target: str
    answers: dict[Checkpoint, _Answer] = field(default_factory=dict)


class Changes:
    """Reads each file of samples once, however often the report is written."""

    def __init__(self, *runs: Results) -> None:
        self._runs = runs
        self._stamps: dict[object, str] = {}
        self._tasks: dict[str, dict[int, _History]] = {}

    def tasks(self) -> list[dict[str, Any]]:
        stamps: dict[object, str] = {
            (run.name, *key): record.stamp for run in self._runs for key, record in run.records.items()
        }
        if not self._stamps.items() <= stamps.items():  # a checkpoint was replaced
            self._stamps = {}
            self._tasks = {}
        for run, record in records_of(self._runs):
            if (run.name, record.iteration, record.name) not in self._stamps:
                self._read(run, record)
        self._stamps = stamps
        budget = _MAX_CHARACTERS // max(1, len(self._tasks))
        compared = (_compared(name, histories, budget) for name, histories in self._tasks.items())
        return [task for task in compared if len(task["iterations"]) > 1]

    def _read(self, run: Results, record: Record) -> None:
        checkpoint = Checkpoint(record.iteration, run.name)
        for sample in run.samples(record):
            if (answer := sample["answer"]) is None:
                continue
            histories = self._tasks.setdefault(sample["task"], {})
            if sample["id"] not in histories:
                prompt = sample["prompt"] or ""
                start = "…" * (len(prompt) > _PROMPT_CHARACTERS)
                histories[sample["id"]] = _History(start + prompt[-_PROMPT_CHARACTERS:], _short(sample["target"] or ""))
            histories[sample["id"]].answers[checkpoint] = (_short(answer), sample["score"])


def _short(text: str) -> str:
    """Keep both ends of a long text. A checksum of the rest keeps different texts different."""
    if len(text) <= _ANSWER_CHARACTERS:
        return text
    half = _ANSWER_CHARACTERS // 2
    return f"{text[:half]} [… {len(text) - 2 * half:,} characters, {zlib.crc32(text.encode()):08x} …] {text[-half:]}"


def _compared(name: str, histories: dict[int, _History], budget: int) -> dict[str, Any]:
    """Every changed sample keeps its scores, so counts are exact. Texts are included up to `budget` characters."""
    iterations = in_order(next(iter(histories.values())).answers)
    rows = []
    for index, history in sorted(histories.items(), key=lambda item: not _score_changed(item[1])):
        answers = [history.answers.get(iteration, ("", None)) for iteration in iterations]
        versions = {answer: place for place, answer in enumerate(dict.fromkeys(answers))}
        if len(versions) == 1:
            continue
        row = {"id": index, "at": [versions[answer] for answer in answers], "scores": [score for _, score in versions]}
        budget -= len(history.prompt) + len(history.target) + sum(len(text) for text, _ in versions)
        if budget >= 0:
            row |= {"prompt": history.prompt, "target": history.target, "answers": [text for text, _ in versions]}
        rows.append(row)
    return {"name": name, "iterations": list(map(str, iterations)), "count": len(histories), "rows": rows}


def _score_changed(history: _History) -> bool:
    return len({score for _, score in history.answers.values()}) > 1
