"""The work that every engine is given."""

import random
from dataclasses import dataclass, replace

Prompts = list[list[int]]


@dataclass(frozen=True)
class Workload:
    """Prompts of one length, each continued by a fixed number of tokens, with end tokens ignored.

    At temperature 0 the engine is greedy. Otherwise it samples from the whole vocabulary and returns
    each token's log-probability.
    """

    name: str
    num_prompts: int
    prompt_tokens: int
    new_tokens: int
    samples: int = 1
    temperature: float = 0.0

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def num_sequences(self) -> int:
        return self.num_prompts * self.samples

    @property
    def counted_tokens(self) -> int:
        """The tokens in "tokens a second": the generated ones, or the prompts' if nothing is decoded."""
        if self.new_tokens == 1:
            return self.num_prompts * self.prompt_tokens
        return self.num_sequences * self.new_tokens

    def draw_prompts(self, rng: random.Random, vocab_size: int) -> Prompts:
        return [rng.choices(range(vocab_size), k=self.prompt_tokens) for _ in range(self.num_prompts)]

    def warm_up(self) -> "Workload":
        """The same batch for a few steps, on prompts cut to about 512 tokens in all."""
        prompt_tokens = min(self.prompt_tokens, 512 // self.num_prompts)
        return replace(self, prompt_tokens=prompt_tokens, new_tokens=min(self.new_tokens, 3))


STANDARD = (
    Workload("rollout", num_prompts=8, prompt_tokens=256, new_tokens=128, samples=8, temperature=1.0),
    Workload("batch", num_prompts=32, prompt_tokens=128, new_tokens=64),
    Workload("single", num_prompts=1, prompt_tokens=32, new_tokens=128),
    Workload("prefill", num_prompts=4, prompt_tokens=1024, new_tokens=1),
)
# Timed only on request.
LONG = (
    Workload("long", num_prompts=1, prompt_tokens=6000, new_tokens=1),
    Workload("reasoning", num_prompts=2, prompt_tokens=128, new_tokens=768, samples=8, temperature=1.0),
)

# All of them, for models of a billion parameters.
SMALL = (
    Workload("rollout", num_prompts=4, prompt_tokens=32, new_tokens=12, samples=8, temperature=1.0),
    Workload("batch", num_prompts=16, prompt_tokens=12, new_tokens=8),
    Workload("single", num_prompts=1, prompt_tokens=16, new_tokens=16),
    Workload("prefill", num_prompts=1, prompt_tokens=384, new_tokens=1),
    Workload("long", num_prompts=1, prompt_tokens=2000, new_tokens=1),
    Workload("reasoning", num_prompts=1, prompt_tokens=32, new_tokens=96, samples=8, temperature=1.0),
)
