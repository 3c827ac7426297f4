"""OpenAI's POST /v1/completions."""

import asyncio
from collections import Counter
from typing import Any

from fastapi import APIRouter, Request, Response

from megaroll.base.errors import InvalidInputError
from megaroll.engines.frontend.outputs import Delta, PromptOutput
from megaroll.server.fields import MAX_LOGPROBS, Fields, prompts_of
from megaroll.server.routes.openai import Exchange
from megaroll.server.service import Service
from megaroll.server.spelling import likeliest, positions

router = APIRouter()


@router.post("/v1/completions")
async def complete(request: Request) -> Response:
    # In a thread, since a grammar is checked as it is read.
    return (await asyncio.to_thread(_Completion, Service.of(request), await Fields.of(request))).response


class _Completion(Exchange):
    def __init__(self, service: Service, fields: Fields) -> None:
        # vLLM runs to the context's end for a max_tokens of null, and OpenAI's default is 16.
        max_tokens = fields.integer("max_tokens", 0, default=None if fields.is_null("max_tokens") else 16)
        super().__init__(service, fields)
        self._prompts = prompts_of(service, "prompt", fields.need("prompt"))
        self._echo = fields.take("echo", bool, False)
        self._logprobs = fields.integer("logprobs", 0, MAX_LOGPROBS)
        self._offsets: Counter[int] = Counter()
        if max_tokens == 0 and not self._echo:
            raise InvalidInputError("max_tokens of 0 only scores the prompt; add echo, or raise it.")
        self.sampling["max_tokens"] = max_tokens or None
        fields.only(suffix="", best_of=self.sampling.get("n", 1))
        generation = self.generation_request(
            self._prompts,
            self._logprobs or 0,
            scores_prompt=self._echo and self._logprobs is not None,
            generates=max_tokens != 0,
            settings={"add_special_tokens": fields.take("add_special_tokens", bool, True)},
        )
        self.response = self.answer(generation, "cmpl-", "text_completion", self._choices)

    def _choices(self, delta: Delta) -> list[dict[str, Any]]:
        echoed = delta.prompt if self._echo else None
        text = delta.text if echoed is None else self._prompt_text(echoed) + delta.text
        return [self.choice(delta, text=text, logprobs=None if self._logprobs is None else self._scores(delta, echoed))]

    def _prompt_text(self, prompt: PromptOutput) -> str:
        if isinstance(given := self._prompts[prompt.prompt_index], str):
            return given
        return self.model.text_of(prompt.tokens)

    def _scores(self, delta: Delta, echoed: PromptOutput | None) -> dict[str, Any]:
        rows: list[tuple[int, Any, Any]] = list(positions(delta.tokens, delta.log_probs, delta.top_logprobs))
        if echoed is not None:
            first, *others = echoed.tokens
            rows = [(first, None, None), *positions(others, echoed.log_probs, echoed.top_logprobs), *rows]
            # The text may lack what its tokens start with: a BOS, or SentencePiece's space.
            spelled = sum(map(self.model.speller.num_characters, echoed.tokens))
            self._offsets[delta.index] = len(self._prompt_text(echoed)) - spelled
        offsets = []
        for token, _, _ in rows:
            offsets.append(max(0, self._offsets[delta.index]))
            self._offsets[delta.index] += self.model.speller.num_characters(token)
        return {
            "tokens": [self.spell(token) for token, _, _ in rows],
            "token_logprobs": [log_prob for _, log_prob, _ in rows],
            "top_logprobs": [None if top is None else self._top(token, log_prob, top) for token, log_prob, top in rows],
            "text_offset": offsets,
        }

    def _top(self, token: int, log_prob: float, top: dict[int, float]) -> dict[str, float]:
        """The likeliest tokens and the one that stands there. Of two with the same text, the likelier stays."""
        spelled: dict[str, float] = {}
        for each, value in (*likeliest(top, self._logprobs), (token, log_prob)):
            spelled.setdefault(self.spell(each), value)
        return spelled
