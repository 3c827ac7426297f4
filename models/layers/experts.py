"""The mixture-of-experts block, with routing and sums that do not depend on the batch or the layout."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.models.architecture import Architecture
from megaroll.models.compat import (
    BaseMoELayer,
    MoELayer,
    ProcessGroupCollection,
    Router,
    SequentialMLP,
    SharedExpertMLP,
    TransformerConfig,
)
from megaroll.models.executors.protocol import Executor, Value
from megaroll.models.layers.activation import Function
from megaroll.models.layers.block import Block, Shapes, linear_shapes, under
from megaroll.models.layers.linear import HasMatrix, WholeLinear
from megaroll.models.layers.mlp import LINEARS, MLP, mlp_shapes, with_our_activation
from megaroll.models.parallel import collectives, mappings
from megaroll.models.training import autograd, grouped_experts
from megaroll.models.training.recomputation import is_recomputing
from megaroll.models.training.routing import Routing
from megaroll.ops.experts import RouterSettings

# From rows sorted by expert, their weights and each expert's count, to this rank's float32 part of their outputs.
Partials = Callable[[Tensor, Tensor, Tensor], Tensor]

_exp = Function("exp")
_sigmoid = Function("sigmoid")


class ExactRouter(HasMatrix, Router):
    """Megatron's top-k routing in float32. Of equal scores, the lower expert wins."""

    expert_bias: Any
    group_best: int | None = None  # see `Experts`
    layer_number: int
    local_tokens_per_expert: Tensor

    def __init__(self, config: TransformerConfig, pg_collection: ProcessGroupCollection) -> None:
        Router.__init__(self, config, pg_collection)
        biased = config.moe_router_enable_expert_bias
        self.register_buffer("expert_bias", torch.zeros(config.num_moe_experts) if biased else None)
        # Megatron's gradient step moves the bias by these counts.
        self.register_buffer("local_tokens_per_expert", self.expert_bias.clone() if biased else None, persistent=False)

    @property
    def settings(self) -> RouterSettings:
        """All that `routing` does, for a native kernel."""
        config = self.config
        is_sigmoid = config.moe_router_score_function == "sigmoid"
        softmax = "softmax_before_topk" if config.moe_router_pre_softmax else "softmax_after_topk"
        return RouterSettings(
            num_experts=config.num_moe_experts,
            topk=config.moe_router_topk,
            scoring="sigmoid" if is_sigmoid else softmax,
            expert_bias=self.expert_bias if is_sigmoid else None,
            num_groups=config.moe_router_num_groups or 0,
            group_topk=config.moe_router_group_topk or 0,
            scaling_factor=config.moe_router_topk_scaling_factor or 1.0,
            group_best=self.group_best,
        )

    def forward(self, x: Tensor, routing: Routing | None = None) -> tuple[Tensor, Tensor]:
        """Each token's experts in ascending order, and their weights: both [tokens, k]."""
        logits = self.multiply(x, self.bias, wide=True)
        experts, weights = self.routing(logits, routing)
        if routing is not None:
            routing.observe(logits)
        is_counted = not is_recomputing() and not (routing is not None and routing.is_filler)
        if self.expert_bias is not None and self.training and torch.is_grad_enabled() and is_counted:
            self.local_tokens_per_expert += _count(experts, self.config.num_moe_experts)
        return experts, weights

    def routing(self, logits: Tensor, routing: Routing | None = None) -> tuple[Tensor, Tensor]:
        """Replayed experts get their weights from these `logits` too, so the router still learns."""
        config = self.config

        def choose(scores: Tensor) -> Tensor:
            chosen = self._choose(scores.detach())
            return chosen if routing is None else routing.replay(self.layer_number, chosen)

        if config.moe_router_score_function == "sigmoid":
            scores = _sigmoid(logits)
            experts = choose(scores if self.expert_bias is None else scores + self.expert_bias)
            weights = scores.gather(1, experts)
            if config.moe_router_topk > 1:
                weights = weights / (_row_sums(weights) + 1e-20)
        elif config.moe_router_pre_softmax:
            scores = _softmax(logits)
            experts = choose(scores)
            weights = scores.gather(1, experts)
        else:
            experts = choose(logits)
            weights = _softmax(logits.gather(1, experts))
        return experts, weights * (config.moe_router_topk_scaling_factor or 1.0)

    def _choose(self, scores: Tensor) -> Tensor:
        topk = self.config.moe_router_topk
        group_topk = self.config.moe_router_group_topk
        if group_topk:
            grouped = scores.unflatten(1, (self.config.moe_router_num_groups, -1))
            strengths = _row_sums(grouped.topk(self.settings.judges).values)[..., 0]
            shut = torch.ones_like(strengths, dtype=torch.bool).scatter(1, _best(strengths, group_topk), False)
            scores = grouped.masked_fill(shut[..., None], -torch.inf).flatten(1)
        return _best(scores, topk).sort().values


