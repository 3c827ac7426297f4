"""What a training pass tells the routers, and learns from them: replayed experts, and the auxiliary losses."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from megaroll.models.architecture import Experts

AUX_LOSSES = ("aux_loss", "seq_aux_loss", "z_loss")  # Megatron's names
OWN_CHOICE = -1  # in place of a token's replayed experts


class Routing:
    """Of one microbatch.

    `replayed` is [tokens, expert layer, top-k]. `sequences` list the rows of each, if the losses are wanted.
    A filler is a microbatch that is run only to keep step with other replicas, and counts for nothing.
    """

    def __init__(
        self,
        experts: Experts,
        device: torch.device,
        replayed: np.ndarray | None,
        sequences: Sequence[np.ndarray] | None,
        is_filler: bool,
    ) -> None:
        self.is_filler = is_filler
        self._experts = experts
        self._replayed = None if replayed is None else torch.tensor(replayed, dtype=torch.int32, device=device)
        self._sums: list[Tensor] | None = []
        self._members = None  # [sequences, tokens]: a shared prefix counts once for each sequence that has it
        if sequences:
            members = np.zeros((len(sequences), 1 + max(rows[-1] for rows in sequences)), bool)
            for index, rows in enumerate(sequences):
                members[index, rows] = True
            self._members = torch.tensor(members, device=device).float()

    def replay(self, layer_number: int, chosen: Tensor) -> Tensor:
        """The experts [tokens, top-k] to use in place of those that the router has `chosen`."""
        if self._replayed is None:
            return chosen
        given = self._replayed[:, self._experts.layers.index(layer_number - 1)]
        return torch.where(given == OWN_CHOICE, chosen, given)

    def observe(self, logits: Tensor) -> None:
        """As in Megatron, the load is that of the plain top-k, whatever a bias, groups or a replay chose."""
        if self._members is None:
            return
        if self._experts.score_function == "sigmoid":
            scores = logits.sigmoid()
            scores = scores / (scores.sum(-1, keepdim=True) + 1e-20)
        else:
            scores = logits.softmax(-1)
        load = torch.zeros_like(scores).scatter_(1, scores.detach().topk(self._experts.topk).indices, 1)
        columns = scores, load, logits.logsumexp(-1, keepdim=True).square(), torch.ones_like(scores[:, :1])
        sums = self._members @ torch.cat(columns, dim=1)
        if self._sums is not None:
            self._sums.append(sums)

    def take_sums(self) -> Tensor | None:
        """After the forward pass: [this rank's expert layers, sequences, terms], for `aux_losses`.

        We let go of them, because recomputation keeps this object, and they keep the graph that recomputes.
        """
        sums, self._sums = self._sums, None
        return torch.stack(sums) if sums else None


def aux_losses(experts: Experts, sums: Sequence[Tensor]) -> Tensor:
    """`AUX_LOSSES` with coefficients of 1, added over the layers, for all the microbatches' sequences together."""
    by_sequence = torch.cat(list(sums), dim=1)
    count = experts.num_experts

    def balance(terms: Tensor) -> Tensor:
        overlap = (terms[..., :count] * terms[..., count : 2 * count]).sum(-1)
        return overlap * count / (experts.topk * terms[..., -1].square())

    totals = by_sequence.sum(1)
    by_layer = balance(totals), balance(by_sequence).mean(1), totals[:, -2] / totals[:, -1]
    return torch.stack(by_layer).sum(1)
