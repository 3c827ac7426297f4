"""The experts that a step's tokens went to."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from megaroll.engines.step.model_input import ModelInput
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel import collectives

Routes = dict[int, np.ndarray]  # by layer number: [token whose logits are wanted, top-k]


@contextmanager
def recorded(model: LanguageModel, model_input: ModelInput) -> Iterator[Routes | None]:
    """Around a stage's forward pass: its routes, filled in at the end, or None if this rank need not record any."""
    if not model_input.wants_routes or collectives.rank_in(model.pg_collection.tp):
        yield None
        return
    routes: Routes = {}
    records = {layer: list[torch.Tensor]() for layer in model.decoder.layers if layer.is_moe_layer}
    try:
        for layer, record in records.items():
            layer.mlp.routes = record
        yield routes
    finally:
        for layer in records:
            layer.mlp.routes = None
    if not records:
        return
    outputs = list(model_input.batch.outputs)
    chosen = [experts for (experts,) in records.values()]
    on_host = torch.cat(chosen).cpu().long().split([len(experts) for experts in chosen])  # one wait for all layers
    # The last layer may have run on those tokens alone.
    for layer, experts in zip(records, on_host, strict=True):
        routes[layer.layer_number] = (experts if len(experts) == len(outputs) else experts[outputs]).numpy()


def by_entry(routes: Routes, model_input: ModelInput) -> np.ndarray:
    """[sampler entry, expert layer, top-k]."""
    return np.stack([routes[layer] for layer in sorted(routes)], axis=1)[model_input.sampling_metadata["row"]]
