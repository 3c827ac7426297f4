"""A CPU stage that takes its steps as a GPU's does, so that there can be many steps with async scheduling."""

from array import array
from dataclasses import replace
from unittest import mock

from support.results import bits, mixed_requests

import megaroll
from megaroll.base.rounding import cdiv
from megaroll.engines.step import runner
from megaroll.models.stages.cpu import CpuStage
from megaroll.models.stages.stage import Resident


class AheadStage(CpuStage):
    runs_ahead = True

    def __init__(self, model, options):
        super().__init__(model, options)
        self.resident = Resident(cdiv(options.max_length, options.block_size))
        self.tables = array("i", [0]) * (options.max_sequences * self.resident.table_width)
        self.window_tables = self.tables[:] if options.num_window_blocks else None
        self.batches = []

    def forward(self, batch, hidden):
        self.batches.append(batch)
        self.update_tables(batch)
        tokens = array("i", self.sampled[batch.feed].tolist()) if batch.feed else batch.tokens
        tables = {"tables": self.tables, "window_tables": self.window_tables, "table_indexes": None}
        return super().forward(replace(batch, tokens=tokens, **tables), hidden)

    def skip(self, batch):
        self.update_tables(batch)
        super().skip(batch)

    def update_tables(self, batch):
        for tables, changes in [(self.tables, batch.tables), (self.window_tables, batch.window_tables)]:
            for index, block in () if tables is None else zip(batch.table_indexes, changes, strict=True):
                tables[index] = block

    def sample(self, *args):
        output = super().sample(*args)
        self.sampled = output.wait().tokens
        return output


def on_layout(folder, options):
    """On each rank: the results of three calls, and the share of its own steps that took their tokens on the device."""
    prompts, params = mixed_requests(9, max_tokens=40, repetition_penalty=1.0, presence_penalty=0.0)
    params[2] = megaroll.SamplingParams(seed=1, max_tokens=9, structured_output=megaroll.Regex("[a-f]+"))
    params[3] = megaroll.SamplingParams(seed=1, max_tokens=60, routed_experts=True)
    with (
        mock.patch.object(runner, "new_stage", AheadStage),
        megaroll.load(folder, kv_cache_tokens=2048, max_batch_size=4, **options) as engine,
    ):
        parts = slice(None), slice(5, 6), slice(3, 5)  # the second leaves a replica idle, and ends at a stop string
        results = [each for part in parts for each in engine.generate(prompts[part], sampling_params=params[part])]
        batches = engine._driver.loop.runner.stage.batches
    routes = [result.routed_experts for result in results]
    return bits(results), routes, sum(bool(batch.feed) for batch in batches) / len(batches)
