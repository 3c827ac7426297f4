"""The benchmark on a GPU. megaroll stays loaded, and takes turns with one peer at a time."""

import argparse
import itertools
import json
import random
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import models
from benchmarks.errors import BenchmarkError
from benchmarks.peers import gpu_models, gpu_workloads, roofline
from benchmarks.peers.gpu_models import is_rehearsal
from benchmarks.peers.gpu_workloads import REST, TRAIN, WORKLOADS
from benchmarks.peers.measure import run_once
from benchmarks.peers.process import WorkerProcess
from benchmarks.peers.roofline import Limits, Shape
from benchmarks.peers.table import as_table
from benchmarks.workloads import Prompts, Workload

_KV_BYTES = 2


@dataclass(frozen=True)
class Contender:
    package: str
    engine: str  # In `gpu_engines`.
    settings: dict[str, Any] = field(default_factory=dict)
    fixed_batches: bool = False  # It cannot queue what does not fit, so it is timed on one batch that does.
    logit_bytes: int = 0  # For each logit of every prompt token, if it keeps them all when it samples.
    trains: bool = False
    has_experts: bool = True
    variables: dict[str, str] = field(default_factory=dict)


CONTENDERS = {
    "megaroll": Contender("megaroll", "megaroll", trains=True),
    "vllm-invariant": Contender("vllm", "vllm", variables={"VLLM_BATCH_INVARIANT": "1"}),
    "vllm": Contender("vllm", "vllm"),
    "transformers": Contender("transformers", "transformers", fixed_batches=True, trains=True),
    "megaroll-vendor": Contender("megaroll", "megaroll", {"deterministic": False}),
    "megatron-static": Contender("megatron.core", "megatron", fixed_batches=True, logit_bytes=12, has_experts=False),
}


@dataclass(frozen=True)
class Machine:
    device: str
    name: str
    memory_bytes: int
    limits: Limits


@dataclass
class Results:
    """Of one model. As a dictionary, it is an item of the JSON file."""

    model: str
    roofline: dict[str, float]  # Tokens a second, by workload.
    speeds: dict[str, dict[str, list[float]]] = field(default_factory=dict)  # By engine and workload.
    notes: list[str] = field(default_factory=list)


def measure_machine() -> Machine:
    """Triton's interpreter stands in for a GPU in a rehearsal, whose figures mean nothing."""
    if is_rehearsal():
        return Machine("cpu", "A rehearsal on Triton's interpreter", 1 << 30, Limits(1e12, 1e9))
    import torch

    if not torch.cuda.is_available():
        raise BenchmarkError("Torch finds no CUDA GPU here; leave out --device cuda.")

    def best_seconds(work: Any) -> float:
        times = []
        for _ in range(6):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1000)
        return min(times)

    def limits() -> Limits:
        square, data = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda"), torch.rand(1 << 29, device="cuda")
        reading = max(data.nbytes / best_seconds(data.sum), 2 * data.nbytes / best_seconds(data.clone))
        return Limits(2 * len(square) ** 3 / best_seconds(lambda: square @ square), reading)

    found = limits()
    torch.cuda.empty_cache()
    return Machine("cuda", torch.cuda.get_device_name(), torch.cuda.mem_get_info()[0], found)


def fitting(workload: Workload, shape: Shape, memory_bytes: int, logit_bytes: int = 0) -> Workload:
    """The first of the equal batches into which an engine with a plain KV cache must cut `workload`.

    Another engine's weights share the memory.
    """
    spare = 0.8 * memory_bytes - 2 * roofline.WEIGHT_BYTES * (shape.layer_weights + 2 * shape.output_weights)
    sequence_bytes = (workload.prompt_tokens + workload.new_tokens) * _KV_BYTES * shape.kv_values_per_token
    if not workload.greedy:
        sequence_bytes += workload.prompt_tokens * shape.vocab_size * logit_bytes
    count = workload.num_prompts
    while count > 1 and count * workload.samples * sequence_bytes > spare:
        count //= 2
    return replace(workload, num_prompts=count)


