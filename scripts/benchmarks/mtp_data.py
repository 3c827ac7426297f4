"""Text that a chat model writes by itself, with its hidden states: what an MTP layer is trained on."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megaroll import SamplingParams, load
from megaroll.engines.step.model_input import StepPlan

OPENING_TOKENS = 16  # of the user's turn, sampled hot, so that the conversations differ
MORE_TOKENS = 144
BATCH = 96


class Conversations(NamedTuple):
    tokens: Tensor  # [conversations, length]
    hidden: Tensor  # [conversations, length - 1, hidden size], after the final norm
    num_shared: int  # this many first tokens are the chat template's


def write(model: str, count: int) -> Conversations:
    """The model plays the user too, so no data set is needed. Lower precision is close enough for a drafter."""
    options = {"compute_dtype": "bfloat16", "quantization": "int8", "speculation": False}
    with load(model, device="cpu", **options) as engine:
        hidden = _keep_hidden_states(engine)
        start = _start_of_user_turn(engine)
        engine.score([start[:1]], [start[1:]])
        texts: list[list[int]] = []
        for first in range(0, count, BATCH):
            hot = SamplingParams(n=min(BATCH, count - first), seed=first, max_tokens=OPENING_TOKENS, ignore_eos=True)
            openings = [start + result.generated_tokens for result in engine.generate([start], sampling_params=hot)]
            cool = SamplingParams(seed=first, temperature=0.5, max_tokens=MORE_TOKENS, ignore_eos=True)
            texts += [r.prompt_tokens + r.generated_tokens for r in engine.generate(openings, sampling_params=cool)]
    rows = [torch.stack([hidden[hash(tuple(text[:end]))] for end in range(1, len(text))]) for text in texts]
    return Conversations(torch.tensor(texts), torch.stack(rows), len(start))


def _start_of_user_turn(engine: Any) -> list[int]:
    one = SamplingParams(max_tokens=1)
    chats = [[{"role": "user", "content": text}] for text in ("A", "7")]
    first, second = (result.prompt_tokens for result in engine.generate(chats, sampling_params=one))
    return first[: next(index for index, token in enumerate(first) if token != second[index])]


def _keep_hidden_states(engine: Any) -> dict[int, Tensor]:
    """Each row that the engine computes logits from, by the hash of the tokens so far. It saves a second pass."""
    kept: dict[int, Tensor] = {}
    loop = engine._driver.loop
    sample = loop.runner.sampler.sample

    def keep_and_sample(hidden: Tensor, model_input: Any) -> Any:
        plan: StepPlan = loop._in_flight[-1]
        prefixes = [(chunk.sequence, end + 1) for chunk in plan.step.chunks for end in range(chunk.start, chunk.end)]
        for output, row in zip(model_input.batch.outputs, hidden.bfloat16(), strict=True):
            sequence, end = prefixes[output]
            kept[hash(tuple(sequence.tokens[:end]))] = row
        return sample(hidden, model_input)

    loop.runner.sampler.sample = keep_and_sample
    return kept
