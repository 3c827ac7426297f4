"""`rl.rollout`: groups of samples over one or more turns, which can be interrupted and resumed."""

import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError
from megaroll.controllers import prompts as prompt_forms
from megaroll.controllers.params import SamplingParams
from megaroll.controllers.request import Request
from megaroll.controllers.vlm import VLMTextGenerationController, with_files
from megaroll.engines.core import EngineCore
from megaroll.engines.frontend.agreement import require_equal
from megaroll.engines.frontend.calls import Call
from megaroll.engines.frontend.intake import CallSettings, RequestGroup
from megaroll.engines.text import TextEngine
from megaroll.models.parallel.heartbeat import Cause
from megaroll.rl.environments import Environment, EnvironmentCalls, followed_by, wait_briefly
from megaroll.rl.samples import Group, Rollouts, Sample, carried_by

logger = logging.getLogger(__name__)


def rollout(
    engine: TextEngine,
    prompts: Any,
    *,
    sampling_params: SamplingParams | list[SamplingParams],
    min_groups: int | None = None,
    resume: Rollouts | None = None,
    step: int | None = None,
    environment: Environment | None = None,
    environment_threads: int | None = None,
    environment_timeout: float | None = None,
    add_special_tokens: bool = True,
    chat_template_kwargs: dict[str, Any] | list[Any] | None = None,
    tools: list[Any] | None = None,
) -> Rollouts:
    """Draw a group of `sampling_params.n` samples for each prompt, after continuing the unfinished ones of `resume`.

    It stops once `min_groups` are finished. A `step` takes the place of the count of calls in the seeds.
    After each turn, `environment(sample)` returns the chat messages, image, text or token ids to go on with, or None to
    end the sample. It runs on one rank: beside generation if it is async or has `environment_threads`.
    Ranks call as they do `engine.generate`.
    """
    if not isinstance(engine, TextEngine):
        raise InvalidInputError(f"A {type(engine).__name__} is no engine; pass the result of attach(...) or load(...).")
    engine.model.architecture.require_text("rl.rollout")
    core = EngineCore.of(engine)
    run = _Run(engine)

    def make_requests() -> list[RequestGroup]:
        if min_groups is not None:
            run.min_groups = checks.integer("min_groups", min_groups, 1)
        number = None if step is None else checks.integer("step", step, 0, 2**63 - 1)
        if not isinstance(resume, Rollouts | None):
            raise InvalidInputError("resume must be the result of an earlier rollout.")
        if environment is not None:
            limit = core.ranks.heartbeat.timeout_seconds
            has_images = engine.model.architecture.vision is not None and callable(environment)
            function = followed_by(environment, with_files) if has_images else environment
            run.environment = EnvironmentCalls(function, environment_threads, environment_timeout, limit)
        settings = CallSettings(add_special_tokens, chat_template_kwargs, tools)
        if not settings.varies:
            run.chat_settings = settings.for_each(1)[0]["chat_settings"]
        return (run.resume(resume) if resume else []) + run.start(prompts, sampling_params, settings, number)

    with core.driver.callers.entered(), core.open(make_requests) as (call, _):
        if resume is not None:
            core.weights.raise_version_to(carried_by(resume).weight_version)
        if step is not None and min_groups is not None:  # which groups finish first must not depend on earlier calls
            engine.scheduler.forget_history()
        run.drive(call)
    finished: list[Group] = []
    unfinished: list[Group] = []
    for group in run.groups:
        (finished if all(sample.finish_reason for sample in group) else unfinished).append(group)
    rollouts = Rollouts(finished, unfinished)
    if calls := run.running_calls():
        carried_by(rollouts).calls = calls
        carried_by(rollouts).environment = run.environment
    return rollouts


class _Turn(NamedTuple):
    """What a running request belongs to."""

    sample: Sample
    group: Group
    number: int  # picks the replica, so that a sample's later turns find its earlier ones in the prefix cache


class _Reply(NamedTuple):
    """With neither tokens nor an error, the environment has ended the sample."""

    tokens: list[int] | None = None
    error: str | None = None
    images: tuple[Any, ...] = ()


