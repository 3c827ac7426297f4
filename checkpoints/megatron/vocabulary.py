"""How many rows of the embeddings are real tokens. Megatron pads them, and often saves only the padded number."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from megaroll.base.errors import MegarollError
from megaroll.base.rounding import round_up
from megaroll.checkpoints.checkpoint import count_tokens
from megaroll.checkpoints.megatron.settings import override_flags
from megaroll.checkpoints.tokenizers import TokenizerSource


@dataclass(frozen=True, kw_only=True)
class Vocabulary:
    source: TokenizerSource
    size: int | None  # None if nothing tells it
    end_tokens: Sequence[int | None]
    is_final: bool  # if not, a tokenizer that the user names decides the size
    warnings: tuple[str, ...] = ()


def is_placeholder(source: TokenizerSource, config: Mapping[str, Any], rows: int, model_size: int | None) -> bool:
    """Whether `source` is a NullTokenizer that the model's vocabulary did not come from, as in Bridge's recipes.

    `model_size` is the vocabulary that the model's config states apart from the tokenizer's, if it does.
    """
    if source.null is None:
        return False
    if model_size:
        return source.null.vocab_size < min(model_size, rows)
    if not (divisor := config.get("make_vocab_size_divisible_by")):
        return False
    multiple = divisor * (config.get("tensor_model_parallel_size") or 1)
    return round_up(source.null.vocab_size, multiple) < rows


def without_placeholder(saved_size: int, imported: TokenizerSource, model_size: int | None) -> Vocabulary:
    """`saved_size` is the placeholder's vocab_size, and `imported` is where the real tokenizer may be."""
    warning = (
        f"The checkpoint's NullTokenizer has a vocab_size of {saved_size:,}, too small for its model, so megaroll "
        f"takes it for a placeholder. If only its tokens are real, pass {override_flags({'vocab_size': saved_size})}."
    )
    return replace(of_tokenizer(imported, model_size), warnings=(warning,))


def of_tokenizer(
    source: TokenizerSource, stated: int | None, is_overridden: bool = False, is_padded: bool = False
) -> Vocabulary:
    """`stated` is the settings' vocab_size. A tokenizer may raise it, and lower it if it `is_padded`."""
    if null := source.null:
        return Vocabulary(source=source, size=null.vocab_size, end_tokens=[null.eod], is_final=is_overridden)
    with suppress(MegarollError):  # `load_tokenizer` reports it
        tokenizer = source.load()
        at_least = 0 if is_padded else stated or 0
        size = stated if is_overridden else max(count_tokens(tokenizer), at_least)
        return Vocabulary(source=source, size=size, end_tokens=[tokenizer.eos_token_id], is_final=size is not None)
    return Vocabulary(source=source, size=stated, end_tokens=[], is_final=stated is not None)
