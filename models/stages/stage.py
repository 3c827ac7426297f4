"""The interface of a stage, and the stage that serves any model on any device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megaroll.models.executors.autograd import AutogradExecutor
from megaroll.models.executors.paged_batch import PagedBatch
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.rope import CosSinCache, RotaryEmbedding
from megaroll.models.lora import active
from megaroll.models.stages.batch import Batch
from megaroll.models.state import StageCache
from megaroll.ops.interface import AttentionMetadata, CosSin
from megaroll.ops.recurrence import StateMetadata
from megaroll.ops.sampler_types import LogitsEdits, SamplerFuture, SamplerOutput


class StageOptions(NamedTuple):
    num_blocks: int
    block_size: int
    softmax_over_padding: bool = False
    deterministic: bool = True
    # An engine's limits, for a stage that sets everything up at its start.
    max_sequences: int = 0
    max_length: int = 0
    max_tokens: int = 0
    max_logits_rows: int = 0
    num_state_slots: int = 0  # for recurrent layers
    num_window_blocks: int = 0  # if layers with a sliding window have blocks of their own


class Resident(NamedTuple):
    """What a stage keeps on its device for each sequence slot, so that a step need bring only the changes."""

    table_width: int = 0  # of a slot's block table; with 0, each step brings whole tables
    max_edited_entries: int = 0  # of a step whose biases, penalties and `min_tokens` the stage applies itself


class Stage:
    """A rank's layers with their cache, and on the last stage the output layer and the sampler.

    This class runs the layers on `AutogradExecutor`. Its subclasses are faster, with the same methods and results.
    """

    runs_ahead = False  # whether a batch may `feed` on tokens that `sample` has yet to deliver
    samples_any_rows = False  # whether `sample` also takes a part of the rows that `forward` has returned
    resident = Resident()
    first_positions = 2048  # of the cos/sin cache

    def __init__(self, model: LanguageModel, options: StageOptions) -> None:
        model.check_submodules()
        self.model = model
        self._options = options
        self.cache = self._new_cache(options)
        self.cos_sin = CosSinCache(model.ropes, model.device, self.first_positions)
        self.vocab_size = model.architecture.vocab_size
        self.softmax_size = model.architecture.padded_vocab_size if options.softmax_over_padding else self.vocab_size
        # They are never sampled, but still count in the model's own log-probabilities.
        self.banned_tokens = [token for token in model.placeholder_tokens if 0 <= token < self.vocab_size]

    def warm_up(self) -> None:
        """Do now what would otherwise hold up the first steps. All ranks must call."""

    def forward(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        """Run `batch`, from `hidden` [tokens, hidden size] if given: the previous stage's, or ready embeddings.

        The last stage returns the rows `batch.outputs` after the final norm, the others all rows.
        The result is valid until the next call.
        """
        assert self.cache.is_allocated, "a replayed graph would write to the memory that `sleep` gave back"
        assert len(batch.state_reads) == len(batch.tokens) or not self.cache.recurrent.pools
        if batch.block_copies or batch.window_block_copies:
            self.cache.copy_blocks(batch.block_copies, batch.window_block_copies)
        mrope = batch.mrope_positions
        if self.cos_sin.reserve(max(batch.position_ids) if mrope is None else int(mrope.max())):
            self.forget_recordings()
        if hidden is None and active.in_use().embedding is not None:  # no recording knows of an adapter's embeddings
            hidden = self.embed(batch)
        return self._run(batch, hidden)

    def skip(self, batch: Batch) -> None:
        """In place of `forward`: compute nothing, and only follow the step's changes to blocks and their tables."""
        if batch.block_copies:
            self.cache.copy_blocks(batch.block_copies)

    def serve_experts(self) -> None:
        """Take part in a step of the replicas that share our experts, with no tokens of our own."""
        self.model.serve_experts()

    def embed(self, batch: Batch) -> Tensor:
        """On the first stage: the tokens' own embeddings, for a caller to edit and pass to `forward`."""
        ids = torch.tensor([batch.tokens, batch.position_ids], dtype=torch.int32, device="cpu")
        return self.model.embed(*ids.to(self.model.device))

    def mrope_cos_sin(self, batch: Batch) -> dict[RotaryEmbedding, CosSin] | None:
        """The tokens' rotations, if `position_ids` do not give them."""
        if batch.mrope_positions is None:
            return None
        positions = torch.from_numpy(batch.mrope_positions).to(self.model.device)
        return self.cos_sin.gather(positions[:, self.model.mrope_axes])

    def logits(self, hidden: Tensor) -> Tensor:
        """Valid until the next call. All ranks of the stage must call."""
        return self.model.logits(hidden)

    def sample(self, hidden: Tensor, metadata: np.ndarray, masks: np.ndarray | None = None) -> SamplerFuture:
        """Sample from rows that `forward` has just returned, in order. All ranks of the stage must call."""
        return self.sample_logits(self.logits(hidden), metadata, masks=masks)

    def edit_and_sample(
        self, hidden: Tensor, metadata: np.ndarray, edits: LogitsEdits, masks: np.ndarray | None
    ) -> SamplerFuture:
        """Like `sample`, for a stage whose `resident` allows it."""
        raise NotImplementedError

    def sample_logits(
        self,
        logits: Tensor,
        metadata: np.ndarray,
        edited: Tensor | None = None,
        masks: np.ndarray | None = None,
        num_added_tokens: int = 0,
    ) -> SamplerOutput:
        """See `Kernels.sample`. The tokens that an adapter adds take the place of the vocabulary's padding."""
        vocab_size = self.vocab_size + num_added_tokens
        softmax_size = vocab_size if num_added_tokens else self.softmax_size
        metadata, edited = self._without_banned_tokens(logits[:, :vocab_size], metadata, edited)
        return self.model.kernels.sample(logits, metadata, vocab_size, softmax_size, edited, masks)

    def weights_changed(self) -> None:
        """The weights have new values or new addresses. The cache keeps its contents."""
        self.forget_recordings()

    def sleep(self) -> None:
        """Give back the cache, and all else that keeps the weights alive."""
        self.release_cache()

    def release_cache(self) -> None:
        self.forget_recordings()
        self.cache.release()

    def resize_cache(self, num_blocks: int, num_state_slots: int = 0, num_window_blocks: int = 0) -> None:
        """Before `wake`, while the cache is released."""
        options = self._options._replace(
            num_blocks=num_blocks, num_state_slots=num_state_slots, num_window_blocks=num_window_blocks
        )
        if options != self._options:
            self._replace_cache(options)
            self._options = options

    def wake(self) -> None:
        self.cache.allocate()

    def close(self) -> None:
        self.forget_recordings()
        self.sleep()

    def _new_cache(self, options: StageOptions) -> StageCache:
        model = self.model
        return StageCache(
            model.states,
            model.kernels,
            model.activation_dtype,
            options.num_blocks,
            options.block_size,
            num_window_blocks=options.num_window_blocks,
            num_state_slots=options.num_state_slots,
        )

    def _replace_cache(self, options: StageOptions) -> None:
        self.forget_recordings()
        self.cache = self._new_cache(options)

    def forget_recordings(self) -> None:
        """Drop whatever holds the addresses of weights or tables."""

    def _run(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        def on_device(values: Sequence[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self.model.device)

        metadata = AttentionMetadata(on_device(batch.positions), on_device(batch.table_starts), on_device(batch.tables))
        cos_sin = self.mrope_cos_sin(batch) or self.cos_sin.gather(on_device(batch.position_ids))
        states = StateMetadata(on_device(batch.state_reads), on_device(batch.state_writes))
        paged = PagedBatch(self.cache, metadata, cos_sin, on_device(batch.window_tables or ()), states)
        hidden = self.model.run_layers(self.embed(batch) if hidden is None else hidden, AutogradExecutor(paged))
        return hidden[on_device(batch.outputs)] if self.model.post_process else hidden

    def _without_banned_tokens(
        self, logits: Tensor, metadata: np.ndarray, edited: Tensor | None
    ) -> tuple[np.ndarray, Tensor | None]:
        if not self.banned_tokens:
            return metadata, edited
        if edited is None:
            edited = logits.clone(memory_format=torch.contiguous_format)
            metadata = metadata.copy()
            metadata["edited_row"] = metadata["row"]
        for token in self.banned_tokens:
            edited[:, token].fill_(-torch.inf)
        return metadata, edited
