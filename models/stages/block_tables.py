"""The block tables that a GPU keeps from step to step, a row for each sequence slot."""

from array import array

import numpy as np
import torch

from megaroll.base.rounding import power_of_two
from megaroll.models.stages.batch import as_numpy
from megaroll.ops.cuda import runtime

MAX_FIRST_ENTRIES = 1 << 25  # 512 sequences of a million tokens in blocks of 16; larger tables grow on demand


class BlockTables:
    """The last entry is the table of every padding token: one block that nobody reads."""

    def __init__(self, num_entries: int, padding_block: int, device: torch.device) -> None:
        self.entries = torch.zeros(min(num_entries, MAX_FIRST_ENTRIES) + 1, dtype=torch.int32, device=device)
        self.on_host = np.zeros(len(self.entries) - 1, np.int32)  # from which attention learns what sequences share
        self.set_padding_block(padding_block)

    @property
    def padding_start(self) -> int:
        return len(self.on_host)

    def set_padding_block(self, block: int) -> None:
        self.entries[-1:].fill_(block)

    def update(self, tables: "array[int] | None", given: "array[int] | None") -> bool:
        """Take in changes at the indexes `given`, or else whole tables. Returns whether `entries` was replaced."""
        if not tables:
            return False
        blocks = as_numpy(tables)
        indexes = np.arange(len(blocks), dtype=np.int32) if given is None else as_numpy(given)
        last = int(indexes.max())
        if grows := last >= self.padding_start:
            unused = self.entries.new_zeros(power_of_two(last + 1) - self.padding_start)
            self.entries = torch.cat([self.entries[:-1], unused, self.entries[-1:]])
            self.on_host = np.pad(self.on_host, (0, len(unused)))
        self.on_host[indexes] = blocks
        where, what = runtime.upload(np.array([indexes, blocks]), self.entries.device).unbind()
        self.entries.index_put_((where,), what)
        return grows
