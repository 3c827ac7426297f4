"""`logit_bias`, the penalties and `min_tokens` on the device, with the bits of `LogitsProcessing.apply`."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from megaroll.base.rounding import cdiv, power_of_two
from megaroll.ops.cuda import runtime
from megaroll.ops.sampler_types import LOGITS_EDIT, LogitsEdits, SlotState

# A token's mark in a slot is the sum of these, with the last once for each time that it was generated.
_IN_PROMPT, _STOPS, _GENERATED = (constexpr(value) for value in (1, 2, 4))
# An entry's size, and where its fields are, in words of 32 bits.
_WORDS = constexpr(LOGITS_EDIT.itemsize // 4)
_FIELDS = {name: constexpr(field[1] // 4) for name, field in (LOGITS_EDIT.fields or {}).items()}
_PRESENCE, _FREQUENCY, _REPETITION = (_FIELDS[f"{name}_penalty"] for name in ("presence", "frequency", "repetition"))
_SLOT, _HAS_BIAS, _FIRST_STOP = (_FIELDS[name] for name in ("slot", "has_bias", "first_stop"))


class LogitsEditor:
    """It has a row of marks and one of biases for each sequence slot, up to the last slot that has needed one."""

    def __init__(self, vocab_size: int, max_slots: int, device: torch.device) -> None:
        self._vocab_size = vocab_size
        self._max_slots = max_slots
        self._device = device
        self.release()

    @torch.inference_mode(False)
    def release(self) -> None:
        """Only when no sequence is running."""
        self._marks = torch.empty(1, self._vocab_size, dtype=torch.int32, device=self._device)
        self._biases = torch.empty(1, self._vocab_size, dtype=torch.float32, device=self._device)

    def edit(
        self,
        logits: Tensor,
        metadata: np.ndarray,
        edits: LogitsEdits,
        sampled: Tensor | None,
        copies_all: bool,
        ours: np.ndarray | None = None,
    ) -> tuple[np.ndarray, Tensor]:
        """The metadata with `edited_row` set, and those rows. `sampled` are the previous step's tokens.

        With `copies_all`, an entry with no edit gets a row too. `metadata` may be only the entries at `ours`; the
        tokens of all are counted.
        """
        self._start(edits.new_slots)
        if edits.new_tokens:
            self._count(runtime.upload(np.array(edits.new_tokens, np.int64) @ [self._vocab_size, 1], self._device))
        if len(fed := edits.entries[edits.entries["feed"] >= 0]):
            assert sampled is not None
            sources = np.stack([fed["slot"].astype(np.int64) * self._vocab_size, fed["feed"]])
            starts, indexes = runtime.upload(sources, self._device)
            self._count(starts + sampled.index_select(0, indexes).clamp(min=0))  # one that failed ends its sequence
        entries = edits.entries if ours is None else edits.entries[ours]
        chosen = np.flatnonzero((entries["slot"] >= 0) | copies_all)
        metadata = metadata.copy()
        metadata["edited_row"][chosen] = np.arange(len(chosen))
        sources = np.stack([metadata["row"][chosen], metadata["position"][chosen]], axis=1)
        tables = (runtime.upload(table, self._device) for table in (entries[chosen].view(np.int32), sources))
        out = self._biases.new_empty(len(chosen), self._vocab_size)
        block = min(2048, power_of_two(self._vocab_size))
        runtime.launch(
            _edit,
            (len(chosen), cdiv(self._vocab_size, block)),
            logits,
            *(*tables, self._marks, self._biases, out, logits.stride(0), self._vocab_size),
            BLOCK=block,
        )
        return metadata, out

    def _count(self, places: Tensor) -> None:
        self._marks.view(-1).index_add_(0, places, self._marks.new_full(places.shape, _GENERATED.value))

    def _start(self, states: list[SlotState]) -> None:
        uploaded: dict[int, Tensor] = {}  # the samples of a request share their arrays

        def on_device(values: np.ndarray) -> Tensor:
            if id(values) not in uploaded:
                uploaded[id(values)] = runtime.upload(values, self._device)
            return uploaded[id(values)]

        self._marks = self._with_row(self._marks, max((state.slot for state in states), default=0))
        self._biases = self._with_row(self._biases, max((state.slot for state in states if state.bias), default=0))
        for slot, prompt, stop_tokens, bias in states:
            marks = self._marks[slot].zero_()
            if prompt is not None:
                marks.index_fill_(0, on_device(prompt), _IN_PROMPT.value)
            if stop_tokens is not None:
                marks.index_add_(0, on_device(stop_tokens), marks.new_full(stop_tokens.shape, _STOPS.value))
            if bias is not None:
                tokens, values = bias
                self._biases[slot].zero_().index_copy_(0, on_device(tokens), on_device(values))

    def _with_row(self, table: Tensor, slot: int) -> Tensor:
        if slot < len(table):
            return table
        larger = table.new_empty(min(power_of_two(slot + 1), self._max_slots), self._vocab_size)
        larger[: len(table)] = table
        return larger


@triton.jit
def _float64(entry: tensor, FIELD: constexpr) -> tensor:
    return tl.load((entry + FIELD).to(tl.pointer_type(tl.float64)))


@triton.jit
def _edit(
    logits: tensor,
    entries: tensor,
    sources: tensor,
    marks: tensor,
    biases: tensor,
    out: tensor,
    stride: tensor,
    vocab_size: tensor,
    BLOCK: constexpr,
) -> None:
    entry = entries + tl.program_id(0) * _WORDS
    source = sources + 2 * tl.program_id(0)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = ids < vocab_size
    x = tl.load(logits + tl.load(source).to(tl.int64) * stride + ids, real, 0.0).to(tl.float32)
    slot = tl.load(entry + _SLOT)
    if slot >= 0:
        places = slot.to(tl.int64) * vocab_size + ids
        mark = tl.load(marks + places, real, 0)
        if tl.load(entry + _HAS_BIAS) != 0:
            x += tl.load(biases + places, real, 0.0)
        counts = mark // _GENERATED
        repetition = tl.broadcast_to(_float64(entry, _REPETITION).to(tl.float32), (BLOCK,))
        is_seen = (counts > 0) | ((mark & _IN_PROMPT) != 0)
        x = tl.where(is_seen, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
        penalties = _float64(entry, _PRESENCE) + _float64(entry, _FREQUENCY) * counts.to(tl.float64)
        x = tl.where(counts > 0, x - penalties.to(tl.float32), x)
        is_early = tl.load(source + 1) < tl.load(entry + _FIRST_STOP)
        x = tl.where(is_early & ((mark & _STOPS) != 0), float("-inf"), x)
    tl.store(out + tl.program_id(0).to(tl.int64) * vocab_size + ids, x, real)
