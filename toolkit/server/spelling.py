"""Single tokens as text and bytes, for the APIs' lists of log-probabilities."""

import contextlib
import functools
import re
from collections.abc import Iterable
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.controllers.tokenizer import Tokenizer

LOWEST_LOG_PROB = -9999.0  # JSON has no -Infinity; OpenAI and vLLM write this

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")


def finite(log_prob: float) -> float:
    return log_prob if log_prob > float("-inf") else LOWEST_LOG_PROB


def positions(
    tokens: list[int], log_probs: list[float], tops: list[dict[int, float]]
) -> Iterable[tuple[int, float, dict[int, float]]]:
    """An aborted prompt may have fewer scores than tokens."""
    return zip(tokens, map(finite, log_probs), tops or [{}] * len(tokens), strict=False)


def likeliest(top: dict[int, float], count: int) -> list[tuple[int, float]]:
    return [(token, finite(log_prob)) for token, log_prob in top.items()][:count]


def as_id(token: int) -> str:
    return f"token_id:{token}"


class Speller:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = Tokenizer(tokenizer)
        # SentencePiece drops the space at the start of a text, so each token is decoded behind another.
        self._anchor: list[int] = []
        self._skipped = 0
        with contextlib.suppress(InvalidInputError):  # there is no tokenizer, or Megatron's that reads only numbers
            self._anchor = self._tokenizer.encode("a", add_special_tokens=False)
            self._skipped = len(self._tokenizer.decode(self._anchor, False))
        self.bytes = functools.cache(self._bytes)
        self.text = functools.cache(self._text)

    def _text(self, token: int) -> str:
        """A part of a character is written as OpenAI does, so that two such tokens differ."""
        if not (raw := self.bytes(token)):
            return as_id(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)

    def _bytes(self, token: int) -> bytes:
        if not self._tokenizer or token < 0:
            return b""
        try:
            text = self._tokenizer.decode([*self._anchor, token], False)[self._skipped :]
        except Exception:  # a model may have more tokens than its tokenizer
            return b""
        if "\ufffd" in text and (name_of := getattr(self._tokenizer.wrapped, "convert_ids_to_tokens", None)):
            name = name_of(token)
            if match := _BYTE_TOKEN.fullmatch(name):
                return bytes.fromhex(match[1])
            if all(character in _BYTES for character in name):
                return bytes(_BYTES[character] for character in name)
        return text.encode()

    def is_special(self, token: int) -> bool:
        return token in self._tokenizer.special_tokens

    def num_characters(self, token: int) -> int:
        """How many characters start within the token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.bytes(token))
