"""A small output layer for drafts. In a small model the whole one is a fifth of the weights, or more."""

import math

import torch
from torch import Tensor

from megaroll.controllers import sampling
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel import collectives
from megaroll.ops.backends import uses_triton
from megaroll.ops.head import MAX_ENTRIES, Logits, RecordedHead
from megaroll.ops.interface import Operands
from megaroll.ops.program import Rows
from megaroll.ops.storage import PackedMatrix

_SHARE = 5  # it has one row for this many of the vocabulary
_MIN_VOCAB_SIZE = 16384


class Shortlist:
    """The rows of the likeliest tokens, in int8. A token that it lacks is never drafted, and is sampled all the same.

    A tokenizer learns its merges in order of frequency, so it starts with the lowest ids. Its last quarter is a ring of
    the other tokens that prompts and samples have lately had, which follows their language and their subject.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._size = model.architecture.vocab_size // _SHARE
        self._first_recent = self._size - self._size // 4
        self._rows = Rows()
        self._hidden = torch.zeros(MAX_ENTRIES, model.config.hidden_size, dtype=torch.float32, device="cpu")
        self._greedy = sampling.as_array([sampling.new_metadata(row=row) for row in range(MAX_ENTRIES)])
        self.forget()

    @staticmethod
    def pays_for(model: LanguageModel) -> bool:
        """If the output layer is over a twentieth of what the layers of a dense model of this size would be."""
        shape = model.architecture
        is_large = shape.vocab_size >= max(_MIN_VOCAB_SIZE, 12 * shape.num_layers * shape.hidden_size // 20)
        return is_large and not uses_triton(model.device) and collectives.size_of(model.pg_collection.tp) == 1

    def forget(self) -> None:
        """After the weights have changed."""
        self._built: tuple[PackedMatrix, RecordedHead] | None = None
        self._tokens = list(range(self._size))
        self._recent = set(self._tokens[self._first_recent :])
        self._next_row = self._first_recent

    def add(self, tokens: list[int]) -> None:
        others = range(self._first_recent, self._model.architecture.vocab_size)
        new = [token for token in dict.fromkeys(tokens) if token in others and token not in self._recent]
        while new:
            some = new[: self._size - self._next_row]
            del new[: len(some)]
            rows = slice(self._next_row, self._next_row + len(some))
            self._write(self._build()[0], rows.start, some)
            self._recent.difference_update(self._tokens[rows])
            self._recent.update(some)
            self._tokens[rows] = some
            self._next_row = rows.stop if rows.stop < self._size else self._first_recent

    def likeliest(self, hidden: Tensor) -> tuple[list[int], list[float]]:
        """For each row, a token and its probability among ours. The token is negative if a logit is not finite."""
        count = self._rows.value = len(hidden)  # only steps with spare rows draft, so they fit
        self._hidden[:count] = hidden
        output = self._build()[1].sample(self._greedy[:count])
        tokens = [row if row < 0 else self._tokens[row] for row in output.tokens.tolist()]
        return tokens, [math.exp(log_prob) for log_prob in output.log_probs.tolist()]

    def _build(self) -> tuple[PackedMatrix, RecordedHead]:
        if self._built is None:
            matrix = PackedMatrix(self._size, self._hidden.shape[1], torch.float32, False, Operands("int8"))
            for first in range(0, self._size, 1024):
                self._write(matrix, first, self._tokens[first : first + 1024])
            logits = Logits(matrix, None, MAX_ENTRIES)
            self._built = matrix, RecordedHead(self._rows, self._hidden, logits, self._size, self._size)
        return self._built

    def _write(self, matrix: PackedMatrix, first_row: int, tokens: list[int]) -> None:
        ids = torch.tensor(tokens, dtype=torch.int32, device="cpu")
        matrix.write(first_row, self._model.kernels.embed(self._model.output_layer.matrix, ids))
