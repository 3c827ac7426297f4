"""`rl.rollout`: groups of samples over one or more turns, which can be cut short and resumed."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, RankError
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.params import SamplingParams
from megaroll.controllers.request import Request
from megaroll.engines.frontend import intake
from megaroll.engines.frontend.driver import Call
from megaroll.engines.text import TextEngine
from megaroll.rl.samples import Group, Rollouts, Sample

logger = logging.getLogger(__name__)


Environment = Callable[[Sample], Any]


def rollout(
    engine: TextEngine,
    prompts: Any,
    *,
    sampling_params: SamplingParams | list[SamplingParams],
    min_groups: int | None = None,
    resume: Rollouts | None = None,
    environment: Environment | None = None,
    add_special_tokens: bool = True,
    chat_template_kwargs: dict[str, Any] | None = None,
    tools: list[Any] | None = None,
) -> Rollouts:
    """Draw a group of `sampling_params.n` samples for each prompt, after continuing the unfinished ones of `resume`.

    It stops once `min_groups` are finished. After each turn, `environment(sample)` returns the text or token ids
    to go on with, or None to end the sample; it runs on one rank. Ranks call as they do `engine.generate`.
    """
    if not isinstance(engine, TextEngine):
        raise InvalidInputError(f"A {type(engine).__name__} is no engine; pass the result of attach(...) or load(...).")
    engine.model.architecture.require_text("rl.rollout")
    run = _Run(engine, environment)

    def requests() -> list[list[Request]]:
        if min_groups is not None:
            run.wanted = checks.integer("min_groups", min_groups, 1)
        if not isinstance(resume, Rollouts | None) or not (environment is None or callable(environment)):
            raise InvalidInputError("resume must be the result of an earlier rollout, and environment a function.")
        settings = intake.tokenizer_settings(add_special_tokens, chat_template_kwargs, tools)
        return run.resume(resume.unfinished if resume else []) + run.start(prompts, sampling_params, settings)

    with engine._calls.open(requests) as (call, made):
        run.drive(call, made)
    finished = [all(sample.finish_reason for sample in group) for group in run.groups]
    return Rollouts(
        *([group for group, done in zip(run.groups, finished, strict=True) if done is side] for side in (True, False))
    )


class _Run:
    """The samples of one call, and the request that runs each one's current turn."""

    def __init__(self, engine: TextEngine, environment: Environment | None) -> None:
        self._engine, self._environment = engine, environment
        self._calls, self._intake, self._ranks = engine._calls, engine._calls.intake, engine._calls.ranks
        self.groups: list[Group] = []
        self.wanted: float = math.inf
        self._running: dict[int, tuple[Sample, Group, int]] = {}  # by request id; the number picks its replica
        self._num_batches = self._num_done = self._next_key = 0

    def resume(self, groups: list[Group]) -> list[list[Request]]:
        batches = []
        for group in groups:
            self.groups.append(group := [sample.copy() for sample in group])
            for sample in group:
                if sample.finish_reason is None:
                    batches.append(self._track(group, [(sample, self._request_for(sample))]))
        return batches

    def start(self, prompts: Any, given: Any, settings: dict[str, Any]) -> list[list[Request]]:
        prompts = prompt_forms.as_list(prompts)
        each = self._intake.params_for_each(given, len(prompts))
        if not all(isinstance(params, SamplingParams) for params in each):
            raise InvalidInputError("Rollouts take megaroll's SamplingParams, not Megatron's.")
        # One seed for a whole run would give every group the same random numbers.
        seeds = self._calls.new_seeds(range(len(each)), [params.seed for params in each])
        each = [
            dataclasses.replace(params, seed=seed, prompt_logprobs=False, top_logprobs=0)
            for params, seed in zip(each, seeds, strict=True)
        ]
        batches = []
        for index, (prompt, params) in enumerate(zip(prompts, each, strict=True)):
            requests = self._intake.for_generating(prompt, params, index, 0, False, settings)
            shared = {"prompt": prompt, "prompt_index": index, "sampling_params": params}
            group = [Sample(sample_index=r.sample_index, prompt_tokens=r.prompt_tokens, **shared) for r in requests]
            self.groups.append(group)
            batches.append(self._track(group, list(zip(group, requests, strict=True))))
        return batches

    def drive(self, call: Call, requests: list[Request]) -> None:
        driver, ranks = self._calls.driver, self._ranks
        everyone = sorted({*call.peers, *ranks.ep_group})
        plans = ranks.exchange(everyone, (call.peers[0], self.wanted, self._environment is None))
        if len(set(plans)) > len({plan[0] for plan in plans}):
            raise RankError("The ranks made different calls; pass the same min_groups and environment on every rank.")
        # Ranks must meet after every step, if what happens next depends on which samples finished in it.
        seconds = math.inf if all(plan[1:] == (math.inf, True) for plan in plans) else 0
        self._next_key = len(requests)
        opened = {request.request_id for request in call.open.values()}
        news = [request for request in requests if request.request_id not in opened]
        while True:
            for request in news:
                if request.finish_reason is not None:
                    self._take(call, request)
            if self._num_done >= self.wanted:
                for key in sorted(call.ours, reverse=True):  # forks first, so that none is promoted in vain
                    self._engine.scheduler.abort_request(call.open[key].request_id)
            # Replicas that share experts serve each other until the last is done.
            if not any(ranks.exchange(ranks.ep_group, bool(call.open))):
                return
            news = driver.advance(call, seconds)

    def _track(self, group: Group, pairs: list[tuple[Sample, Request]]) -> list[Request]:
        self._running |= {request.request_id: (sample, group, self._num_batches) for sample, request in pairs}
        self._num_batches += 1
        return [request for _, request in pairs]

    def _request_for(self, sample: Sample) -> Request:
        """Its current turn, with the tokens that it has so far. Seeds go by position, so cuts change no draw."""
        start, params = sample.turn_start, dataclasses.replace(sample.sampling_params, n=1)
        context = self._intake.continued(sample.prompt, sample.prompt_tokens + sample.tokens[:start])
        (request,) = self._intake.for_generating(context, params, sample.prompt_index, 0, False, {})
        request.sample_index, request.generated_tokens = sample.sample_index, sample.tokens[start:]
        request.generated_log_probs, request.weight_versions = sample.log_probs[start:], sample.weight_versions[start:]
        if request.routed_experts is not None:
            request.routed_experts = list(sample.routed_experts or ())
        if request.finish_reason is None and len(request.generated_tokens) >= request.decoding.max_tokens:
            self._engine.text_generation_controller.finish(request, "length")  # this engine's context is shorter
        return request

    def _take(self, call: Call, request: Request) -> None:
        """Note a request that has ended, and start its sample's next turn if there is one."""
        sample, group, number = self._running.pop(request.request_id)
        start = sample.turn_start
        sample.tokens[start:], sample.log_probs[start:] = request.generated_tokens, request.generated_log_probs
        sample.weight_versions[start:], sample.mask[start:] = (
            request.weight_versions,
            [True] * len(sample.tokens[start:]),
        )
        sample.routed_experts = request.routed_experts
        sample.num_cached_tokens += request.num_cached_tokens
        if request.finish_reason == "abort":
            return
        sample.turns.append(request.generated_text or "")
        sample.finish_reason, sample.error = request.finish_reason, request.error
        if not sample.error and self._environment is not None and self._ask_environment(call, sample):
            if self._num_done < self.wanted:
                following = self._request_for(sample)
                self._running[following.request_id] = sample, group, number
                with self._engine.scheduler.lock:
                    self._calls.driver.open(call, {self._next_key: following}, number)
                self._next_key += 1
            return
        if sample.error and self._ranks.me == call.peers[0] and sum(bool(other.error) for other in group) == 1:
            logger.warning("Prompt %d failed: %s", sample.prompt_index, sample.error)
        self._num_done += all(other.finish_reason and not other.error for other in group)

    def _ask_environment(self, call: Call, sample: Sample) -> bool:
        """Add its reply to the sample, and return whether another turn follows."""
        answer = self._reply(sample) if self._ranks.me == call.peers[0] else (None, None)
        reply, error = self._ranks.exchange(call.peers, answer)[0]
        if error is not None:
            sample.finish_reason, sample.error = "error", error
        elif reply is not None and len(sample.prompt_tokens + sample.tokens + reply) >= self._engine.max_length:
            sample.finish_reason = "length"
        elif reply is not None:
            sample.tokens += reply
            sample.mask += [False] * len(reply)
            sample.log_probs += [0.0] * len(reply)
            sample.weight_versions += [-1] * len(reply)
            sample.finish_reason, sample.turn_start = None, len(sample.tokens)
        return sample.finish_reason is None

    def _reply(self, sample: Sample) -> tuple[list[int] | None, str | None]:
        assert self._environment is not None
        try:
            if (reply := prompt_forms.plain(self._environment(sample.copy()))) is None:
                return None, None
            if prompt_forms.is_chat(reply):
                raise InvalidInputError("Return text or token ids, with the chat template's markers in them.")
            controller = self._intake.controller_for(sample.sampling_params)  # an adapter may add tokens
            return controller.tokenize_text(reply or [], add_special_tokens=False), None
        except Exception as error:
            return None, f"The environment failed with {error!r}."
