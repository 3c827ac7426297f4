"""The tree and the policies, against plain statements of what they should do."""

import random

import pytest
from support.command import ROOT

from megaroll.router.options import RouterOptions
from megaroll.router.policy import MAX_BLOCKS, Demand, Load, Policy, block_keys
from megaroll.router.prefix_tree import PrefixTree
from megaroll.router.recent import Recent


def random_keys(rng):
    return block_keys([rng.randrange(2) for _ in range(rng.randrange(9))], 1)


@pytest.mark.parametrize("max_size", [1, 5, 40, 10_000])
def test_the_tree_keeps_the_youngest_entries_within_its_cap_and_expiry(max_size):
    rng, tree, times, now = random.Random(max_size), PrefixTree(max_size, 30), {}, 0
    tags = [rng.getrandbits(64) for _ in range(3)]
    for _ in range(1500):
        keys, tag, now = random_keys(rng), rng.choice(tags), now + rng.choice([0, 0, 1, 2])
        held = [times.get((key, tag), -99) > now - 30 for key in keys]
        assert held == sorted(held, reverse=True), "a block outlived its parent"
        assert tree.match(keys, tag, now) == sum(held)
        tree.insert(keys, tag, now)
        for key in reversed(keys[:max_size]):
            times.pop((key, tag), None)
            times[key, tag] = now
        times = dict(list(times.items())[-max_size:])
        if rng.random() < 0.2:
            expired = [entry for entry, time in times.items() if time <= now - 30][:4]
            assert tree.expire(now, 4) == len(expired)
            times = {entry: time for entry, time in times.items() if entry not in expired}
        if rng.random() < 0.002:
            tree.clear(), times.clear()
        assert len(tree) == len(times)


def test_keys_are_chained_scoped_and_bounded():
    keys = block_keys([1, 2, 3, 4, 5], 2)
    assert len(keys) == 2 and keys[:1] == block_keys([1, 2, 9], 2)
    assert not set(keys) & {*block_keys([0, 2, 3, 4], 2), *block_keys([1, 2, 3, 4], 2, b"adapter")}
    assert len(block_keys(range(10**9), 4)) == MAX_BLOCKS


@pytest.mark.parametrize(("hit_weight", "load_weight"), [(1, 0.25), (1, 1), (1, 0), (0, 1), (0, 0)])
def test_the_choice_follows_the_formula(hit_weight, load_weight):
    thresholds = {"absolute_threshold": 3, "relative_threshold": 0.8}
    policy = Policy(RouterOptions(hit_weight=hit_weight, load_weight=load_weight, tree_size=60, **thresholds))
    rng, workers, rules = random.Random(0), [Load() for _ in range(5)], set()
    for _ in range(1000):
        for worker in workers:
            worker.num_sequences, worker.num_other_sequences = rng.randrange(5), rng.randrange(2)
            worker.num_tokens = rng.randrange(3)
        keys = random_keys(rng)
        most, least = max(w.total for w in workers), min(w.total for w in workers)
        is_imbalanced = most - least > 3 and (most - least) / most > 0.8
        hits = {w: policy.tree.match(keys, w.tag, 0) for w in workers}
        costs = {
            w: (1 - hits[w] / (len(keys) or 1)) * hit_weight + w.total / (most or 1) * load_weight for w in workers
        }
        expected = min(workers, key=lambda w: (0 if is_imbalanced else costs[w], w.num_tokens, w.last_turn))
        decision = policy.choose(workers, Demand(keys), 0)
        assert (decision.worker, decision.num_hit_blocks) == (expected, hits[expected])
        assert decision.rule == ("imbalance" if is_imbalanced else "cache-aware")
        rules.add(decision.rule)
    assert len(rules) == 2


@pytest.mark.parametrize(
    ("name", "expected"), [("round-robin", [0, 1, 2, 0]), ("least-tokens", [1, 2, 1, 2]), ("cache-aware", [1, 1, 1, 1])]
)
def test_the_policies_differ_on_a_repeated_prompt(name, expected):
    policy, workers = Policy(RouterOptions(policy=name)), [Load(num_tokens=9), Load(), Load()]
    assert [workers.index(policy.choose(workers, Demand([7]), 0).worker) for _ in expected] == expected


def test_a_recent_table_drops_the_row_used_longest_ago():
    table = Recent(2)
    table.put(b"a", 1), table.put(b"b", 2), table.get(b"a"), table.put(b"c", 3)
    assert [table.get(key) for key in (b"a", b"b", b"c")] == [1, None, 3] and len(table) == 2


def test_64_simulated_workers_hit_nearly_as_often_as_one_shared_cache(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    from benchmarks.router_simulation import simulate

    ours, plain = (simulate(RouterOptions(policy=name), num_requests=5000) for name in ("cache-aware", "round-robin"))
    assert ours.hit_ratio > 0.9 * ours.shared_hit_ratio and ours.busiest_share < 2
    assert plain.hit_ratio < 0.6 * plain.shared_hit_ratio
