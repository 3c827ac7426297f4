"""The step: schedule, run, commit. It runs on a replica's leader."""

import logging
from collections import deque

from megaroll.base.errors import Failure, FailureKind
from megaroll.engines.scheduling.scheduler import Scheduler, Step
from megaroll.engines.step.lookahead import Lookahead
from megaroll.engines.step.model_input import StepPlan
from megaroll.engines.step.output_processor import OutputProcessor
from megaroll.engines.step.runner import Runner
from megaroll.models.parallel.heartbeat import Cause

logger = logging.getLogger(__name__)


class StepLoop:
    def __init__(
        self, scheduler: Scheduler, plan_class: type[StepPlan], runner: Runner, output_processor: OutputProcessor
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self._ranks = runner.model.ranks
        self.output_processor = output_processor
        self._plan_class = plan_class
        self._in_flight: deque[StepPlan] = deque()
        self._ep_leaders = self._ranks.ep_leaders
        self._lookahead = Lookahead(scheduler, runner.sampler.max_rows) if runner.can_run_ahead else None
        self._ahead: StepPlan | None = None  # a step that has been launched before the scheduler knows of it
        self._held_back: StepPlan | None = None  # one that would have been, but another replica could not join it

    def step(self) -> None:
        """Fill the pipeline, and commit its oldest step. The lock is free while the model runs."""
        try:
            self._adopt_ahead()
            while len(self._in_flight) < self._ranks.num_stages and (plan := self._plan()):
                self.runner.launch(plan.model_input)
            self._launch_ahead()
            self._finish_oldest()
        except BaseException as error:
            if len(self._ranks.ep_group) > 1:
                raise  # the other ranks may be anywhere in a collective
            self._fail_in_flight(error)
            if not isinstance(error, Exception):
                raise

    def drain(self) -> None:
        """Commit every step in flight."""
        while self._in_flight:
            self._finish_oldest()

    def any_in_ep_group(self, *flags: bool) -> list[bool]:
        """Whether each flag is set on any of the replicas that share experts, and so must step together."""
        return [any(column) for column in zip(*self._ranks.exchange(self._ep_leaders, flags), strict=True)]

    def _plan(self) -> StepPlan | None:
        with self.scheduler.lock:
            plan = self._held_back
            self._held_back = None
            if plan is None or self._lookahead is None or not self._lookahead.adopt(plan):
                plan = self._plan_class(self.scheduler.schedule(self._ranks.num_stages), self.runner.resident)
        if not self.any_in_ep_group(bool(plan.step.chunks or plan.step.decodes))[0]:
            return None
        self._in_flight.append(plan)
        return plan

    def _launch_ahead(self) -> None:
        """The replicas that share experts do so together or not at all. One with no requests only serves the others."""
        if self._lookahead is None or not self._in_flight:
            return
        plan = self._in_flight[0]
        with self.scheduler.lock:
            ahead = self._lookahead.plan_after(plan) if plan.sample_slots else None
            is_behind = ahead is None and bool(self.scheduler.requests)
        any_ahead, any_behind = self.any_in_ep_group(ahead is not None, is_behind)
        if any_ahead and not any_behind:
            self._ahead = ahead or self._plan_class(Step(), self.runner.resident)
            self.runner.launch(self._ahead.model_input)
        else:
            self._held_back = ahead  # planning it has taken blocks, so it cannot be dropped

    def _adopt_ahead(self) -> None:
        if self._lookahead is None or self._ahead is None:
            return
        ahead = self._ahead
        self._ahead = None
        with self.scheduler.lock:
            is_wanted = self._lookahead.adopt(ahead)
        if self.any_in_ep_group(is_wanted)[0]:
            self._in_flight.append(ahead)
        else:
            self.runner.forget_outputs()

    def _finish_oldest(self) -> None:
        if not self._in_flight:
            return
        plan = self._in_flight[0]
        output = self.runner.collect()
        self._ranks.raise_if_timed_out()
        with self.scheduler.lock:
            with self._ranks.heartbeat.callback(Cause.DECODING):
                self.output_processor.commit(plan, output)
            self.scheduler.update_from_output(plan.step)
            self._in_flight.popleft()

    def _fail_in_flight(self, error: BaseException) -> None:
        """Only for a rank that runs its model alone, and so has at most one step in flight."""
        self._ahead = None
        self.runner.forget_outputs()
        scheduler = self.scheduler
        with scheduler.lock:
            scheduler.forget_prefixes()  # the step may have published blocks that it never wrote
            if self._in_flight:
                plan = self._in_flight.pop()
                step = plan.step
                forks = [slot.sequence for slot in plan.sample_slots]  # which have no chunk of their own
            else:  # it was the planning that failed
                step = scheduler.unfinished_step()
                forks = []
                if not step.chunks:
                    raise error
            if isinstance(error, Exception):
                logger.error("A step failed, and its requests with it.", exc_info=error)
            for sequence in forks + step.sequences:
                if isinstance(error, Exception):
                    failure = Failure(FailureKind.INTERNAL, f"The step failed with {error!r}.")
                    scheduler.finish(sequence, "error", failure)
                else:
                    scheduler.finish(sequence, "abort")
            scheduler.update_from_output(step)
