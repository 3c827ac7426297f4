"""The scheduler on integers alone, with a cache that remembers which prefix each slot holds."""

import itertools
import random
import weakref
from collections import Counter, deque

import pytest

from megaroll import SamplingParams
from megaroll.controllers.request import Decoding, Request
from megaroll.engines.scheduling.scheduler import Limits, Scheduler
from megaroll.engines.scheduling.sequence import Sequence
from megaroll.engines.scheduling.speculation import NgramDrafter
from megaroll.engines.scheduling.waiting import LPM_PATIENCE


class Simulation:
    def __init__(self, stages=1, drafter=None, **limits):
        limits = {"max_batch_size": 1, "max_batch_tokens": 64, "num_blocks": 64, "block_size": 4} | limits
        self.scheduler = Scheduler(Limits(**limits), self.close, drafter)
        self.stages, self.size = stages, limits["block_size"]
        self.closed, self.slots, self.in_flight, self.computed = [], {}, deque(), 0

    def close(self, request, reason, failure):
        request.close(reason, failure)
        self.closed.append(request.request_id)

    def submit(self, prompt, max_tokens=1, n=1, priority=0):
        shared = {"prompt": None, "prompt_tokens": prompt, "sampling_params": SamplingParams(priority=priority)}
        ids = [self.scheduler.get_new_request_id() for _ in range(n)]
        requests = [Request(request_id=i, decoding=Decoding(max_tokens=max_tokens), **shared) for i in ids]
        self.scheduler.submit([Sequence.of(request, lambda: None) for request in requests])
        return ids

    def step(self):
        while len(self.in_flight) < self.stages and (step := self.scheduler.schedule(self.stages)).chunks:
            self.run(step)
            self.in_flight.append(step)
        assert self.in_flight or not self.scheduler.requests, "stuck"
        if self.in_flight:
            self.commit(self.in_flight.popleft())
        self.audit()

    def run(self, step):
        assert step.num_tokens <= self.scheduler.limits.max_batch_tokens
        self.computed += step.num_tokens
        for source, destination in step.block_copies:
            self.slots |= {(destination, slot): self.slots.get((source, slot)) for slot in range(self.size)}
        for writing, (sequence, start, end, draft) in itertools.product((True, False), step.chunks):
            tokens = sequence.tokens[:end] + draft
            for position in range(start if writing else 0, len(tokens)):
                slot = sequence.blocks[position // self.size], position % self.size
                if writing:
                    self.slots[slot] = tokens[: position + 1]
                assert self.slots[slot] == tokens[: position + 1]

    def commit(self, step):
        for sequence, _, end, draft in step.chunks:
            if end < len(sequence.tokens):
                continue
            samples = [sequence, *sequence.forks]
            self.scheduler.fork(sequence)
            for sample in (sample for sample in samples if not sample.abort_after_step):
                for draft_token in [*draft, None]:
                    token = (sum(sample.tokens[-2:]) + sample.request.request_id) % 3
                    sample.tokens.append(token)
                    sample.request.generated_tokens.append(token)
                    if len(sample.request.generated_tokens) == sample.request.decoding.max_tokens:
                        self.scheduler.finish(sample, "length")
                    if sample.finished or token != draft_token:
                        break
                    sample.num_computed += 1
        self.scheduler.update_from_output(step)

    def audit(self):
        scheduler = self.scheduler
        held = Counter(block for key in scheduler.requests for block in scheduler.sequence(key).blocks)
        assert held == {block: count for block, count in enumerate(scheduler.pool.holders) if count}
        assert scheduler.pool.num_available == scheduler.pool.num_blocks - len(held)
        assert sorted([*scheduler.waiting_request_pool, *scheduler.active_request_pool]) == sorted(scheduler.requests)
        assert len(scheduler.active_request_pool) <= scheduler.max_batch_size

    def finish(self):
        for _ in range(10_000):
            if not self.scheduler.requests:
                return self.closed
            self.step()
        raise AssertionError("no progress")


@pytest.mark.parametrize("seed", range(60))
def test_random_traffic_with_aborts_loses_no_request_and_leaks_no_block(seed):
    rng = random.Random(seed)
    size = rng.choice([1, 3, 4, 8])
    simulation = Simulation(
        stages=rng.choice([1, 1, 2, 3]),
        drafter=rng.choice([None, NgramDrafter(12)]),
        max_batch_size=rng.randint(1, 9),
        max_batch_tokens=rng.choice([1, 5, 64]),
        num_blocks=-(-rng.choice([40, 48, 90]) // size),
        block_size=size,
        policy=rng.choice(["fcfs", "priority", "lpm"]),
        prefix_caching=rng.random() < 0.8,
    )
    stems, submitted = [[rng.randrange(3) for _ in range(16)] for _ in range(3)], []
    for _ in range(150):
        if rng.random() < 0.25:
            prompt = rng.choice(stems)[: rng.randint(1, 16)] + [rng.randrange(3) for _ in range(rng.randint(0, 4))]
            submitted += simulation.submit(prompt, rng.randint(1, 20), rng.choice([1, 1, 2, 5]), rng.randint(0, 2))
        if submitted and rng.random() < 0.2:
            simulation.scheduler.abort_request(rng.choice(submitted[-12:]))
        if rng.random() < 0.02:
            simulation.scheduler.pool.forget_prefixes()
        simulation.step()
    assert sorted(simulation.finish()) == sorted(simulation.scheduler.completed_request_pool) == submitted
    assert not any(simulation.scheduler.pool.holders)


def test_the_samples_of_a_prompt_share_one_prefill():
    simulation = Simulation(max_batch_size=8, prefix_caching=False)
    simulation.submit(list(range(30)), max_tokens=3, n=8)
    simulation.finish()
    assert simulation.computed == 30 + 8 * 2


@pytest.mark.parametrize(
    ("policy", "order"), [("fcfs", [0, 1, 2, 3]), ("priority", [1, 3, 2, 0]), ("lpm", [0, 2, 1, 3])]
)
def test_policies(policy, order):
    simulation = Simulation(policy=policy)
    for token, priority in [(1, 5), (2, -1), (1, 0), (3, -1)]:
        simulation.submit([token] * 9, priority=priority)
    assert simulation.finish() == order


def test_lpm_starves_nobody():
    simulation = Simulation(policy="lpm")
    simulation.submit([1] * 9)
    simulation.finish()
    (stranger,) = simulation.submit([2] * 9)
    for _ in range(LPM_PATIENCE + 1):
        assert stranger not in simulation.closed
        simulation.submit([1] * 9)
        simulation.step()
    assert stranger in simulation.closed


def test_the_least_recently_used_prefix_is_evicted():
    simulation, cached = Simulation(num_blocks=5), []
    for token in (1, 2, 1, 3, 1, 2):
        (request_id,) = simulation.submit([token] * 9)
        simulation.finish()
        cached.append(simulation.scheduler.completed_request_pool[request_id].num_cached_tokens)
    assert cached == [0, 0, 8, 0, 8, 0]


def test_a_pipeline_has_a_step_in_flight_for_each_stage():
    simulation = Simulation(stages=3, max_batch_size=6)
    for token in range(6):
        simulation.submit([token], max_tokens=9)
    for _ in range(6):
        simulation.step()
        assert [len(step.chunks) for step in simulation.in_flight] == [2, 2]


def test_a_scheduler_that_never_steps_keeps_no_finished_request():
    """A follower's scheduler only mirrors its leader's."""
    simulation, requests = Simulation(), []
    simulation.submit([0])
    for _ in range(50):
        (request_id,) = simulation.submit([1])
        simulation.scheduler.abort_request(request_id)
        requests.append(weakref.ref(simulation.scheduler.completed_request_pool.pop(request_id)))
    assert sum(request() is not None for request in requests) <= 1
    assert simulation.finish()[-1] == 0
