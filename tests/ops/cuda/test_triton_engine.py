"""Whole models on the Triton kernels: right tokens, and the same bits by every route."""

import gc
import json
import weakref

import pytest
import torch
from support import new_blocks, tiny_qwen_vl
from support.lora import peft_log_probs, save_peft
from support.mtp import Watch, drafts_of, save_with_mtp
from support.paths import FIXTURES
from support.results import bits, mixed_requests
from support.tiny_hf import reference_greedy
from support.tiny_vlm import Reference, chat, picture, save_tiny_vlm
from support.triton_interpreter import INTERPRETING
from torch.multiprocessing.reductions import StorageWeakRef

import megaroll
from megaroll import SamplingParams, rl
from megaroll.engines import sizing

pytest.importorskip("triton")
from megaroll.models.executors import vendor
from megaroll.models.stages import block_tables, cuda, factory
from megaroll.models.stages.cuda import CudaStage
from megaroll.ops.cuda import runtime, work_lists

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("few_programs", "graphs_on_demand")]
SMALL = {"kv_cache_tokens": 2048}
FEW = 3 if INTERPRETING else 16  # tokens


def sibling(engine, **options):
    return megaroll.TextEngine(engine.text_generation_controller, **SMALL | options)


def lasting(count, **fields):
    return SamplingParams(**{"max_tokens": count, "seed": 1, "ignore_eos": True} | fields)


@pytest.fixture(scope="module")
def engine(device, tiny):
    with megaroll.load(tiny(num_hidden_layers=1), device=device, dtype="bfloat16", block_size=4, **SMALL) as engine:
        yield engine


@pytest.fixture
def captures(monkeypatch):
    made, record = [], runtime.Recorder.record
    monkeypatch.setattr(runtime.Recorder, "record", lambda *args: made.append(1) or record(*args))
    return made


@pytest.mark.parametrize("name", ["llama_tp2pp2_dist", "gpt_tp2_dist", "moe_ep2_dist", "qwen3_dist_021"])
def test_a_fixture_gives_its_expected_tokens(device, name):
    if not FIXTURES.is_dir():
        pytest.skip("the reference checkpoints in ../shared are absent")
    cases = json.loads((FIXTURES / name / "expected.json").read_text())["cases"][: 1 if INTERPRETING else None]
    count = len(cases[0]["greedy_tokens"]) if name.startswith("qwen3") or not INTERPRETING else 2
    with megaroll.load(FIXTURES / name, device=device, dtype="float32", **SMALL) as engine:
        results = engine.generate([c["prompt_tokens"] for c in cases], sampling_params=lasting(count, temperature=0))
    for result, case in zip(results, cases, strict=True):
        assert result.generated_tokens == case["greedy_tokens"][:count], result.error
        assert result.generated_log_probs == pytest.approx(case["logprobs"][:count], abs=1e-4)


@pytest.mark.parametrize("deterministic", [True, False])
def test_matches_transformers(device, tiny, deterministic, recwarn):
    prompt = list(range(5, 16))  # longer than the window
    with megaroll.load(tiny("mistral"), device=device, deterministic=deterministic, **SMALL) as engine:
        (result,) = engine.generate([prompt], sampling_params=lasting(FEW, temperature=0))
        assert isinstance(engine._driver.loop.runner.stage._executor, vendor.VendorExecutor) != deterministic
    assert not [warning for warning in recwarn if any(name in str(warning.message) for name in ("Apex", "Engine"))]
    tokens, log_probs = reference_greedy(tiny("mistral"), prompt, FEW)
    assert result.generated_tokens == tokens and result.generated_log_probs == pytest.approx(log_probs, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("gpt2", "bfloat16"), ("qwen3_moe", "bfloat16"), ("qwen2", "float16"), ("granite", "bfloat16")],
)
def test_graphs_have_the_bits_of_megatrons_own_forward(device, tiny, family, dtype, monkeypatch, captures):
    prompts, params = [[1, 2, 3], [4], [5, 6]], lasting(FEW - 1, prompt_logprobs=True)
    folder = tiny(family, num_hidden_layers=1) if INTERPRETING and family != "gpt2" else tiny(family)
    with megaroll.load(folder, device=device, dtype=dtype, **SMALL) as engine:
        replayed = engine.generate(prompts, sampling_params=params)
        assert len(captures) == 2 and replayed[0].error is None  # 6 tokens padded to 8, and then 3 to 4
        monkeypatch.setattr(factory, "has_fast_path", lambda _: False)
        assert bits(sibling(engine).generate(prompts, sampling_params=params)) == bits(replayed)
        assert len(captures) == 2


