"""A rank's layers with their KV cache, run through Megatron's own modules."""

from array import array
from dataclasses import dataclass, field

import torch
from torch import Tensor

from megaroll.models.language_model import LanguageModel
from megaroll.models.layers import rope
from megaroll.models.layers.attention import AttentionContext
from megaroll.models.lora import active
from megaroll.ops.interface import AttentionMetadata, CosSin


def _int32s() -> "array[int]":
    return array("i")


@dataclass
class Batch:
    """The tokens of one step, as plain integers. See `ops.interface.Places`."""

    tokens: "array[int]" = field(default_factory=_int32s)
    positions: "array[int]" = field(default_factory=_int32s)
    table_starts: "array[int]" = field(default_factory=_int32s)
    tables: "array[int]" = field(default_factory=_int32s)
    outputs: "array[int]" = field(default_factory=_int32s)  # the tokens whose logits are wanted, ascending
    slots: "array[int]" = field(default_factory=_int32s)  # each token's adapter or -1; empty if none has one
    block_copies: list[tuple[int, int]] = field(default_factory=list)  # made before the step
    length: int = 0  # of the longest sequence
    # In place of `tokens`: which of the previous step's draws gave each.
    feed: "array[int]" = field(default_factory=_int32s)
    needs_python: bool = False  # something watches the modules run, which a replayed graph would skip


class Stage:
    first_positions = 2048  # of the RoPE table

    def __init__(self, model: LanguageModel, num_blocks: int, block_size: int) -> None:
        self.model = model
        self.cache = model.kernels.kv_cache(*model.kv_shape, num_blocks, block_size, model.activation_dtype)
        self.rotations: CosSin | None = None

    def forward(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        """Run `batch`, from `hidden` [tokens, hidden size] if given: the previous stage's, or ready embeddings.

        The last stage returns the rows `batch.outputs` after the final norm, the others all rows.
        The result is valid until the next call.
        """
        if batch.block_copies:
            self.cache.copy_blocks(batch.block_copies)
        model = self.model
        if model.architecture.rope and (self.rotations is None or len(self.rotations.table) < batch.length):
            # Grown on demand: a table for a million positions is large, and rarely used.
            size = max(self.first_positions, 1 << batch.length.bit_length())
            self.rotations = rope.rotations(model.architecture.rope, model.config.kv_channels, size, model.device)
        if hidden is None and active.in_use().embedding is not None:  # no fast path knows of this
            ids = torch.tensor([batch.tokens, batch.positions], dtype=torch.int32, device="cpu").to(model.device)
            hidden = model.embed(*ids)
        return self._run(batch, hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        """Valid until the next call."""
        return self.model.logits(hidden)

    def _run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        model = self.model
        tokens, outputs, *rest = (
            torch.tensor(values, dtype=torch.int32, device=model.device)
            for values in (batch.tokens, batch.outputs, batch.positions, batch.table_starts, batch.tables)
        )
        places = AttentionMetadata(*rest)
        if hidden is None:
            hidden = model.embed(tokens, places.positions)
        hidden = model.run_layers(hidden, AttentionContext(self.cache, model.first_layer, places, self.rotations))
        return hidden[outputs] if model.post_process else hidden
