"""The prompts of a long run that are in flight. The others are not read, and so cost no memory."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from megaroll.controllers.request import Request
from megaroll.engines.frontend.intake import RequestGroup


class NumberedPrompt(NamedTuple):
    number: int  # its `prompt_index` in the results, and a part of its seed
    prompt: object
    params: object
    chat_settings: Mapping[str, object] | None = None  # in place of those of the call


class PromptWindow:
    """Ranks that see the same samples finish take the same prompts at the same time."""

    def __init__(self, prompts: Iterable[NumberedPrompt], max_samples: int) -> None:
        self._remaining = iter(prompts)
        self._max_samples = max_samples
        self._num_samples = 0  # in flight
        self._finished: dict[int, RequestGroup] = {}  # by prompt, until all of its samples are there

    def take(self) -> list[NumberedPrompt]:
        """The prompts to add now. They come in batches, since the ranks have to compare each."""
        batch: list[NumberedPrompt] = []
        if self._num_samples > self._max_samples * 3 // 4:
            return batch
        for each in self._remaining:
            batch.append(each)
            self._num_samples += getattr(each.params, "n", 1)
            if self._num_samples >= self._max_samples:
                break
        return batch

    def finish(self, request: Request) -> RequestGroup | None:
        """The samples of its prompt in their order, if it was the last of them."""
        self._num_samples -= 1
        samples = self._finished.setdefault(request.prompt_index, [])
        samples.append(request)
        if len(samples) < getattr(request.sampling_params, "n", 1):
            return None
        del self._finished[request.prompt_index]
        return sorted(samples, key=lambda sample: sample.sample_index)
