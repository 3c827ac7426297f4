"""The model of a sweep. Rank 0 alone holds the tasks and the files; the other ranks repeat its calls."""

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from megaroll.base.errors import InvalidInputError, MegarollError, RankError
from megaroll.base.options import EngineOptions
from megaroll.evaluation.model import Likelihood, Model, Pair
from megaroll.models.parallel.ranks import Ranks, join_world

if TYPE_CHECKING:
    from megaroll.checkpoints.checkpoint import Checkpoint
    from megaroll.controllers.lora import LoRARequest
    from megaroll.controllers.params import SamplingParams
    from megaroll.controllers.request import Request
    from megaroll.engines.text import TextEngine


class SweepModel(Model):
    """All ranks construct it. Then rank 0 uses and closes it, while the others `follow`."""

    def __init__(
        self,
        source: str,
        load: Callable[..., "TextEngine"],
        *,
        length_is_chosen: bool,
        timeout_seconds: float = EngineOptions.timeout_seconds,
        lora: "LoRARequest | None" = None,
    ) -> None:
        self.lora = lora
        join_world(timeout_seconds)
        self.on_progress: Callable[[int, int], None] = lambda num_done, count: None
        self._source, self._load, self._length_is_chosen = source, load, length_is_chosen
        self._ranks = Ranks(timeout_seconds)
        self._loaded: TextEngine | None = None
        self._shape: object = None
        self._in_call = False

    @property
    def engine(self) -> "TextEngine":  # type: ignore[override]
        assert self._loaded is not None
        return self._loaded

    def use(self, checkpoint: "Checkpoint", check: Callable[[], None]) -> None:
        """Swap its weights in. Only for another architecture is an engine built, and `check` called before that."""
        shape = (checkpoint.architecture, checkpoint.dtype, checkpoint.end_tokens)
        if self._loaded is not None and shape == self._shape:
            return self._everywhere(SweepModel._swap, checkpoint.iteration)
        check()
        self._everywhere(SweepModel._build, checkpoint.iteration)
        self._shape = shape

    def fitting(self, num_tokens: int) -> int:
        most = self.engine.max_length
        if num_tokens > most and not self._length_is_chosen and most < self.engine.model.architecture.max_positions:
            raise InvalidInputError(
                f"The KV cache holds only {most:,} tokens, so free memory would decide where texts are cut; "
                "pass a --max-length up to that."
            )
        return super().fitting(num_tokens)

    def completions(self, prompts: list[Any], params: list["SamplingParams"], **inputs: Any) -> list[list["Request"]]:
        found = self._everywhere(Model.completions, prompts, params, **inputs)
        for samples, each in zip(found, params, strict=True):
            if any(sample.finish_reason == "length" for sample in samples):  # which the KV cache must not decide
                self.fitting(len(samples[0].prompt_tokens) + (each.max_tokens or 0))
        return found

    def follow(self) -> None:
        while (call := self._ranks.exchange(self._ranks.world, None)[0]) is not None:
            method, arguments, keywords = call
            try:
                method(self, *arguments, **keywords)
            except RankError:
                raise
            except MegarollError:
                pass  # rank 0 has the same error, and decides what comes next
        self._unload()
        self._ranks.close()

    def close(self) -> None:
        if self._in_call and len(self._ranks.world) > 1:
            return  # the others are somewhere in that call, and end when this process does
        with contextlib.suppress(RankError):
            self._ranks.exchange(self._ranks.world, None)
        self._unload()
        self._ranks.close()

    def _score(self, pairs: list[Pair], num_done: int, count: int) -> list[Likelihood]:
        return self._everywhere(Model._score, pairs, num_done, count)

    def _report(self, num_done: int, count: int) -> None:
        self.on_progress(num_done, count)

    def _everywhere(self, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._in_call = True
        self._ranks.exchange(self._ranks.world, (method, arguments, keywords))
        try:
            result = method(self, *arguments, **keywords)
        except MegarollError as error:
            self._in_call = isinstance(error, RankError)
            raise
        self._in_call = False
        return result

    def _build(self, iteration: int | str | None) -> None:
        self._unload()
        self._loaded = self._load(iteration=iteration)
        if self.lora is not None:
            self._loaded.add_lora(self.lora)

    def _swap(self, iteration: int | str | None) -> None:
        self.engine.update_weights(self._source, iteration=iteration)

    def _unload(self) -> None:
        if self._loaded is not None:
            self._loaded.close()
        self._loaded = None