def test_graphs_report_the_routes_of_megatrons_own_forward(device, tiny, monkeypatch, captures):
    def routes(engine):
        results = engine.generate([[1, 2], [4]], sampling_params=lasting(3, routed_experts=True))
        return [result.routed_experts for result in results]

    with megaroll.load(tiny("mixtral", num_hidden_layers=1), device=device, dtype="bfloat16", **SMALL) as engine:
        replayed = routes(engine)
        assert len(captures) == 2 and len(replayed[0]) == 4
        monkeypatch.setattr(factory, "has_fast_path", lambda _: False)
        assert routes(sibling(engine)) == replayed


def test_samples_read_their_prompt_once(device, tiny, monkeypatch):
    plans, plan = [], work_lists.plan
    monkeypatch.setattr(work_lists, "plan", lambda *args: plans.append(plan(*args)) or plans[-1])
    folder = tiny(num_hidden_layers=1, num_key_value_heads=1, max_position_embeddings=512)
    prompts = [list(range(work_lists.SHORT_SPLIT + 2))]
    with megaroll.load(folder, device=device, dtype="bfloat16", **SMALL) as engine:
        together = bits(engine.generate(prompts, sampling_params=lasting(2, n=2)))
        assert [0, work_lists.SHORT_SPLIT] in plans[-1].items[plans[-1].items[:, 1] == 2, 2:].tolist()
        assert bits(engine.generate(prompts, sampling_params=lasting(2))) == together[:1]


def test_a_request_has_the_same_bits_in_any_company(engine, monkeypatch):
    prompts, params = mixed_requests(5, max_tokens=3) if INTERPRETING else mixed_requests(61)
    prompts = [prompt[:17] for prompt in prompts] if INTERPRETING else prompts
    together = bits(engine.generate(prompts, sampling_params=params))
    assert all(error is None for *_, error, _ in together)
    assert bits(engine.generate(prompts, sampling_params=params)) == together  # from the prefix cache
    cramped = sibling(
        engine, kv_cache_tokens=40 if INTERPRETING else 120, block_size=5, max_batch_tokens=13, speculation=True
    )
    assert bits(cramped.generate(prompts, sampling_params=params)) == together
    monkeypatch.setattr(cuda, "GRAPH_TOKENS", 0)
    alone = sibling(engine, max_batch_size=1, prefix_caching=False)
    assert bits(alone.generate(prompts, sampling_params=params)) == together


def test_windowed_layers_run_in_blocks_of_their_own(device, tiny):
    folder = tiny("qwen2", use_sliding_window=True, sliding_window=3, max_window_layers=1)
    prompt = list(range(5, 16))
    with megaroll.load(folder, device=device, block_size=2, max_batch_size=2, max_batch_tokens=8, **SMALL) as engine:
        engine.scheduler.windows.pool.num_blocks = 6  # so that each is used several times
        watch = Watch(engine)
        results = engine.generate([prompt], sampling_params=lasting(5, temperature=0, n=2))
    tokens, log_probs = reference_greedy(folder, prompt, 5)
    assert watch.counts["ahead"] and bits(results[:1]) == bits(results[1:])
    assert results[0].generated_tokens == tokens and results[0].generated_log_probs == pytest.approx(
        log_probs, abs=1e-4
    )


