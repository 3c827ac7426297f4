"""The model of `megaroll.evaluate`: an engine that all ranks hold, and that its owner goes on using."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from megaroll.engines.core import EngineCore
from megaroll.evaluation.model import Likelihood, Model, Pair, PromptError

if TYPE_CHECKING:
    from megaroll.controllers.params import SamplingParams
    from megaroll.controllers.request import Request
    from megaroll.engines.text import TextEngine


class GivenModel(Model):
    """Attached replicas each serve their own prompts, so the work is divided among them here."""

    def __init__(self, engine: "TextEngine") -> None:
        super().__init__(engine)
        core = EngineCore.of(engine)
        self._ranks = core.ranks
        self._num_shares = 1 if core.peers == core.ranks.world else len(core.ranks.leaders)

    def completions(self, prompts: list[Any], params: list["SamplingParams"], **inputs: Any) -> list[list["Request"]]:
        def complete(share: slice) -> Sequence[Any]:
            own = {name: each[share] if isinstance(each, list) else each for name, each in inputs.items()}
            return Model.completions(self, prompts[share], params[share], **own)

        return self._shared_out(complete, len(prompts))

    def _score(self, pairs: list[Pair], num_done: int, count: int) -> list[Likelihood]:
        return self._shared_out(lambda share: Model._score(self, pairs[share], num_done, count), len(pairs))

    def _shared_out(self, work: Callable[[slice], Sequence[Any]], count: int) -> list[Any]:
        """Neighbours stay together, since a question's choices share their context."""
        if self._num_shares == 1:
            return list(work(slice(count)))
        ranks = self._ranks
        start, end = (count * (ranks.replica_index + step) // self._num_shares for step in (0, 1))
        failure = None
        found: Sequence[Any] = ()
        with ranks.together(ranks.world):
            try:
                found = work(slice(start, end))
            except PromptError as error:
                failure = str(error), start + error.index
        shares = ranks.exchange(ranks.world, (found, failure) if ranks.is_leader else ((), None))
        if failures := [failure for _, failure in shares if failure is not None]:
            raise PromptError(*failures[0])
        return [item for found, _ in shares for item in found]
