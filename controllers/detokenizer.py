"""Incremental detokenization: a request's text, as its tokens arrive."""

from collections.abc import Sequence

from megaroll.controllers.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"  # what a character decodes to until all its bytes have come
_MAX_CONTEXT = 8


class Detokenizer:
    """Decodes new tokens together with a few earlier ones, since a token's text can depend on what precedes it."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool, stop: Sequence[str]) -> None:
        self.text = ""
        self._tokenizer = tokenizer
        self._skip = skip_special_tokens
        self._stop = stop
        self._prompt = prompt
        self._context: list[int] | None = None
        self._context_length = self._num_decoded = 0

    @property
    def settled_text(self) -> str:
        """The text without an ending that may yet become a stop string."""
        if not self._stop:
            return self.text
        held_back = (size for stop in self._stop for size in range(1, len(stop)) if self.text.endswith(stop[:size]))
        return self.text[: len(self.text) - max(held_back, default=0)]

    def update(self, generated: list[int], *, final: bool = False, may_stop: bool = True) -> bool:
        """Catch up with `generated`. If that completes a stop string, truncate the text and return True."""
        if self._context is None:
            self._choose_context()
        assert self._context is not None
        if not (new := generated[self._num_decoded :]):
            return False
        added = self._decode(self._context + new)[self._context_length :]
        text = self.text + added
        if may_stop:
            found = [at for stop in self._stop if (at := text.find(stop, max(0, len(self.text) - len(stop) + 1))) >= 0]
            if found:
                self.text = text[: min(found)]
                self._num_decoded = len(generated)
                return True
        if final or not added.endswith(_INCOMPLETE):
            self.text = text
            self._num_decoded = len(generated)
            if added and not final:
                alone = self._decode(new)
                self._context = new if alone else self._context + new
                self._context_length = len(alone or self._decode(self._context))
        return False

    def _choose_context(self) -> None:
        """Take the shortest suffix of the prompt that decodes to whole characters."""
        self._context = []
        for size in range(1, min(_MAX_CONTEXT, len(self._prompt)) + 1):
            if (text := self._decode(self._prompt[-size:])) and _INCOMPLETE not in text:
                self._context = self._prompt[-size:]
                self._context_length = len(text)
                return

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._skip)
