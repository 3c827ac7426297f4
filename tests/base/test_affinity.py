from megaroll.base import affinity


def test_shares_follow_numa_nodes_caches_and_cores(monkeypatch, tmp_path):
    """Two nodes with two caches of two cores each, numbered in turns. Processor n + 8 is the sibling of n."""
    for cpu in range(16):
        folder = tmp_path / f"cpu{cpu}"
        for name in (f"node{cpu % 2}", "cache/index3", "topology"):
            (folder / name).mkdir(parents=True)
        (folder / "cache/index3/shared_cpu_list").write_text(",".join(map(str, range(cpu % 4, 16, 4))) + "\n")
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    monkeypatch.setattr(affinity, "CPU_FOLDER", tmp_path)

    def shares(cpus, num_ranks):
        return [sorted(affinity.share_of(affinity.cores_of(set(cpus)), num_ranks, rank)) for rank in range(num_ranks)]

    assert shares(range(16), 2) == [list(range(0, 16, 2)), list(range(1, 16, 2))]
    assert shares(range(16), 4) == [[0, 4, 8, 12], [2, 6, 10, 14], [1, 5, 9, 13], [3, 7, 11, 15]]
    assert shares([1, 2, 3, 9], 2) == [[2], [1, 3, 9]]
