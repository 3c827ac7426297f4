"""An attached engine on a GPU: how it notices new weights, and how it shares the memory with its trainer."""

import pytest
import torch
from support.results import bits

import megaroll
from megaroll import SamplingParams, rl
from megaroll.engines import sizing
from megaroll.ops.checksums import Watch, checksums

pytest.importorskip("triton")
from megaroll.ops.cuda import checksums as on_gpu
from megaroll.ops.cuda import runtime

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("few_programs", "graphs_on_demand")]


def lasting(count):
    return SamplingParams(max_tokens=count, seed=1, ignore_eos=True)


@pytest.fixture
def trainer(device, tiny):
    return rl.training_model(tiny(num_hidden_layers=1), device=device, dtype="bfloat16")


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(on_gpu, "PIECE_WORDS", 8192)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_checksums_tell_apart_what_a_plain_sum_would_not(device, dtype, small_pieces):
    x = torch.randn(3, 4096, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    nudged = x.clone()
    nudged[-1, -1] = nudged[-1, -1].nextafter(nudged.new_tensor(9))
    variants = [x, -x, x.flip(0), x.flip(1), x.roll(4096), nudged, torch.zeros_like(x)]
    unaligned = torch.cat([x.new_ones(1), x.flatten(), x.new_ones(1)])[1:-1]
    *sums, moved = checksums([*variants, unaligned])
    assert len(set(sums)) == len(variants) and moved == sums[0]


def test_what_the_cheap_check_sees(device, small_pieces):
    weight = torch.nn.Parameter(torch.ones(2, 8192, dtype=torch.bfloat16, device=device), requires_grad=False)
    writes = [
        lambda: weight.data[1, 3].add_(1),  # in the sample of the second piece
        lambda: weight[0, 5000].add_(1),  # outside the sample, but counted
        lambda: setattr(weight, "data", weight.data.clone()),
        lambda: weight.untyped_storage().resize_(0),
    ]
    for write in writes:
        watch = Watch([weight])
        assert watch.looks_unchanged()
        write()
        assert not watch.looks_unchanged()


def test_a_call_reads_the_weights_once_and_still_follows_an_optimizer(trainer, monkeypatch):
    reads, launch = [], on_gpu.ChecksumTable.launch
    monkeypatch.setattr(on_gpu.ChecksumTable, "launch", lambda *args: reads.append(args[1]) or launch(*args))
    whole, sample = on_gpu.PIECE_WORDS, on_gpu.SAMPLE_WORDS
    weight = trainer.output_layer.weight
    with megaroll.attach(trainer, kv_cache_tokens=64) as engine:
        reads.clear()
        for index, chunk in enumerate(engine.stream([[1]], sampling_params=lasting(3))):
            if index == 1:
                weight.data.mul_(2)  # as Megatron's optimizers write: no version counter moves
            result = chunk.result
        assert result.weight_versions == [0, 0, 1] and reads == [whole, sample, sample, sample, whole]

        reads.clear()
        weight.data[-1, -1] += 1  # only a whole reading finds it
        request_id = engine.scheduler.add_request(prompt_tokens=[1], sampling_params=lasting(2))
        engine.step()
        engine.step()
        assert engine.scheduler.completed_request_pool[request_id].weight_versions == [2, 2]
        assert reads == [whole, sample]


def test_an_optimizer_that_changes_one_weight_is_seen_at_the_next_step(trainer):
    """As in Megatron, it steps a float32 copy, which is then written back where no version counter sees it."""
    weight = trainer.output_layer.weight
    main = weight.detach().float()
    main.grad = torch.zeros_like(main)
    main.grad[-1, -1] = 1  # outside the sample
    optimizer = torch.optim.SGD([main], 1.0)
    with megaroll.attach(trainer, kv_cache_tokens=64) as engine:
        chunks = engine.stream([[1]], sampling_params=lasting(2))
        next(chunks)
        optimizer.step()
        weight.data.copy_(main)
        assert [chunk.result.weight_versions for chunk in chunks] == [[0, 1]]


def test_the_cache_is_borrowed_for_a_call_and_graphs_outlive_its_resizing(trainer, monkeypatch):
    captures, record, spare_tokens = [], runtime.Recorder.record, 640
    monkeypatch.setattr(runtime.Recorder, "record", lambda *args: captures.append(1) or record(*args))
    monkeypatch.setattr(sizing, "_spare_memory", lambda _, model: spare_tokens * model.cache_bytes_per_token)
    with megaroll.attach(trainer) as engine:
        stage = engine._driver.loop.runner.stage
        assert stage.cache.caches[0].blocks is None
        expected = bits(engine.generate([[1, 2, 3]], sampling_params=lasting(1)))
        spare_tokens = 40
        assert bits(engine.generate([[1, 2, 3]], sampling_params=lasting(1))) == expected
        assert engine.scheduler.pool.num_blocks == 2 and stage.cache.caches[0].blocks is None and len(captures) == 1
