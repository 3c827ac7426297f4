"""A progress bar, and the closing line of throughput."""

import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from megaroll.cli.console import stderr

SECONDS_BETWEEN_LINES = 30


def progress_bar(unit: str) -> Progress:
    return Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TextColumn(unit + "  {task.description}", markup=False),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=stderr,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
        disable=not stderr.is_terminal,
    )


class Meter:
    """Counts finished prompts. A terminal gets a bar; a log file gets a line now and then."""

    def __init__(self, num_prompts: int) -> None:
        self.num_prompts = num_prompts
        self.num_finished = self.num_failed = self.num_prompt_tokens = self.num_generated_tokens = 0
        self._start = self._last_line = time.monotonic()
        self._bar = progress_bar("prompts")
        self._task = self._bar.add_task("", total=num_prompts)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()  # Progress.stop() would also print an empty line to a log.

    def add(self, rows: Sequence[Mapping[str, Any]], num_prompt_tokens: int) -> None:
        self.num_finished += 1
        self.num_failed += any(row["error"] for row in rows)
        self.num_prompt_tokens += num_prompt_tokens
        self.num_generated_tokens += sum(len(row["tokens"]) for row in rows)
        self._bar.update(self._task, completed=self.num_finished, description=self._rate())
        if not stderr.is_terminal and time.monotonic() - self._last_line > SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            stderr.print(f"{self.num_finished:,} of {self.num_prompts:,} prompts, {self._rate()}")

    def summary(self) -> str:
        failed = f" ({self.num_failed:,} failed)" if self.num_failed else ""
        return (
            f"{self.num_finished:,} prompt{'s' * (self.num_finished != 1)}{failed} "
            f"in {time.monotonic() - self._start:.1f} s: {self.num_prompt_tokens:,} tokens read, "
            f"{self.num_generated_tokens:,} generated, {self._rate()}"
        )

    def _rate(self) -> str:
        return f"{self.num_generated_tokens / max(time.monotonic() - self._start, 1e-6):,.1f} tokens/s"
