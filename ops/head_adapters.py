"""A layer's adapters for `Kernels.head_linear`. To the adapters' own kernels, each head of a slot is a slot."""

import numpy as np
import torch

from megaroll.ops.adapters import Bank, LowRank, Part
from megaroll.ops.interface import HeadRows


class HeadBank(Bank):
    """Follows the bank of a layer with one part. It takes the rows of `Groups.by_head`."""

    @classmethod
    def of(cls, bank: Bank, part: HeadRows) -> Bank:
        if part not in bank.followers:
            bank.followers[part] = cls(bank, part)
        return bank.followers[part]

    @torch.inference_mode(False)  # later loads write it
    def __init__(self, bank: Bank, part: HeadRows) -> None:
        inputs, outputs = (len(part.rows), bank.inputs) if part.transposed else (bank.inputs, len(part.rows))
        output_parts = np.repeat([0, 1], [outputs, part.passed])  # the second has no rank
        num_slots = len(bank.table) * part.heads
        super().__init__(output_parts, inputs + part.passed, num_slots, bank.width, bank.tile, bank.table.device)
        self._part = part
        for slot in bank.stored:
            self.follow(bank, slot)

    @torch.inference_mode(False)
    def follow(self, bank: Bank, slot: int) -> None:
        part = self._part
        if slot not in bank.stored:
            for head in range(part.heads):
                self.clear(slot * part.heads + head)
            return
        tiled_a, tiled_b, ((_, rank, _), *_) = bank.stored[slot]
        a = tiled_a.mT.flatten(0, 1)[:rank]
        b = tiled_b.mT.flatten(0, 1)[: bank.outputs, :rank]  # it holds the scale
        pad = torch.nn.functional.pad
        for head, of_head in enumerate(part.of(b)):
            first, second = (of_head, a.T) if part.transposed else (a, of_head)
            factors = LowRank(pad(first, (0, part.passed)), pad(second, (0, 0, 0, part.passed)), (Part(0, rank, 1.0),))
            self.write(slot * part.heads + head, factors, a.new_empty(self.num_floats(factors)))
