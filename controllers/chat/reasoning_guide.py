"""Lets a sample reason freely, up to a budget, before its structured output begins."""

from collections.abc import Collection, Sequence

import numpy as np

from megaroll.controllers import grammars
from megaroll.controllers.chat.reasoning import HARMONY, Phase, Position, ReasoningTracker
from megaroll.controllers.guide import Guide, TokenGuide, only_token, token_bit
from megaroll.controllers.params import SamplingParams


class ReasoningGuide(TokenGuide):
    """`answer` guides the tokens after the reasoning. Without one, only the budget is enforced."""

    def __init__(
        self,
        compiler: grammars.Compiler,
        tracker: ReasoningTracker,
        answer: Guide | None,
        params: SamplingParams,
        stop_tokens: Collection[int],
    ) -> None:
        self._tracker = tracker
        self._answer = answer
        self._budget = params.thinking_token_budget
        self._stops = params.stop or ()
        self._vocab_size = compiler.tables.vocab_size
        self._anything = compiler.mask_without(frozenset())
        # A structure is a promise of an answer, so the sample may not end before it.
        self._free = compiler.mask_without(frozenset(stop_tokens)) if answer else self._anything
        self._position = tracker.position
        self._forced: list[int] = []
        self._generated: Sequence[int] = ()
        self._num_followed = 0
        self._answer_start = 0
        markers = tracker.markers
        template = tracker.tokenizer.template().source
        self._opening = self._encode(markers.start)
        if answer is not None and self._position.phase is Phase.UNDECIDED:
            if markers is HARMONY:  # its answer has a header too, so no grammar can start at once
                self._forced = list(self._opening)
            elif template and markers.start not in template and markers.end not in template:  # it never reasons
                self._position = Position(Phase.ANSWER)
        self._force_closing()

    def ends_after(self, generated: Sequence[int]) -> bool:
        answer = self._follow(generated)
        return answer is not None and answer.ends_after(generated[self._answer_start :])

    def draft(self, generated: Sequence[int], proposed: list[int]) -> list[int]:
        if (answer := self._follow(generated)) is not None:
            return answer.draft(generated[self._answer_start :], proposed)
        position = self._position
        if position.phase is Phase.ANSWER:
            return proposed
        if self._forced or position.phase is Phase.UNDECIDED:
            return self._forced[:-1]
        for count, token in enumerate(proposed):  # up to the first token after which the mask changes
            if not 0 <= token < self._vocab_size:
                return proposed[:count]
            position = self._tracker.after(position, token)
            if position.phase is not Phase.REASONING or self._rest_of_closing(position):
                return proposed[:count]
        return proposed

    def masks(self, generated: Sequence[int], draft: list[int]) -> list[np.ndarray]:
        if (answer := self._follow(generated)) is not None:
            return answer.masks(generated[self._answer_start :], draft)
        if self._forced:
            return [only_token(token, len(self._free)) for token in self._forced[: len(draft) + 1]]
        if self._answer is not None and self._position.phase is Phase.UNDECIDED:
            mask = self._answer.masks([], [])[0].copy()
            mask[self._opening[0] // 32] |= token_bit(self._opening[0])
            return [mask]
        return [self._free] * (len(draft) + 1)

    def stopped_at(self, text: str) -> None:
        """`text` has the reasoning too, so the answer's own is cut again."""
        if self._answer is not None:
            text = self._tracker.tokenizer.decode(list(self._generated[self._answer_start :]), True)
            self._answer.stopped_at(min((text.partition(stop)[0] for stop in self._stops), key=len))

    def fault(self, generated: list[int]) -> str | None:
        if (answer := self._follow(generated)) is None:
            return None
        answer.defers_check = self.defers_check
        found = answer.fault(generated[self._answer_start :])
        self.unchecked_text = answer.unchecked_text
        return found

    def _follow(self, generated: Sequence[int]) -> Guide | None:
        """Returns the answer's guide once that is in charge."""
        self._generated = generated
        while self._num_followed < len(generated) and self._position.phase is not Phase.ANSWER:
            token = generated[self._num_followed]
            self._num_followed += 1
            if self._forced:
                del self._forced[0]
            elif self._answer is not None and self._position.phase is Phase.UNDECIDED:
                if token != self._opening[0]:
                    self._position = Position(Phase.ANSWER)
                    break
                self._forced = self._opening[1:]
            self._position = self._tracker.after(self._position, token)
            self._answer_start = self._num_followed
            self._force_closing()
        if self._position.phase is not Phase.ANSWER:
            return None
        self._forced = []
        return self._answer

    def _force_closing(self) -> None:
        if not self._forced and self._position.phase is Phase.REASONING:
            self._forced = self._encode(self._rest_of_closing(self._position))

    def _rest_of_closing(self, position: Position) -> str:
        _, end, closing = self._tracker.markers
        if self._budget is not None and position.num_reasoning_tokens >= self._budget:
            begun = max(size for size in range(len(closing)) if position.recent.endswith(closing[:size]))
            return closing[begun:]
        # Where the marker is several tokens, its last could run on into the answer, as in ">{".
        return end[-1] if self._answer is not None and position.recent.endswith(end[:-1]) else ""

    def _encode(self, text: str) -> list[int]:
        return self._tracker.tokenizer.encode_midway(text) if text else []
