"""Updates in buckets, in one process: from the caller, from a sender in a thread, and by broadcast."""

import contextlib
import ctypes
import itertools
import random
import re
import socket
import threading
import time
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import forked, whole_tensor_sender
from support.results import bits
from support.tiny_hf import FAMILIES
from support.tiny_qwen_vl import save_tiny_qwen_vl
from support.tiny_vlm import chat, picture, save_tiny_vlm
from support.transfer_jobs import fresh, outputs, send_to
from transformers import AutoModelForCausalLM

import megaroll
from megaroll import MegarollError, SamplingParams, rl
from megaroll.engines.core import EngineCore
from megaroll.engines.weights import protocol
from megaroll.engines.weights.manager import WeightManager
from megaroll.models import weights
from megaroll.models.parallel import transfer_plan
from megaroll.models.parallel.job_group import Address, serve_store
from megaroll.models.weights import Part

LAST = "model.layers.1.mlp.down_proj.weight"
LOCAL = "127.0.0.1:0"


def hf_tensors(folder):
    return AutoModelForCausalLM.from_pretrained(folder).state_dict()


@pytest.fixture
def engine(tiny):
    with megaroll.load(tiny(), kv_cache_tokens=256) as engine:
        yield engine


@pytest.fixture(scope="module")
def new(tiny):
    return hf_tensors(tiny(seed=1))


@pytest.fixture(scope="module")
def expected(tiny):
    return {"old": fresh(tiny()), "new": fresh(tiny(seed=1))}


@pytest.fixture
def pool():
    with ThreadPoolExecutor(3) as pool:
        yield pool


def shuffled_update(engine, tensors, in_place):
    """Returns the names of the matrices that the engine still held whole at the end."""
    rng = random.Random(0)
    pairs = [(name, tensor.clone()) for name, tensor in tensors.items()]
    rng.shuffle(pairs)
    with engine.begin_weight_update(in_place=in_place) as update:
        while bucket := [pairs.pop() for _ in range(min(len(pairs), rng.randint(1, 4)))]:
            update.add(bucket)
            for _, tensor in bucket:
                tensor.fill_(float("nan"))
        arrived = update._open[1]._assembler._arrived
        held = [name for name, each in arrived.items() if each.tensor is not None and len(each.shape) > 1]
        update.commit()
    return held


@pytest.mark.parametrize(
    "family",
    [name if name in ("gpt2", "mixtral") else pytest.param(name, marks=pytest.mark.slow) for name in FAMILIES],
)
def test_buckets_in_any_order_and_shards_give_the_bits_of_a_fresh_engine(tiny, family):
    old, new = tiny(family), tiny(family, seed=1)
    expected = fresh(new)
    with megaroll.load(old, kv_cache_tokens=256) as engine:
        before = outputs(engine)
        assert shuffled_update(engine, hf_tensors(new), in_place=True) == [] and outputs(engine) == expected != before
        stored = load_file(old / "model.safetensors")
        assert shuffled_update(engine, stored, in_place=False) == [] and outputs(engine) == before
        send_to(engine, rl.training_model(new))
        assert outputs(engine) == expected


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["idefics3", "qwen3_vl"])
def test_so_do_those_of_a_vision_language_model(tmp_path, kind):
    save = save_tiny_vlm if kind == "idefics3" else save_tiny_qwen_vl
    old, new = tmp_path / "old", tmp_path / "new"
    save(kind, old)
    save(kind, new, 1)

    def described(engine):
        return bits(engine.generate([chat("What?", picture(0))], sampling_params=SamplingParams.greedy(max_tokens=3)))

    with megaroll.load(old, kv_cache_tokens=1024) as engine, megaroll.load(new, kv_cache_tokens=1024) as other:
        before = described(engine)
        send_to(engine, rl.training_model(new))
        assert described(engine) == described(other) != before
        assert shuffled_update(engine, load_file(old / "model.safetensors"), in_place=True) == []
        assert described(engine) == before


