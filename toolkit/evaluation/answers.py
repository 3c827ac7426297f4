"""The task of prompts with known answers."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.chat.replies import ReplyParser
from megaroll.controllers.params import SamplingParams
from megaroll.controllers.request import Request
from megaroll.controllers.sampling import derive_seed
from megaroll.controllers.tokenizer import Tokenizer
from megaroll.evaluation import grading, matching
from megaroll.evaluation.grading import Grader, Response
from megaroll.evaluation.model import Model, PromptError
from megaroll.evaluation.scorers import Scorer
from megaroll.evaluation.tasks import Outcome, Sample, digest

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Question:
    place: str  # such as "sums.csv, line 7"
    prompt: str | list[Any]
    answers: list[str]  # any of them is right
    inputs: Mapping[str, Any] = field(default_factory=dict)  # further keywords of `generate`, such as its images
    files: tuple[str, ...] = ()  # a digest of each file that it names
    given: Any = None  # for a scorer: the answer as the file has it, and the whole row
    row: Any = None


class AnswersTask:
    def __init__(
        self,
        name: str,
        questions: list[Question],
        sampling: Mapping[str, Any],
        match: str | None = None,
        add_special_tokens: bool = True,
        chat_settings: Mapping[str, Any] | None = None,
        scorer: Scorer | None = None,
    ) -> None:
        """`sampling` has fields of SamplingParams. `match` is exact, numeric, math, or None to go by the answers."""
        self.name = name
        self.parts = [name]
        self._questions = questions
        self._add_special_tokens = add_special_tokens
        self._params = SamplingParams(**sampling)
        self._chat_settings = dict(chat_settings or {})
        self._grader = Grader(None if scorer else _math_metric(questions, match), scorer)
        self.needs_tokenizer = True
        data = digest((question.prompt, question.answers, question.inputs, *question.files) for question in questions)
        metric = self._grader.math_metric
        self.settings = {"kind": "answers", **sampling, "numeric": metric == "numeric_match", "data": data}
        self.settings["after_reasoning"] = self._params.after_reasoning or None
        self.settings |= {"math": metric == "math_match", "chat_template_kwarg": self._chat_settings or None}
        self.settings["scorer"] = scorer and f"{scorer.identity} {digest(each.row for each in questions)[:16]}"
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
                    text.render_chat(question.prompt, **self._chat_settings)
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
            settings = {"add_special_tokens": self._add_special_tokens, "chat_settings": self._chat_settings}
            results = model.completions(prompts, params, **settings, **inputs)
        except PromptError as error:
            raise InvalidInputError(f"{questions[error.index].place}: {error}") from None
        parser = ReplyParser(Tokenizer(model.tokenizer), {})
        samples = [
            self._graded(index, question, [_response(parser, result) for result in group])
            for index, (question, group) in enumerate(zip(questions, results, strict=True))
        ]
        return grading.outcome(self.name, samples)

    def _graded(self, index: int, question: Question, responses: list[Response]) -> Sample:
        try:
            details = self._grader.details(responses, question.answers, question.given, question.row)
        except InvalidInputError as error:
            raise InvalidInputError(f"{question.place}: {error}") from error.__cause__
        prompt = question.prompt
        return Sample(
            task=self.name,
            id=index,
            prompt=prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False),
            target=" | ".join(map(matching.final_answer, question.answers)),
            answer=responses[0].text,
            score=next(iter(details["scores"].values())),
            details={"place": question.place, **details},
        )


def _response(parser: ReplyParser, result: Request) -> Response:
    reply = parser.parse(result.prompt_tokens, result.generated_tokens, result.sampling_params.stop or ())
    content = reply.content.rpartition(parser.markers.end)[2]  # some models close reasoning that nobody opened
    is_truncated = reply.is_cut_short or result.finish_reason == "length"
    return Response(
        result.generated_text or "", content, is_truncated, len(result.generated_tokens), result.finish_reason
    )


def _math_metric(questions: list[Question], match: str | None) -> str | None:
    if match in ("exact", "math"):
        return "math_match" if match == "math" else None
    others = [each for each in questions if any(matching.as_number(answer) is None for answer in each.answers)]
    metric = grading.math_metric(not others, (answer for each in others for answer in each.answers))
    if others:
        message = f"{others[0].place}: the answer {others[0].answers[0]!r:.60} is not a number like 1,234.5"
        if match == "numeric":
            raise InvalidInputError(f"{message}; correct it, or pass --match math or exact.")
        if metric is None and len(others) < len(questions):
            logger.warning("%s, so there is no numeric_match. Correct it, or pass --match math or exact.", message)
    return metric
