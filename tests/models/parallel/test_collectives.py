"""Sums across ranks."""

from support import collective_ranks, forked


def test_small_and_large_sums_follow_the_same_tree(tmp_path):
    shapes = [(3, 5), (600, 512), (601, 511)]  # gathered; scattered; large, but not divisible
    jobs = {shape: (4, collective_ranks.sum_follows_the_tree, shape) for shape in shapes}
    assert forked.run(tmp_path, jobs) == {shape: [True] * 4 for shape in shapes}
