"""The sampling metadata that the kernels take, an entry for each token to sample or score, and their output."""

from typing import Any, NamedTuple, Protocol

import numpy as np

LOGPROBS_MODES = ("raw", "scaled", "sampled")
# A mode of the kernels alone. In place of the token and its log-probability it reports the edge of the filters, an id
# and a logit: the sample is drawn from the tokens with a higher logit, and those with that one and no higher id.
EDGE_MODE = len(LOGPROBS_MODES)
NONE = -1  # for `edited_row`, `target` and `mask_row`

SAMPLING_METADATA = np.dtype(
    [
        ("seed", np.uint64),  # with `sample` and `position`, the whole state of the generator
        ("temperature", np.float64),  # 0 is greedy
        ("top_p", np.float64),
        ("min_p", np.float64),
        ("row", np.int32),  # of the logits; several entries may share one
        ("edited_row", np.int32),  # sample from this row of the edited logits instead
        ("sample", np.int32),
        ("position", np.int32),
        ("top_k", np.int32),
        ("mode", np.int32),  # an index of LOGPROBS_MODES, or EDGE_MODE
        ("target", np.int32),  # score this token instead of sampling one
        ("num_top", np.int32),
        ("mask_row", np.int64),  # sample only tokens whose bits are set in this row of the masks, if there are any
    ]
)

# How a GPU edits an entry's logits before it samples, from the state of a sequence slot.
LOGITS_EDIT = np.dtype(
    [
        ("presence_penalty", np.float64),
        ("frequency_penalty", np.float64),
        ("repetition_penalty", np.float64),
        ("slot", np.int32),  # NONE for no edit
        ("has_bias", np.int32),
        ("has_penalty", np.int32),
        ("first_stop", np.int32),  # before this position, no stop token may be sampled
        ("feed", np.int32),  # first count this token of the previous step's output, unless NONE
        ("unused", np.int32),
    ]
)
NO_EDIT = (0.0, 0.0, 1.0, NONE, 0, 0, 0, NONE, 0)


class SlotState(NamedTuple):
    """What the edits need of a sequence that has taken a slot. The arrays are int64 tokens, or None if not needed."""

    slot: int
    prompt: np.ndarray | None
    stop_tokens: np.ndarray | None
    bias: tuple[np.ndarray, np.ndarray] | None  # tokens and float32 values


class LogitsEdits(NamedTuple):
    entries: np.ndarray  # a LOGITS_EDIT for each entry of the sampling metadata
    new_slots: list[SlotState]
    new_tokens: list[tuple[int, int]]  # generated tokens that the device has yet to count, each after its slot


# In place of a token.
NOT_FINITE = -1
NOTHING_ALLOWED = -2
EDITS_NOT_FINITE = -3


class SamplerOutput(NamedTuple):
    tokens: np.ndarray  # [entries]
    log_probs: np.ndarray
    top_tokens: np.ndarray  # [entries, most top], likeliest first, padded with -1
    top_log_probs: np.ndarray

    @classmethod
    def empty(cls, metadata: np.ndarray) -> "SamplerOutput":
        shape = (len(metadata), int(metadata["num_top"].max(initial=0)))
        return cls(
            np.empty(len(metadata), np.int32),
            np.empty(len(metadata), np.float32),
            np.full(shape, -1, np.int32),
            np.zeros(shape, np.float32),
        )

    def wait(self) -> "SamplerOutput":
        """Itself, as a `SamplerFuture` that is ready."""
        return self

    def put(self, indexes: np.ndarray | list[int], part: "SamplerOutput") -> None:
        width = part.top_tokens.shape[1]
        self.tokens[indexes] = part.tokens
        self.log_probs[indexes] = part.log_probs
        self.top_tokens[indexes, :width] = part.top_tokens
        self.top_log_probs[indexes, :width] = part.top_log_probs


class SamplerFuture(Protocol):
    """A sampler's output that the device may still be computing."""

    @property
    def tokens(self) -> Any:
        """Without waiting: a tensor on the device, or an array once they are on the host."""

    def wait(self) -> SamplerOutput: ...
