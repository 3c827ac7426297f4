"""Text that a chat model writes by itself, with its hidden states: what an MTP layer is trained on."""

import random
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer

from megaroll import SamplingParams, load
from megaroll.engines.step.model_input import StepPlan

OPENING_TOKENS = 16  # of the user's turn, sampled hot, so that the conversations differ
MORE_TOKENS = 144
BATCH = 96


class Conversations(NamedTuple):
    tokens: Tensor  # [conversations, length]
    hidden: Tensor  # [conversations, length - 1, hidden size], after the final norm
    num_shared: int  # this many first tokens are the chat template's


def write(source: str, count: int) -> Conversations:
    """The model plays the user too, so no data set is needed. Lower precision is close enough for a drafter.

    Left to itself it asks about few things, so in two batches of three, the user names random words instead.
    """
    options = {"compute_dtype": "bfloat16", "quantization": "int8", "speculation": False}
    with load(source, device="cpu", kv_cache_tokens=BATCH * 256, **options) as engine:
        hidden = _keep_hidden_states(engine)
        start = _start_of_user_turn(engine)
        engine.score([start[:1]], [start[1:]])
        of_start = dict(hidden)
        length = len(start) + OPENING_TOKENS + MORE_TOKENS
        tokens = torch.empty(count, length, dtype=torch.long)
        states = torch.empty(count, length - 1, engine.model.config.hidden_size, dtype=torch.bfloat16)
        words = _words(source)
        for number, first in enumerate(range(0, count, BATCH)):
            size = min(BATCH, count - first)
            if number % 3:
                openings = _about(
                    engine, start, [" and ".join(random.Random(first + i).sample(words, 2)) for i in range(size)]
                )
            else:
                hot = SamplingParams(n=size, seed=first, max_tokens=OPENING_TOKENS, ignore_eos=True)
                openings = [start + result.generated_tokens for result in engine.generate([start], sampling_params=hot)]
            cool = [
                SamplingParams(seed=first, temperature=0.5, max_tokens=length - len(each), ignore_eos=True)
                for each in openings
            ]
            for row, result in enumerate(engine.generate(openings, sampling_params=cool), first):
                text = result.prompt_tokens + result.generated_tokens
                tokens[row] = torch.tensor(text)
                states[row] = torch.stack([hidden[hash(tuple(text[:end]))] for end in range(1, length)])
            hidden.clear()
            hidden |= of_start
    return Conversations(tokens, states, len(start))


def _words(source: str) -> list[str]:
    tokenizer = AutoTokenizer.from_pretrained(source)
    texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
    return [text[1:] for text in texts if re.fullmatch(r" [A-Za-z]{5,}", text)]


def _about(engine: Any, start: list[int], subjects: list[str]) -> list[list[int]]:
    """The tokens of a chat on each. They are scored, since only rows with logits leave their hidden states."""
    chats = [[{"role": "user", "content": f"Tell me about {subject}."}] for subject in subjects]
    prompts = [engine.text_generation_controller.tokenize_prompt(chat) for chat in chats]
    engine.score([start] * len(prompts), [prompt[len(start) :] for prompt in prompts])
    return prompts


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
