"""An engine's weights over time: updates, a trainer's steps, and sleep."""

import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from megaroll.base import checks
from megaroll.base.errors import InvalidInputError, RankError
from megaroll.engines.frontend.driver import Driver
from megaroll.engines.frontend.interrupts import deferred_interrupt
from megaroll.engines.weights import sources
from megaroll.engines.weights.trainer import TrainerWeights
from megaroll.engines.weights.transfers import Transfers
from megaroll.engines.weights.update import Transaction
from megaroll.models import weights
from megaroll.models.parallel import resharding
from megaroll.ops import native
from megaroll.ops.backends import uses_triton


class WeightManager:
    def __init__(self, driver: Driver, config_overrides: Mapping[str, Any] | None) -> None:
        self._driver = driver
        self._loop = driver.loop
        self._overrides = config_overrides
        self._model = driver.loop.runner.model
        self._ranks = self._model.ranks
        self._attached: TrainerWeights | None = None
        self._checksums: list[int] = []  # of the weights that made the KV cache
        self._borrows_memory = False
        self._num_open_calls = 0
        self._transaction: Transaction | None = None  # the update that is open
        self._streaming = threading.RLock()  # threads that pass generators take turns, or each would end the other's
        self.asleep = self._dropped = self._closed = False
        self.transfers = Transfers(weakref.proxy(self), self._model)  # a cycle would outlive the engine's `close`

    @functools.cached_property
    def shards(self) -> dict[str, weights.Shard]:
        """By name. Listing them takes long for a model of many experts."""
        return {shard.name: shard for shard in weights.shards(self._model)}

    @property
    def has_weights(self) -> bool:
        return not self._dropped

    @property
    def is_ready(self) -> bool:
        """Whether the engine can run steps: it is awake, and has a whole set of weights."""
        return not (self.asleep or self._dropped)

    def attach(self, attached: TrainerWeights, borrows_memory: bool = False) -> None:
        """With `borrows_memory`, the KV cache exists only while there is work. Otherwise the trainer has it."""
        self._attached = attached
        self._borrows_memory = borrows_memory
        self._checksums = attached.checksums
        attached.moved = False
        self._return_memory()

    @contextmanager
    def open_call(self, is_done: Callable[[], bool] = lambda: True) -> Iterator[None]:
        """Around all that a call does, from before its `start_call` or `before_step`. Borrowed memory stays until
        `is_done`, since taking it again would preempt the sequences of every replica that shares our experts.
        """
        with self._loop.scheduler.lock:
            self._num_open_calls += 1
        try:
            yield
        finally:
            with self._loop.scheduler.lock:
                self._num_open_calls -= 1
                if is_done():
                    self._return_memory()

    def start_call(self) -> None:
        """Refuse to run asleep, and take up a trainer's newest weights. Replicas that share experts must all call."""
        self._check_awake()
        if self._attached is not None:
            with self._driver.paused():  # a gather may use the TP group
                self._attached.trainer.finish_gathers()
                self._sync_with_trainer(self._attached, gathered=True)

    def expect_request(self) -> None:
        """One is being added outside any call, so the next `before_step` has to read all the weights."""
        if self._attached is not None:
            self._attached.distrust()

    def before_step(self) -> None:
        """Like `start_call`, for a single step.

        Replicas take different numbers of steps, so the trainer's gathers are awaited only if the weights have changed.
        A GPU reads all the weights only for a new request, or if a cheap check finds a sign of change.
        """
        self._check_awake()
        if (attached := self._attached) is None:
            return
        with self._driver.paused():
            if not (uses_triton(self._model.device) and self._looks_unchanged(attached)):
                self._sync_with_trainer(attached, gathered=False)

    def entered(self) -> AbstractContextManager[None]:
        return self._driver.callers.entered()

    def update(self, source: object, iteration: int | str | None, version: int | None) -> None:
        self.check_not_attached()
        with self.entered():
            number = self.agree_on_version(version)
            kind = sources.agreed_kind(self._ranks, source, iteration)
            if kind != sources.STREAM:
                return self.store(sources.checked_values(self._model, source, kind, iteration, self._overrides), number)
            with self._streaming:
                transaction = self.begin(in_place=False)
                transaction.add(source)
                transaction.commit(number)

    def agree_on_version(self, version: object) -> int | None:
        ranks = self._ranks
        with ranks.together(ranks.world):
            number = None if version is None else checks.integer("version", version, 0)
        if len(set(ranks.exchange(ranks.world, self._next_version(number)))) > 1:
            raise RankError("The ranks passed different versions of the weights; pass the same on all.")
        return number

    def set_version(self, version: int) -> None:
        """Give the present weights another number."""
        with self._driver.paused():
            self._loop.output_processor.weight_version = checks.integer("version", version, 0)

    def begin(self, in_place: bool) -> Transaction:
        """It ends the update that is open. An engine that has no weights to lose is always updated in place."""
        self.check_not_attached()
        ranks = self._ranks
        with self.entered():
            with ranks.together(ranks.world):
                checks.flag("in_place", in_place)
            if len(set(ranks.exchange(ranks.world, in_place))) > 1:
                raise RankError("The ranks passed different values of in_place; pass the same on all.")
            transaction = Transaction(self, self._model, in_place or self._dropped)
            with self._loop.scheduler.lock:
                if self._transaction is not None:
                    transaction.took_the_weights = self._transaction.took_the_weights
                self._end_transaction()
                self._transaction = transaction
        return transaction

    def is_open(self, transaction: Transaction | None) -> bool:
        return transaction is not None and transaction is self._transaction

    def check_open(self, transaction: Transaction) -> None:
        if self._closed:
            raise InvalidInputError("This engine is closed; load it again.")
        if not self.is_open(transaction):
            raise InvalidInputError("This update failed, or a later update or sleep ended it; begin another.")

    def give_up_weights(self, transaction: Transaction) -> None:
        """Before the first `overwriting`: no step runs again until a whole set of weights has been stored."""
        with self._paused():
            self.check_open(transaction)
            if not self._dropped:
                self._loop.scheduler.forget_all_kv()
                self._dropped = transaction.took_the_weights = True

    @contextmanager
    def overwriting(self, transaction: Transaction) -> Iterator[None]:
        """The lock keeps another thread's update from ending `transaction` in the middle of a write."""
        with self._loop.scheduler.lock, torch.inference_mode(False), torch.no_grad(), self._threads():
            self.check_open(transaction)
            assert self._dropped
            yield

    def holding_calls(self) -> AbstractContextManager[None]:
        """A block for whose end other threads' calls wait."""
        return self._driver.paused()

    def abort(self, transaction: Transaction) -> None:
        """If it has spoilt the weights, open requests end too: the next update may never come."""
        scheduler = self._loop.scheduler
        with scheduler.lock:
            if not self.is_open(transaction):
                return
            self._end_transaction()
            if transaction.took_the_weights and self._ranks.is_leader:
                for request_id in reversed(list(scheduler.requests)):
                    scheduler.abort_request(request_id)

    def close(self) -> None:
        self._closed = True
        self._end_transaction()
        self.transfers.close()

    def raise_version_to(self, version: int) -> None:
        """A resumed run goes on counting from the versions that its samples have."""
        processor = self._loop.output_processor
        processor.weight_version = max(processor.weight_version, version)

    def sleep(self, level: int) -> None:
        checks.integer("level", level, 1, 2)
        with self._paused():
            self._loop.scheduler.forget_all_kv()
            if not self.asleep:
                self._loop.runner.sleep()
            self.asleep = True
            if self._attached is not None:  # a call that is open in another thread has to take up the weights anew
                self._attached.distrust()
                self._driver.before_resuming = self.before_step
            if level == 2:
                if self._transaction is not None and self._transaction.in_place:
                    self._end_transaction()
                weights.drop_matrices(self._model)
                self._dropped = self._attached is None
            self._free_unused_memory()

    def wake(self) -> None:
        with self._paused():
            if self.asleep and not self._borrows_memory:
                self._take_memory()
            self.asleep = False

    @property
    def _has_cache(self) -> bool:
        return self._loop.runner.stage.cache.is_allocated

    def _take_memory(self) -> None:
        """Allocate an empty KV cache. One that was sized from free memory shrinks to what a trainer has left."""
        ranks = self._ranks
        runner = self._loop.runner
        self._loop.scheduler.forget_all_kv()
        runner.release_cache()
        # A trainer may have taken the memory on only one rank.
        with ranks.together(ranks.ep_group):
            fitting = runner.num_blocks_that_fit()
        num_blocks = min(ranks.exchange(ranks.ep_group, fitting))
        try:
            with ranks.together(ranks.ep_group):
                runner.wake(num_blocks)
                self._loop.scheduler.resize_pool(num_blocks)
        except BaseException:
            runner.release_cache()
            raise

    def _return_memory(self) -> None:
        scheduler = self._loop.scheduler
        if self._borrows_memory and self._has_cache and not (self._num_open_calls or scheduler.requests):
            self._loop.runner.release_cache()
            self._free_unused_memory()

    def _free_unused_memory(self) -> None:
        if self._model.device.type == "cuda":
            torch.cuda.empty_cache()

    def _next_version(self, version: int | None) -> int:
        return self._loop.output_processor.weight_version + 1 if version is None else version

    def check_not_attached(self) -> None:
        if self._attached is not None:
            raise InvalidInputError("An attached engine always has its trainer's weights; leave update_weights out.")

    def _end_transaction(self) -> None:
        if self._transaction is not None:
            self._transaction.release()
        self._transaction = None

    def store(self, values: sources.Values, version: int | None, transaction: Transaction | None = None) -> None:
        """Start to use new weights: `values`, and what `transaction` has overwritten. Any other update ends."""
        model = self._model
        with self._paused(), torch.inference_mode(False), torch.no_grad(), self._threads():
            if transaction is None:
                self._end_transaction()
            else:
                self.check_open(transaction)
                transaction.took_the_weights |= not self._dropped
            self._loop.scheduler.forget_all_kv()
            self._dropped = True  # a failure from here on, such as a lack of memory, leaves no whole set of weights
            with resharding.to_the_end(values, self._ranks) as values:
                for shard, value in values:
                    weights.store(model, shard, value)
                weights.tie(model)
                if not self.asleep:
                    self._loop.runner.weights_changed()
            # Counted under the lock, as another thread's update may have come first.
            self._loop.output_processor.weight_version = self._next_version(version)
            self._dropped = False
            self._end_transaction()

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Around a change of `is_ready`. Calls that are open in other threads wait for as long as it is false."""
        with deferred_interrupt(), self._driver.paused():
            try:
                yield
            finally:
                self._driver.suspended = not self.is_ready

    def _check_awake(self) -> None:
        with self._loop.scheduler.lock:  # an update in another thread has no whole set either, until it ends
            asleep, dropped = self.asleep, self._dropped
        if asleep:
            raise InvalidInputError("This engine is asleep; call wake() first.")
        if dropped:
            raise InvalidInputError(
                "This engine has no whole set of weights; commit the open update, or call update_weights(...) first."
            )

    def _looks_unchanged(self, attached: TrainerWeights) -> bool:
        ranks = self._ranks
        with ranks.together(ranks.ep_group):
            ours = self._has_cache and attached.looks_unchanged()
        return all(ranks.exchange(ranks.ep_group, ours))

    def _sync_with_trainer(self, attached: TrainerWeights, gathered: bool) -> None:
        """Drop the KV cache if the trainer's weights have changed or moved on any rank of the EP group."""
        ranks = self._ranks
        with self._driver.paused():
            with ranks.together(ranks.ep_group), self._threads():
                attached.refresh()
            reports = ranks.exchange(ranks.ep_group, (attached.checksums != self._checksums, attached.moved))
            changed, moved = (any(column) for column in zip(*reports, strict=True))
            if changed and not gathered and attached.trainer.finish_gathers():
                return self._sync_with_trainer(attached, gathered=True)
            if changed or moved:
                with deferred_interrupt():
                    self._loop.scheduler.forget_all_kv()
                    self._loop.runner.weights_changed()
                    self._loop.output_processor.weight_version += changed
                    self._checksums = attached.checksums
                    attached.moved = False
            if self._borrows_memory and any(ranks.exchange(ranks.ep_group, not self._has_cache)):
                self._take_memory()
            self._driver.before_resuming = None

    def _threads(self) -> AbstractContextManager[object]:
        return native.using_threads(self._loop.runner.num_threads)