def shape_of(folder: Path) -> Shape:
    config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
    if config.get("model_type") != "qwen3_moe":
        return Shape.read(folder)
    names = "num_hidden_layers hidden_size moe_intermediate_size num_attention_heads num_key_value_heads head_dim"
    num_experts = config.get("num_experts") or config["num_local_experts"]
    sizes = [config[name] for name in names.split()]
    return Shape(*sizes, config["vocab_size"], num_experts, config["num_experts_per_tok"])


class Contest:
    """The engines on one model. `save` is called after every figure."""

    def __init__(
        self, folder: Path, machine: Machine, args: argparse.Namespace, results: Results, save: Callable[[], None]
    ) -> None:
        self._folder = folder
        self._shape = shape_of(folder)
        self._machine = machine
        self._args = args
        self._results = results
        self._save = save
        self._warm: set[tuple[str, str]] = set()  # By engine and workload.
        self._rng = random.Random(args.seed)
        self.failed = False
        # Two engines' weights, a trainer's, its gradients, and about twice as much for activations.
        weight_bytes = roofline.WEIGHT_BYTES * (self._shape.layer_weights + 2 * self._shape.output_weights)
        self._has_room_to_train = 6 * weight_bytes < machine.memory_bytes
        if TRAIN in args.workloads and not self._has_room_to_train:
            results.notes.append(f"{TRAIN} is left out: this model's gradients would not fit")

    def run(self) -> None:
        """The first engine that loads is timed again beside each of the others."""
        with ExitStack() as kept:
            names = iter(self._args.engines)
            first = next(filter(None, (self._load(name, kept) for name in names)), None)
            workers = [] if first is None else [first]
            for name in names:
                with ExitStack() as stack:
                    if (peer := self._load(name, stack)) is not None:
                        workers = [each for each in self._alternate([*workers, peer]) if each is first]
            if not self._warm:
                self._alternate(workers)

    def _load(self, name: str, stack: ExitStack) -> WorkerProcess | None:
        contender = CONTENDERS[name]
        if find_spec(contender.package) is None:
            return self._note(f"{name} is not installed")
        if self._shape.num_experts > 1 and not contender.has_experts:
            return self._note(f"{name} is timed only on dense models")
        log = self._args.cache / "logs" / f"{self._folder.name}-{name}.log"
        adapter = "benchmarks.peers.gpu_engines"
        worker = stack.enter_context(WorkerProcess(name, Path(sys.executable), adapter, log, contender.variables))
        settings = contender.settings | {"engine": contender.engine, "device": self._machine.device}
        packages = [contender.package, "torch"]
        try:
            found = worker.ask(
                "load", model=str(self._folder), exports={}, threads=4, settings=settings, packages=packages
            )
            _rest(worker)
        except BenchmarkError as error:
            self.failed = True
            return self._note(str(error))
        self._note(f"{name}: {', '.join(map(' '.join, found['versions'].items()))}")
        return worker

    def _alternate(self, workers: list[WorkerProcess]) -> list[WorkerProcess]:
        """Returns those that have not failed."""
        for run, workload in itertools.product(range(self._args.runs), _chosen(self._args)):
            prompts = workload.draw_prompts(self._rng, self._shape.vocab_size)
            for worker in workers[:: -1 if run % 2 else 1]:
                try:
                    if workload.name != TRAIN or (CONTENDERS[worker.name].trains and self._has_room_to_train):
                        self._time(worker, workload, prompts)
                except BenchmarkError as error:
                    self.failed = True
                    self._note(str(error))
                    workers = [other for other in workers if other is not worker]
        return workers

    def _time(self, worker: WorkerProcess, workload: Workload, prompts: Prompts) -> None:
        name = worker.name
        contender = CONTENDERS[name]
        if contender.fixed_batches and workload.name != TRAIN:
            workload = fitting(workload, self._shape, self._machine.memory_bytes, contender.logit_bytes)
        if (name, workload.name) not in self._warm:
            self._warm.add((name, workload.name))
            if workload.num_prompts < len(prompts):
                self._note(f"{name} ran {workload.num_prompts} prompts of {workload.name}: no more fit at once")
            if not is_rehearsal():  # Every kernel is compiled in a short run first.
                warm_up = replace(workload, new_tokens=min(workload.new_tokens, 8))
                run_once(worker, warm_up, warm_up.draw_prompts(self._rng, self._shape.vocab_size))
                _rest(worker)
        speed = workload.counted_tokens / run_once(worker, workload, prompts[: workload.num_prompts]).seconds
        self._results.speeds.setdefault(name, {}).setdefault(workload.name, []).append(speed)
        print(f"{self._results.model} {workload.name:12} {name:16} {speed:9.0f} tokens/s", file=sys.stderr)
        self._save()
        _rest(worker)

    def _note(self, text: str) -> None:
        self._results.notes.append(text)
        self._save()


