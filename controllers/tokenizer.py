"""One interface for transformers' tokenizers, Megatron's, and a model without a tokenizer."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.checkpoints.tokenizers import named_tokens
from megaroll.controllers.chat.messages import ChatTemplate

_MAX_WRAPPERS = 3


class Tokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self.wrapped = tokenizer
        self._is_transformers = hasattr(tokenizer, "convert_ids_to_tokens")
        if tokenizer is not None and not self._is_transformers and not hasattr(tokenizer, "detokenize"):
            raise InvalidInputError(
                f"A {type(tokenizer).__name__} is no tokenizer; "
                "pass a name, a folder, or one of transformers' or Megatron's."
            )
        # Megatron's wrappers cannot be told whether to add or keep special tokens, but the tokenizer in them can.
        self._transformers = unwrapped(tokenizer)
        ends = [_attribute(tokenizer, name) for name in ("eos_token_id", "eod")]
        ends.append((_attribute(tokenizer, "generation_config") or {}).get("eos_token_id"))  # megatron-core 0.21
        self.end_tokens = frozenset(named_tokens(*ends))
        begins = named_tokens(_attribute(tokenizer, "bos_token_id"), _attribute(tokenizer, "bos"))
        self.begin_token = begins[0] if begins else None
        self._template: ChatTemplate | None = None

    def __bool__(self) -> bool:
        return self.wrapped is not None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self._require("a text prompt")
        try:
            text.encode()
            if self._is_transformers or (self._transformers is not None and not add_special_tokens):
                return list(self._transformers.encode(text, add_special_tokens=add_special_tokens, verbose=False))
            return list(self.wrapped.tokenize(text))
        except Exception as error:
            raise InvalidInputError(f"The tokenizer cannot read this text ({error}); correct the prompt.") from error

    def encode_pair(
        self, context: str, continuation: str, encode: Callable[[str], list[int]]
    ) -> tuple[list[int], list[int]]:
        """The tokens of a context, and those to score after them. `encode` tokenizes a text that starts a prompt.

        As in lm-eval, the two are tokenized together, and spaces at the context's end go with the continuation.
        If a token spans the boundary, splitting by length would leave its text unscored, which favours that choice.
        """
        whole = encode(context + continuation)
        for start in (context.rstrip() or context, context):
            tokens = encode(start)
            if whole[: len(tokens)] == tokens:
                ending = whole[len(tokens) :]
                break
        else:
            ending = self.encode_midway(continuation)
        if continuation and not ending:  # its log-probability would read as 0, and win any comparison
            raise InvalidInputError(
                f"The continuation {continuation!r:.60} has no tokens of its own after this prompt, so it has no "
                "score; split the text elsewhere, or pass token ids."
            )
        return tokens, ending

    @functools.cached_property
    def special_tokens(self) -> dict[int, str]:
        """The text of each token that `skip_special_tokens` leaves out."""
        added = getattr(self._transformers, "added_tokens_decoder", ())
        named = getattr(self._transformers, "all_special_ids", self.end_tokens)
        return {token: self.decode([token], False) for token in {*added, *named} if not self.decode([token], True)}

    @functools.cached_property
    def added_tokens(self) -> dict[int, str]:
        """The text of each token that was added to the vocabulary, special or not."""
        added = getattr(self._transformers, "added_tokens_decoder", {})
        return {token: each.content for token, each in added.items()} | self.special_tokens

    def special_tokens_in(self, texts: Sequence[str]) -> dict[int, str]:
        joined = "\0".join(texts)
        return {token: name for token, name in self.special_tokens.items() if name and name in joined}

    def template(self, chosen: str | None = None) -> ChatTemplate:
        """The tokenizer's own chat template, unless another is `chosen`. Its source is empty if there is none."""
        own = _attribute(self.wrapped, "chat_template") or ""
        source = str(own.get(chosen, chosen or own) if isinstance(own, dict) else chosen or own)
        if (found := self._template) is None or found.source != source:
            settings = {"chat_template": chosen} if chosen else {}
            found = self._template = ChatTemplate(
                source, lambda messages: str(self.wrapped.apply_chat_template(messages, tokenize=False, **settings))
            )
        return found

    def render_chat(self, messages: Sequence[Mapping[str, Any]], /, **settings: Any) -> str:
        """The conversation as text, ending with the generation prompt."""
        self._require("a chat")
        messages = self.template(settings.get("chat_template")).normalized(messages)
        if not (settings.get("chat_template") or getattr(self.wrapped, "chat_template", None)):
            raise InvalidInputError("This tokenizer has no chat template; pass plain text, or a tokenizer with one.")
        settings.setdefault("add_generation_prompt", not settings.get("continue_final_message"))
        try:
            return str(self.wrapped.apply_chat_template(messages, tokenize=False, **settings))
        except Exception as error:
            raise InvalidInputError(f"The chat template refused these messages ({error}); correct them.") from error

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        if self._transformers is not None:
            # clean_up_tokenization_spaces rewrites earlier text, which a stream cannot take back.
            return str(
                self._transformers.decode(
                    tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
                )
            )
        return str(self.wrapped.detokenize([t for t in tokens if not (skip_special_tokens and t in self.end_tokens)]))

    def encode_midway(self, text: str) -> list[int]:
        """Tokens that spell `text` after other text, or none if no such tokens are found."""
        with contextlib.suppress(InvalidInputError):  # not every tokenizer can read our probes
            before = self.encode("a", False)
            expected = self.decode(self.encode("a" + text, False), False)
            for lead in ("", "\n"):  # SentencePiece puts a space before a text, but not after a line break
                tokens = self.encode(lead + text, False)[len(self.encode(lead, False)) :]
                if self.decode(before + tokens, False) == expected:
                    return tokens
        return []

    def _require(self, what: str) -> None:
        if not self:
            raise InvalidInputError(f"There is no tokenizer to read {what}; pass token ids, or name a tokenizer.")


def unwrapped(tokenizer: Any) -> Any:
    """The tokenizer of transformers that `tokenizer` is, or that Megatron's classes wrap in it; or else None."""
    for _ in range(_MAX_WRAPPERS + 1):
        if hasattr(tokenizer, "convert_ids_to_tokens"):
            return tokenizer
        inner = _attribute(tokenizer, "_tokenizer")
        tokenizer = _attribute(tokenizer, "tokenizer") if inner is None else inner
    return None


def _attribute(tokenizer: Any, name: str) -> Any:
    try:
        return getattr(tokenizer, name, None)
    except NotImplementedError:  # how Megatron's tokenizers say that they lack one
        return None
