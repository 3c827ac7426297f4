"""The experts that a step's tokens went to, from every stage to the leader."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist

from megaroll.engines.step.model_input import ModelInput
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel import collectives
from megaroll.models.parallel.ranks import ROUTES


@contextmanager
def recorded(model: LanguageModel, model_input: ModelInput) -> Iterator[None]:
    """Around a stage's forward pass: note the routing of the tokens whose logits are wanted, if `work` asks for it."""
    if model_input.routes is None or collectives.rank_in(model.pg_collection.tp):
        yield
        return
    records = {layer: list[torch.Tensor]() for layer in model.decoder.layers if layer.is_moe_layer}
    try:
        for layer, record in records.items():
            layer.mlp.routes = record
        yield
    finally:
        for layer in records:
            layer.mlp.routes = None
    outputs = list(model_input.batch.outputs)
    # The last layer may have run on those tokens alone.
    routes = {
        layer.layer_number: (experts if len(experts) == len(outputs) else experts[outputs]).cpu().numpy()
        for layer, (experts,) in records.items()
    }
    if model.ranks.is_leader:
        model_input.routes.update(routes)
    else:
        model.ranks.send(routes, [model.ranks.leader], ROUTES)


def collect(model: LanguageModel, model_input: ModelInput) -> np.ndarray:
    """On the leader, once for each recorded step and in their order: [sampler entry, expert layer, top-k]."""
    routes = dict(model_input.routes or {})
    if model.ranks.num_stages > 1:
        for rank in dist.get_process_group_ranks(model.pg_collection.pp)[1:]:
            routes |= model.ranks.receive(rank, ROUTES)
    return np.stack([routes[layer] for layer in sorted(routes)], axis=1)[model_input.sampling_metadata["row"]]
