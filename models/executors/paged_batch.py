"""What the mixers need to know of an engine's step."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from megaroll.models.layers.rope import RotaryEmbedding
from megaroll.models.state import PagedKV, Recurrent, StageCache
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import AttentionMetadata, CosSin, Softmax
from megaroll.ops.recurrence import Recurrence, StateMetadata


class PagedBatch(NamedTuple):
    cache: StageCache
    full_metadata: AttentionMetadata  # see `metadata_for`
    cos_sin: Mapping[RotaryEmbedding, CosSin]  # the tokens' rows, for each RoPE that a layer has
    window_tables: Tensor | None = None  # for the layers that have blocks of their own
    states: StateMetadata | None = None  # if a layer is recurrent

    def metadata_for(self, state: PagedKV) -> AttentionMetadata:
        if not self.cache.has_window_blocks(state):
            return self.full_metadata
        assert self.window_tables is not None
        return self.full_metadata._replace(tables=self.window_tables)

    def cos_sin_for(self, rope: RotaryEmbedding | None) -> CosSin | None:
        return None if rope is None else self.cos_sin[rope]

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        state: PagedKV,
        rope: RotaryEmbedding | None,
        softmax: Softmax,
    ) -> Tensor:
        """See `AttentionBackend`."""
        cache, layer = self.cache[state]
        kernels = kernels_for(queries.device)
        metadata = self.metadata_for(state)
        return kernels.attend(queries, keys, values, self.cos_sin_for(rope), cache, layer, metadata, softmax)

    def recur(self, projected: Tensor, state: Recurrent, recurrence: Recurrence) -> Tensor:
        """See `AttentionBackend`."""
        assert self.states is not None
        kernels = kernels_for(projected.device)
        scanned = kernels.scan(projected, recurrence, *self.cache.recurrent[state], self.states)
        return kernels.gated_norm(scanned, projected, recurrence)
