"""A trainer and an engine as separate jobs: `transfer_jobs.py ROLE FOLDER HOST` plays FOLDER/cases.json.

The folder only tells the engine the sender's port, and takes each rank's outcomes. No weight goes through it.
"""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch.distributed as dist
from megatron.core import parallel_state
from support import stock_megatron as stock
from support.results import bits

import megaroll
from megaroll import MegarollError, SamplingParams, rl
from megaroll.models.parallel.job_group import JobGroup
from megaroll.models.parallel.ranks import join_world

PROMPTS = [list(range(1, 41)), [7, 8, 9]]
PARAMS = SamplingParams(seed=0, max_tokens=6, ignore_eos=True, top_logprobs=3)
RANK = int(os.environ.get("RANK", 0))


def outputs(engine):
    try:
        return bits(engine.generate(PROMPTS, sampling_params=PARAMS))
    except MegarollError as error:
        return str(error)


def fresh(folder, **options):
    with megaroll.load(folder, kv_cache_tokens=256, **options) as engine:
        return outputs(engine)


def send_to(engine, model, in_place=True):
    """From a sender in this process, in small buckets."""
    with rl.WeightSender(model, "127.0.0.1:0", bucket_bytes=1 << 16) as sender, ThreadPoolExecutor(1) as pool:
        sending = pool.submit(sender.send)
        rl.WeightReceiver(engine, sender.address, in_place=in_place).receive()
        sending.result()


def negate(model):
    for parameter in model.parameters():
        parameter.data.neg_()
    return model


def write_cases(folder, cases):
    (folder / "cases.json").write_text(json.dumps(cases, default=str))


def outcomes(folder, role):
    """For each rank, a list with an entry for each case."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{role}-*.json"))]


@contextlib.contextmanager
def _trainer(case):
    if "args" not in case:
        yield rl.training_model(case["new"], **case["trainer"])
        return
    with stock.on_cpu(**case["trainer"]):
        chunks = []
        for stage in range(count) if (count := case["trainer"].get("virtual_pipeline_model_parallel_size")) else [None]:
            place = {"ignore_virtual": False, "vp_stage": stage}
            first, last = (
                parallel_state.is_pipeline_first_stage(**place),
                parallel_state.is_pipeline_last_stage(**place),
            )
            chunks.append(
                stock.build(case["args"] | case["trainer"], pre_process=first, post_process=last, vp_stage=stage)
            )
        stock.load_dist(chunks, case["new"])
        yield chunks


def _sent_bytes():
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if "wire:" in line)
    return int(line.split()[9])


@contextlib.contextmanager
def _mishap(case):
    """On the last rank: a signal at one of its messages, or a shell command once some bytes have crossed the cable."""
    if int(os.environ.get("WORLD_SIZE", 1)) - 1 != RANK or not {"signal", "command"} & case.keys():
        yield
    elif "signal" in case:
        send, count = JobGroup.send, itertools.count()

        def signalling(*arguments):
            if next(count) == case["at_message"]:
                os.kill(os.getpid(), signal.Signals[case["signal"]])
            return send(*arguments)

        with mock.patch.object(JobGroup, "send", signalling):
            yield
    else:
        subprocess.run(case["before"], shell=True, check=True)

        def strike(at=_sent_bytes() + case["at_byte"]):  # noqa: B008
            while _sent_bytes() < at:
                time.sleep(0.005)
            subprocess.run(case["command"], shell=True, check=True)

        threading.Thread(target=strike, daemon=True).start()
        yield
        subprocess.run(case["after"], shell=True, check=True)


def _attempt(call):
    start = time.monotonic()
    try:
        call()
    except MegarollError as error:
        return {"error": str(error), "seconds": time.monotonic() - start}
    return {"error": None}


def _train(case, address_file, host):
    options = {"bucket_bytes": case.get("bucket_bytes", 16384), "timeout_seconds": case.get("timeout_seconds", 240)}
    with _trainer(case) as model, rl.WeightSender(model, f"{host}:0", **options) as sender:
        _wait_for(address_file.with_suffix(".wanted"))
        if RANK == 0:
            address_file.with_suffix(".partial").write_text(sender.address)
            address_file.with_suffix(".partial").rename(address_file)
        sender.send(version=3)
        with _mishap(case):
            if "args" not in case:
                negate(model)
            return _attempt(sender.send)


def _serve(case, address_file):
    with megaroll.load(case["old"], kv_cache_tokens=256, **case["engine"]) as engine:
        outcome = {"before": outputs(engine)}
        address_file.with_suffix(".wanted").touch()
        _wait_for(address_file)
        options = {"in_place": case["in_place"], "timeout_seconds": case.get("timeout_seconds", 240)}
        receiver = rl.WeightReceiver(engine, address_file.read_text(), **options)
        receiver.receive()
        outcome["first"] = outputs(engine)
        outcome |= _attempt(receiver.receive) | {"second": outputs(engine), "version": engine.weight_version}
        if outcome["error"]:
            engine.update_weights(case["old"])
            outcome["mended"] = outputs(engine)
        return outcome


def _wait_for(path):
    while not path.exists():
        time.sleep(0.02)


def main(role, folder, host):
    """Each case has two updates: to the `new` weights, and then to their negatives, which a mishap may interrupt."""
    join_world()
    results = []
    for number, case in enumerate(json.loads(Path(folder, "cases.json").read_text())):
        address_file = Path(folder, f"address {number}")
        results.append(_train(case, address_file, host) if role == "trainer" else _serve(case, address_file))
        Path(folder, f"{role}-{RANK}.json").write_text(json.dumps(results))
    if dist.is_initialized():
        dist.barrier()


if __name__ == "__main__":
    main(*sys.argv[1:])
