"""Loss and perplexity on texts, and on Megatron's indexed data sets."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from megaroll.base.errors import InvalidInputError
from megaroll.controllers.tokenizer import Tokenizer
from megaroll.evaluation.model import Likelihood, Model
from megaroll.evaluation.tasks import Figure, Outcome, Sample, digest, finite

_MAX_EXPONENT = 700  # math.exp overflows a little above this


class TextLossTask:
    """Each document is scored alone, and its first token too."""

    def __init__(self, name: str, documents: dict[str, str]) -> None:
        """`documents` maps each text's location in its file to the text."""
        self.name = name
        self.parts = [name]
        self.needs_tokenizer = True
        self.settings = {"kind": "text loss", "data": digest(documents.values())}
        self._documents = documents
        self._tokens: dict[str, np.ndarray] = {}

    def prepare(self, tokenizer: Any, vocab_size: int) -> None:
        encode = functools.partial(Tokenizer(tokenizer).encode, add_special_tokens=False)
        for place, text in self._documents.items():
            try:
                self._tokens[place] = np.array(encode(text), dtype=np.int64)
            except InvalidInputError as error:
                raise InvalidInputError(f"{place}: {error}") from None
            _check_vocabulary(place, self._tokens[place], vocab_size)

    def run(self, model: Model) -> Outcome:
        streams = {place: np.insert(tokens, 0, model.first_token) for place, tokens in self._tokens.items()}
        return _outcome(self.name, model, streams, sum(len(text.encode()) for text in self._documents.values()))


class IndexedLossTask:
    """The documents are joined end to end and split into full sequences, as training sees them."""

    def __init__(self, name: str, prefix: Path, limit: int | None) -> None:
        self.name = name
        self.parts = [name]
        self.needs_tokenizer = False
        self._place = f"{prefix}.bin"
        self._tokens = _indexed_tokens(prefix, limit)
        data = f"{self._tokens.dtype}:{xxhash.xxh3_128_hexdigest(self._tokens.data)}"
        self.settings = {"kind": "indexed loss", "data": data}

    def prepare(self, tokenizer: Any, vocab_size: int) -> None:
        _check_vocabulary(self._place, self._tokens, vocab_size)

    def run(self, model: Model) -> Outcome:
        return _outcome(self.name, model, {self._place: self._tokens}, None)


def _indexed_tokens(prefix: Path, limit: int | None) -> np.ndarray:
    """The tokens of the first `limit` documents, mapped from the file."""
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    index_file = Path(f"{prefix}.idx")
    data_file = Path(f"{prefix}.bin")
    for file in (index_file, data_file):
        if not file.is_file():
            raise InvalidInputError(f"{file} is missing; an indexed data set is a .bin and an .idx file.")
    try:
        index = IndexedDataset(str(prefix.absolute()), mmap=False).index
        dtype = np.dtype(index.dtype)
        documents = index.document_indices
        lengths = index.sequence_lengths[: documents[limit] if limit and limit < len(documents) else None]
        if dtype.kind not in "iu" or lengths.min(initial=0) < 0:
            raise ValueError("it does not describe tokens")
        count = int(lengths.sum())
        needed = int(index.sequence_lengths.sum()) * dtype.itemsize
    except Exception as error:  # Megatron's reader asserts, and numpy can raise anything
        raise InvalidInputError(f"{index_file} is not Megatron's index ({error}); preprocess the data again.") from None
    if (size := data_file.stat().st_size) != needed:
        raise InvalidInputError(f"{data_file} has {size:,} bytes, but its index describes {needed:,}; copy both again.")
    if count < 2:
        raise InvalidInputError(f"{data_file} has no token to predict; it needs at least two.")
    return np.memmap(data_file, dtype, "r", shape=(count,))


def _check_vocabulary(place: str, tokens: np.ndarray, vocab_size: int) -> None:
    for token in (int(tokens.min(initial=0)), int(tokens.max(initial=0))):
        if not 0 <= token < vocab_size:
            raise InvalidInputError(
                f"{place} holds token {token}, but the model has {vocab_size:,} tokens; use the model's tokenizer."
            )


def _outcome(name: str, model: Model, streams: dict[str, Any], num_bytes: int | None) -> Outcome:
    places = [
        (place, start)
        for place, tokens in streams.items()
        for start in range(0, len(tokens) - 1, max(1, model.fitting(len(tokens) - 1)))
    ]
    found = model.likelihoods((pair for tokens in streams.values() for pair in model.windows(tokens)), len(places))
    if not found:
        raise InvalidInputError(f"The tokenizer makes no tokens of {name}; check the two.")
    loss, stderr, num_tokens = _mean_loss(found)
    perplexity = math.exp(loss) if loss < _MAX_EXPONENT else math.inf
    values = {"loss": (loss, 1.0), "perplexity": (perplexity, perplexity)}  # each with its derivative by the loss
    if num_bytes is not None:
        scale = num_tokens / num_bytes / math.log(2)
        values["bits_per_byte"] = (loss * scale, scale)
    figures = [
        Figure(task=name, metric=metric, value=finite(value), stderr=finite(stderr * slope), higher_is_better=False)
        for metric, (value, slope) in values.items()
    ]
    details = (
        {"place": place, "start": start, "tokens": each.num_tokens, "loss": -each.log_prob / each.num_tokens}
        for (place, start), each in zip(places, found, strict=True)
    )
    return Outcome(figures, [Sample(task=name, id=index, details=each) for index, each in enumerate(details)])


def _mean_loss(windows: Sequence[Likelihood]) -> tuple[float, float, int]:
    """The loss per token, its standard error and the number of tokens. Windows, not tokens, count as independent."""
    count = len(windows)
    num_tokens = sum(window.num_tokens for window in windows)
    loss = -math.fsum(window.log_prob for window in windows) / num_tokens
    squares = math.fsum((window.log_prob + loss * window.num_tokens) ** 2 for window in windows)
    return loss, math.sqrt(squares * count / (count - 1)) / num_tokens if count > 1 else math.nan, num_tokens
