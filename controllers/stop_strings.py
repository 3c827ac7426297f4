"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Keeps only the end of the text, so a piece costs the same however long the text has grown.

    Each character comes with its offset in the output. Those of a special token that the output skips all have the
    offset at which it would stand.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._num_kept = max(map(len, stops)) - 1
        self._recent = ""
        self._offsets: list[int] = []

    def find(self, piece: str, offsets: Sequence[int]) -> int | None:
        """The offset of the first stop string that `piece` would complete."""
        text = self._recent + piece
        starts = (text.find(stop, max(0, len(self._recent) - len(stop) + 1)) for stop in self._stops)
        first = min((start for start in starts if start >= 0), default=None)
        return None if first is None else [*self._offsets, *offsets][first]

    def add(self, piece: str, offsets: Sequence[int]) -> None:
        self._recent += piece
        self._offsets += offsets
        num_dropped = max(0, len(self._recent) - self._num_kept)
        self._recent = self._recent[num_dropped:]
        del self._offsets[:num_dropped]

    def find_partial(self) -> int | None:
        """The offset of the longest ending that may yet become a stop string."""
        recent = self._recent
        first = len(recent)
        for stop in self._stops:
            start = recent.find(stop[0], max(0, len(recent) - len(stop) + 1), first)
            while start >= 0 and not stop.startswith(recent[start:]):
                start = recent.find(stop[0], start + 1, first)
            if start >= 0:
                first = start
        return self._offsets[first] if first < len(recent) else None
