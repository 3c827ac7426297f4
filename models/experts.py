"""Mixture of experts, with routing and sums that do not depend on the batch or the layout."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megaroll.models import collectives
from megaroll.models.compat import BaseMoELayer, MoELayer, Router, SequentialMLP, SharedExpertMLP
from megaroll.models.linear import HasMatrix
from megaroll.models.norm import Function
from megaroll.ops.backends import kernels_for

_exp, _sigmoid = Function("exp"), Function("sigmoid")


class ExactRouter(HasMatrix, Router):
    """Megatron's top-k routing in float32. Of equal scores, the lower expert wins."""

    expert_bias: Tensor | None

    def __init__(self, config: Any, pg_collection: Any) -> None:
        Router.__init__(self, config, pg_collection)
        biased = config.moe_router_enable_expert_bias
        self.register_buffer("expert_bias", torch.zeros(config.num_moe_experts) if biased else None)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts in ascending order, and their weights: both [tokens, k]."""
        return self.routing(kernels_for(x.device).linear(x, self.matrix, self.bias).float())

    def routing(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        config = self.config
        if config.moe_router_score_function == "sigmoid":
            scores = _sigmoid(logits)
            experts = self._choose(scores if self.expert_bias is None else scores + self.expert_bias)
            weights = scores.gather(1, experts)
            if config.moe_router_topk > 1:
                weights = weights / (_row_sums(weights) + 1e-20)
        elif config.moe_router_pre_softmax:
            scores = _softmax(logits)
            experts = self._choose(scores)
            weights = scores.gather(1, experts)
        else:
            experts = self._choose(logits)
            weights = _softmax(logits.gather(1, experts))
        return experts, weights * (config.moe_router_topk_scaling_factor or 1.0)

    def _choose(self, scores: Tensor) -> Tensor:
        topk, group_topk = self.config.moe_router_topk, self.config.moe_router_group_topk
        if group_topk:
            grouped = scores.unflatten(1, (self.config.moe_router_num_groups, -1))
            strengths = _row_sums(grouped.topk(topk // group_topk).values)[..., 0]
            shut = torch.ones_like(strengths, dtype=torch.bool).scatter(1, _best(strengths, group_topk), False)
            scores = grouped.masked_fill(shut[..., None], -torch.inf).flatten(1)
        return _best(scores, topk).sort().values


class SharedExpert(SharedExpertMLP):
    def forward(self, x: Tensor) -> Tensor:
        out, _ = super(SharedExpertMLP, self).forward(x)
        if self.gate_weight is None:
            return out
        return (out * _sigmoid(_row_sums(x.float() * self.gate_weight))).to(out.dtype)


class ExpertLayer(MoELayer):
    """Megatron's experts under its own names, without its dispatchers, which need CUDA and add in no fixed order."""

    def __init__(self, config: Any, submodules: Any, layer_number: int, pg_collection: Any) -> None:
        BaseMoELayer.__init__(self, config=config, layer_number=layer_number, pg_collection=pg_collection)
        self.tp_group, self.expert_tp_group = pg_collection.tp, pg_collection.expt_tp
        self.router = ExactRouter(config, pg_collection)
        self.experts = SequentialMLP(self.num_local_experts, config, submodules, pg_collection=pg_collection)
        if self.use_shared_expert:
            gate = config.moe_shared_expert_gate
            self.shared_experts = SharedExpert(config, submodules, gate=gate, pg_collection=pg_collection)

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        """Every rank that shares these experts must call, if only with no tokens."""
        x = hidden_states.flatten(0, -2)
        experts, weights = self.router(x)
        order = experts.flatten().argsort(stable=True)
        counts = torch.bincount(experts.flatten(), minlength=self.config.num_moe_experts)
        run = self._run_local if collectives.size_of(self.ep_group) == 1 else self._run_everywhere
        outputs = run(x[order // experts.shape[1]], weights.flatten()[order], counts)
        out, *later = outputs[order.argsort()].unflatten(0, experts.shape).unbind(1)
        for output in later:
            out = out + output
        if self.shared_experts is not None:
            out = out + self.shared_experts(x)
        return out.view_as(hidden_states), None

    def _run_local(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """`rows` are sorted by expert, `counts[e]` of them for our expert e."""
        experts, sizes = self.experts.local_experts, counts.tolist()
        work = zip(experts, rows.split(sizes), weights.split(sizes), strict=True)
        partials = [expert(x, per_token_scale=scale)[0] for expert, x, scale in work if len(x)]
        if not partials:
            return rows
        out = collectives.add_across(torch.cat(partials), self.expert_tp_group)
        if self.config.add_bias_linear:
            biases = torch.stack([expert.linear_fc2.bias for expert in experts])
            out = (out + biases.repeat_interleave(counts, dim=0) * weights[:, None]).to(out.dtype)
        return out

    def _run_everywhere(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        """Like `_run_local` over all experts: rows go to their experts' ranks, and come back unsummed."""
        group, local = self.ep_group, self.num_local_experts
        ones = [1] * collectives.size_of(group)
        arriving = collectives.exchange_rows(counts.view(-1, local), ones, ones, group)  # [rank, our expert]
        sent, received = counts.view(-1, local).sum(1).tolist(), arriving.sum(1).tolist()
        rows, weights = (collectives.exchange_rows(part, sent, received, group) for part in (rows, weights))
        experts = torch.arange(local, device=rows.device).repeat(len(ones)).repeat_interleave(arriving.flatten())
        order = experts.argsort(stable=True)
        outputs = self._run_local(rows[order], weights[order], arriving.sum(0))
        return collectives.exchange_rows(outputs[order.argsort()], received, sent, group)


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