def test_an_mtp_layer_keeps_up_on_the_device_and_then_drafts(device, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sizing, "_GPU_DRAFT_ROWS", 3)
    folder = save_with_mtp(tiny(num_hidden_layers=1), tmp_path)
    prompts, params = [[1, 2, 3], [4], [5]], [lasting(count, temperature=0) for count in (9, 3, 3)]
    with megaroll.load(folder, device=device, block_size=4, speculation="mtp", **SMALL) as engine:
        watch = Watch(engine)
        result = engine.generate(prompts, sampling_params=params)[0]
        assert watch.counts["ahead"] and watch.counts["deep"]
        assert result.generated_tokens == reference_greedy(folder, prompts[0], 9)[0]
        _, alone = drafts_of(sibling(engine, speculation="mtp"), prompts[0], 9)
    assert set(watch.drafts) & set(alone)


def test_steps_that_run_ahead_change_nothing(engine, monkeypatch):
    prompts = [[1, 2, 3], [4, 5], [6], [7, 8]]
    stop = engine.generate(prompts[1], sampling_params=lasting(3))[0].generated_tokens[-1]
    params = [lasting(9), lasting(9, stop_token_ids=[stop]), lasting(2, n=2), lasting(5)]
    plain = sibling(engine)
    plain._driver.loop._lookahead = None
    expected = bits(plain.generate(prompts, sampling_params=params))
    assert expected[1][4] == "stop"

    fed, forward = [], CudaStage.forward
    monkeypatch.setattr(CudaStage, "forward", lambda *args: fed.append(len(args[1].feed)) or forward(*args))
    eager = sibling(engine, block_size=2, max_batch_size=3)
    assert bits(eager.generate(prompts, sampling_params=params)) == expected
    assert sum(map(bool, fed)) > len(fed) / 2 and not any(eager.scheduler.pool.holders)

    # Between steps a request can be aborted at once, though its next token is being computed.
    first, second = (eager.scheduler.add_request(prompt_tokens=prompts[0], sampling_params=lasting(5)) for _ in "ab")
    eager.step()
    eager.step()
    assert eager._driver.loop._ahead is not None
    eager.abort(first)
    assert eager.scheduler.completed_request_pool[first].generated_tokens == expected[0][0][:2]
    eager.run_engine()
    assert eager.scheduler.completed_request_pool[second].generated_log_probs == expected[0][1][:5]


def test_graphs_are_captured_at_the_start_and_never_after(engine, monkeypatch, captures):
    prompts, params = [[1, 2, 3], [4]], lasting(2)
    expected = bits(engine.generate(prompts, sampling_params=params))
    captures.clear()
    monkeypatch.setattr(CudaStage, "warm_up", CudaStage.capture_graphs)
    monkeypatch.setattr(CudaStage, "first_positions", 1)
    warm = sibling(engine, max_batch_tokens=3 if INTERPRETING else 600, block_size=2)
    count = len(captures)
    assert count == (3 if INTERPRETING else 14)
    assert bits(warm.generate(prompts, sampling_params=params)) == expected and len(captures) == count


def test_block_tables_that_outgrow_their_first_size_keep_their_contents(engine, monkeypatch):
    prompts, params = [[1, 2, 3], [4]], [lasting(3), lasting(2, n=2)]
    expected = bits(engine.generate(prompts, sampling_params=params))
    monkeypatch.setattr(block_tables, "MAX_FIRST_ENTRIES", 1)
    assert bits(sibling(engine, max_length=8, block_size=2).generate(prompts, sampling_params=params)) == expected


def test_a_failed_step_ends_only_its_own_requests(engine, monkeypatch):
    expected, forward = bits(engine.generate([[1]], sampling_params=lasting(3))), CudaStage.forward
    with monkeypatch.context() as patch:
        patch.setattr(CudaStage, "forward", lambda *args: 1 / 0 if args[1].feed else forward(*args))
        assert "ZeroDivisionError" in engine.generate([[2]], sampling_params=lasting(3))[0].error
    assert bits(engine.generate([[1]], sampling_params=lasting(3))) == expected