class SharedExpert(SharedExpertMLP):
    def forward(self, x: Tensor) -> Tensor:
        out, _ = super(SharedExpertMLP, self).forward(x)
        if self.gate_weight is None:
            return out
        return (out * _sigmoid(_row_sums(x.float() * self.gate_weight))).to(out.dtype)


class ExpertLayer(MoELayer, Block):
    """Megatron's experts under its own names, without its dispatchers, which need CUDA and add in no fixed order."""

    tp_axes: ClassVar = MLP.tp_axes

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        experts = architecture.experts
        assert experts is not None
        if experts.latent_size is not None:
            checks.integer("moe_latent_size", experts.latent_size, 1, 2**31 - 1)
            if architecture.add_bias_linear or experts.shared_gate:
                raise UnsupportedError("moe_latent_size is not supported with biases or a gated shared expert.")
        if experts.group_topk:
            checks.integer("moe_router_num_groups", experts.num_groups, experts.group_topk, experts.num_experts)
            size, rest = divmod(experts.num_experts, experts.num_groups or 1)
            if rest or not 0 < (experts.group_best or experts.topk // experts.group_topk) <= size:
                raise CheckpointError(
                    f"{experts.num_experts} experts do not make {experts.num_groups} groups, of which "
                    f"{experts.group_topk} give a top-{experts.topk}; correct the model's settings."
                )

    @classmethod
    def tensor_shapes(cls, architecture: Architecture) -> Shapes:
        experts = architecture.experts
        assert experts is not None
        shapes = under(
            "router", linear_shapes(experts.num_experts, architecture.hidden_size, architecture.add_bias_linear)
        )
        if experts.expert_bias:
            shapes["router.expert_bias"] = (experts.num_experts,)
        width = experts.latent_size or architecture.hidden_size
        if experts.latent_size:
            shapes["fc1_latent_proj.weight"] = (width, architecture.hidden_size)
            shapes["fc2_latent_proj.weight"] = (architecture.hidden_size, width)
        one_expert = mlp_shapes(replace(architecture, hidden_size=width), experts.ffn_hidden_size)
        for expert in range(experts.num_experts):
            shapes |= under(f"experts.local_experts.{expert}", one_expert)
        if experts.shared_ffn_hidden_size:
            shapes |= under("shared_experts", mlp_shapes(architecture, experts.shared_ffn_hidden_size))
            if experts.shared_gate:
                shapes["shared_experts.gate_weight"] = (1, architecture.hidden_size)
        return shapes

    @classmethod
    def sharded_sizes(cls, architecture: Architecture, tp: int) -> dict[str, int]:
        experts = architecture.experts
        assert experts is not None
        return {
            "expert channels": experts.ffn_hidden_size,
            "shared expert channels": experts.shared_ffn_hidden_size or 0,
        }

    def __init__(
        self,
        config: TransformerConfig,
        *,
        layer_number: int,
        architecture: Architecture,
        pg_collection: ProcessGroupCollection,
    ) -> None:
        sequence_parallel = config.sequence_parallel
        config = with_our_activation(config, architecture)
        # With sequence parallelism the tokens are gathered on entry, so the parts inside run without it.
        config.sequence_parallel = False
        BaseMoELayer.__init__(self, config=config, layer_number=layer_number, pg_collection=pg_collection)
        self.token_group = pg_collection.tp if sequence_parallel else None
        self.routes: list[Tensor] | None = None  # if a list, each call adds its tokens' experts
        self.tp_group = pg_collection.tp
        self.expert_tp_group = pg_collection.expt_tp
        if (shards := collectives.size_of(self.expert_tp_group)) > collectives.size_of(self.tp_group):
            raise UnsupportedError(f"expert_tensor_parallel_size={shards} is above the TP size; use at most that.")
        # Where experts are sharded less finely than attention, several ranks bring them the same tokens.
        self.copies = collectives.size_of(self.tp_group) // shards
        self.router = ExactRouter(config, pg_collection)
        self.router.layer_number = layer_number
        self.router.group_best = architecture.experts.group_best if architecture.experts else None
        self.experts = SequentialMLP(self.num_local_experts, config, LINEARS, pg_collection=pg_collection)
        self.fc1_latent_proj: WholeLinear | None = None
        self.fc2_latent_proj: WholeLinear | None = None
        if latent := config.moe_latent_size:
            self.fc1_latent_proj = WholeLinear(config.hidden_size, latent, config, config.init_method)
            self.fc2_latent_proj = WholeLinear(latent, config.hidden_size, config, config.output_layer_init_method)
        if self.use_shared_expert:
            gate = config.moe_shared_expert_gate
            self.shared_experts = SharedExpert(config, LINEARS, gate=gate, pg_collection=pg_collection)

    def emit(self, ex: Executor[Value], x: Value) -> Value:
        return ex.experts(x, self)

    def forward(
        self, hidden_states: Tensor, partials: Partials | None = None, routing: Routing | None = None, **_: Any
    ) -> tuple[Tensor, None]:
        """With expert parallelism, every rank of the EP group must call, even with no tokens of its own."""
        hidden_states = mappings.gather_from_region(hidden_states, self.token_group, 0)
        x = hidden_states.flatten(0, -2)
        experts, weights = self.router(x) if routing is None else self.router(x, routing)
        if self.routes is not None:
            self.routes.append(experts)
        order = experts.flatten().argsort(stable=True)
        inverse = order.argsort()
        counts = _count(experts, self.config.num_moe_experts)
        run = self._run_local if collectives.size_of(self.ep_group) == 1 else self._run_everywhere
        routed = x if self.fc1_latent_proj is None else self.fc1_latent_proj(x)
        inputs = autograd.spread(routed, order, inverse, experts.shape[1]), _permuted(weights.flatten(), order, inverse)
        rows, scales = (mappings.scale_grad(part, self.copies) for part in inputs)
        outputs = mappings.scale_grad(run(rows, scales, counts, partials or self._own_partials), 1 / self.copies)
        out = grouped_experts.add_outputs(_permuted(outputs, inverse, order), experts, self.config.num_moe_experts)
        if self.fc2_latent_proj is not None:
            out = self.fc2_latent_proj(out)
        if self.shared_experts is not None:
            out = out + self.shared_experts(x)
        return mappings.scatter_to_region(out.view_as(hidden_states), self.token_group, 0), None

    def _run_local(self, rows: Tensor, weights: Tensor, counts: Tensor, partials: Partials) -> Tensor:
        """`rows` are sorted by expert, `counts[e]` of them for our expert e."""
        if not len(rows) and not torch.is_grad_enabled():
            return rows
        group = self.expert_tp_group
        out = partials(mappings.copy_to_region(rows, group), mappings.copy_to_region(weights, group), counts)
        out = mappings.reduce_from_region(out, group).to(rows.dtype)
        if self.config.add_bias_linear:
            biases = torch.stack([expert.linear_fc2.bias for expert in self.experts.local_experts]).float()
            out = (out + biases.repeat_interleave(counts, 0, output_size=len(rows)) * weights[:, None]).to(out.dtype)
        return out

    def _own_partials(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        experts = list(self.experts.local_experts)
        if grouped_experts.can_group(experts):
            return grouped_experts.partials(experts, rows, weights, counts)
        sizes = counts.tolist()
        work = zip(experts, rows.split(sizes), weights.split(sizes), strict=True)
        idle_too = torch.is_grad_enabled()  # data-parallel ranks must all have a gradient for every expert
        return torch.cat([expert(x, per_token_scale=scale)[0] for expert, x, scale in work if len(x) or idle_too])

    def _run_everywhere(self, rows: Tensor, weights: Tensor, counts: Tensor, partials: Partials) -> Tensor:
        """Like `_run_local` over all experts: rows go to their experts' ranks, and come back unsummed."""
        group = self.ep_group
        local = self.num_local_experts
        ones = [1] * collectives.size_of(group)
        arriving = collectives.exchange_rows(counts.view(-1, local), ones, ones, group)  # [rank, our expert]
        sent, received = torch.stack([counts.view(-1, local), arriving]).sum(2).tolist()  # the one wait for a GPU
        rows, weights = (mappings.exchange_rows(part, sent, received, group) for part in (rows, weights))
        experts = torch.arange(local, device=rows.device).repeat(len(ones))
        experts = experts.repeat_interleave(arriving.flatten(), output_size=len(rows))
        order = experts.argsort(stable=True)
        inverse = order.argsort()
        rows, weights = (_permuted(part, order, inverse) for part in (rows, weights))
        outputs = self._run_local(rows, weights, arriving.sum(0), partials)
        return mappings.exchange_rows(_permuted(outputs, inverse, order), received, sent, group)


def _permuted(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    return autograd.spread(x, order, inverse, 1)


def _count(experts: Tensor, num_experts: int) -> Tensor:
    """As `bincount`, which would wait for the device."""
    chosen = experts.flatten()
    return chosen.new_zeros(num_experts).scatter_add_(0, chosen, torch.ones_like(chosen))


def _best(scores: Tensor, count: int) -> Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _row_sums(x: Tensor) -> Tensor:
    """The sum along the last dimension by repeated halving; the order of torch's own depends on the shape."""
    while x.shape[-1] > 1:
        first, second = F.pad(x, (0, x.shape[-1] % 2)).chunk(2, dim=-1)
        x = first + second
    return x


def _softmax(x: Tensor) -> Tensor:
    weights = _exp(x - x.amax(dim=-1, keepdim=True))
    return weights / _row_sums(weights)
