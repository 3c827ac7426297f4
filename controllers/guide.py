"""Structured output for one sample: its state in the grammar, its token bitmasks and its forced tokens."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from itertools import takewhile

import numpy as np
from llguidance import LLMatcher

from megaroll.base.rounding import cdiv
from megaroll.controllers import grammars
from megaroll.controllers.structures import Structure

_MAX_FORCED_TOKENS = 256  # forced tokens that are computed ahead of the sample
_SPECIAL_MARKER = b"\xff"  # starts llguidance's bytes of a special token


class TokenGuide(ABC):
    """Limits one sample's tokens. A mask has one bit for each token of the vocabulary, packed into 32-bit words."""

    defers_check = False  # if set, `fault` leaves the structure's own check of the text to the caller
    unchecked_text: str | None = None

    @abstractmethod
    def ends_after(self, generated: Sequence[int]) -> bool:
        """Whether no token can follow."""

    @abstractmethod
    def draft(self, generated: Sequence[int], proposed: list[int]) -> list[int]:
        """The draft tokens to feed after `generated`: the forced ones, or else the valid prefix of `proposed`."""

    @abstractmethod
    def masks(self, generated: Sequence[int], draft: list[int]) -> list[np.ndarray]:
        """One mask for the next token, and one for the position after each draft token."""

    @abstractmethod
    def stopped_at(self, text: str) -> None:
        """Record that a stop string ended the sample. `text` is the output, truncated at the stop string."""

    @abstractmethod
    def fault(self, generated: list[int]) -> str | None:
        """Why a finished sample does not match its structure, or None if it does."""


class Guide(TokenGuide):
    """A token is forced if the grammar allows no other. The matcher consumes forced tokens before the sample has them,
    so that they can be fed as draft tokens (jump-forward decoding).
    """

    def __init__(self, compiler: grammars.Compiler, structure: Structure, stop_tokens: Collection[int]) -> None:
        compiler.compiled(structure.grammar)  # fails now on a bad grammar; `follow` copies the matcher
        self._compiler = compiler
        self._structure = structure
        self._tables = compiler.tables
        self._num_words = cdiv(self._tables.vocab_size, 32)
        self._ends = compiler.ending_tokens(frozenset(stop_tokens))
        self._matcher: LLMatcher | None = None
        self._num_followed = 0
        self._forced: list[int] = []
        self._mask = np.empty(0, np.uint32)  # for the token after the forced ones
        self._accepting = False  # whether the text may end after the forced tokens
        self._exhausted = False  # whether it must end there
        self._truncated_text: str | None = None

    def ends_after(self, generated: Sequence[int]) -> bool:
        self.follow(generated)
        return self._exhausted and not self._forced

    def follow(self, generated: Sequence[int]) -> LLMatcher:
        """Advance the matcher over the tokens that were generated since the last call."""
        moved = self._matcher is None
        if self._matcher is None:
            self._matcher = self._compiler.compiled(self._structure.grammar).deep_copy()
        for token in generated[self._num_followed :]:
            if self._forced:
                del self._forced[0]
            elif token in self._ends and self._matcher.is_accepting():
                self._accepting = self._exhausted = True
            else:
                self._matcher.consume_token(token)
                moved = True
        self._num_followed = len(generated)
        if moved:
            self._look_ahead(self._matcher)
        return self._matcher

    def draft(self, generated: Sequence[int], proposed: list[int]) -> list[int]:
        matcher = self.follow(generated)
        if self._forced:
            return self._forced[:-1] if self._exhausted else list(self._forced)
        # Draft tokens are looked up in the prompt, where an image's placeholder may lie outside the vocabulary.
        proposed = list(takewhile(lambda token: 0 <= token < self._tables.vocab_size, proposed))
        if not proposed or self._exhausted or not self._mask[proposed[0] // 32] & token_bit(proposed[0]):
            return []
        return proposed[: matcher.validate_tokens(proposed)]

    def masks(self, generated: Sequence[int], draft: list[int]) -> list[np.ndarray]:
        matcher = self.follow(generated)
        masks = [only_token(token, self._num_words) for token in self._forced[: len(draft) + 1]] + [self._mask]
        if draft and not self._forced:
            matcher = matcher.deep_copy()  # some grammars cannot be rolled back
            for token in draft:
                matcher.consume_token(token)
                masks.append(self._next_mask(matcher)[0])
        return masks[: len(draft) + 1]

    def stopped_at(self, text: str) -> None:
        self._truncated_text = text

    def fault(self, generated: list[int]) -> str | None:
        matcher = self.follow(generated)
        if matcher.is_error():
            return f"The grammar cannot go on ({grammars.brief(matcher.get_error())}); simplify it."
        if (text := self._truncated_text) is None:
            is_complete = self._accepting and not self._forced
            text = self._tables.decode_str(generated[:-1] if generated[-1] in self._ends else generated)
        else:
            fresh = self._compiler.compiled(self._structure.grammar).deep_copy()
            is_complete = fresh.consume_tokens(self._tables.tokenize_str(text)) and fresh.is_accepting()
        if not is_complete:
            return "A stop string or stop token ended the structured output before it was whole; leave it out."
        if self.defers_check:
            self.unchecked_text = text
            return None
        return self._structure.fault(text)

    def _look_ahead(self, matcher: LLMatcher) -> None:
        while True:
            self._mask, self._accepting, self._exhausted = self._next_mask(matcher)
            if self._accepting or len(self._forced) == _MAX_FORCED_TOKENS or (token := _sole_token(self._mask)) is None:
                return
            self._forced.append(token)
            matcher.consume_token(token)

    def _next_mask(self, matcher: LLMatcher) -> tuple[np.ndarray, bool, bool]:
        """The mask, whether the text may end here, and whether it must."""
        mask = np.zeros(self._num_words, np.uint32)
        if not matcher.is_stopped():
            matcher.unsafe_compute_mask_ptr(mask.ctypes.data, mask.nbytes)
        if matcher.is_error():
            return np.zeros_like(mask), False, True
        if not matcher.is_accepting():
            return self._spelled_out(matcher, mask), False, False
        for token in self._tables.eos_tokens:
            mask[token // 32] &= ~token_bit(token)
        exhausted = not mask.any()
        # A grammar of the empty text alone still needs a token to sample.
        for token in self._ends or (self._tables.eos_tokens if exhausted else ()):
            mask[token // 32] |= token_bit(token)
        return mask, True, exhausted

    def _spelled_out(self, matcher: LLMatcher, mask: np.ndarray) -> np.ndarray:
        """For forced text such as "<think>", llguidance offers the special token of that name, and then rejects it."""
        if (token := _sole_token(mask)) is None or not self._tables.is_special_token(token):
            return mask
        forced = matcher.compute_ff_bytes()
        if not forced or forced.startswith(_SPECIAL_MARKER):  # the grammar names the token itself
            return mask
        return only_token(self._tables.greedy_tokenize(forced.decode(errors="replace"))[0], self._num_words)


def only_token(token: int, num_words: int) -> np.ndarray:
    mask = np.zeros(num_words, np.uint32)
    mask[token // 32] = token_bit(token)
    return mask


def token_bit(token: int) -> np.uint32:
    """The token's bit within word `token // 32` of a mask."""
    return np.uint32(1 << (token % 32))


def _sole_token(mask: np.ndarray) -> int | None:
    if np.count_nonzero(mask) != 1:
        return None
    index = int(mask.argmax())
    word = int(mask[index])
    return 32 * index + word.bit_length() - 1 if word.bit_count() == 1 else None
