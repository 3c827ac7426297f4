"""The command as several real processes."""

import os
import signal
import socket
import sys
from pathlib import Path

import pytest
from support.command import (
    MEGAROLL,
    ROOT,
    TIMEOUT,
    assert_one_line,
    finish,
    parse_rows,
    run,
    run_here,
    started,
    wait_until,
)
from support.tiny_hf import save_tiny

LAUNCH = ROOT / "scripts" / "launch"
NUM_PROMPTS = 40
LONG_JOB = ["--n", 200, "--max-batch-size", 2]  # still running long after its first rows
# A command inherits whether SIGINT is ignored or blocked, as it is in a shell's background job.
AS_FROM_A_TERMINAL = [
    sys.executable,
    "-c",
    "import os, signal, sys; signal.signal(signal.SIGINT, signal.SIG_DFL);"
    "signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT]); os.execv(sys.argv[1], sys.argv[1:])",
]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("launch")
    (folder / "in.txt").write_text("".join(f"Story {number}:\n" for number in range(NUM_PROMPTS)))
    model = save_tiny("llama", folder / "model")
    return ["generate", model, "--input", folder / "in.txt", "--n", 2, "--max-tokens", 12, "--ignore-eos"]


def ranks_of(process):
    return [int(pid) for pid in Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


def has_rows(path):
    return lambda: path.exists() and path.stat().st_size > 0


@pytest.mark.heavy
def test_a_killed_run_takes_its_ranks_along_and_resumes_on_another_layout(capfd, generate, tmp_path):
    generate = [*generate, "--max-tokens", 100]
    output = tmp_path / "out.jsonl"
    command = [MEGAROLL, *generate, "--output", output, "--tp", 2, "--max-batch-size", 2]
    with started(*command, MEGAROLL_SHARED_MEMORY="0") as process:  # or it would end before it first writes rows
        wait_until(has_rows(output), process)
        process.kill()
        finish(process)
    assert output.read_bytes().count(b"\n") < 2 * NUM_PROMPTS
    assert "prompts are done" in run_here(capfd, *generate, "--output", output, "--resume").stderr
    resumed = output.read_bytes()

    # The same run again from its start, with the seed that it drew.
    output.write_bytes(b'{"ind')
    result = run(MEGAROLL, *generate, "--output", output, "--resume", "--dp", 2)
    assert result.returncode == 0 and result.stderr.count("\n") == 1, result.stderr
    assert output.read_bytes() == resumed and resumed.count(b"\n") == 2 * NUM_PROMPTS


@linux_only
def test_a_killed_rank_ends_the_others_with_one_message(generate, tmp_path):
    output = tmp_path / "out.jsonl"
    with started(MEGAROLL, *generate, "--output", output, "--pp", 2, *LONG_JOB) as process:
        wait_until(has_rows(output), process)
        os.kill(ranks_of(process)[1], signal.SIGKILL)
        assert_one_line(finish(process), "Rank 1 was ended by signal 9")


@linux_only
@pytest.mark.heavy
def test_ctrl_c_ends_the_ranks_quietly(generate):
    """The job cannot finish first: its results are more than a pipe holds, and nobody reads them until it has ended."""
    with started(*AS_FROM_A_TERMINAL, MEGAROLL, *generate, "--tp", 2, "--n", 200) as process:
        wait_until(lambda: len(ranks_of(process)) == 2, process)
        os.killpg(process.pid, signal.SIGINT)
        process.wait(TIMEOUT)
        result = finish(process)
    assert result.returncode == 130 and "Traceback" not in result.stderr


@pytest.mark.heavy
def test_an_error_on_all_ranks_is_printed_once(generate):
    assert_one_line(run(MEGAROLL, *generate, "--ep", 2), "expert")


def test_a_large_wrong_layout_is_refused_before_any_rank_starts(capfd, generate):
    assert_one_line(run_here(capfd, *generate, "--tp", 255), "255")


def test_a_wrong_world_size_under_torchrun(generate):
    result = run(LAUNCH / "one-node", *generate, "--tp", 4, RANKS="2", PYTHON=sys.executable)
    assert result.returncode != 0
    assert result.stderr.count("Error: The world size is 2, but TP 4 x PP 1 x EP 1 needs a multiple of 4") == 1
    assert "The world size is 2" in result.stderr.partition("Root Cause")[2]


@linux_only
@pytest.mark.heavy
def test_a_rank_killed_on_one_node_ends_the_other_node(generate, tmp_path):
    output = tmp_path / "out.jsonl"
    command = [LAUNCH / "multi-node", *generate, "--output", output, "--tp", 2, *LONG_JOB]
    job = {"NODES": "2", "RANKS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "PYTHON": sys.executable}
    with started(*command, NODE_RANK="0", **job) as first, started(*command, NODE_RANK="1", **job) as second:
        wait_until(has_rows(output), first)
        os.kill(ranks_of(second)[0], signal.SIGKILL)
        result = finish(first)
        assert result.returncode != 0 and finish(second).returncode != 0
    assert result.stderr.count("Error: Rank 0 failed, or lost another rank") == 1, result.stderr


@pytest.mark.heavy
def test_two_nodes_give_the_bits_of_one_process(capfd, generate, tmp_path):
    """Through the Slurm script and the multi-node script, with stand-ins for Slurm's two commands."""
    stand_ins = {
        "scontrol": "printf '127.0.0.1\\n127.0.0.1\\n'",
        "srun": 'while [ "$1" != bash ]; do shift; done\nSLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!',
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n[0-1]", "SLURM_JOB_NUM_NODES": "2"}
    job |= {"SLURM_SUBMIT_DIR": str(ROOT), "PATH": f"{tmp_path}:{os.environ['PATH']}", "MASTER_PORT": free_port()}

    result = run(LAUNCH / "slurm", *generate, "--seed", 5, "--pp", 2, RANKS="1", PYTHON=sys.executable, **job)
    assert result.returncode == 0, result.stderr
    assert len(parse_rows(result.stdout)) == 2 * NUM_PROMPTS
    assert result.stdout == run_here(capfd, *generate, "--seed", 5).stdout
