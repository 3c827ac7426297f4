"""Incremental detokenization: a request's text, as its tokens arrive."""

from collections.abc import Sequence

from megaroll.controllers.stop_strings import StopMatcher
from megaroll.controllers.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"  # what a character decodes to until all its bytes have come, and what a stray byte stays
_MAX_CONTEXT = 8
_MAX_CHARACTER_BYTES = 4
_MAX_HELD = _MAX_CHARACTER_BYTES - 1  # SentencePiece's byte fallback shows each byte of an incomplete character
_NUM_LAST_TOKENS = _MAX_HELD * _MAX_CHARACTER_BYTES  # enough to decode the held characters again


class Detokenizer:
    """Decodes new tokens together with a few earlier ones, since a token's text can depend on what precedes it."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool, stop: Sequence[str]) -> None:
        self.text = ""
        self.stop_string: str | None = None  # the one that ended the text
        self._stop = stop
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._prompt = prompt
        self._context: list[int] | None = None
        self._pending: list[int] = []  # tokens after the context, whose text ends in an incomplete character
        self._num_settled = 0  # characters of the context and the pending tokens that are not to be added again
        self._num_seen = 0
        self._matchers = [StopMatcher(stop)] if stop else []

        # The text lacks the special tokens, so the stop strings that name one have a matcher that is shown it.
        self._stop_tokens = tokenizer.special_tokens_in(stop) if stop and skip_special_tokens else {}
        if self._stop_tokens:
            names = self._stop_tokens.values()
            self._matchers.append(StopMatcher([each for each in stop if any(name in each for name in names)]))

    @property
    def settled_text(self) -> str:
        """The text without an ending that may yet become a stop string."""
        return self.text[: _earliest([matcher.find_partial() for matcher in self._matchers])]

    def update(self, generated: list[int], *, may_stop: bool = True) -> bool:
        """Catch up with `generated`. If that completes a stop string, truncate the text and return True."""
        new = generated[self._num_seen :]
        self._num_seen = len(generated)
        for token in new:
            is_skipped = self._skip and token in self._tokenizer.special_tokens
            if self._skip_token(token, may_stop) if is_skipped else self._add_token(token, may_stop):
                self._pending = []
                return True
        return False

    def finish(self, generated: list[int]) -> None:
        """Add all that is left in one piece, even an incomplete character."""
        self._pending += generated[self._num_seen :]
        self._num_seen = len(generated)
        if self._pending:
            self.text += self._pending_text()
            self._pending = []

    def _add_token(self, token: int, may_stop: bool) -> bool:
        self._pending.append(token)
        added = self._pending_text()
        if may_stop and self._matchers:
            offsets = range(len(self.text), len(self.text) + len(added))
            if (end := _earliest([matcher.find(added, offsets) for matcher in self._matchers])) is not None:
                self._stop_at(self.text + added, end)
                return True
        if not added.endswith(_INCOMPLETE):
            self._append(added)
            if added:
                self._advance_context()
            self._pending = []
        elif len(self._pending) >= _MAX_CHARACTER_BYTES:
            self._settle_stray_bytes(added)
        return False

    def _skip_token(self, token: int, may_stop: bool) -> bool:
        if (name := self._stop_tokens.get(token)) is None:
            return False
        text = self.text + self._pending_text()
        matcher = self._matchers[-1]
        offsets = [len(text)] * len(name)
        if may_stop and (end := matcher.find(name, offsets)) is not None:
            self._stop_at(text + name, end)
            return True
        matcher.add(name, offsets)
        return False

    def _stop_at(self, text: str, end: int) -> None:
        self.text = text[:end]
        shown = (each for each in self._stop if text.startswith(each, end))
        hidden = (each for each in self._stop for name in self._stop_tokens.values() if name in each)
        self.stop_string = next(shown, None) or next(hidden, None)

    def _settle_stray_bytes(self, added: str) -> None:
        """Too many tokens are pending for one character. Add all that later ones cannot change, and forget some."""
        num_held = min(_MAX_HELD, len(added) - len(added.rstrip(_INCOMPLETE)))
        self._append(added[:-num_held])
        # The first ones stay, because with byte fallback one stray byte spoils all the bytes that follow it.
        del self._pending[_MAX_CHARACTER_BYTES:-_NUM_LAST_TOKENS]
        self._num_settled = len(self._decode(self._context_tokens() + self._pending)) - num_held

    def _append(self, piece: str) -> None:
        for matcher in self._matchers:
            matcher.add(piece, range(len(self.text), len(self.text) + len(piece)))
        self.text += piece

    def _pending_text(self) -> str:
        decoded = self._decode(self._context_tokens() + self._pending)
        return decoded[self._num_settled :]

    def _advance_context(self) -> None:
        context = self._pending
        if not (text := self._decode(context)):  # SentencePiece drops a space at the start
            context = (self._context_tokens() + context)[-_MAX_CONTEXT:]
            text = self._decode(context)
        self._context = context
        self._num_settled = len(text)

    def _context_tokens(self) -> list[int]:
        """At first, the shortest suffix of the prompt that decodes to whole characters."""
        if self._context is None:
            self._context = []
            for size in range(1, min(_MAX_CONTEXT, len(self._prompt)) + 1):
                if (text := self._decode(self._prompt[-size:])) and _INCOMPLETE not in text:
                    self._context = self._prompt[-size:]
                    self._num_settled = len(text)
                    break
        return self._context

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._skip)


def _earliest(offsets: list[int | None]) -> int | None:
    return min((offset for offset in offsets if offset is not None), default=None)