def test_graphs_survive_updates_and_sleep(device, tiny, captures):
    def run(engine):
        return bits(engine.generate([[7]], sampling_params=lasting(2)))

    old, new = (tiny("mixtral", num_hidden_layers=1, seed=seed) for seed in (0, 1))
    with megaroll.load(new, device=device, **SMALL) as engine:
        expected = run(engine)
    captures.clear()
    with torch.inference_mode():  # whose tensors the later calls could not write
        engine = megaroll.load(old, device=device, **SMALL)
        before = run(engine)
    with engine:
        engine.update_weights(new)
        assert run(engine) == expected != before

        cache = engine._driver.loop.runner.stage.cache.caches[0]
        former = cache.blocks.fill_(torch.nan)  # held, so that the next cache lies elsewhere
        engine.sleep()
        assert cache.blocks is None
        engine.wake()
        assert run(engine) == expected and former.isnan().all() and len(captures) == 1

        weight = weakref.ref(engine.model.decoder.layers[0].mlp.experts.local_experts[0].linear_fc1.matrix.weight)
        former = engine.model.output_layer.matrix.weight.fill_(torch.nan)
        engine.sleep(2)
        gc.collect()
        assert weight() is None
        engine.wake()
        engine.update_weights(old)
        assert run(engine) == before and len(captures) == 2


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_trainer_shares_its_weights_and_its_bits(device, tiny, family, captures):
    model = rl.training_model(tiny(family, num_hidden_layers=1), device=device, dtype="bfloat16")
    prompts, params = [[1, 2, 3], [4, 5]], lasting(3, temperature=0.7, logprobs_mode="scaled")
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.1), []
    with megaroll.attach(model, **SMALL) as engine:
        for _ in range(2):
            results = engine.generate(prompts, sampling_params=params)
            log_probs = rl.log_probs(model, prompts, [result.generated_tokens for result in results], temperature=0.7)
            seen.append([each.tolist() for each in log_probs])
            assert seen[-1] == [result.generated_log_probs for result in results]
            torch.cat(log_probs).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        ours, theirs = (each.decoder.layers[0].self_attention.linear_qkv for each in (engine.model, model))
        assert ours.matrix.weight.data_ptr() == theirs.weight.data_ptr()
    assert seen[0] != seen[1] and len(captures) == 2

    memory = StorageWeakRef(theirs.weight.untyped_storage())
    del engine, ours
    theirs.weight.data = theirs.weight.data.to("cpu", copy=True)  # as a trainer offloads it
    gc.collect()
    assert memory.expired()


def test_an_adapter_in_training_has_the_engines_bits(device, tiny):
    model = rl.training_model(tiny(num_hidden_layers=1), device=device, dtype="bfloat16")
    optimizer, seen = torch.optim.SGD(rl.add_lora(model, rank=3).parameters(), 0.1), []
    with megaroll.attach(model, max_lora_rank=4, **SMALL) as engine:
        for _ in range(2):
            (result,) = engine.generate([[1, 2, 3]], sampling_params=lasting(2))
            (values,) = rl.log_probs(model, [[1, 2, 3]], [result.generated_tokens])
            seen.append(values.tolist())
            assert seen[-1] == result.generated_log_probs
            values.sum().backward()
            optimizer.step()
    assert seen[0] != seen[1]


def test_graphs_go_when_a_trained_adapter_needs_larger_banks(device, tiny, tmp_path):
    base = tiny(num_hidden_layers=1)
    save_peft(base, tmp_path, target_modules=["o_proj"])
    model = rl.training_model(base, device=device, dtype="bfloat16")
    with megaroll.attach(model, max_lora_rank=4, **SMALL) as engine:
        engine.generate([[1]], sampling_params=lasting(1, lora=megaroll.LoRARequest("loaded", 1, tmp_path)))
        for factor in rl.add_lora(model, rank=5, targets=["linear_proj"]).parameters():
            factor.data.fill_(0.1)
        (result,) = engine.generate([[1]], sampling_params=lasting(1))
    assert rl.log_probs(model, [[1]], [result.generated_tokens])[0].tolist() == result.generated_log_probs


