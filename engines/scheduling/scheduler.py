"""Decides which tokens run in the next step, and in which KV blocks. It works on integers, and holds no tensor."""

import functools
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import attrgetter
from typing import Any, NamedTuple

from megaroll.base.errors import Failure, FailureKind, InvalidInputError
from megaroll.base.prefix_hash import extend_keys
from megaroll.base.rounding import cdiv
from megaroll.controllers.request import Request
from megaroll.engines.lora.slot_pool import SlotPool
from megaroll.engines.lora.slot_queue import SlotQueue
from megaroll.engines.scheduling import prefix_groups
from megaroll.engines.scheduling.block_pool import BlockPool
from megaroll.engines.scheduling.cache_sizes import CacheSizes
from megaroll.engines.scheduling.sequence import NO_DRAFT, ScheduledChunk, Sequence
from megaroll.engines.scheduling.side_pool import SidePool
from megaroll.engines.scheduling.speculation import Drafter
from megaroll.engines.scheduling.state_slots import StateAccess, StateSlots
from megaroll.engines.scheduling.waiting import WaitingQueue
from megaroll.engines.scheduling.window_blocks import WindowBlocks
from megaroll.models import compat

_guide_of = attrgetter("sequence.request.decoding.guide")


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_batch_size: int
    max_batch_tokens: int
    num_blocks: int
    block_size: int
    policy: str = "fcfs"
    prefix_caching: bool = True
    max_loras: int = 1
    window: int = 0  # of the layers that have blocks of their own, if there are any
    num_window_blocks: int = 0
    num_state_slots: int = 0


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    used_blocks: int = 0
    preemptions: int = 0
    usage: float = 0.0  # the share that sequences hold of the fullest pool


@dataclass
class Step:
    chunks: list[ScheduledChunk] = field(default_factory=list)
    block_copies: list[tuple[int, int]] = field(default_factory=list)
    window_block_copies: list[tuple[int, int]] = field(default_factory=list)
    has_windows: bool = False
    states: list[StateAccess] = field(default_factory=list)  # for each chunk, if the model has recurrent layers
    draft_depths: list[int] | None = None  # see `Drafter.depths`
    num_tokens: int = 0
    preempted: bool = False
    decodes: list[Sequence] = field(default_factory=list)  # in place of chunks, if it was launched ahead

    @property
    def sequences(self) -> list[Sequence]:
        return self.decodes or [chunk.sequence for chunk in self.chunks]


