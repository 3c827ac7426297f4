"""Times a weight update from one torchrun job to another, by each route, beside the link's own rate.

    scripts/benchmark weights [SOURCE] [--trainer tp=2] [--engine pp=2] [--rate 10gbit]

Each job runs in a network namespace of its own, and one virtual cable joins them. The link's rate is that of one TCP
connection, which carries the model's bytes from memory to memory. The disk route is `rl.save_checkpoint` and then
`update_weights`, through a local folder: it never crosses the cable, and it reads from the page cache.
Without a SOURCE the model has 1.1B random bfloat16 parameters. The figures are medians over the runs.
"""

import argparse
import contextlib
import json
import math
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import loading, namespaces
from benchmarks.errors import BenchmarkError
from benchmarks.peers.worker import memory_bytes, reset_peak_memory
from megaroll import load, rl
from megaroll.base import machine
from megaroll.checkpoints.source import open_checkpoint
from megaroll.engines.core import EngineCore
from megaroll.models.parallel import resharding
from megaroll.models.parallel.job_group import Address, Rendezvous
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.shapes import tensor_shapes
from megaroll.models.weights import Part

LINK = "The link alone (one TCP connection)"
IN_PLACE = "Sharded, in place"
STAGED = "Sharded, staged"
BROADCAST = "Whole tensors by broadcast, in place"
DISK = "Through a local disk"
ROUTES = (LINK, IN_PLACE, STAGED, BROADCAST, DISK)
_SIZES = {"tp": "tensor_parallel", "pp": "pipeline_parallel", "ep": "expert_parallel"}
_CONTROL_PORT, _SENDER_PORT, _GROUP_PORT = 29600, 29601, 29602
_CHUNK_BYTES = 16 << 20
_BUCKET_BYTES = 64 << 20


def layout_of(text: str) -> dict[str, int]:
    try:
        return {_SIZES[name]: int(size) for name, size in (word.split("=") for word in text.split(","))}
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(f"{text} is no layout; write one like tp=2,pp=2") from None


class Job:
    """One rank's view. The two ranks 0 keep the jobs in step over a socket, which also times the link."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.folder = Path(args.folder)
        self.ranks = Ranks()
        self.peer: socket.socket | None = None
        self.figures: dict[str, list[tuple[float, int]]] = {route: [] for route in ROUTES}
        tensors = open_checkpoint(args.source).tensors
        self.num_bytes = sum(tensor.num_bytes for tensor in tensors.values())
        self.dtype = next(iter(tensors.values())).dtype

    def meet(self) -> None:
        self.ranks.exchange(self.ranks.world, None)
        if self.peer is not None:
            self.peer.sendall(b".")
            if not self.peer.recv(1):
                raise BenchmarkError("The other job has ended.")
        self.ranks.exchange(self.ranks.world, None)

    def time_routes(self, role: str, routes: dict[str, Callable[[], object]]) -> None:
        """The first run of each route connects its groups, and does not count."""
        for run in range(self.args.runs + 1):
            for route in ROUTES:
                machine.trim_heap()
                reset_peak_memory()
                resident = memory_bytes("VmRSS")
                self.meet()
                start = time.perf_counter()
                routes[route]()
                self.meet()
                if run:
                    self.figures[route].append((time.perf_counter() - start, memory_bytes("VmHWM") - resident))
            if role == "trainer" and self.ranks.me == 0:
                shutil.rmtree(self.folder / "saved")
        (self.folder / f"{role}-{self.ranks.me}.json").write_text(json.dumps(self.figures))
        self.ranks.close()

    def buckets(self, shapes: dict[str, tuple[int, ...]]) -> Iterator[list[str]]:
        names: list[str] = []
        for name in shapes:
            names.append(name)
            if sum(math.prod(shapes[each]) for each in names) * self.dtype.itemsize >= _BUCKET_BYTES:
                yield names
                names = []
        yield names


def run_trainer(args: argparse.Namespace) -> None:
    model = rl.training_model(args.source, device="cpu", **args.trainer)
    job = Job(args)
    model.to(job.dtype)
    shapes = tensor_shapes(model.architecture)
    size = 1 + math.prod(args.engine.values())
    group: Any = None
    if job.ranks.me == 0:
        store = dist.TCPStore(args.host, _GROUP_PORT, is_master=True, wait_for_workers=False)
        with socket.create_server((args.host, _CONTROL_PORT)) as listener:
            job.peer = listener.accept()[0]
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(interface=namespaces.INTERFACE)]
        group = gloo(dist.PrefixStore("cpu/", dist.PrefixStore("b/", dist.PrefixStore("b", store))), 0, size, options)
    chunk = memoryview(bytes(range(256)) * (_CHUNK_BYTES // 256))

    def fill_the_link() -> None:
        for start in range(0, job.num_bytes, _CHUNK_BYTES) if job.peer else ():
            job.peer.sendall(chunk[: job.num_bytes - start])  # type: ignore[union-attr]

    def broadcast() -> None:
        """As slime does it: rank 0 gathers each tensor. It keeps Megatron's names, which spares it a conversion."""
        wanted = {name: Part.whole(shape) for name, shape in shapes.items()} if group else {}
        for _, tensor in resharding.fetch(model, wanted, job.ranks):
            group.broadcast([tensor]).wait()

    def save() -> None:
        rl.save_checkpoint(model, job.folder / "saved", 1)
        job.meet()

    with rl.WeightSender(model, f"{args.host}:{_SENDER_PORT}") as sender:
        routes = {LINK: fill_the_link, IN_PLACE: sender.send, STAGED: sender.send, BROADCAST: broadcast, DISK: save}
        job.time_routes("trainer", routes)