def test_adapters_run_in_a_larger_graph_that_another_rank_has_chosen(device, tiny, tmp_path, monkeypatch):
    base, params = tiny(num_hidden_layers=1), []
    for id in (1, 2):
        save_peft(base, tmp_path / str(id), seed=id, target_modules=["o_proj"])
        params.append(lasting(1, lora=megaroll.LoRARequest(str(id), id, tmp_path / str(id))))
    with megaroll.load(base, device=device, dtype="bfloat16", **SMALL) as engine:
        expected = bits(engine.generate([[1], [2]], sampling_params=params))
        stage = engine._driver.loop.runner.stage
        monkeypatch.setattr(stage, "_spreads_experts", True)
        monkeypatch.setattr(stage, "_agree_on_graph", lambda *_: (4, False))
        engine.generate([[1]], sampling_params=params[0])  # captures that graph with a single row in use
        assert bits(engine.generate([[1], [2]], sampling_params=params)) == expected


@pytest.mark.parametrize(
    ("library", "family"),
    [
        ("torch", "gpt2"),
        ("fused_layer_norm_cuda", "gpt2"),
        *(("transformer_engine", each) for each in ("gpt2", "qwen2")),
    ],
)
def test_vendor_layers_come_from_megatrons_specs(device, tiny, library, family, monkeypatch):
    """`fused_layer_norm_cuda` is Apex's. With neither library, Megatron's local spec names torch's norm."""
    pytest.importorskip(library)
    if library != "transformer_engine":
        from megatron.core.models.backends import LocalSpecProvider
        from megatron.core.transformer.torch_norm import WrappedTorchNorm

        norm = WrappedTorchNorm if library == "torch" else LocalSpecProvider().layer_norm()
        monkeypatch.setattr(vendor, "installed_specs", lambda _: vendor.Specs(norm=norm))
    with megaroll.load(tiny(family), device=device, deterministic=False, **SMALL) as engine:
        (result,) = engine.generate([[1, 2, 3]], sampling_params=lasting(FEW, temperature=0))
        layers = engine._driver.loop.runner.stage._executor
        assert len(layers._vendor_modules) == (13 if library == "transformer_engine" else 5)
    tokens, log_probs = reference_greedy(tiny(family), [1, 2, 3], FEW)
    # Transformer Engine multiplies float32 in TF32.
    assert result.generated_tokens == tokens and result.generated_log_probs == pytest.approx(log_probs, abs=2e-2)


def test_auto_picks_the_gpu_and_sizes_the_cache_from_its_memory(gpu, tiny):
    with megaroll.load(tiny(head_dim=256), kv_cache_memory_fraction=0.05) as engine:
        size, total = engine._driver.loop.runner.stage.cache.caches[0].blocks.nbytes, torch.cuda.mem_get_info(gpu)[1]
        assert engine.model.device == gpu and 0.01 < size / total < 0.05
        held = torch.cuda.memory_reserved()
        engine.sleep()
        assert torch.cuda.memory_reserved() <= held - size


def test_decoding_never_waits_for_the_whole_stream(gpu, tiny):
    with megaroll.load(tiny("mixtral"), dtype="bfloat16", **SMALL) as engine:
        expected = bits(engine.generate([[1, 2]] * 3, sampling_params=lasting(40)))
        torch.cuda.set_sync_debug_mode("error")
        try:
            assert bits(engine.generate([[1, 2]] * 3, sampling_params=lasting(40))) == expected
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_steps_may_come_from_different_streams(gpu, tiny):
    with megaroll.load(tiny(), dtype="bfloat16", **SMALL) as engine:
        (expected,) = engine.generate([[1, 2]], sampling_params=lasting(20))
        chunks, tokens = engine.stream([[1, 2]], sampling_params=lasting(20)), []
        for _ in range(20):
            with torch.cuda.stream(torch.cuda.Stream(gpu)):
                torch.cuda._sleep(10_000_000)  # holds up the step that is launched ahead
                tokens += next(chunks).tokens
        chunks.close()
    assert tokens == expected.generated_tokens