def test_the_old_weights_serve_until_the_commit(engine, new, expected):
    update = engine.begin_weight_update()
    update.add(new)
    assert outputs(engine) == expected["old"]
    update.commit(version=9)
    assert outputs(engine) == expected["new"] and engine.weight_version == 9
    with pytest.raises(MegarollError, match="has ended"):
        update.add(new)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda tensors: {name: value for name, value in tensors.items() if name != LAST}, f"{LAST} is missing"),
        (lambda tensors: tensors | {"model.extra": tensors[LAST]}, "model.extra is unknown"),
        (lambda tensors: tensors | {LAST: tensors[LAST].T}, r"\[96, 64\], not \[64, 96\]"),
        (lambda tensors: tensors | {LAST: tensors[LAST].log()}, "NaN"),
        (lambda tensors: [*tensors.items(), (LAST, tensors[LAST])], "twice"),
        (lambda tensors: 3, "int"),
    ],
)
def test_a_failure_leaves_the_old_weights_or_none(engine, new, expected, spoil, cause, in_place):
    state = "refuses requests until an update succeeds" if in_place else "old weights stay in use"
    update = engine.begin_weight_update(in_place=in_place)
    with pytest.raises(MegarollError, match=f"{cause}.*{state}.$"):
        update.add(spoil(new))
        update.commit()
    with pytest.raises(MegarollError, match="begin another"):
        update.commit()
    assert "no whole set of weights" in outputs(engine) if in_place else outputs(engine) == expected["old"]
    engine.update_weights(iter(new.items()))
    assert outputs(engine) == expected["new"] and engine.weight_version == 1


def test_a_tied_head_that_differs_is_refused_though_its_table_is_gone(tiny):
    tensors = hf_tensors(tiny("gpt2"))
    with megaroll.load(tiny("gpt2"), kv_cache_tokens=256) as engine, pytest.raises(MegarollError, match="two differ"):
        engine.update_weights(iter((tensors | {"lm_head.weight": tensors["lm_head.weight"] + 1}).items()))


@pytest.mark.parametrize("other", ["update", "begin", "sleep"])
def test_an_update_in_place_cannot_go_on_after_another_has_touched_the_weights(engine, new, tiny, expected, other):
    first, *rest = new.items()
    update = engine.begin_weight_update(in_place=True)
    update.add([first])
    {
        "update": lambda: engine.update_weights(tiny()),
        "begin": engine.begin_weight_update,
        "sleep": lambda: (engine.sleep(2), engine.wake()),
    }[other]()
    with pytest.raises(MegarollError, match="begin another"):
        update.add(rest)
    update.abort()
    assert outputs(engine) == expected["old"] if other == "update" else "no whole set" in outputs(engine)


def test_a_waiting_call_ends_when_an_update_in_place_is_given_up(engine, new, pool):
    started = threading.Event()

    def slowly(*_):
        started.set()
        time.sleep(0.01)

    params = SamplingParams(max_tokens=200, ignore_eos=True, logits_processor=slowly)
    call = pool.submit(engine.generate, [[1]], sampling_params=params)
    started.wait()
    with engine.begin_weight_update(in_place=True) as update:
        update.add(list(new.items())[:3])
    (result,) = call.result(60)
    assert result.finish_reason == "abort" and set(result.weight_versions) == {0}


def test_a_call_that_is_starting_waits_for_an_update(engine, tiny, expected, pool, monkeypatch):
    """The call has made its requests, and is about to check the weights, when the update overwrites the first."""
    has_requests, is_storing = threading.Event(), threading.Event()
    start_call, store = WeightManager.start_call, weights.store

    def start_late(manager):
        has_requests.set()
        is_storing.wait()
        start_call(manager)

    def store_slowly(*arguments):
        if not is_storing.is_set():
            is_storing.set()
            wait([call], timeout=0.3)
        store(*arguments)

    monkeypatch.setattr(WeightManager, "start_call", start_late)
    monkeypatch.setattr(weights, "store", store_slowly)
    call = pool.submit(outputs, engine)
    has_requests.wait()
    engine.update_weights(tiny(seed=1))
    assert call.result() == expected["new"]


