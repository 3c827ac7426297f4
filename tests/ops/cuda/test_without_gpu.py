"""All that can be shown of the CUDA path with no GPU: by interpreting it, compiling it, and running it on no data."""

import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from support import command, triton_interpreter
from support.families import ROWS, cases
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import megaroll
from megaroll import loading
from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.ops import backends, sampler_types
from megaroll.ops.adapters import Bank, Groups
from megaroll.ops.experts import RouterSettings
from megaroll.ops.interface import Activation, AttentionMetadata, CosSin, HeadRows, Norm, Softmax
from megaroll.ops.recurrence import Recurrence, RecurrentShape, RecurrentWeights, StateMetadata
from megaroll.ops.reference import PlainMatrix

pytest.importorskip("triton")
from support.triton_compiler import compiling_for

from megaroll.ops.cuda import (
    adapters,
    attention,
    cache,
    checksums,
    edits,
    experts,
    latent,
    products,
    recurrence,
    rowwise,
    runtime,
    sampling,
    work_lists,
)

pytestmark = pytest.mark.triton
HERE, META = Path(__file__).parent, torch.device("meta")
MOST_SKIPS = 13  # on the interpreter: for want of a GPU, a vendor's library, the reference checkpoints or time


@pytest.fixture(scope="module", autouse=True)
def interpreter(request, tmp_path_factory):
    """Triton interprets or compiles for a whole process. This one starts first, and runs beside the other tests."""
    if not any(item.name == test_the_gpu_tests_pass_on_the_interpreter.__name__ for item in request.session.items):
        yield None
        return
    folder = tmp_path_factory.mktemp("interpreted")
    with interpreting(folder, *sorted(HERE.glob("test_triton_*.py"))) as process:
        yield process, folder


def interpreting(folder, *tests):
    flags = ["-q", "-p", "no:cacheprovider", f"--basetemp={folder}/tmp", f"--junitxml={folder}/report.xml"]
    variables = triton_interpreter.ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    return command.started(sys.executable, "-m", "pytest", *flags, *tests, **variables)


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def launch_products():
    """The shapes of an 8B Llama, in the tiles of a single token and in the largest, and then the rarer forms."""
    swiglu, wide = Activation("silu", True), torch.float32
    for rows in (1, 8192):
        products.multiply(blank(rows, 4096), blank(6144, 4096), dtype=torch.bfloat16)
        products.multiply(blank(rows, 4096), blank(28672, 4096), dtype=torch.bfloat16, activation=swiglu)
        products.multiply(blank(rows, 14336), blank(4096, 14336), dtype=wide, leaves=8)
    products.multiply(blank(64, 4096), blank(6144, 4096), dtype=torch.bfloat16)
    half = torch.float16
    products.linear(blank(3, 576, dtype=half), PlainMatrix(blank(50, 576, dtype=half)), blank(50, dtype=half), 8)
    counts = blank(8, dtype=torch.int32)
    routing = experts.route(blank(4, 8, dtype=wide), RouterSettings(8, 4, "sigmoid", blank(8), 4, 2), counts)
    routed = products.Routed(counts, routing.weights, routing.members, 4, ranks=4)
    stacks = products.Stack([blank(1536, 2048)] * 8), products.Stack([blank(1536)] * 8)
    parts = products.multiply(blank(4, 2048), *stacks, dtype=torch.bfloat16, activation=swiglu, routed=routed)
    shared = experts.Shared(blank(4, 768), blank(4, 768), blank(1, 768))
    held = experts.Held(32, range(8), stacks[1])
    experts.combine(parts, routing.experts, routing.weights, torch.bfloat16, held, shared)


