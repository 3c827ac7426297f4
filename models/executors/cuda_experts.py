"""A mixture of experts in five launches, with the bits of `ExpertLayer.forward`."""

import torch
from torch import Tensor

from megaroll.models.layers.experts import ExpertLayer
from megaroll.models.layers.mlp import activation_of
from megaroll.models.parallel import collectives
from megaroll.models.parallel.cuda_collectives import OwnRows, Share, all_gather, exchange_parts
from megaroll.ops.cuda import products
from megaroll.ops.cuda.experts import Biases, Shared, combine, route
from megaroll.ops.cuda.products import Routed, Stack


class FusedExperts:
    """It holds the addresses of the layer's weights.

    With expert parallelism, every rank routes the tokens of all, and runs its own experts on them. Each then sends
    each other rank room for all rows of that rank's tokens, so that no shape depends on the routing.
    """

    def __init__(self, layer: ExpertLayer, index: int, graph_tokens: int) -> None:
        experts = layer.experts.local_experts
        self.index = index  # among the executor's expert layers
        self._layer = layer
        self._ranks = collectives.size_of(layer.ep_group)
        self._first_expert = layer.local_expert_indices[0]
        self._fc1 = Stack([expert.linear_fc1.matrix.weight for expert in experts])
        self._fc2 = Stack([expert.linear_fc2.matrix.weight for expert in experts])
        self._fc1_biases = self._fc2_biases = None
        if experts[0].linear_fc1.bias is not None:
            self._fc1_biases = Stack([expert.linear_fc1.bias for expert in experts])
            self._fc2_biases = Biases(Stack([expert.linear_fc2.bias for expert in experts]), self._first_expert)
        self._activation = activation_of(experts[0])
        self._leaves = experts[0].linear_fc2.leaves
        shape = self._ranks * graph_tokens, layer.router.settings.topk
        self._graph_routes = torch.empty(shape, dtype=torch.int32, device=self._fc1.addresses.device)

    def run(self, x: Tensor, shared: Shared | None, counts: Tensor, for_graph: bool) -> Tensor | OwnRows:
        """`counts` are int32 zeros, at least one for each local expert."""
        layer = self._layer
        router = layer.router
        counts = counts[: layer.num_local_experts]
        tokens = x if self._ranks == 1 else all_gather(x, layer.ep_group)
        logits = products.linear(tokens, router.matrix, router.bias, wide=True)
        routes = self._graph_routes[: len(tokens)] if for_graph else None
        experts, weights, members = route(logits, router.settings, counts, self._first_expert, routes)
        if layer.routes is not None and not for_graph:
            layer.routes.append(experts)

        is_sharded = collectives.size_of(layer.expert_tp_group) > 1
        routed = Routed(counts, weights, members, experts.shape[1], self._ranks)
        inputs = tokens if layer.fc1_latent_proj is None else layer.fc1_latent_proj(tokens)
        parts = self._multiply(inputs, routed, torch.float32 if is_sharded else x.dtype)
        if self._ranks == 1:
            rows, share = self._combine(parts, experts, weights, x.dtype, shared)
            return share.holding(rows)

        rows = parts[0]
        if is_sharded or len(parts) > 1 or self._fc2_biases is not None:  # finish each row where its expert is
            rows, share = self._combine(parts, experts.view(-1, 1), weights.view(-1, 1), x.dtype, None)
            rows = share.gather(rows)
        ones = [1] * self._ranks
        returned = collectives.exchange_rows(rows.unflatten(0, (self._ranks, -1)), ones, ones, layer.ep_group)
        ours = Share(len(tokens), layer.ep_group)
        return combine(returned, ours.of(experts), ours.of(weights), x.dtype, None, shared, layer.num_local_experts)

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
        return combine(parts, share.of(experts), share.of(weights), dtype, self._fc2_biases, shared), share
