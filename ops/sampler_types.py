"""What the sampling kernels are asked, and what they answer."""

from typing import NamedTuple

import numpy as np

LOGPROBS_MODES = ("raw", "scaled", "sampled")
NONE = -1  # for `edited_row`, `target` and `mask_row`

SAMPLING_METADATA = np.dtype(
    [
        ("seed", np.uint64),  # with `sample` and `position`, the whole state of the generator
        ("temperature", np.float64),  # 0 is greedy
        ("top_p", np.float64),
        ("min_p", np.float64),
        ("row", np.int32),  # of the logits; several draws may share one
        ("edited_row", np.int32),  # draw from this row of the edited logits instead
        ("sample", np.int32),
        ("position", np.int32),
        ("top_k", np.int32),
        ("mode", np.int32),  # an index of LOGPROBS_MODES
        ("target", np.int32),  # score this token instead of drawing one
        ("num_top", np.int32),
        ("mask_row", np.int64),  # draw only tokens whose bits are set in this row of the masks, if there are any
    ]
)

# In place of a token.
NOT_FINITE = -1
NOTHING_ALLOWED = -2


class SamplerOutput(NamedTuple):
    tokens: np.ndarray  # [draws]
    log_probs: np.ndarray
    top_tokens: np.ndarray  # [draws, most top], likeliest first, padded with -1
    top_log_probs: np.ndarray

    @classmethod
    def empty(cls, draws: np.ndarray) -> "SamplerOutput":
        shape = (len(draws), int(draws["num_top"].max(initial=0)))
        return cls(
            np.empty(len(draws), np.int32),
            np.empty(len(draws), np.float32),
            np.full(shape, -1, np.int32),
            np.zeros(shape, np.float32),
        )

    def put(self, indexes: np.ndarray | list[int], part: "SamplerOutput") -> None:
        width = part.top_tokens.shape[1]
        self.tokens[indexes], self.log_probs[indexes] = part.tokens, part.log_probs
        self.top_tokens[indexes, :width], self.top_log_probs[indexes, :width] = part.top_tokens, part.top_log_probs
