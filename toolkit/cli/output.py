"""Results as rows, and rows on standard output."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TextIO

from megaroll.cli.console import printable, stderr
from megaroll.cli.prompts import Prompt
from megaroll.results_file import json_line

if TYPE_CHECKING:
    from megaroll.controllers.request import Request

_ON_REQUEST = {
    "top_logprobs": "generated_top_logprobs",
    "prompt_logprobs": "prompt_log_probs",
    "prompt_top_logprobs": "prompt_top_logprobs",
}


def result_row(prompt: Prompt, result: "Request") -> dict[str, Any]:
    row = {
        "index": result.prompt_index,
        "sample": result.sample_index,
        "text": result.generated_text,
        "tokens": result.generated_tokens,
        "logprobs": _finite(result.generated_log_probs),
        "finish_reason": result.finish_reason,
        "error": f"{prompt.place}: {result.error}" if result.error else None,
        "input": prompt.row,
    }
    row |= {name: _finite(value) for name, field in _ON_REQUEST.items() if (value := getattr(result, field))}
    if "prompt_logprobs" in row:
        row["prompt_tokens"] = list(result.prompt_tokens)
    return row


def with_reply(row: dict[str, Any], message: Mapping[str, Any]) -> dict[str, Any]:
    parts = {"reasoning": "reasoning_content", "content": "content", "tool_calls": "tool_calls"}
    return row | {name: message.get(key) for name, key in parts.items()}


def error_row(prompt: Prompt, index: int, sample: int) -> dict[str, Any]:
    """The row of a prompt that never reached the engine."""
    return {
        "index": index,
        "sample": sample,
        "text": None,
        "tokens": [],
        "logprobs": [],
        "finish_reason": "error",
        "error": f"{prompt.place}: {prompt.error}",
        "input": prompt.row,
    }


def _finite(value: Any) -> Any:
    """JSON has no infinity, so the log-probability of an impossible token is null."""
    if isinstance(value, list):
        return [_finite(item) for item in value]
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Printer:
    """Prints each prompt's rows as soon as those of all earlier prompts are out."""

    def __init__(self, stream: TextIO, *, as_text: bool, labelled: bool) -> None:
        self._stream = stream
        self._as_text = as_text
        self._labelled = labelled
        self._waiting: dict[int, Sequence[Mapping[str, Any]]] = {}
        self._next = 0
        self._is_terminal = stream.isatty()

    def write(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._waiting[rows[0]["index"]] = rows
        while self._next in self._waiting:
            self._print(self._waiting.pop(self._next))
            self._next += 1

    def finish(self) -> None:
        """Print what still waits for an earlier prompt."""
        for index in sorted(self._waiting):
            self._print(self._waiting.pop(index))

    def _print(self, rows: Sequence[Mapping[str, Any]]) -> None:
        text = "".join(map(self._text if self._as_text else json_line, rows))
        if self._is_terminal and stderr.is_terminal:
            stderr.print(
                printable(text), end=""
            )  # Both streams share a screen. This keeps the progress bar below the text.
        else:
            self._stream.write(printable(text) if self._is_terminal else text)
            self._stream.flush()

    def _text(self, row: Mapping[str, Any]) -> str:
        label = f"--- prompt {row['index']}, sample {row['sample']}\n" if self._labelled else ""
        if row["error"]:
            return f"{label}(failed)\n"
        return f"{label}{' '.join(map(str, row['tokens'])) if row['text'] is None else row['text']}\n"
