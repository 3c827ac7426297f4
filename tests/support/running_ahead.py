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