class _Run:
    """The samples of one call, and the request that runs each one's current turn."""

    def __init__(self, engine: TextEngine) -> None:
        core = EngineCore.of(engine)
        self.groups: list[Group] = []
        self.min_groups: float = math.inf
        self.environment: EnvironmentCalls | None = None
        self.chat_settings: Mapping[str, object] = {}
        self._engine = engine
        self._intake = core.intake
        self._ranks = core.ranks
        self._callers = core.driver.callers
        self._turns: dict[int, _Turn] = {}  # by request id
        self._numbers = itertools.count()  # in step with the numbers that `EngineCore.open` gives
        self._tickets = itertools.count()
        self._waiting: dict[int, _Turn] = {}  # for the environment, by a ticket that is the same on all peers
        self._calls: dict[int, Future[Any]] = {}  # on the first peer: those of `_waiting` that have started
        self._num_finished_groups = 0

    @property
    def _has_enough(self) -> bool:
        return self._num_finished_groups >= self.min_groups

    def resume(self, earlier: Rollouts) -> list[RequestGroup]:
        request_groups = []
        running = carried_by(earlier).calls
        if self.environment is not None and (busy := carried_by(earlier).environment) is not None:
            self.environment.share_threads_with(busy)
        for saved in earlier.unfinished:
            group = [sample.copy() for sample in saved]
            self.groups.append(group)
            for original, sample in zip(saved, group, strict=True):
                if sample.waiting_after is not None:
                    if self.environment is None:
                        raise InvalidInputError("A sample of resume awaits its environment; pass that environment.")
                    ticket = next(self._tickets)
                    self._waiting[ticket] = _Turn(sample, group, ticket)
                    if id(original) in running and not (future := running[id(original)][1]).cancelled():
                        self._calls[ticket] = future
                elif sample.finish_reason is None:
                    request = self._request_for(sample)
                    self._turns[request.request_id] = _Turn(sample, group, next(self._numbers))
                    request_groups.append([request])
        return request_groups

    def start(self, prompts: object, given: object, settings: CallSettings, step: int | None) -> list[RequestGroup]:
        listed = prompt_forms.as_list(prompts)
        all_params = [
            each for each in self._intake.params_for_each(given, len(listed)) if isinstance(each, SamplingParams)
        ]
        if len(all_params) < len(listed):
            raise InvalidInputError("Rollouts take megaroll's SamplingParams, not Megatron's.")
        # One seed for a whole run would give every group the same random numbers.
        count = self._intake.count_call()
        call_number = count if step is None else step
        seeds = [self._intake.seed_for(call_number, index, params.seed) for index, params in enumerate(all_params)]
        all_settings = settings.for_each(len(listed))
        request_groups = []
        for index, (prompt, params, seed) in enumerate(zip(listed, all_params, seeds, strict=True)):
            params = dataclasses.replace(params, seed=seed, prompt_logprobs=False, top_logprobs=0)
            requests = self._intake.for_generating(prompt, params, index, 0, False, all_settings[index])
            shared = {"prompt": prompt, "prompt_index": index, "sampling_params": params}
            shared["chat_settings"] = all_settings[index]["chat_settings"] if settings.varies else None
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
        ours = (self.min_groups, self.environment is not None)
        arguments = require_equal(self._ranks, call.peers, ours, "min_groups and environment")
        # Ranks must meet after every step if what happens next depends on which samples finished in it.
        meet_every_step = any(min_groups < math.inf or has_environment for min_groups, has_environment in arguments)
        try:
            for outputs in call.rounds(0 if meet_every_step else math.inf, lambda: self._await_requests(call)):
                for request in outputs:
                    if request.finish_reason is not None:
                        self._end_turn(call, request)
                self._take_replies(call)
                if self._has_enough:
                    call.abort_all()
        except BaseException:
            for future in self._calls.values():
                future.cancel()
            raise

    def running_calls(self) -> dict[int, tuple[Sample, Future[Any]]]:
        """`min_groups` does not wait for these, and the next call takes their replies."""
        samples = {ticket: self._waiting[ticket].sample for ticket in self._calls}
        return {id(sample): (sample, self._calls[ticket]) for ticket, sample in samples.items()}

    def _await_requests(self, call: Call) -> bool:
        """Whether there is anything to step. While there is not, wait for replies that could start a turn."""
        while not call.has_requests_in_ep_group():
            if not any(self._ranks.exchange(self._ranks.ep_group, bool(self._waiting) and not self._has_enough)):
                return False
            wait_briefly(self._calls.values())
            self._take_replies(call)
        return True

    def _request_for(self, sample: Sample) -> Request:
        """Its current turn, with its tokens so far. Sampling is seeded by position, so resuming changes no token."""
        start = sample.turn_start
        params = dataclasses.replace(sample.sampling_params, n=1)
        context = self._intake.continued(
            sample.prompt, sample.prompt_tokens + sample.tokens[:start], sample.environment_images
        )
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
        """Copy a finished request into its sample, which then ends or waits for the environment."""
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
        sample.error = request.error
        if sample.error or self.environment is None:
            self._finish(call, turn, request.finish_reason)
        else:
            sample.waiting_after = request.finish_reason
            self._waiting[next(self._tickets)] = turn

    def _finish(self, call: Call, turn: _Turn, reason: str | None) -> None:
        sample = turn.sample
        sample.finish_reason = reason
        is_first_error = sample.error and sum(bool(other.error) for other in turn.group) == 1
        if is_first_error and self._ranks.me == call.peers[0]:
            logger.warning("Prompt %d failed: %s", sample.prompt_index, sample.error)
        if all(other.finish_reason and not other.error for other in turn.group):
            self._num_finished_groups += 1

    def _take_replies(self, call: Call) -> None:
        """The first peer calls the environment for the waiting samples, and tells the others what has come back."""
        if not self._waiting:
            return
        replies = {}
        if self._ranks.me == call.peers[0]:
            for ticket, turn in self._waiting.items():
                if ticket not in self._calls:
                    self._calls[ticket] = self._start_call(turn.sample)
            done = sorted(ticket for ticket, future in self._calls.items() if future.done())
            replies = {ticket: self._reply(self._waiting[ticket].sample, self._calls.pop(ticket)) for ticket in done}
        for ticket, reply in self._ranks.exchange(call.peers, replies)[0].items():
            self._go_on(call, self._waiting.pop(ticket), reply)

    def _start_call(self, sample: Sample) -> Future[Any]:
        assert self.environment is not None
        shown = dataclasses.replace(sample.copy(), finish_reason=sample.waiting_after, waiting_after=None)
        return self.environment.start(shown, self._in_environment)

    @contextlib.contextmanager
    def _in_environment(self) -> Iterator[None]:
        with self._callers.on_one_rank(), self._ranks.heartbeat.callback(Cause.ENVIRONMENT):
            yield

    def _reply(self, sample: Sample, future: Future[Any]) -> _Reply:
        try:
            if (reply := prompt_forms.plain(future.result())) is None:
                return _Reply()
            controller = self._intake.controller_for(sample.sampling_params.lora)  # an adapter may add tokens
            messages = [reply] if isinstance(reply, Mapping) else reply
            with self._ranks.heartbeat.callback(Cause.TOKENIZING):
                if prompt_forms.is_chat(messages):
                    last = sample.tokens[-1]
                    settings = self.chat_settings if sample.chat_settings is None else sample.chat_settings
                    if isinstance(controller, VLMTextGenerationController):
                        tokens, images = controller.next_turn_with_images(sample.prompt, last, messages, settings)
                        return _Reply(tokens, images=tuple(images))
                    return _Reply(controller.tokenize_next_turn(sample.prompt, last, messages, settings))
                return _Reply(controller.tokenize_text(reply or [], add_special_tokens=False))
        except Exception as error:
            return _Reply(error=f"The environment failed with {error!r}.")

    def _go_on(self, call: Call, turn: _Turn, reply: _Reply) -> None:
        """Add the reply to the sample, and start its next turn if there is one."""
        sample = turn.sample
        reason = sample.waiting_after
        sample.waiting_after = None
        if reply.tokens is None:
            sample.error = reply.error
            return self._finish(call, turn, "error" if reply.error else reason)
        if len(sample.prompt_tokens) + len(sample.tokens) + len(reply.tokens) >= self._engine.max_length:
            return self._finish(call, turn, "length")
        sample.tokens += reply.tokens
        sample.environment_images += reply.images
        sample.mask += [False] * len(reply.tokens)
        sample.log_probs += [0.0] * len(reply.tokens)
        sample.weight_versions += [-1] * len(reply.tokens)
        sample.turn_start = len(sample.tokens)
        if not self._has_enough:
            following = self._request_for(sample)
            self._turns[following.request_id] = turn
            call.add([following], turn.number)
