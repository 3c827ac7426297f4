"""`rl.rollout`: groups of samples over one or more turns, which can be interrupted and resumed."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.params import SamplingParams
from megaroll.controllers.request import Request
from megaroll.engines.core import EngineCore
from megaroll.engines.frontend.agreement import require_equal
from megaroll.engines.frontend.calls import Call
from megaroll.engines.frontend.intake import RequestGroup, TokenizerSettings, tokenizer_settings
from megaroll.engines.text import TextEngine
from megaroll.models.parallel.heartbeat import Cause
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

    def make_requests() -> list[RequestGroup]:
        if min_groups is not None:
            run.min_groups = checks.integer("min_groups", min_groups, 1)
        if not isinstance(resume, Rollouts | None) or not (environment is None or callable(environment)):
            raise InvalidInputError("resume must be the result of an earlier rollout, and environment a function.")
        settings = tokenizer_settings(add_special_tokens, chat_template_kwargs, tools)
        return run.resume(resume.unfinished if resume else []) + run.start(prompts, sampling_params, settings)

    core = EngineCore.of(engine)
    with core.driver.callers.entered(), core.open(make_requests) as (call, _):
        run.drive(call)
    finished: list[Group] = []
    unfinished: list[Group] = []
    for group in run.groups:
        (finished if all(sample.finish_reason for sample in group) else unfinished).append(group)
    return Rollouts(finished, unfinished)


class _Turn(NamedTuple):
    """What a running request belongs to."""

    sample: Sample
    group: Group
    number: int  # picks the replica, so that a sample's later turns find its earlier ones in the prefix cache


class _Run:
    """The samples of one call, and the request that runs each one's current turn."""

    def __init__(self, engine: TextEngine, environment: Environment | None) -> None:
        core = EngineCore.of(engine)
        self.groups: list[Group] = []
        self.min_groups: float = math.inf
        self._engine = engine
        self._environment = environment
        self._intake = core.intake
        self._ranks = core.ranks
        self._callers = core.driver.callers
        self._turns: dict[int, _Turn] = {}  # by request id
        self._numbers = itertools.count()  # in step with the numbers that `EngineCore.open` gives
        self._num_finished_groups = 0

    def resume(self, groups: list[Group]) -> list[RequestGroup]:
        request_groups = []
        for saved in groups:
            group = [sample.copy() for sample in saved]
            self.groups.append(group)
            for sample in group:
                if sample.finish_reason is None:
                    request = self._request_for(sample)
                    self._turns[request.request_id] = _Turn(sample, group, next(self._numbers))
                    request_groups.append([request])
        return request_groups

    def start(self, prompts: object, given: object, settings: TokenizerSettings) -> list[RequestGroup]:
        listed = prompt_forms.as_list(prompts)
        all_params = [
            each for each in self._intake.params_for_each(given, len(listed)) if isinstance(each, SamplingParams)
        ]
        if len(all_params) < len(listed):
            raise InvalidInputError("Rollouts take megaroll's SamplingParams, not Megatron's.")
        # One seed for a whole run would give every group the same random numbers.
        seeds = self._intake.new_seeds(range(len(listed)), [params.seed for params in all_params])
        request_groups = []
        for index, (prompt, params, seed) in enumerate(zip(listed, all_params, seeds, strict=True)):
            params = dataclasses.replace(params, seed=seed, prompt_logprobs=False, top_logprobs=0)
            requests = self._intake.for_generating(prompt, params, index, 0, False, settings)
            shared = {"prompt": prompt, "prompt_index": index, "sampling_params": params}
            group: Group = []
            number = next(self._numbers)
            for request in requests:
                sample = Sample(sample_index=request.sample_index, prompt_tokens=request.prompt_tokens, **shared)
                group.append(sample)
                self._turns[request.request_id] = _Turn(sample, group, number)
            self.groups.append(group)
            request_groups.append(requests)
        return request_groups

    def drive(self, call: Call) -> None:
        ours = (self.min_groups, self._environment is not None)
        arguments = require_equal(self._ranks, call.peers, ours, "min_groups and environment")
        # Ranks must meet after every step if what happens next depends on which samples finished in it.
        meet_every_step = any(min_groups < math.inf or has_environment for min_groups, has_environment in arguments)
        for outputs in call.rounds(0 if meet_every_step else math.inf, keep_going=call.has_requests_in_ep_group):
            for request in outputs:
                if request.finish_reason is not None:
                    self._end_turn(call, request)
            if self._num_finished_groups >= self.min_groups:
                call.abort_all()

    def _request_for(self, sample: Sample) -> Request:
        """Its current turn, with its tokens so far. Sampling is seeded by position, so resuming changes no token."""
        start = sample.turn_start
        params = dataclasses.replace(sample.sampling_params, n=1)
        context = self._intake.continued(sample.prompt, sample.prompt_tokens + sample.tokens[:start])
        (request,) = self._intake.for_generating(context, params, sample.prompt_index, 0, False, {})
        request.sample_index = sample.sample_index
        request.generated_tokens = sample.tokens[start:]
        request.generated_log_probs = sample.log_probs[start:]
        request.weight_versions = sample.weight_versions[start:]
        if request.routed_experts is not None:
            request.routed_experts = list(sample.routed_experts or ())
        if request.finish_reason is None:
            self._intake.controller_for(params.lora).resume(request)
        return request

    def _end_turn(self, call: Call, request: Request) -> None:
        """Copy a finished request into its sample, and start the sample's next turn if there is one."""
        turn = self._turns.pop(request.request_id)
        sample = turn.sample
        start = sample.turn_start
        sample.tokens[start:] = request.generated_tokens
        sample.log_probs[start:] = request.generated_log_probs
        sample.weight_versions[start:] = request.weight_versions
        sample.mask[start:] = [True] * len(request.generated_tokens)
        sample.routed_experts = request.routed_experts
        sample.num_cached_tokens += request.num_cached_tokens
        if request.finish_reason == "abort":
            return
        sample.turns.append(request.generated_text or "")
        sample.finish_reason = request.finish_reason
        sample.error = request.error
        if not sample.error and self._environment is not None and self._ask_environment(call, sample):
            if self._num_finished_groups < self.min_groups:
                following = self._request_for(sample)
                self._turns[following.request_id] = turn
                call.add([following], turn.number)
            return
        is_first_error = sample.error and sum(bool(other.error) for other in turn.group) == 1
        if is_first_error and self._ranks.me == call.peers[0]:
            logger.warning("Prompt %d failed: %s", sample.prompt_index, sample.error)
        if all(other.finish_reason and not other.error for other in turn.group):
            self._num_finished_groups += 1

    def _ask_environment(self, call: Call, sample: Sample) -> bool:
        """Add its reply to the sample, and return whether another turn follows."""
        answer = self._reply(sample) if self._ranks.me == call.peers[0] else (None, None)
        reply, error = self._ranks.exchange(call.peers, answer)[0]
        if error is not None:
            sample.finish_reason = "error"
            sample.error = error
        elif reply is not None and len(sample.prompt_tokens + sample.tokens + reply) >= self._engine.max_length:
            sample.finish_reason = "length"
        elif reply is not None:
            sample.tokens += reply
            sample.mask += [False] * len(reply)
            sample.log_probs += [0.0] * len(reply)
            sample.weight_versions += [-1] * len(reply)
            sample.finish_reason = None
            sample.turn_start = len(sample.tokens)
        return sample.finish_reason is None

    def _reply(self, sample: Sample) -> tuple[list[int] | None, str | None]:
        """The tokens of the environment's reply, or its error. Both are None if it ends the sample."""
        assert self._environment is not None
        try:
            with self._callers.on_one_rank(), self._ranks.heartbeat.callback(Cause.ENVIRONMENT):
                reply = prompt_forms.plain(self._environment(sample.copy()))
            if reply is None:
                return None, None
            if prompt_forms.is_chat(reply):
                raise InvalidInputError("Return text or token ids, with the chat template's markers in them.")
            controller = self._intake.controller_for(sample.sampling_params.lora)  # an adapter may add tokens
            return controller.tokenize_text(reply or [], add_special_tokens=False), None
        except Exception as error:
            return None, f"The environment failed with {error!r}."