class Scheduler(compat.Scheduler):
    """Moves requests through Megatron's waiting, active and completed pools. Callers hold `lock`."""

    def __init__(
        self, limits: Limits, close: Callable[[Request, str, Failure | None], None], drafter: Drafter | None = None
    ) -> None:
        super().__init__(limits.max_batch_size)
        self.limits = limits
        self._first_sizes = CacheSizes(
            limits.num_blocks, limits.block_size, limits.window, limits.num_window_blocks, limits.num_state_slots
        )
        self._make_pools()
        self.lock = threading.RLock()
        self.accept: Callable[..., Request] | None = None  # the engine sets it; it makes and queues a request
        self.num_preemptions = 0
        self.slots = SlotPool(limits.max_loras)
        self._close = close
        self._drafter = drafter
        self._sequences: dict[int, Sequence] = {}
        self._running: dict[int, Sequence] = {}
        self._free_slots: list[int] = []  # sequence slots that have been used before
        self._waiting = WaitingQueue(limits.policy, lambda sequence: len(self._cached_blocks(sequence)))
        self._admissible = SlotQueue(self._waiting, self.slots, limits.max_batch_size, self.finish)

    def add_request(
        self,
        prompt: Any = None,
        prompt_tokens: Any = None,
        encoder_prompt: Any = None,
        sampling_params: Any = None,
        arrival_time: float | None = None,
        streaming: bool = False,
        inference_request: Any = None,
        *,
        inference_parameters: Any = None,
    ) -> int:
        """Queue one sample, as Megatron's scheduler does. Every rank of the replica makes the same call."""
        if (given := inference_request) is not None:
            prompt = given.prompt
            prompt_tokens = given.prompt_tokens
            encoder_prompt = given.encoder_prompt
            sampling_params = given.sampling_params
        if self.accept is None:
            raise InvalidInputError("This engine is closed; load it again.")
        with self.lock:
            request = self.accept(
                prompt, prompt_tokens, encoder_prompt, sampling_params or inference_parameters, streaming
            )
            request.arrival_time = arrival_time or request.arrival_time
            if streaming:
                stream = compat.AsyncStream(
                    request.request_id, functools.partial(self.abort_request, request.request_id)
                )
                self.streams[request.request_id] = stream
                if request.finish_reason:
                    stream.put(request)
                    stream.finish()
        return int(request.request_id)

    def submit(self, samples: list[Sequence]) -> None:
        """Queue the samples of one prompt, or a shared-prefix group to score. All but the first wait as its forks."""
        for sequence in samples:
            request = sequence.request
            request.status = compat.Status.WAITING_IN_QUEUE
            sequence.samples = samples
            self._sequences[request.request_id] = sequence
            self.requests[request.request_id] = self.waiting_request_pool[request.request_id] = request
        if samples[0].generates:
            self._queue_with_forks(samples)
        else:
            prefix_groups.link(samples)
            self._waiting.push(samples[0])

    def abort_request(self, request_id: int, *, exception: Any = None) -> None:
        """End a request now, or after its step if one is running. Does nothing if it has finished."""
        with self.lock:
            if (stream := self.streams.get(request_id)) is not None:
                stream.finish(exception=exception)
            if (sequence := self._sequences.get(request_id)) is None:
                return
            if sequence.in_flight:
                sequence.abort_after_step = True
            else:
                self.finish(sequence, "abort")

    def schedule(self, num_stages: int = 1) -> Step:
        """Choose the next step's chunks: running sequences first, then new ones. Long prompts get chunked prefill.

        A scheduled sequence is in flight until `update_from_output`.
        A pipeline has a step in flight for each stage, so each step takes only its share of the sequences.
        """
        step = Step(has_windows=self.windows is not None)
        side_pools = self._side_pools
        max_chunks = cdiv(min(len(self._sequences), self._max_running), num_stages)
        running = sorted(self._running.values(), key=attrgetter("rank"))
        max_tokens = self.limits.max_batch_tokens

        def has_room() -> bool:
            return len(step.chunks) < max_chunks and step.num_tokens < max_tokens

        for sequence in running:
            if not sequence.blocks or sequence.in_flight or not has_room():
                continue
            if side_pools and not self._make_side_room(sequence, running, step):
                continue
            if sequence.num_computed < sequence.writable_until or self._make_room(sequence, running, step):
                self.take(sequence, step)
        while self.waiting_request_pool and not step.preempted and has_room() and (admitted := self._admit()):
            self.take(admitted, step)
        self._admissible.put_back()
        self._add_drafts(step)
        if self.states is not None:
            self.states.end_step()
        return step

    def would_admit(self) -> bool:
        """Whether `schedule` would now start a waiting sequence, beside one token of each running one."""
        if not self.waiting_request_pool or len(self._running) >= self.limits.max_batch_tokens:
            return False
        found = self._next_to_admit()
        self._admissible.put_back()
        return found is not None

    def would_draft(self, num_sequences: int) -> bool:
        """Whether a decode step of that many sequences has rows to spare for draft tokens."""
        return self._drafter is not None and self._drafter.is_active and num_sequences < self._drafter.spare_rows

    def reserve_next_blocks(self, sequences: list[Sequence]) -> bool:
        """Give each a block for the token that is being sampled, unless that would take a preemption."""
        block_size = self.limits.block_size
        lacking = [sequence for sequence in sequences if len(sequence.tokens) // block_size == len(sequence.blocks)]
        if len(lacking) > self.pool.num_available:
            return False
        for sequence in lacking:
            sequence.blocks.append(self.pool.allocate())
        return self.windows is None or self.windows.reserve_next(sequences)

    def next_state_slots(self, sequences: list[Sequence]) -> list[int]:
        """The slots that they write in a step that is now launched ahead, since their own may be snapshots."""
        assert self.states is not None
        slots = [self.states.slot_to_write(sequence) for sequence in sequences]
        self.states.end_step()
        return slots

    def take_decodes(self, sequences: Iterable[Sequence]) -> Step:
        """The step that was launched ahead for the sequences' newest tokens, less those that no longer run."""
        block_size = self.limits.block_size
        taken = [sequence for sequence in sequences if sequence.blocks]
        for sequence in taken:
            sequence.num_computed += 1
            sequence.in_flight = True
            if sequence.num_computed % block_size == 0:
                self._publish(sequence)
                if self.states is not None:
                    self.states.publish_decoded(sequence)
        return Step(num_tokens=len(taken), decodes=taken)

    def unfinished_step(self) -> Step:
        """After planning has raised, with no other step in flight: the sequences that it had taken by then."""
        self._admissible.put_back()
        if self.states is not None:
            self.states.end_step()
        taken = [sequence for sequence in self._running.values() if sequence.in_flight]
        return Step([ScheduledChunk(sequence, 0, 0, []) for sequence in taken])

    def fork(self, parent: Sequence) -> None:
        """Start the forks of a sequence that has computed all its tokens, each on the blocks that it shares.

        A fork for which there is no room joins the waiting queue, and is admitted like any other sequence.
        """
        block_size = self.limits.block_size
        forks = parent.forks
        parent.forks = []
        parent.writable_until = 0
        for fork in forks:
            fork.parent = None
            if fork.generates:
                fork.copy_prompt_results(parent)
            shared = parent.blocks[: cdiv(fork.num_shared, block_size)]
            num_missing = cdiv(len(fork.tokens), block_size) - len(shared)
            # A fork that scores needs blocks for its own tokens, and one for a copy of the last block that it shares.
            lacks_blocks = not fork.generates and num_missing >= self.pool.num_available
            lacks_prefix = self._side_pools and not all(
                each.can_fork(parent, fork.num_shared) for each in self._side_pools
            )
            if lacks_blocks or lacks_prefix or len(self._running) >= self._max_running:
                self._waiting.push(fork)
                continue
            self._start(fork, shared, num_missing, fork.num_shared)
            fork.keys = parent.keys[: fork.num_published]
            fork.likely_hits = parent.likely_hits
            for each in self._side_pools:
                each.start(fork, parent)

    def update_from_output(self, step: Step) -> None:
        """Called after a step's tokens are committed. Its sequences can now be scheduled again, or aborted."""
        for sequence, _, _, draft in step.chunks if step.states else ():
            if draft and sequence.blocks and self.states is not None:
                self._publish(sequence)
                self.states.accept_draft(sequence)
        drafter = self._drafter
        for sequence in step.sequences:
            sequence.in_flight = False
            if drafter is not None:
                drafter.learn(sequence)
            if sequence.abort_after_step:
                self.finish(sequence, "abort")

    def finish(self, sequence: Sequence, reason: str, failure: Failure | None = None) -> None:
        """Free the sequence and move its request to the completed pool, unless that has been done."""
        request = sequence.request
        request_id = sequence.request.request_id
        if self._sequences.pop(request_id, None) is None:
            return
        self._release(sequence)
        self.waiting_request_pool.pop(request_id, None)
        self.completed_request_pool[request_id] = self.requests.pop(request_id)
        if sequence.parent is not None:
            # A call is aborted from its last sample backwards, for which a search from the front is quadratic.
            forks = sequence.parent.forks
            del forks[-1 if forks[-1] is sequence else forks.index(sequence)]
        if not sequence.generates:
            self._pass_on_forks(sequence)
        elif sequence.forks:
            self._queue_with_forks(sequence.forks)
        sequence.forks = []
        sequence.samples = []
        self._close(request, reason, failure)
        self._waiting.drop_finished(len(self.waiting_request_pool))
        sequence.notify()

    def forget_all_kv(self) -> None:
        """Preempt every running sequence and empty the prefix cache. No step may be in flight."""
        for sequence in list(self._running.values()):
            self._preempt(sequence)
        self.forget_prefixes()

    def forget_prefixes(self) -> None:
        """Empty the prefix cache."""
        for pool in self.pools:
            pool.forget_prefixes()

    def forget_history(self) -> None:
        """Drop what earlier requests have left that changes how many steps a request takes."""
        with self.lock:
            self.forget_prefixes()
            if self._drafter is not None:
                self._drafter.forget_rates()

    def resize_pool(self, num_blocks: int) -> None:
        """After `forget_all_kv`."""
        assert not self._running
        sizes = self._first_sizes.scaled_to(num_blocks)
        self.limits = replace(
            self.limits,
            num_blocks=num_blocks,
            num_window_blocks=sizes.num_window_blocks,
            num_state_slots=sizes.num_state_slots,
        )
        self._make_pools()

    @property
    def pools(self) -> list[BlockPool]:
        return [self.pool, *(each.pool for each in self._side_pools)]

    def load(self) -> Load:
        used_blocks = self.pool.num_blocks - self.pool.num_available
        usage = max((pool.num_blocks - pool.num_available) / pool.num_blocks for pool in self.pools)
        return Load(
            len(self.active_request_pool), len(self.waiting_request_pool), used_blocks, self.num_preemptions, usage
        )

    def sequence(self, request_id: int) -> Sequence | None:
        return self._sequences.get(request_id)

    def add_earliest_waiting_request_to_active_pool(self) -> None:
        """Does nothing: `schedule` admits a request when there are blocks for it."""

    def update_requests_pools(self, result_dict: Any = None) -> None:
        """Does nothing: the pools are always up to date."""

    def _make_pools(self) -> None:
        limits = self.limits
        self.pool = BlockPool(limits.num_blocks)
        self.windows: WindowBlocks | None = None
        self.states: StateSlots | None = None
        if limits.num_window_blocks:
            self.windows = WindowBlocks(limits.num_window_blocks, limits.block_size, limits.window)
        if limits.num_state_slots:
            self.states = StateSlots(limits.num_state_slots, limits.block_size, limits.prefix_caching)
        self._side_pools: list[SidePool] = [each for each in (self.windows, self.states) if each is not None]
        self._max_running = min(limits.max_batch_size, self.states.max_sequences if self.states else sys.maxsize)

    def _queue_with_forks(self, samples: list[Sequence]) -> None:
        first, *forks = samples
        first.parent = None
        first.forks = forks
        for fork in forks:
            fork.parent = first
            fork.num_shared = len(first.tokens)
        self._waiting.push(first)

    def _pass_on_forks(self, ended: Sequence) -> None:
        """Give the forks of a scoring sequence that ended early to its parent, or queue them if it has none."""
        for fork in ended.forks:
            fork.parent = ended.parent
            fork.num_shared = ended.num_shared
            if ended.parent is None:
                self._waiting.push(fork)
            else:
                ended.parent.forks.append(fork)

    def take(self, sequence: Sequence, step: Step) -> None:
        """Add to `step` as many of a running sequence's next tokens as fit."""
        start = sequence.num_computed
        end = len(sequence.tokens)
        if end > start + 1:
            end = min(end, start + self.limits.max_batch_tokens - step.num_tokens)
        if self.windows is not None:
            end = self.windows.take(sequence, end, step.window_block_copies)
        sequence.num_computed = end
        sequence.in_flight = True
        step.chunks.append(ScheduledChunk(sequence, start, end, NO_DRAFT))
        step.num_tokens += end - start
        if end // self.limits.block_size > sequence.num_published:
            self._publish(sequence)
        if self.states is not None:
            step.states.append(self.states.take(step.chunks[-1]))

    def _publish(self, sequence: Sequence) -> None:
        # Published before they are computed: a layer writes all its keys before any token attends,
        # so even the later sequences of this same step can use them.
        full_blocks = sequence.num_computed // self.limits.block_size
        if self.limits.prefix_caching and full_blocks > sequence.num_published:
            self._extend_keys(sequence)
            for index in range(sequence.num_published, full_blocks):
                self.pool.publish(sequence.blocks[index], sequence.keys[index])
            if self.windows is not None:
                self.windows.publish(sequence, range(sequence.num_published, full_blocks))
            sequence.num_published = full_blocks

    def _make_side_room(self, sequence: Sequence, running: list[Sequence], step: Step) -> bool:
        """These pools get back some of what a step takes, so it preempts only if nothing else can run."""
        while not all(each.has_room(sequence) for each in self._side_pools):
            if step.chunks or not self._preempt_last(sequence, running, step):
                return False
        return True

    def _preempt_last(self, needy: Sequence, running: list[Sequence], step: Step) -> bool:
        """Preempt the sequence of the lowest rank, unless it is in flight. Returns whether `needy` should try again."""
        victim = next(other for other in reversed(running) if other.blocks)
        if victim.in_flight:
            return False
        self._preempt(victim)
        step.preempted = True
        return victim is not needy

    def _make_room(self, sequence: Sequence, running: list[Sequence], step: Step) -> bool:
        """Get the block that a running sequence writes next, preempting sequences of lower rank if need be."""
        blocks = sequence.blocks
        index = sequence.num_computed // self.limits.block_size
        while index == len(blocks) or self.pool.holders[blocks[index]] > 1:
            if self.pool.num_available:
                fresh = self.pool.allocate()
                if index < len(blocks):  # copy on write: forks share their parent's last block until now
                    step.block_copies.append((blocks[index], fresh))
                    self.pool.release([blocks[index]])
                blocks[index : index + 1] = [fresh]
                sequence.num_sent_blocks = min(sequence.num_sent_blocks, index)
                break
            if not self._preempt_last(sequence, running, step):
                return False
        # A fork may be the last holder of a published block of its parent's, which it is about to overwrite.
        self.pool.withdraw(blocks[index])
        sequence.writable_until = (index + 1) * self.limits.block_size
        return True

    def _next_to_admit(self) -> tuple[Sequence, list[int], int] | None:
        """The next waiting sequence if there is room for it, its cached blocks, and how many more it needs."""
        running = self._running.values()
        if len(running) >= self._max_running or (sequence := self._first_that_fits_the_pool()) is None:
            return None
        cached = self._cached_blocks(sequence)
        num_missing = cdiv(len(sequence.tokens), self.limits.block_size) - len(cached)
        if running:
            num_slots = len(running) + sequence.num_slots + sum([each.num_slots - 1 for each in running if each.forks])
            num_idle = sum(self.pool.holders[block] == 0 for block in cached)
            # The watermark is one free block per sequence slot, so that the next step need not preempt at once.
            if num_slots > self._max_running or num_idle + num_missing + num_slots > self.pool.num_available:
                return None
            if not all(each.can_admit(sequence, len(cached), num_slots) for each in self._side_pools):
                return None
        return sequence, cached, num_missing

    def _first_that_fits_the_pool(self) -> Sequence | None:
        """Others fail. There can be any only if the pool has shrunk to less than `max_length`."""
        capacity = self.pool.num_blocks * self.limits.block_size
        while (sequence := self._admissible.peek(self._running.values())) and len(sequence.tokens) > capacity:
            message = (
                f"The sequence has {len(sequence.tokens):,} tokens, but free memory now holds a KV cache of only "
                f"{capacity:,}; shorten it, or free some memory."
            )
            self.finish(sequence, "error", Failure(FailureKind.INVALID_INPUT, message))
        return sequence

    def _admit(self) -> Sequence | None:
        if (found := self._next_to_admit()) is None:
            return None
        sequence, cached, num_missing = found
        self._admissible.remove(sequence)
        num_cached_tokens = len(cached) * self.limits.block_size
        if not sequence.was_admitted:
            sequence.request.num_cached_tokens = num_cached_tokens
        if self._side_pools and self.limits.prefix_caching:
            last_hit = sequence.first_logits // self.limits.block_size
            sequence.likely_hits = len(self.pool.find(islice(sequence.keys, last_hit))), last_hit
        self._start(sequence, cached, num_missing, num_cached_tokens)
        for each in self._side_pools:
            each.start(sequence, None)
        return sequence

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        if not self.limits.prefix_caching:
            return []
        self._extend_keys(sequence)
        blocks = self.pool.find(islice(sequence.keys, sequence.first_logits // self.limits.block_size))
        while self._side_pools:  # a hit is the longest prefix that every pool has
            hit = min(each.longest_hit(sequence.keys, len(blocks)) for each in self._side_pools)
            if hit == len(blocks):
                break
            del blocks[hit:]
        return blocks

    def _extend_keys(self, sequence: Sequence) -> None:
        extend_keys(sequence.keys, sequence.tokens, self.limits.block_size, sequence.request.decoding.salts)

    def _add_drafts(self, step: Step) -> None:
        """Tokens that a grammar forces are fed as draft tokens too, so that each still gets its log-probability."""
        if self._drafter is None and not any(map(_guide_of, step.chunks)):
            return
        drafts = self._drafter.propose(step.chunks) if self._drafter else [NO_DRAFT] * len(step.chunks)
        for index, (chunk, draft) in enumerate(zip(step.chunks, drafts, strict=True)):
            request = chunk.sequence.request
            guide = request.decoding.guide
            if guide is not None and chunk.end == len(chunk.sequence.tokens) and not chunk.sequence.forks:
                room = request.decoding.max_tokens - len(request.generated_tokens) - 1
                draft = guide.draft(request.generated_tokens, draft)[:room]
            if not draft:
                continue
            count = min(len(draft), self.limits.max_batch_tokens - step.num_tokens)
            end = self._grow(chunk.sequence, chunk.end + count)
            if self.windows is not None:
                end = self.windows.grow(chunk.sequence, end)
            count = end - chunk.end
            if self.states is not None:
                count = self.states.add_draft(chunk, count, step.states[index])
            step.chunks[index] = chunk._replace(draft=draft[:count])
            step.num_tokens += count
        if self._drafter is not None and (depths := self._drafter.depths(step.chunks)) is not None:
            for index, (sequence, _, end, draft) in enumerate(step.chunks):
                if depths[index] > 1:  # for each token but the first, the MTP layer writes a position further on
                    end += len(draft)
                    depths[index] = 1 + self._grow(sequence, end + depths[index] - 1) - end
            step.draft_depths = depths

    def _grow(self, sequence: Sequence, end: int) -> int:
        """Add blocks for the positions before `end`, if that leaves the watermark. Returns how far they reach."""
        blocks = sequence.blocks
        size = self.limits.block_size
        while end > len(blocks) * size and self.pool.num_available > len(self._running):
            blocks.append(self.pool.allocate())
        return min(end, len(blocks) * size)

    def _start(self, sequence: Sequence, shared: list[int], num_missing: int, num_computed: int) -> None:
        """Run a waiting sequence whose first `num_computed` tokens are in blocks of the cache or of its parent."""
        self.pool.hold(shared)
        sequence.blocks = shared + [self.pool.allocate() for _ in range(num_missing)]
        sequence.num_computed = num_computed
        sequence.num_published = num_computed // self.limits.block_size
        sequence.was_admitted = True
        sequence.rank = self._waiting.rank(sequence)
        sequence.slot = self._free_slots.pop() if self._free_slots else len(self._running)
        request_id = sequence.request.request_id
        self._running[request_id] = sequence
        self.active_request_pool[request_id] = self.waiting_request_pool.pop(request_id)
        sequence.request.status = compat.Status.ACTIVE_AND_GENERATING_TOKENS

    def _preempt(self, sequence: Sequence) -> None:
        """Free its blocks. It keeps its tokens, and recomputes their KV when it is admitted again."""
        self._release(sequence)
        self.waiting_request_pool[sequence.request.request_id] = sequence.request
        sequence.request.status = compat.Status.WAITING_IN_QUEUE
        self._waiting.push(sequence)
        self.num_preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        for each in self._side_pools:
            each.release(sequence)
        sequence.blocks = []
        sequence.num_computed = 0
        sequence.num_published = 0
        sequence.writable_until = 0
        sequence.num_sent_blocks = 0
        sequence.num_counted = None
        if self._running.pop(sequence.request.request_id, None) is not None:
            self._free_slots.append(sequence.slot)
        self.active_request_pool.pop(sequence.request.request_id, None)
