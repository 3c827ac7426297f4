"""What must hold of a scheduler's pools between any two steps."""

from collections import Counter


def audit(scheduler):
    sequences = [scheduler.sequence(key) for key in scheduler.requests]
    _audit_pool(scheduler.pool, [block for each in sequences for block in each.blocks])
    if scheduler.windows is not None:
        _audit_pool(
            scheduler.windows.pool, [block for each in sequences for block in each.window_blocks[each.num_passed :]]
        )
    if scheduler.states is not None:
        own = [each.state_slot for each in sequences if each.state_slot is not None]
        _audit_pool(scheduler.states.pool, own + [slot for each in sequences for slot in each.other_states.values()])
    for sequence in sequences:
        assert sequence.blocks or not (sequence.window_blocks or sequence.other_states or sequence.state_slot)
    assert sorted([*scheduler.waiting_request_pool, *scheduler.active_request_pool]) == sorted(scheduler.requests)
    assert len(scheduler.active_request_pool) <= scheduler.max_batch_size


def _audit_pool(pool, held):
    """Each entry is exactly one of held, idle and free, and only those that can be found again are idle."""
    holders = Counter(held)
    assert holders == {entry: count for entry, count in enumerate(pool.holders) if count}
    assert sorted([*holders, *pool._idle, *pool._free]) == list(range(len(pool.holders)))
    assert pool.num_available == pool.num_blocks - len(holders) >= 0
    assert pool._by_key == {key: entry for entry, key in pool._keys.items()}
    assert pool._idle.keys() == pool._keys.keys() - holders.keys()