def test_a_generators_tensors_are_dropped_as_they_come(engine, new):
    alive = weakref.WeakSet()

    def tensors():
        for name, tensor in new.items():
            assert len(alive) <= 1
            alive.add(copy := tensor.clone())
            yield name, copy

    engine.update_weights(tensors())


def test_a_sender_updates_several_engines_and_outlives_one(tiny, expected, pool):
    model = rl.training_model(tiny(seed=1))
    with contextlib.ExitStack() as stack:
        sender = stack.enter_context(rl.WeightSender(model, LOCAL, num_engines=2, bucket_bytes=8192))
        plain, narrow, other = (
            stack.enter_context(megaroll.load(folder, kv_cache_tokens=256, **options))
            for folder, options in ((tiny(), {}), (tiny(), {"dtype": "bfloat16"}), (tiny(rms_norm_eps=0.1), {}))
        )
        receivers = [rl.WeightReceiver(each, sender.address, in_place=each is plain) for each in (plain, narrow, other)]
        assert not receivers[0].receive(wait=False)
        narrow.sleep(level=2)
        calls = [pool.submit(receiver.receive) for receiver in receivers[:2]]
        sender.send(version=5)
        narrow.wake()
        assert all(call.result() for call in calls) and plain.weight_version == narrow.weight_version == 5
        assert outputs(plain) == expected["new"] and outputs(narrow) == fresh(tiny(seed=1), dtype="bfloat16")

        model.load_state_dict(rl.training_model(tiny()).state_dict())
        good, bad = (pool.submit(receiver.receive) for receiver in receivers[::2])
        with pytest.raises(MegarollError, match=r"layernorm_epsilon.*took the update: 1"):
            sender.send()
        assert good.result() and "old weights stay" in str(bad.exception())
        assert outputs(plain) == expected["old"] and plain.weight_version == 6

        next(model.parameters()).data[0] = float("inf")
        with pytest.raises(MegarollError, match="infinity"):
            sender.send()
        assert not receivers[0].receive(wait=False)


def test_a_receiver_finds_a_sender_that_was_started_again(engine, tiny, expected, pool):
    address = LOCAL
    for folder, name in ((tiny(seed=1), "new"), (tiny(), "old")):
        with rl.WeightSender(rl.training_model(folder), address) as sender:
            address = sender.address
            call = pool.submit(rl.WeightReceiver(engine, address).receive)
            sender.send()
            assert call.result() and outputs(engine) == expected[name]
    with pytest.raises(MegarollError, match="Nothing answers"):
        rl.WeightReceiver(engine, address).receive()


def test_nobody_waits_for_ever_for_a_peer_that_is_missing_or_foreign(engine, tiny, expected, pool):
    model = rl.training_model(tiny())
    with rl.WeightSender(model, LOCAL, timeout_seconds=1) as sender, socket.create_server(("127.0.0.1", 0)) as mute:
        call = pool.submit(rl.WeightReceiver(engine, f"127.0.0.1:{mute.getsockname()[1]}", timeout_seconds=1).receive)
        with pytest.raises(MegarollError, match="Only 0 of 1 engines"):
            sender.send()
        assert "no answer for 1 s" in str(call.exception())
    store, address = serve_store(Address.parse(LOCAL))
    for offer, cause in ((b"\x80\x04K\x01.", "not one of megaroll's"), (zlib.compress(b'{"format": 2}'), "upgrade")):
        store.set(protocol.OFFER, offer)
        with pytest.raises(MegarollError, match=cause):
            rl.WeightReceiver(engine, str(address)).receive()
    for arguments, cause in (
        ({"address": "nowhere"}, "HOST:PORT"),
        ({"address": LOCAL, "backend": "nccl"}, "on a CPU"),
    ):
        with pytest.raises(MegarollError, match=cause):
            rl.WeightSender(model, **arguments)
    assert outputs(engine) == expected["old"]


