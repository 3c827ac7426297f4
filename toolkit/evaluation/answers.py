"""Exact match, numeric match and pass@k on prompts with known answers."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.params import SamplingParams
from megaroll.controllers.sampling import derive_seed
from megaroll.controllers.tokenizer import Tokenizer
from megaroll.evaluation import matching
from megaroll.evaluation.model import Model, PromptError
from megaroll.evaluation.tasks import Outcome, Sample, digest, mean_figure

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Question:
    place: str  # such as "sums.csv, line 7"
    prompt: str | list[Any]
    answers: list[str]  # any of them is right
    inputs: Mapping[str, Any] = field(default_factory=dict)  # further keywords of `generate`, such as its images
    files: tuple[str, ...] = ()  # a digest of each file that it names


class AnswersTask:
    def __init__(
        self,
        name: str,
        questions: list[Question],
        sampling: Mapping[str, Any],
        match: str | None = None,
        add_special_tokens: bool = True,
    ) -> None:
        """`sampling` has fields of SamplingParams. `match` is exact, numeric, or None for numeric where it can be."""
        self.name = name
        self.parts = [name]
        self._questions = questions
        self._add_special_tokens = add_special_tokens
        self._params = SamplingParams(**sampling)
        self._numeric = match != "exact" and _are_numbers(questions, required=match == "numeric")
        self.needs_tokenizer = True
        data = digest((question.prompt, question.answers, question.inputs, *question.files) for question in questions)
        self.settings = {"kind": "answers", **sampling, "numeric": self._numeric, "data": data}
        self.settings["no_add_special_tokens"] = not add_special_tokens or None  # None, as in runs from before the flag

    def prepare(self, tokenizer: Any, vocab_size: int) -> None:
        text = Tokenizer(tokenizer)
        for question in self._questions:
            try:
                if isinstance(question.prompt, str):
                    text.encode(question.prompt)
                elif not prompt_forms.is_chat(question.prompt):
                    prompt_forms.token_ids(question.prompt, vocab_size)
                elif not question.inputs:  # with images, the template is the processor's
                    text.render_chat(question.prompt)
            except InvalidInputError as error:
                raise InvalidInputError(f"{question.place}: {error}") from None

    def run(self, model: Model) -> Outcome:
        questions = self._questions
        params = [
            dataclasses.replace(self._params, seed=derive_seed(self._params.seed, index))
            for index in range(len(questions))
        ]
        names = {name for question in questions for name in question.inputs}
        inputs = {name: [question.inputs.get(name) for question in questions] for name in sorted(names)}
        prompts = [question.prompt for question in questions]
        try:
            results = model.completions(prompts, params, add_special_tokens=self._add_special_tokens, **inputs)
        except PromptError as error:
            raise InvalidInputError(f"{questions[error.index].place}: {error}") from None
        samples = [
            self._graded(index, question, [result.generated_text or "" for result in group])
            for index, (question, group) in enumerate(zip(questions, results, strict=True))
        ]
        scores = [sample.details["scores"] for sample in samples]
        return Outcome([mean_figure(self.name, name, [each[name] for each in scores]) for name in scores[0]], samples)

    def _graded(self, index: int, question: Question, texts: list[str]) -> Sample:
        count = len(texts)
        right = {}
        if self._numeric:
            numbers = set(map(matching.as_number, question.answers))
            right["numeric_match"] = sum(matching.last_number(text) in numbers for text in texts)
        expected = set(map(matching.normalized, question.answers))
        right["exact_match"] = sum(matching.normalized(text) in expected for text in texts)
        scores = {metric: num_right / count for metric, num_right in right.items()}
        num_right = next(iter(right.values()))
        if count > 1:
            sizes = sorted({count, *(2**power for power in range(count.bit_length()))})
            scores |= {f"pass@{k}": matching.pass_at(k, count, num_right) for k in sizes}
        prompt = question.prompt
        return Sample(
            task=self.name,
            id=index,
            prompt=prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False),
            target=" | ".join(map(matching.final_answer, question.answers)),
            answer=texts[0],
            score=num_right / count,
            details={"place": question.place, "scores": scores, "responses": texts},
        )


def _are_numbers(questions: list[Question], required: bool) -> bool:
    others = [each for each in questions if any(matching.as_number(answer) is None for answer in each.answers)]
    if others:
        message = f"{others[0].place}: the answer {others[0].answers[0]!r:.60} is not a number like 1,234.5"
        if required:
            raise InvalidInputError(f"{message}; correct it, or pass --match exact.")
        if len(others) < len(questions):
            logger.warning("%s, so there is no numeric_match. Correct it, or pass --match exact.", message)
    return not others
