"""llguidance's grammars: their limits, and compiling them for a tokenizer."""

import functools
import re
from collections.abc import Collection
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from megaroll.base.errors import InvalidInputError
from megaroll.base.rounding import cdiv
from megaroll.controllers.tokenizer import unwrapped

CACHE_SIZE = 128  # the most grammars in each LRU cache
MAX_CHARACTERS = 1 << 20
_LIMITS = LLParserLimits(verbose_errors=False)


def checked_text(what: str, text: object) -> str:
    if not isinstance(text, str):
        raise InvalidInputError(f"{what} must be a string, not {text!r:.60}.")
    if len(text) > MAX_CHARACTERS:
        raise InvalidInputError(f"{what} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}; cut it.")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidInputError(f"{what} holds half of a surrogate pair; make it valid Unicode.") from None
    return text


def compile_error(grammar: str) -> str | None:
    """Why `grammar` cannot compile, whatever the tokenizer; None if it is valid."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=_LIMITS)
    return brief(messages[0]) if failed else None


def brief(message: str) -> str:
    """The message on one short line, without the excerpts of the grammar that llguidance prints under it."""
    lines = [line for line in message.splitlines() if not re.match(r"\s*(\d*\s*\||\^+\s*$)|<state>|<non-verbose", line)]
    text = " ".join(" ".join(lines).split()).rstrip(".")
    return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"


class Compiler:
    """A tokenizer's tables, and the grammars that were last compiled for them."""

    def __init__(self, tokenizer: Any, vocab_size: int, end_tokens: Collection[int]) -> None:
        if (core := getattr(unwrapped(tokenizer), "backend_tokenizer", None)) is None:
            raise InvalidInputError("Structured output needs a tokenizer with a tokenizer.json; name one when loading.")
        self.end_tokens = frozenset(token for token in end_tokens if token < vocab_size)
        try:
            core = type(core).from_str(core.to_str())  # a copy, whose settings we may change
            core.no_padding()
            core.no_truncation()
            size = max(core.get_vocab().values()) + 1
            ends = sorted(token for token in self.end_tokens if token < size)
            self.tables = LLTokenizer(core.to_str(), max(size, vocab_size), ends or None)
        except Exception as error:
            raise InvalidInputError(
                f"Structured output cannot tell this tokenizer's bytes ({brief(str(error))}); "
                "use a byte-level or SentencePiece tokenizer."
            ) from error
        self.compiled = functools.lru_cache(CACHE_SIZE)(functools.partial(_compile, self.tables))
        self.ending_tokens = functools.lru_cache(16)(functools.partial(_ending_tokens, self.tables, self.end_tokens))
        self.mask_without = functools.lru_cache(16)(functools.partial(_mask_without, self.tables.vocab_size))


def _mask_without(vocab_size: int, tokens: frozenset[int]) -> np.ndarray:
    allowed = np.arange(32 * cdiv(vocab_size, 32)) < vocab_size
    allowed[[token for token in tokens if token < vocab_size]] = False
    return np.packbits(allowed, bitorder="little").view(np.uint32)


def _ending_tokens(tables: LLTokenizer, end_tokens: frozenset[int], stop_tokens: frozenset[int]) -> list[int]:
    """The stop tokens that end the text. Any other stop token is ordinary text, which the grammar must allow."""
    return [
        token
        for token in stop_tokens
        if token in end_tokens or (token < tables.vocab_size and tables.is_special_token(token))
    ]


def _compile(tables: LLTokenizer, grammar: str) -> LLMatcher:
    """A matcher at the start of the text. It is cached, so callers must copy it before they advance it."""
    matcher = LLMatcher(tables, grammar, log_level=0, limits=_LIMITS)
    allows_some = any(matcher.compute_bitmask())
    if matcher.is_error() or not allows_some:
        cause = brief(matcher.get_error()) or "it allows no text"
        raise InvalidInputError(f"The structured output does not compile for this tokenizer ({cause}); correct it.")
    return matcher