def launch_attention(size, dtype):
    stored, qkv = cache.PagedCache(2, 8, size, 10, 16, dtype, META), blank(1, 8, 6, size, dtype=dtype)
    metadata, norm = AttentionMetadata(*blank(3, 1, dtype=torch.int32)), Norm(blank(size, dtype=dtype), None, 1e-5)
    cos_sin = CosSin(blank(1, 2, size // 2, dtype=torch.float32))
    queries = cache.store(qkv[:, :, :4], qkv[:, :, 4], qkv[:, :, 5], cos_sin, stored, 1, metadata, norm, norm)
    softmax = Softmax(0.1, 100, blank(32, dtype=dtype))
    lists = work_lists.GraphWorkLists([work_lists.Shape(8, 4, size, 100, dtype)], 1, META)
    attention.attend_stored(queries, stored, 1, metadata, softmax, lists.for_graph(1))
    attention.attend_stored(queries, stored, 1, metadata, Softmax(0.1, length=577), {})  # as in a tower


def launch_recurrence():
    """Qwen3.5's shape in a graph, and Nemotron's in a large step."""
    for delta, *sizes in [(True, 16, 32, 128, 128, 4), (False, 8, 128, 128, 80, 4)]:
        shape, heads = RecurrentShape(delta, *sizes), blank(sizes[1])
        bias, skips = (None, None) if delta else (blank(shape.channels), heads)
        weights = RecurrentWeights(blank(shape.channels, 1, 4), bias, heads, heads, skips, blank(shape.values))
        settings, slots = Recurrence(shape, weights, 1e-6, 1.0), recurrence.StateSlots(2, shape, 3, META)
        metadata = StateMetadata(*blank(2 if delta else 3, 8, dtype=torch.int32))
        scanned = recurrence.scan(blank(8, shape.width), settings, slots, 1, metadata)
        recurrence.gated_norm(scanned, blank(8, shape.width), settings)


def launch_latent_attention():
    """At the sizes of DeepSeek V3 under TP 8."""
    stored, up = cache.PagedCache(2, 1, 576, 10, 16, torch.bfloat16, META, 512), PlainMatrix(blank(16 * 256, 512))
    metadata = AttentionMetadata(*blank(3, 1, dtype=torch.int32))
    cos_sin = CosSin(blank(1, 2, 32, dtype=torch.float32), True)
    queries = latent.head_linear(blank(1, 16, 192), up, HeadRows(16, range(128), True, 64))
    latent.store(queries, blank(1, 576), cos_sin, stored, 1, metadata, Norm(blank(512), None, 1e-6))
    attention.attend_stored(queries[:, None], stored, 1, metadata, Softmax(0.1, softcap=50.0), {})


def launch_sampling():
    logits, metadata = blank(1, 128256, dtype=torch.float32), np.zeros(1, sampler_types.SAMPLING_METADATA)
    metadata["temperature"], metadata["target"] = 1, sampler_types.NONE
    changes = sampler_types.LogitsEdits(np.zeros(1, sampler_types.LOGITS_EDIT), [], [])
    changes.entries["feed"] = sampler_types.NONE
    metadata, edited = edits.LogitsEditor(128256, 1, META).edit(logits, metadata, changes, None, False)
    sampling.PendingSamplerOutput(logits, metadata, 128256, 128256, edited, np.zeros((1, 4008), np.uint32))


@pytest.mark.parametrize(("capability", "instruction"), [(80, r"mma\.sync\.aligned\.m16n8k16"), (90, r"wgmma\S+k16")])
@pytest.mark.heavy
def test_every_kernel_compiles_within_shared_memory(capability, instruction):
    with compiling_for(capability) as compiled:
        launch_products()
        launch_attention(128, torch.bfloat16)
        for kernel in compiled.values():
            if kernel.name in ("_multiply", "_attend"):
                # One kind of instruction in every tile, so that no tile adds in another order.
                used = set(re.findall(r"\b(?:wgmma\.mma_async|mma)\.sync\.aligned\.\w+", kernel.asm["ptx"]))
                assert used and all(re.fullmatch(instruction, each) for each in used)
                assert re.search(r"cp\.async\.cg\S+ .*0x10", kernel.asm["ptx"]), "loads should be wide, and run ahead"
        single = blank(64, 576, dtype=torch.float32)
        products.linear(single, PlainMatrix(single))
        rowwise.embed(PlainMatrix(blank(1000, 4096)), blank(3, dtype=torch.int32))
        rowwise.activate(blank(3, 512), Activation("gelu", True, 3.0))
        row, norm = blank(1, 4096), Norm(blank(4096), blank(4096), 1e-5, True)
        rowwise.add_and_normalize(blank(8, 1, 4096, dtype=torch.float32), row[0], row, row, norm, row)
        launch_sampling()
        launch_recurrence()
        launch_latent_attention()
        checksums.ChecksumTable([blank(4096, 4096)]).launch(checksums.PIECE_WORDS)
        (summing,) = (kernel for kernel in compiled.values() if kernel.name == "_checksum")
        assert not re.search(r"ld\.global\S*\.[bu]16", summing.asm["ptx"]), "loads should be wide"
        bank, groups = Bank(np.arange(6144) % 768 // 256, 4096, 2, 48, adapters.TILE, META), Groups(8, 2, META)
        groups.assign(np.zeros(8, np.int32))
        adapters.expand(adapters.shrink(blank(8, 4096), bank, groups, 8), bank, groups, blank(8, 6144))
    sources = "".join(path.read_text() for path in Path(runtime.__file__).parent.glob("*.py"))
    assert {kernel.name for kernel in compiled.values()} == set(re.findall(r"launch\(\s*(_\w+),", sources))


class OneDevice(TorchDispatchMode):
    """As strict as CUDA. Meta tensors themselves refuse whatever would bring a value to the host."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor) and each.ndim]
        if len({tensor.device for tensor in tensors}) > 1:
            assert op is torch.ops.aten.copy_.default and args[0].is_meta, f"{op} mixes devices"
            assert args[2:] == (True,), "a copy to the device should not wait"
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("family", "deterministic"),
    [
        ("qwen3_moe", True),
        ("gpt2", True),
        ("qwen2", False),
        ("qwen3_next", True),
        ("nemotron_h", True),
        *cases(True, heavy=True, costly=True, only=lambda row: "triton" not in row.refused),
    ],
)
def test_a_step_stays_on_the_device_and_waits_once(tiny, family, deterministic, monkeypatch):
    events, autocast, start = [], torch.autocast, runtime.Download.__init__
    monkeypatch.setattr(loading, "choose_device", lambda _: META)
    monkeypatch.setattr(torch, "autocast", lambda _, enabled: autocast("cpu", enabled=enabled))
    monkeypatch.setattr(runtime.Download, "__init__", lambda *args: events.append("launch") or start(*args))
    monkeypatch.setattr(runtime.Download, "wait", lambda it: events.append("wait") or np.ones(it._host.shape, np.int32))
    engine = megaroll.load(tiny(family), dtype="bfloat16", deterministic=deterministic, kv_cache_tokens=4096)
    prompts = [[index] * 200 for index in range(3)]  # too many tokens for a graph, and then few enough
    edited = {"repetition_penalty": 1.1, "frequency_penalty": 0.1, "logit_bias": {3: 1.0}, "min_tokens": 2}
    params = [megaroll.SamplingParams(n=2, max_tokens=4, **fields) for fields in ({}, {"top_p": 0.9}, edited)]
    with engine, compiling_for(90, compile=False), OneDevice():
        results = engine.generate(prompts, sampling_params=params)
    assert [result.error for result in results] == [None] * 6
    assert events == ["launch", "wait", "launch", "launch", "wait", "launch", "wait", "wait"]


@pytest.fixture
def gpus(monkeypatch):
    """Four GPUs as torch would report them, of which the last is too old."""
    answers = {
        "is_available": True,
        "device_count": 4,
        "current_device": 1,
        "memory_reserved": 1,
        "get_device_name": "V100",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 0) if index == 3 else (9, 0))
    monkeypatch.delenv("LOCAL_RANK", raising=False)


def test_the_device_follows_local_rank(gpus, monkeypatch, caplog):
    assert backends.choose_device("auto") == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_RANK", "2")
    assert backends.choose_device("auto") == backends.choose_device("cuda") == torch.device("cuda", 2)
    assert backends.choose_device("cuda:0").index == 0
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert backends.choose_device("auto").type == "cpu" and "V100" in caplog.text
    with pytest.raises(UnsupportedError, match="Ampere"):
        backends.choose_device("cuda")
    monkeypatch.setenv("LOCAL_RANK", "4")
    with pytest.raises(InvalidInputError, match="only 4 are visible"):
        backends.choose_device("auto")


def test_a_missing_device_is_one_clear_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for device, cause in [("cuda", "no CUDA GPU"), ("mps", "no kernels"), ("gpu", "auto, cpu or cuda")]:
        with pytest.raises(megaroll.MegarollError, match=cause):
            backends.choose_device(device)
    monkeypatch.setenv("MEGAROLL_KERNELS", "triton")
    with pytest.raises(InvalidInputError, match="TRITON_INTERPRET=1"):
        backends.choose_device("auto")


def test_one_model_matches_transformers_on_the_interpreter(tmp_path):
    """The first tier's sample of the next test."""
    with interpreting(tmp_path, HERE / "test_triton_engine.py::test_matches_transformers[True]") as process:
        result = command.finish(process)
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr


@pytest.mark.heavy
def test_the_gpu_tests_pass_on_the_interpreter(interpreter):
    process, folder = interpreter
    result = command.finish(process)
    assert result.returncode == 0, result.stdout + result.stderr
    counts = ElementTree.parse(folder / "report.xml").find("testsuite").attrib
    assert int(counts["skipped"]) <= MOST_SKIPS < int(counts["tests"])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, row in ROWS.items() if not row.leads])
def test_the_other_families_pass_on_the_interpreter(tmp_path, name):
    test = f"{HERE}/test_triton_families.py::test_it_matches_transformers_and_its_training_pass[{name}]"
    with interpreting(tmp_path, "-m", "slow", test) as process:
        result = command.finish(process)
    assert result.returncode == 0 and "1 passed" in result.stdout, result.stdout + result.stderr