def _rest(worker: WorkerProcess) -> None:
    run_once(worker, Workload(REST, 0, 0, 0), [])


def markdown(machine: Machine, everything: Sequence[Results]) -> str:
    flops, bandwidth = machine.limits.flops_per_second / 1e12, machine.limits.bytes_per_second / 1e9
    parts = [f"{machine.name}: {flops:.0f} TFLOP/s in bfloat16, {bandwidth:.0f} GB/s. Tokens a second, median."]
    for results in everything:
        speeds = {name: {work: median(runs) for work, runs in each.items()} for name, each in results.speeds.items()}
        speeds["roofline"], ours = results.roofline, speeds.get("megaroll", {})
        rows = [[results.model, *results.roofline]]
        rows += [
            [name, *(f"{each[w]:.0f}" if w in each else "-" for w in results.roofline)] for name, each in speeds.items()
        ]
        for name, each in speeds.items() if ours else ():
            ratios = [f"{ours[w] / each[w]:.2f}x" if w in each and w in ours else "-" for w in results.roofline]
            rows += [[f"megaroll over {name}", *ratios]] if each is not ours else []
        parts += [as_table(rows), "\n".join(f"- {note}" for note in results.notes)]
    return "\n\n".join(parts) + "\n"


def main(args: argparse.Namespace, machine: Machine | None = None) -> None:
    """Each figure is saved as it comes, so that a run that is cut short loses none."""
    names = args.model.split(",")
    folders = [gpu_models.find(name, args.cache, is_rehearsal()) or models.find(name, args.cache) for name in names]
    if args.prepare:
        return
    measured = machine or measure_machine()
    everything: list[Results] = []
    output = args.output or args.cache / "results" / time.strftime("%Y%m%d-%H%M%S")
    output.mkdir(parents=True, exist_ok=True)

    def save() -> None:
        record = {"format_version": 1, "seed": args.seed, "machine": asdict(measured)}
        record["models"] = [asdict(each) for each in everything]
        write_atomically(output / "results.md", markdown(measured, everything))
        write_atomically(output / "results.json", json.dumps(record, indent=1))

    failed = False
    for name, folder in zip(names, folders, strict=True):
        ceilings = {each.name: _ceiling(each, shape_of(folder), measured.limits) for each in _chosen(args)}
        everything.append(Results(name, ceilings))
        contest = Contest(folder, measured, args, everything[-1], save)
        contest.run()
        failed |= contest.failed
    print(markdown(measured, everything))
    print(f"Wrote results.md and results.json to {output}", file=sys.stderr)
    if failed:
        raise BenchmarkError("An engine failed; see the notes under the tables.")


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def _ceiling(workload: Workload, shape: Shape, limits: Limits) -> float:
    speed = roofline.tokens_per_second(workload, shape, limits, _KV_BYTES)
    if workload.name != TRAIN:
        return speed
    # Every token has logits, and the backward pass is twice the forward pass's arithmetic.
    return 1 / (3 * (1 / speed + 2 * shape.output_weights / limits.flops_per_second))


def _chosen(args: argparse.Namespace) -> list[Workload]:
    chosen = [workload for workload in WORKLOADS if workload.name in args.workloads]
    return list(map(gpu_workloads.shrunk, chosen)) if is_rehearsal() else chosen