def run_engine(args: argparse.Namespace) -> None:
    engine = load(args.source, device="cpu", kv_cache_tokens=1024, **args.engine)
    job = Job(args)
    shapes = tensor_shapes(engine.model.architecture)
    transfers = EngineCore.of(engine).weights.transfers
    Rendezvous(Address(args.host, _GROUP_PORT), 1800)  # waits for the trainer to load
    while job.ranks.me == 0 and job.peer is None:
        with contextlib.suppress(ConnectionRefusedError):
            job.peer = socket.create_connection((args.host, _CONTROL_PORT))
    transfers.join_group("b", args.host, _GROUP_PORT, 1, 1 + len(job.ranks.world))
    chunk = memoryview(bytearray(_CHUNK_BYTES))

    def drain_the_link() -> None:
        left = job.num_bytes
        while job.peer is not None and left:
            left -= job.peer.recv_into(chunk[:left], flags=socket.MSG_WAITALL) or sys.exit("The trainer has ended.")

    def receive_broadcasts() -> None:
        transfers.begin(in_place=True)
        for names in job.buckets(shapes):
            transfers.receive_bucket("b", names, [str(job.dtype)] * len(names), [shapes[name] for name in names])
        transfers.commit()

    def read() -> None:
        job.meet()
        engine.update_weights(job.folder / "saved")

    address = f"{args.host}:{_SENDER_PORT}"
    in_place, staged = (rl.WeightReceiver(engine, address, in_place=each).receive for each in (True, False))
    routes = {LINK: drain_the_link, IN_PLACE: in_place, STAGED: staged, BROADCAST: receive_broadcasts, DISK: read}
    with engine:
        job.time_routes("engine", routes)


def measure(args: argparse.Namespace, folder: Path) -> None:
    source = args.source or loading.write_checkpoint(folder / "model")
    with namespaces.two_hosts() as hosts, contextlib.ExitStack() as stack:
        if args.rate:
            hosts[0].run(namespaces.limit_command(args.rate))
        jobs = []
        for role, host in zip(("trainer", "engine"), hosts, strict=True):
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            torchrun.append(f"--nproc-per-node={math.prod(getattr(args, role).values())}")
            flags = [word for word in sys.argv[1:] if word != args.source]
            flags += [str(source), "--as-job", role, "--folder", str(folder), "--host", hosts[0].address]
            environment = ["env", "GLOO_SOCKET_IFNAME=" + namespaces.INTERFACE, "TORCH_CPP_LOG_LEVEL=ERROR"]
            jobs.append(subprocess.Popen([*host.prefix, *environment, *torchrun, "-m", "--", __spec__.name, *flags]))
            stack.callback(jobs[-1].wait)
            stack.callback(jobs[-1].terminate)
        while (statuses := [job.poll() for job in jobs]) != [0, 0]:
            if any(statuses):
                raise BenchmarkError("A job failed; its error is above.")
            time.sleep(0.2)
    report(folder, sum(tensor.num_bytes for tensor in open_checkpoint(source).tensors.values()))


def report(folder: Path, num_bytes: int) -> None:
    ranks = {
        role: [json.loads(path.read_text()) for path in sorted(folder.glob(f"{role}-*.json"))]
        for role in ("trainer", "engine")
    }
    print(f"The model has {num_bytes / 1e6:,.0f} MB. Memory is the most that a rank took above what it held before.\n")
    print("| Route | Seconds | Range | GB/s | Time over the link's | Trainer's memory | Engine's memory |")
    print("|---" * 7 + "|")
    times = {route: [seconds for seconds, _ in ranks["engine"][0][route]] for route in ROUTES}
    for route, each in times.items():
        seconds = statistics.median(each)
        peaks = [max(peak for rank in ranks[role] for _, peak in rank[route]) for role in ranks]
        print(
            f"| {route} | {seconds:.2f} | {min(each):.2f} to {max(each):.2f} | {num_bytes / seconds / 1e9:.2f} | "
            f"{seconds / statistics.median(times[LINK]):.2f} | {peaks[0] / 1e6:,.0f} MB | {peaks[1] / 1e6:,.0f} MB |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/benchmark weights", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("source", nargs="?")
    parser.add_argument("--trainer", type=layout_of, default="tp=1", help="its layout, such as tp=2,pp=2")
    parser.add_argument("--engine", type=layout_of, default="tp=1", help="its layout")
    parser.add_argument("--rate", help="limit the cable, in tc's units")
    parser.add_argument("--runs", type=int, default=3)
    for hidden in ("--as-job", "--folder", "--host"):
        parser.add_argument(hidden, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_job:
        with torch.no_grad():
            return run_trainer(args) if args.as_job == "trainer" else run_engine(args)
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        measure(args, Path(folder))


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(f"Error: {error}")
