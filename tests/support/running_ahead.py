"""A CPU stage that takes its steps as a GPU's does, so that there can be many steps with async scheduling."""

from array import array
from dataclasses import replace

from megaroll.base.rounding import cdiv
from megaroll.models.stages.cpu import CpuStage
from megaroll.models.stages.stage import Resident


class AheadStage(CpuStage):
    runs_ahead = True

    def __init__(self, model, options):
        super().__init__(model, options)
        self.resident = Resident(cdiv(options.max_length, options.block_size))
        self.tables = array("i", [0]) * (options.max_sequences * self.resident.table_width)
        self.batches = []

    def forward(self, batch, hidden):
        self.batches.append(batch)
        for index, block in zip(batch.table_indexes, batch.tables, strict=True):
            self.tables[index] = block
        tokens = array("i", self.sampled[batch.feed].tolist()) if batch.feed else batch.tokens
        return super().forward(replace(batch, tokens=tokens, tables=self.tables, table_indexes=None), hidden)

    def sample(self, *args):
        output = super().sample(*args)
        self.sampled = output.wait().tokens
        return output
