"""What attention needs to know of an engine's step."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from megaroll.models.layers.rope import RotaryEmbedding
from megaroll.models.state import PagedKV, StageCache
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import AttentionMetadata, CosSin, Softmax


class PagedBatch(NamedTuple):
    cache: StageCache
    metadata: AttentionMetadata
    cos_sin: Mapping[RotaryEmbedding, CosSin]  # the tokens' rows, for each RoPE that a layer has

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
        return kernels.attend(queries, keys, values, self.cos_sin_for(rope), cache, layer, self.metadata, softmax)