def test_adapters_and_masks_have_the_same_bits_in_graphs_and_in_megatrons_forward(device, tiny, tmp_path, monkeypatch):
    base, layers = tiny("gpt2", n_layer=1), ["c_attn", "c_proj", "c_fc"]
    theirs = save_peft(base, tmp_path / "layers", target_modules=layers)
    save_peft(base, tmp_path / "tables", target_modules=["wte", "lm_head"], new_tokens=["<new>"])
    loras = [megaroll.LoRARequest(name, id, tmp_path / name) for id, name in enumerate(("layers", "tables"), 1)]
    letters = megaroll.Regex("[a-f]+")
    params = [lasting(4, lora=loras[0]), lasting(1, lora=loras[1]), lasting(2, structured_output=letters)]
    prompts = [[5, 6], [320], [7]]
    with megaroll.load(base, device=device, dtype="bfloat16", **SMALL) as engine:
        results = engine.generate(prompts, sampling_params=params)
        monkeypatch.setattr(factory, "has_fast_path", lambda _: False)
        assert bits(sibling(engine).generate(prompts[::-1], sampling_params=params[::-1])) == bits(results[::-1])
    assert [result.error for result in results] == [None] * 3 and set(results[2].generated_text) <= set("abcdef")
    assert results[0].generated_log_probs == pytest.approx(peft_log_probs(theirs, results[0])[1:], abs=0.1)


def test_images_match_transformers_and_the_trainers_bits(device, tmp_path):
    folder, image = save_tiny_vlm("clip", tmp_path), picture(0)
    prompt, tokens, log_probs = Reference(folder).greedy("Why?", [image], 2)
    with megaroll.load(folder, device=device, dtype="float32", max_batch_tokens=20, **SMALL) as engine:
        (result,) = engine.generate(chat("Why?", image), sampling_params=lasting(2, temperature=0))
    assert result.generated_tokens == tokens, result.error
    assert result.generated_log_probs == pytest.approx(log_probs, abs=1e-4)
    (values,) = rl.log_probs(rl.training_model(folder, device=device), [prompt], [tokens], images=[image])
    assert values.tolist() == result.generated_log_probs


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
def test_qwen_vl_matches_transformers_and_the_trainers_bits(device, tmp_path, kind):
    folder, images = tiny_qwen_vl.save_tiny_qwen_vl(kind, tmp_path), [picture(0, 33, 9), picture(1, 8, 16)]
    reference = tiny_qwen_vl.Reference(folder)
    prompt, pixels = reference.inputs(chat("Why?", *images))
    with megaroll.load(folder, device=device, dtype="float32", max_batch_tokens=12, **SMALL) as engine:
        (result,) = engine.generate([prompt], [images], lasting(2))
    expected = reference.log_probs(prompt, result.generated_tokens, pixels).tolist()
    assert result.generated_log_probs == pytest.approx(expected, abs=1e-4), result.error
    (values,) = rl.log_probs(
        rl.training_model(folder, device=device), [prompt], [result.generated_tokens], images=[images]
    )
    assert values.tolist() == result.generated_log_probs


def test_blocks_that_the_source_does_not_know(device, tiny):
    checkpoint, tensors = new_blocks.random_model(tiny())
    model, prompts = new_blocks.build(checkpoint, device), [[7, 8, 9]]
    with new_blocks.engine_of(model) as engine, new_blocks.engine_of(model, deterministic=False) as by_vendor:
        assert type(factory.new_stage(model, factory.StageOptions(1, 16))) is CudaStage
        samples, vendor_samples = (new_blocks.sample(each, 2, prompts) for each in (engine, by_vendor))
    for prompt, tokens, log_probs in samples + vendor_samples:
        expected = new_blocks.plain_log_probs(checkpoint.architecture, tensors, prompt, tokens)
        assert log_probs == pytest.approx(expected.tolist(), abs=1e-4)
    values = new_blocks.training_log_probs(new_blocks.build(checkpoint, device, training=True), samples)
    assert [each.tolist() for each in values] == [log_probs for _, _, log_probs in samples]
