"""One face for transformers' tokenizers, Megatron's, and none at all."""

from collections.abc import Mapping, Sequence
from typing import Any

from megaroll.base.errors import InvalidInputError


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
        inner = _attribute(tokenizer, "_tokenizer")
        layers = (tokenizer, inner, _attribute(inner, "tokenizer"))
        self._transformers: Any = next((layer for layer in layers if hasattr(layer, "convert_ids_to_tokens")), None)
        listed = (_attribute(tokenizer, "generation_config") or {}).get("eos_token_id")  # megatron-core 0.21
        self.end_tokens = frozenset(_ids(_attribute(tokenizer, "eos_token_id"), _attribute(tokenizer, "eod"), listed))
        self.begin_token = next(iter(_ids(_attribute(tokenizer, "bos_token_id"), _attribute(tokenizer, "bos"))), None)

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

    def render_chat(self, messages: Sequence[Mapping[str, Any]], **settings: Any) -> str:
        """The conversation as text, open for the assistant's answer."""
        self._require("a chat")
        for message in messages:
            if not isinstance(message, Mapping) or "role" not in message or not {"content", "tool_calls"} & {*message}:
                raise InvalidInputError(f"A chat message needs a role and content, but one is {message!r:.80}.")
        if not (settings.get("chat_template") or getattr(self.wrapped, "chat_template", None)):
            raise InvalidInputError("This tokenizer has no chat template; pass plain text, or a tokenizer with one.")
        settings.setdefault("add_generation_prompt", not settings.get("continue_final_message"))
        try:
            return str(self.wrapped.apply_chat_template(list(messages), tokenize=False, **settings))
        except Exception as error:
            raise InvalidInputError(f"The chat template refused these messages ({error}); correct them.") from error

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        if self._transformers is not None:
            # The clean-up rewrites earlier text, which a stream cannot take back.
            return str(
                self._transformers.decode(
                    tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
                )
            )
        return str(self.wrapped.detokenize([t for t in tokens if not (skip_special_tokens and t in self.end_tokens)]))

    def _require(self, what: str) -> None:
        if not self:
            raise InvalidInputError(f"There is no tokenizer to read {what}; pass token ids, or name a tokenizer.")


def _ids(*values: Any) -> list[int]:
    """Each value is a token id, a list of them, or some way of saying that there is none."""
    tokens = (token for value in values for token in (value if isinstance(value, list) else [value]))
    return [token for token in tokens if isinstance(token, int) and token >= 0]


def _attribute(tokenizer: Any, name: str) -> Any:
    try:
        return getattr(tokenizer, name, None)
    except NotImplementedError:  # how Megatron's tokenizers say that they lack one
        return None