@pytest.mark.heavy
@pytest.mark.parametrize("in_place", [False, True])
def test_broadcasts_in_a_group_that_torch_made(engine, tiny, new, expected, in_place):
    """The sender broadcasts the new weights, and then dies within a bucket of the old ones."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    transfers = EngineCore.of(engine).weights.transfers

    def receive(names):
        transfers.receive_bucket("slime", names, ["float32"] * len(names), [new[name].shape for name in names])

    names = list(new)
    with forked.started(whole_tensor_sender.__file__, port, "slime", tiny(seed=1), tiny()):
        transfers.join_group("slime", "127.0.0.1", port, 1, 2)
        transfers.begin(in_place)
        for start in range(0, len(names), 4):
            assert not transfers.is_complete
            receive(names[start : start + 4])
        assert transfers.is_complete
        transfers.commit(4)
        assert outputs(engine) == expected["new"]
        transfers.begin(in_place)
        with pytest.raises(MegarollError, match="Lost the other job"):
            receive(names)
    assert "no whole set" in outputs(engine) if in_place else outputs(engine) == expected["new"]
    with pytest.raises(MegarollError, match="no group"):
        receive(names)


@pytest.mark.heavy
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads Linux's peak of resident memory")
def test_in_place_takes_at_most_a_bucket(tiny, pool):

    def memory_bytes(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    folder = tiny(vocab_size=400_000, tie_word_embeddings=True)  # one tensor of 102 MB
    bucket = 16 << 20
    with (
        megaroll.load(folder, kv_cache_tokens=256) as engine,
        rl.WeightSender(rl.training_model(folder), LOCAL, bucket_bytes=bucket) as sender,
    ):
        peaks = []
        for in_place in (True, True, False):
            ctypes.CDLL(None).malloc_trim(0)  # or memory that earlier tests have freed would be used, and not show
            Path("/proc/self/clear_refs").write_text("5")
            before = memory_bytes("VmRSS")
            call = pool.submit(sender.send)
            rl.WeightReceiver(engine, sender.address, in_place=in_place).receive()
            call.result()
            peaks.append(memory_bytes("VmHWM") - before)
    assert peaks[1] < bucket and peaks[2] > 90e6


def test_a_plan_gives_each_receiver_each_of_its_elements_once_and_in_bounded_rounds():
    rng = random.Random(0)

    def layout(height, width, num_runs):
        """Each rank's part, with some replicas."""
        ways = rng.choice([1, 2, 3, 6])
        if rng.random() < 0.5:
            parts = [Part((range(height),), range(i * width // ways, (i + 1) * width // ways)) for i in range(ways)]
        else:
            size = height // num_runs // ways
            starts = [[run * height // num_runs + i * size for run in range(num_runs)] for i in range(ways)]
            parts = [Part(tuple(range(start, start + size) for start in each), range(width)) for each in starts]
        return parts * rng.randint(1, 2)

    def cut(whole, part):
        return whole[list(itertools.chain(*part.rows))][:, list(part.columns)]

    for _ in range(60):
        num_runs = rng.randint(1, 3)
        height, width = 6 * num_runs * rng.randint(1, 4), 6 * rng.randint(1, 2)
        whole = torch.arange(1, height * width + 1).view(height, width)
        senders, receivers = (layout(height, width, num_runs) for _ in range(2))
        held, wanted = (transfer_plan.holders_of({"w": part} for part in parts) for parts in (senders, receivers))
        limit = rng.randint(width, 200)
        sent = [transfer_plan.plan(held, wanted, {"w": 1}, limit, sender=i) for i in range(len(senders))]
        for rank, part in enumerate(receivers):
            rounds = transfer_plan.plan(held, wanted, {"w": 1}, limit, receiver=rank)
            filled = torch.zeros(part.shape, dtype=whole.dtype)
            for move in (moves := list(itertools.chain(*rounds))):
                filled[move.written] += cut(whole, senders[move.sender])[move.read]
            assert torch.equal(filled, cut(whole, part))
            assert all(sum(move.shape[0] * move.shape[1] for move in each) <= limit for each in rounds)
            for sender, theirs in enumerate(sent):
                assert [m for m in itertools.chain(*theirs) if m.receiver == rank] == [
                    m for m in moves if m.sender == sender
                ]
