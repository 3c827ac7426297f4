"""A progress bar, and the summary line of a batch job."""

import time
from abc import ABC, abstractmethod
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Finished:
    """The results of one row of the input."""

    rows: list[dict[str, Any]]  # one for each sample
    num_prompt_tokens: int = 0
    audio_seconds: float = 0.0


class Meter(ABC):
    """Counts the input's rows as they finish, and shows a progress bar on a terminal."""

    def __init__(self, total: int, unit: str) -> None:
        self.num_finished = 0
        self.num_failed = 0
        self._total = total
        self._start = time.monotonic()
        self._bar = progress_bar(unit)
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.live.stop()  # Progress.stop() would also print an empty line to a log.

    def add(self, finished: Finished) -> None:
        self.num_finished += 1
        self.num_failed += any(row["error"] for row in finished.rows)
        self._bar.advance(self._task)

    @abstractmethod
    def summary(self) -> str: ...

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._start


class TokenMeter(Meter):
    """Also counts tokens. If standard error is not a terminal, it prints a line of progress now and then."""

    def __init__(self, num_prompts: int) -> None:
        super().__init__(num_prompts, "prompts")
        self._num_prompt_tokens = 0
        self._num_generated_tokens = 0
        self._last_line_time = self._start

    def add(self, finished: Finished) -> None:
        super().add(finished)
        self._num_prompt_tokens += finished.num_prompt_tokens
        self._num_generated_tokens += sum(len(row["tokens"]) for row in finished.rows)
        self._bar.update(self._task, description=self._rate())
        if not stderr.is_terminal and time.monotonic() - self._last_line_time > SECONDS_BETWEEN_LINES:
            self._last_line_time = time.monotonic()
            stderr.print(f"{self.num_finished:,} of {self._total:,} prompts, {self._rate()}")

    def summary(self) -> str:
        failed = f" ({self.num_failed:,} failed)" if self.num_failed else ""
        return (
            f"{self.num_finished:,} prompt{'s' * (self.num_finished != 1)}{failed} "
            f"in {self._seconds:.1f} s: {self._num_prompt_tokens:,} tokens read, "
            f"{self._num_generated_tokens:,} generated, {self._rate()}"
        )

    def _rate(self) -> str:
        return f"{self._num_generated_tokens / max(self._seconds, 1e-6):,.1f} tokens/s"


class AudioMeter(Meter):
    """Also counts seconds of audio, and the texts whose audio reached the length limit."""

    def __init__(self, num_texts: int) -> None:
        super().__init__(num_texts, "texts")
        self._audio_seconds = 0.0
        self._num_truncated = 0

    def add(self, finished: Finished) -> None:
        super().add(finished)
        self._audio_seconds += finished.audio_seconds
        self._num_truncated += any(row["finish_reason"] == "length" for row in finished.rows)

    def summary(self) -> str:
        return (
            f"{self.num_finished:,} text{'s' * (self.num_finished != 1)} "
            f"({self.num_failed:,} failed, {self._num_truncated:,} cut off) "
            f"in {self._seconds:.1f} s: {self._audio_seconds:,.1f} s of audio"
        )
