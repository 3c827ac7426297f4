"""Recurrent state and sliding windows in the scheduler. Every step is checked, and every pool audited after it."""

import os
import random

import pytest
from support.prefix_model import PrefixEngine

from megaroll.engines.scheduling import state_slots
from megaroll.engines.scheduling.cache_sizes import CacheSizes
from megaroll.engines.scheduling.speculation import NgramDrafter
from megaroll.engines.scheduling.state_slots import SNAPSHOT_INTERVAL

SEEDS = 90 * int(os.environ.get("MEGAROLL_TEST_SEEDS", 1))
RECURRENT = {"num_state_slots": 32}
WINDOWED = {"window": 9, "num_window_blocks": 256}
both_kinds = pytest.mark.parametrize("kind", [RECURRENT, WINDOWED], ids=["recurrent", "windowed"])


def words(rng, low, high=None):
    return [rng.randrange(3) for _ in range(rng.randint(low, high or low))]


def random_engine(rng, seed):
    size = rng.choice([1, 3, 4, 8])
    sizes = CacheSizes(-(-rng.choice([48, 60, 200]) // size), size)
    if seed % 3 != 0:
        sizes = sizes._replace(window=rng.choice([1, 2, 5, 9, 17]))
        sizes = sizes._replace(num_window_blocks=sizes.min_window_blocks + rng.choice([0, 1, 4, 12, 60]))
    if seed % 3 != 1:
        sizes = sizes._replace(num_state_slots=rng.choice([1, 2, 3, 5, 9, 40]))
    stages = rng.choice([1, 1, 1, 2, 3])
    return PrefixEngine(
        stages=stages,
        runs_ahead=stages == 1 and rng.random() < 0.6,
        drafter=rng.choice([None, NgramDrafter(4), NgramDrafter(12)]),
        max_batch_size=rng.randint(1, 9),
        max_batch_tokens=rng.choice([2, 5, 64]),
        policy=rng.choice(["fcfs", "priority", "lpm"]),
        prefix_caching=rng.random() < 0.8,
        **sizes._asdict(),
    )


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_traffic_in_a_tiny_cache(seed):
    rng = random.Random(seed)
    engine = random_engine(rng, seed)
    if engine.model.can_run_ahead and seed % 2:
        engine.share_experts(rng)
    scheduler = engine.scheduler
    num_blocks = scheduler.limits.num_blocks
    stems = [words(rng, 20) for _ in range(3)]
    for _ in range(100):
        prompt = rng.choice(stems)[: rng.randint(1, 20)] + words(rng, 0, 4)
        if (roll := rng.random()) < 0.12:
            n, stops_at = rng.choice([1, 1, 2, 5]), rng.randint(1, 30)
            engine.generate(prompt, rng.randint(1, 20), n, stops_at, priority=rng.randint(0, 2))
        elif roll < 0.16:
            engine.score([(prompt + words(rng, 0, 3), words(rng, 1, 9)) for _ in range(rng.randint(1, 6))])
        elif roll < 0.24 and engine.requests:  # the next turn of a conversation
            last = rng.choice(engine.requests)
            engine.generate((last.prompt_tokens + last.generated_tokens)[:34] + words(rng, 1, 3), rng.randint(1, 10))
        elif roll < 0.30 and engine.requests:
            scheduler.abort_request(rng.choice(engine.requests[-12:]).request_id)
        elif roll < 0.31:
            scheduler.forget_prefixes()
        elif roll < 0.32:
            engine.sleep(rng.randint(-(-48 // scheduler.limits.block_size), num_blocks))
        engine.step()
    engine.finish()


@both_kinds
def test_the_samples_of_a_prompt_share_one_prefill(kind):
    engine = PrefixEngine(prefix_caching=False, max_batch_tokens=16, **kind)
    engine.generate(list(range(30)), max_tokens=3, n=8)
    assert engine.finish() == 30 + 8 * 2


@both_kinds
def test_choices_are_scored_after_one_pass_over_what_they_share(kind):
    engine = PrefixEngine(prefix_caching=False, max_batch_tokens=16, **kind)
    context = list(range(10, 40))
    engine.score([(context, choice) for choice in ([1] * 30, [1, 1, 2, 2, 2], [2, 2, 2], [3])])
    assert engine.finish() == 30 + 29 + 2 + 2


@both_kinds
@pytest.mark.parametrize("runs_ahead", [False, True])
def test_the_next_turn_starts_at_the_last_full_block(kind, runs_ahead):
    engine = PrefixEngine(runs_ahead=runs_ahead, **kind)
    tokens = list(range(10, 31))
    for turn in range(3):
        (request,) = engine.generate(tokens, max_tokens=99, stops_at=22)
        engine.finish()
        assert request.num_cached_tokens == ((len(tokens) - 3 - 1) // 4 * 4 if turn else 0)
        tokens = tokens + request.generated_tokens + [7, 8, 9]
    assert bool(engine.model.counts["ahead"]) == runs_ahead


@both_kinds
def test_the_same_prompt_again_starts_at_its_last_block(kind):
    engine = PrefixEngine(**kind)
    for cached in (0, 28, 28):
        (request,) = engine.generate(list(range(32)), max_tokens=40)
        engine.finish()
        assert request.num_cached_tokens == cached


def test_prompts_that_arrive_together_compute_their_common_start_twice_at_most():
    engine = PrefixEngine(max_batch_tokens=512, **RECURRENT)
    requests = [engine.generate([*range(40), *[50 + index] * 9])[0] for index in range(8)]
    engine.finish()
    assert [request.num_cached_tokens for request in requests] == [0, 0] + [40] * 6


def test_a_long_prompt_leaves_snapshots_along_the_way():
    engine = PrefixEngine(max_batch_tokens=700, **RECURRENT)
    document = words(random.Random(0), 2 * SNAPSHOT_INTERVAL + 100)
    for prompt, cached in [(document, 0), ([*document[:-200], 7], SNAPSHOT_INTERVAL)]:
        (request,) = engine.generate(prompt)
        engine.finish()
        assert request.num_cached_tokens == cached


def test_a_requests_state_does_not_grow_with_its_length():
    engine = PrefixEngine(**RECURRENT)
    engine.generate(list(range(9)), max_tokens=400)
    engine.finish()
    assert (
        len(engine.scheduler.states.pool.holders) == 3
    )  # its own, and the snapshots of its prompt and its latest block
    assert engine.model.counts["state writes"] == 400 + 1


def test_a_preempted_sequence_resumes_from_its_latest_snapshot(monkeypatch):
    monkeypatch.setattr(state_slots, "SNAPSHOT_INTERVAL", 32)
    engine = PrefixEngine(num_blocks=30, **RECURRENT)
    engine.generate([1] * 9, max_tokens=55)
    engine.generate([2] * 9, max_tokens=55)
    recomputed = engine.finish() - 2 * (9 + 54)
    assert engine.scheduler.num_preemptions == 1 and recomputed == 60 - 32


@both_kinds
def test_draft_tokens_save_steps(kind):
    engine = PrefixEngine(drafter=NgramDrafter(12), **kind)
    engine.generate([1, 2], max_tokens=200)
    assert engine.finish() > 201 and engine.model.counts["steps"] < 130  # so some were rejected, and many accepted


def test_a_window_runs_a_long_sequence_in_a_few_blocks():
    engine = PrefixEngine(window=9, num_window_blocks=3)
    engine.generate(words(random.Random(0), 300), max_tokens=100)
    assert engine.finish() == 399


def test_a_long_prompt_does_not_flush_the_windows_of_others():
    engine = PrefixEngine(window=9, num_window_blocks=16, max_batch_tokens=16)
    for prompt, cached in [([1] * 30, 0), (words(random.Random(0), 400), 0), ([1] * 30, 28)]:
        (request,) = engine.generate(prompt)
        engine.finish()
        assert request.num_cached_tokens == cached


def test_with_room_a_window_changes_no_hit_of_the_prefix_cache():
    def cached(**kind):
        rng, engine = random.Random(0), PrefixEngine(**kind)
        stems = [words(rng, 60) for _ in range(3)]
        requests = [engine.generate(rng.choice(stems)[: rng.randint(1, 60)] + words(rng, 5), 9)[0] for _ in range(30)]
        engine.finish()
        return [request.num_cached_tokens for request in requests]

    assert cached(**WINDOWED) == cached() and max(cached()) > 40


@pytest.mark.parametrize(
    ("kind", "usage"),
    [({}, 3 / 2048), ({"window": 9, "num_window_blocks": 4}, 3 / 4), ({"num_state_slots": 8}, 1 / 8)],
    ids=["plain", "windowed", "recurrent"],
)
def test_the_usage_is_that_of_the_fullest_pool(kind, usage):
    engine = PrefixEngine(**kind)
    engine.generate(list(range(10)), max_tokens=5)
    engine.step()
    assert engine.scheduler.load().usage == usage
    engine.finish()
    assert engine.scheduler.load().usage == 0
