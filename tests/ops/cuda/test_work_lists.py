"""Attention's work lists, as integers. `scripts/benchmark counts` checks how even they are."""

import random

import numpy as np
import pytest
import torch

pytest.importorskip("triton")
from megaroll.ops.cuda.work_lists import DIRECT, HEADER, KeptPlan, Plan, Shape, Step, plan, split_of, split_start

LLAMA = Shape(8, 4, 128, None, torch.bfloat16)


def random_step(rng, block_size, counts=(1, 1, 1, 3, 70)):
    """Decoding and prefilling sequences, of which many branch off an earlier one."""
    positions, table_starts, tables, sequences = [], [], [], [[]]
    for _ in range(rng.randint(1, 40)):
        parent = rng.choice(sequences)
        shared = parent[: rng.choice([max(0, len(parent) - 1), rng.randint(0, len(parent))])]
        start = len(shared) * block_size + rng.choice([0, rng.randrange(300), rng.randrange(5000)])
        end = start + rng.choice(counts)
        blocks = shared + list(range(len(tables), len(tables) - (-end // block_size) - len(shared)))
        positions += range(start, end)
        table_starts += [len(tables)] * (end - start)
        tables += blocks
        sequences.append(blocks)
    return Step(*(np.array(each, np.int32) for each in (positions, table_starts, tables)), block_size)


@pytest.mark.parametrize("seed", range(40))
def test_every_token_folds_its_own_splits_once_and_in_order(seed):
    rng = random.Random(seed)
    step = random_step(rng, rng.choice([5, 16, 512]))
    shape = LLAMA._replace(heads=rng.choice([1, 3, 8, 80]), window=rng.choice([None, None, 100, 1500]))
    rows, most_records = rng.choice([64, 128]), rng.choice([0, 50, 10_000])
    made = plan(shape, step, rows, rng.choice([1, 264]), most_records)
    assert len(made.table()) <= HEADER + 9 * len(step.positions) + 6 * most_records
    check(made, shape, step, rows, most_records)


@pytest.mark.parametrize("seed", range(20))
def test_a_kept_plan_is_right_for_every_step_that_it_takes(seed):
    rng = random.Random(seed)
    step = random_step(rng, rng.choice([5, 16]), (1, 1, 3) if seed % 5 == 0 else (1,))
    step = step._replace(tables=np.pad(step.tables, (0, 10)))
    shape = LLAMA._replace(window=rng.choice([None, None, 1500, int(step.positions.max()) + 2]))
    made = plan(shape, step, 64, 264, 10_000)
    kept = KeptPlan(shape, step, made)
    moves = [step._replace(positions=np.maximum(step.positions + count, 0)) for count in (1, 2, 9, -3)]
    unshared = step._replace(tables=np.arange(len(step.tables)))
    for later in (*moves, unshared, step._replace(table_starts=step.table_starts[::-1])):
        if kept.advance_to(later):
            items = kept.table[HEADER : HEADER + made.items.size].reshape(-1, 4)
            check(Plan(items, made.members, made.folds), shape, later, 64, 10_000)
            assert all(end <= later.positions[made.members[first, 0]] + 1 for first, _, _, end in items)


def test_a_plan_is_kept_to_the_end_of_a_split_or_of_a_window():
    for window, last in (None, 767), (700, 699):
        shape, tables = LLAMA._replace(window=window), np.tile(np.arange(64), 2)
        steps = [Step(np.array([position, 600]), np.array([0, 64]), tables, 16) for position in (600, last, last + 1)]
        kept = KeptPlan(shape, steps[0], plan(shape, steps[0], 64, 264, 100))
        assert [kept.advance_to(step) for step in steps] == [True, True, False]


def check(made, shape, step, rows, most_records):
    runs = [{} for _ in step.positions]  # of each token, by record
    for first, count, start, end in made.items.tolist():
        assert 0 < count <= shape.tile_tokens(rows) and start < end
        blocks = np.arange(start // step.block_size, (end - 1) // step.block_size + 1)
        read = step.tables[step.table_starts[made.members[first, 0]] + blocks]
        assert len(set(made.members[first : first + count, 1] == DIRECT)) == 1
        for token, record in made.members[first : first + count].tolist():
            assert record not in runs[token] and np.array_equal(step.tables[step.table_starts[token] + blocks], read)
            runs[token][record] = start, end
    folds = {token: list(range(first, first + count)) for token, first, count in made.folds.tolist()}
    records = sorted(record for each in folds.values() for record in each)
    assert records == list(range(len(records))) and len(records) <= most_records
    for token, position in enumerate(step.positions.tolist()):
        assert sorted(runs[token]) == folds.get(token, [DIRECT])
        starts, ends = np.array([runs[token][record] for record in sorted(runs[token])]).T
        assert starts[0] <= max(0, position + 1 - (shape.window or 1 << 30)) and position < ends[-1]
        assert np.array_equal(starts[1:], ends[:-1]) and np.array_equal(starts[1:], split_start(split_of(starts[1:])))
        assert np.array_equal(split_of(starts[1:]), split_of(ends[1:] - 1))


def test_samples_share_a_window_through_the_table_that_reaches_furthest_back():
    """The first has gone further, and has given back blocks that the second still sees."""
    tables = np.tile(np.arange(1, 65, dtype=np.int32), (2, 1))
    tables[0, : (700 - 500) // 16] = 0
    step = Step(np.array([700, 600], np.int32), np.array([0, 64], np.int32), np.arange(128), 16, tables.ravel())
    made = plan(LLAMA._replace(window=500), step, 64, 264, 100)
    shared = made.items[made.items[:, 1] == 2]
    assert [101, 256] in shared[:, 2:].tolist()
    assert all(tables[made.members[first, 0], start // 16] for first, _, start, _ in shared)
