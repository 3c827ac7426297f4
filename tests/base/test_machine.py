import pytest

from megaroll.base import machine


@pytest.mark.parametrize(
    ("variables", "cores"),
    [
        ({}, 8),
        ({"LOCAL_WORLD_SIZE": "4"}, 2),
        ({"SLURM_NTASKS_PER_NODE": "4", "SLURM_CPUS_PER_TASK": "8"}, 8),  # srun has bound this task to its own 8
        ({"SLURM_NTASKS_PER_NODE": "1", "SLURM_CPUS_PER_TASK": "8", "LOCAL_WORLD_SIZE": "4"}, 2),  # torchrun under srun
    ],
    ids=str,
)
def test_a_ranks_share_of_the_cores(monkeypatch, variables, cores):
    monkeypatch.setattr(machine, "usable_cores", lambda: 8)
    monkeypatch.setattr(machine.os, "environ", variables)
    assert machine.cores_per_rank() == cores
