"""A mixture of experts in five launches, with the bits of `ExpertLayer.forward`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megaroll.models.layers.experts import ExpertLayer
from megaroll.models.layers.mlp import activation_of
from megaroll.models.parallel import collectives
from megaroll.models.parallel.cuda_collectives import (
    OwnRows,
    PartialSums,
    Share,
    exchange_parts,
    gather_uneven,
    to_owners,
)
from megaroll.models.parallel.groups import GATHERED_BYTES
from megaroll.ops.cuda import products
from megaroll.ops.cuda.experts import Held, Shared, combine, holds_subtrees, route
from megaroll.ops.cuda.products import Routed, Stack


class FusedExperts:
    """It holds the addresses of the layer's weights.

    With expert parallelism, every rank routes the tokens of all, runs its own experts on them, and sends each token's
    rank the sum of their outputs. No shape depends on the routing, so the host never waits for it.
    """

    def __init__(self, layer: ExpertLayer, index: int, graph_tokens: int) -> None:
        experts = layer.experts.local_experts
        self.index = index  # among the executor's expert layers
        self._layer = layer
        self._ranks = collectives.size_of(layer.ep_group)
        self._is_sharded = collectives.size_of(layer.expert_tp_group) > 1
        self._fc1 = Stack([expert.linear_fc1.matrix.weight for expert in experts])
        self._fc2 = Stack([expert.linear_fc2.matrix.weight for expert in experts])
        self._fc1_biases = fc2_biases = None
        if experts[0].linear_fc1.bias is not None:
            self._fc1_biases = Stack([expert.linear_fc1.bias for expert in experts])
            fc2_biases = Stack([expert.linear_fc2.bias for expert in experts])
        first = layer.local_expert_indices[0]
        self._held = Held(layer.config.num_moe_experts, range(first, first + len(experts)), fc2_biases)
        self._sends_sums = holds_subtrees(self._held.total, self._ranks)
        self._activation = activation_of(experts[0])
        self._leaves = experts[0].linear_fc2.leaves
        self._topk = layer.router.settings.topk
        shape = self._ranks * graph_tokens, self._topk
        self._graph_routes = torch.empty(shape, dtype=torch.int32, device=self._fc1.addresses.device)

    def can_gather(self, num_tokens: int) -> bool:
        """Whether a step without a graph should `run` on so many tokens of the EP group.

        Not if that would take too much memory, or over twice the bytes of sending only the rows that have to travel.
        """
        width, inner = self._fc2.like.shape
        itemsize = self._fc2.like.itemsize
        has_two_parts = inner > products.SHORT_SUM or itemsize == 4
        row_bytes = inner * itemsize + width * (8 if has_two_parts else itemsize)
        token_bytes = self._topk * row_bytes + 4 * self._layer.config.hidden_size * itemsize
        is_cheap = self._sends_sums and not self._is_sharded and self._ranks <= 2 * self._topk
        return is_cheap and num_tokens * token_bytes <= GATHERED_BYTES

    def run(
        self, x: Tensor, shared: Shared | None, counts: Tensor, sizes: Sequence[int], for_graph: bool
    ) -> Tensor | OwnRows | PartialSums:
        """`counts` are int32 zeros, at least one for each local expert. EP rank r has `sizes[r]` tokens."""
        layer = self._layer
        router = layer.router
        counts = counts[: layer.num_local_experts]
        tokens = x if self._ranks == 1 else gather_uneven(x, sizes, layer.ep_group)
        logits = products.linear(tokens, router.matrix, router.bias, wide=True)
        routes = self._graph_routes[: len(tokens)] if for_graph else None
        experts, weights, members = route(logits, router.settings, counts, self._held.experts.start, routes)
        first = sum(sizes[: collectives.rank_in(layer.ep_group)])
        our_experts = experts[first : first + len(x)]
        if layer.routes is not None and not for_graph:
            layer.routes.append(our_experts)

        routed = Routed(counts, weights, members, self._topk, self._ranks)
        inputs = tokens if layer.fc1_latent_proj is None else layer.fc1_latent_proj(tokens)
        parts = self._multiply(inputs, routed, torch.float32 if self._is_sharded else x.dtype)
        if self._ranks == 1:
            rows, share = self._combine(parts, experts, weights, x.dtype, shared)
            return share.holding(rows)

        everyone = Held.all_of(self._held.total)
        if self._sends_sums:
            rows, share = self._combine(parts, experts, weights, x.dtype, None)
            sums = to_owners(share.gather(rows), sizes, layer.ep_group)
            if shared is None:
                return PartialSums(sums, None, x.dtype)
            return combine(sums, None, None, x.dtype, everyone, shared)
        # The ranks' experts cut across the tree, so each output travels by itself.
        rows, share = self._combine(parts, experts.view(-1, 1), weights.view(-1, 1), x.dtype, None)
        outputs = to_owners(share.gather(rows), [size * self._topk for size in sizes], layer.ep_group)
        return combine(outputs, our_experts, None, x.dtype, everyone, shared, layer.num_local_experts)

    def report_routes(self, size: int, num_tokens: int) -> None:
        if self._layer.routes is not None:
            first = collectives.rank_in(self._layer.ep_group) * size
            self._layer.routes.append(self._graph_routes[first : first + num_tokens])

    def partials(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """See `experts.Partials`."""
        return products.add_parts(self._multiply(rows, Routed(counts, weights), torch.float32), torch.float32)

    def _multiply(self, x: Tensor, routed: Routed, dtype: torch.dtype) -> Tensor:
        (activated,) = products.multiply(
            x, self._fc1, self._fc1_biases, dtype=x.dtype, activation=self._activation, routed=routed
        )
        routed = routed._replace(scales=None, copies=1)
        return products.multiply(activated, self._fc2, dtype=dtype, leaves=self._leaves, routed=routed)

    def _combine(
        self, parts: Tensor, experts: Tensor, weights: Tensor, dtype: torch.dtype, shared: Shared | None
    ) -> tuple[Tensor, Share]:
        """The outputs of our share of the tokens, summed over the ranks that shard the experts."""
        parts, share = exchange_parts(parts, self._layer.expert_tp_group, experts.shape[1])
        if shared is not None:
            shared = shared._replace(out=share.of(shared.out), x=share.of(shared.x))
        return combine(parts, share.of(experts), share.of(weights), dtype, self._held, shared), share
