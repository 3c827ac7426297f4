"""The experts that a step's tokens went to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from megaroll.engines.step.model_input import ModelInput
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel import collectives
from megaroll.ops.backends import uses_triton

Routes = dict[int, np.ndarray]  # by layer number: [token whose logits are wanted, top-k]


class PendingRoutes:
    """A stage's routes, which the device may still be computing."""

    def __init__(self, outputs: list[int]) -> None:
        self.of_earlier_stages: Routes = {}
        self._outputs = outputs
        self._num_rows: dict[int, int] = {}  # by layer number
        self._on_host: Callable[[], np.ndarray] = lambda: np.empty(0)

    def start_copy(self, chosen: dict[int, torch.Tensor]) -> None:
        """One for all layers. It has to come before the next step, which overwrites `chosen`."""
        self._num_rows = {layer: len(experts) for layer, experts in chosen.items()}
        joined = torch.cat(list(chosen.values()))
        if uses_triton(joined.device):
            from megaroll.ops.cuda.runtime import Download

            self._on_host = Download(joined).wait
        else:
            self._on_host = joined.numpy

    def wait(self) -> Routes:
        routes = dict(self.of_earlier_stages)
        rest = self._on_host().astype(np.int64)
        for layer, count in self._num_rows.items():
            # The last layer may have run on the wanted tokens alone.
            routes[layer] = rest[:count] if count == len(self._outputs) else rest[self._outputs]
            rest = rest[count:]
        return routes


@contextmanager
def recorded(model: LanguageModel, model_input: ModelInput) -> Iterator[PendingRoutes | None]:
    """Around a stage's forward pass: its routes, or None if this rank need not record any."""
    if not model_input.wants_routes or collectives.rank_in(model.pg_collection.tp):
        yield None
        return
    routes = PendingRoutes(list(model_input.batch.outputs))
    records = {layer: list[torch.Tensor]() for layer in model.decoder.layers if layer.is_moe_layer}
    try:
        for layer, record in records.items():
            layer.mlp.routes = record
        yield routes
    finally:
        for layer in records:
            layer.mlp.routes = None
    if records:
        routes.start_copy({layer.layer_number: experts for layer, (experts,) in records.items()})


def by_entry(routes: Routes, model_input: ModelInput) -> np.ndarray:
    """[sampler entry, expert layer, top-k]."""
    return np.stack([routes[layer] for layer in sorted(routes)], axis=1)[model_input.sampling_metadata["row"]]
