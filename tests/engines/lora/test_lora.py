"""Adapters against peft, and against themselves in other batches, bit for bit."""

import dataclasses
import gc
import json
import random
import shutil
import threading
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from support.lora import PROJECTIONS, peft_log_probs, save_megatron, save_peft
from support.results import bits, mixed_requests

import megaroll
from megaroll import Choice, LoRARequest, MegarollError, SamplingParams
from megaroll.models.stages import factory

TABLES = ["embed_tokens", "lm_head"]
NEW = ["<tool>", "<done>"]
KINDS = {
    "all projections": {"r": 16, "lora_alpha": 32},
    "queries and values, in a .bin": {"target_modules": ["q_proj", "v_proj"], "safetensors": False},
    "rsLoRA": {"r": 20, "lora_alpha": 4, "use_rslora": True},
    "patterns": {"rank_pattern": {"k_proj": 1, r"layers\.1\.mlp\.up_proj": 19}, "alpha_pattern": {"v_proj": 30}},
    "one layer, in bfloat16": {"layers_to_transform": [1], "dtype": torch.bfloat16},
    "gate alone": {"target_modules": ["gate_proj"]},
    "embeddings and output layer": {"target_modules": TABLES},
    "added tokens": {"new_tokens": NEW},
    "added tokens, adapted too": {"new_tokens": NEW[:1], "target_modules": [*TABLES, "down_proj"]},
}
PROMPTS = ["Once upon a time there was a little model that wanted", "The"]


def lasting(lora, count=6, **fields):
    return SamplingParams(**{"lora": lora, "max_tokens": count, "seed": 1, "ignore_eos": True} | fields)


def assert_matches_peft(engine, lora, theirs, prompts=PROMPTS, tolerance=1e-4, count=6):
    results = engine.generate(prompts, sampling_params=lasting(lora, count, prompt_logprobs=True))
    for result in results:
        assert result.error is None
        ours = result.prompt_log_probs + result.generated_log_probs
        assert ours == pytest.approx(peft_log_probs(theirs, result), abs=tolerance)
    return results


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    """For each kind, its request and its peft model."""
    found = {}
    for number, (kind, config) in enumerate(KINDS.items(), 1):
        folder = tmp_path_factory.mktemp("adapter")
        found[kind] = LoRARequest(kind, number, folder), save_peft(tiny(), folder, seed=number, **config)
    return found


@pytest.fixture
def loras(made):
    return [lora for lora, _ in made.values()]


def mixed(loras, count=20):
    prompts, params = mixed_requests(count)
    return prompts, [dataclasses.replace(p, lora=[*loras, None][i % (len(loras) + 1)]) for i, p in enumerate(params)]


def edited_copy(lora, folder, edit=None, **config):
    shutil.copytree(lora.path, folder)
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    if edit is not None:
        tensors = load_file(folder / "adapter_model.safetensors")
        save_file(edit(tensors) or tensors, folder / "adapter_model.safetensors")
    return folder


@pytest.mark.parametrize("kind", KINDS)
def test_matches_peft(engine, made, kind):
    results = assert_matches_peft(engine, *made[kind])
    (base,) = engine.generate(PROMPTS[:1], sampling_params=lasting(None, prompt_logprobs=True))
    assert results[0].prompt_log_probs != pytest.approx(base.prompt_log_probs, abs=1e-2)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "c_fc", "wte"], "new_tokens": NEW}),
        ("gpt2", {"target_modules": ["c_attn", "wte", "lm_head"]}),
        ("qwen2", {}),
        ("qwen3_moe", {"target_modules": PROJECTIONS[:4]}),
    ],
)
def test_other_families_match_peft_on_both_paths(tiny, tmp_path, family, config, monkeypatch):
    theirs, lora = save_peft(tiny(family), tmp_path, **config), LoRARequest("a", 1, tmp_path)
    with megaroll.load(tiny(family)) as engine:
        fused = assert_matches_peft(engine, lora, theirs)
        monkeypatch.setattr(factory, "has_fast_path", lambda _: False)
        with megaroll.TextEngine(engine.text_generation_controller) as general:
            assert bits(assert_matches_peft(general, lora, theirs)) == bits(fused)


def test_added_tokens_are_read_drawn_and_written_by_their_adapter_alone(engine, made):
    lora, theirs = made["added tokens, adapted too"]
    (result,) = assert_matches_peft(engine, lora, theirs, ["The<tool> sky"])
    assert 320 in result.prompt_tokens
    params = [lasting(lora, 2, logit_bias={320: 50}), lasting(None), lasting(lora, logit_bias={321: 1})]
    drawn, base, beyond = engine.generate([[5], [320], [5]], sampling_params=params)
    assert drawn.generated_text == "<tool><tool>"
    assert drawn.generated_log_probs == pytest.approx(peft_log_probs(theirs, drawn), abs=1e-4)
    assert "outside the vocabulary" in base.error and "outside the vocabulary" in beyond.error
    choice = Choice(["light", "story"])
    params = [lasting(each, structured_output=choice) for each in (lora, None, made["added tokens"][0])]
    assert {each.generated_text for each in engine.generate([[5]] * 3, sampling_params=params)} <= {"light", "story"}


def test_added_rows_may_come_in_a_file_of_their_own(engine, made, tmp_path):
    lora, theirs = made["added tokens"]
    folder = edited_copy(lora, tmp_path / "a", lambda tensors: {k: v for k, v in tensors.items() if "lora_" in k})
    tables = {"input_embeddings": theirs.get_input_embeddings(), "output_embeddings": theirs.get_output_embeddings()}
    save_file({k: v.weight.detach()[320:].clone() for k, v in tables.items()}, folder / "new_embeddings.safetensors")
    assert_matches_peft(engine, LoRARequest("a", 1, folder), theirs, [[4, 321, 320, 7]])


@pytest.mark.parametrize("kind", ["bridge", "nemo", "nemo with io.json"])
def test_megatron_adapters_match_the_merged_weights(tiny, tmp_path, kind):
    with megaroll.load(tiny()) as engine:
        changes = save_megatron(engine.model.architecture, tmp_path, kind=kind)
        ours = engine.generate(PROMPTS, sampling_params=lasting(LoRARequest("a", 1, tmp_path)))
        state = {name: value for name, value in engine.model.state_dict().items() if value is not None}
        engine.update_weights({name: value + changes.get(name, 0) for name, value in state.items()})
        for result, merged in zip(ours, engine.generate(PROMPTS, sampling_params=lasting(None)), strict=True):
            assert result.generated_tokens == merged.generated_tokens, result.error
            assert result.generated_log_probs == pytest.approx(merged.generated_log_probs, abs=1e-4)


def test_a_request_has_the_same_bits_alone_and_among_others(new_engine, loras, monkeypatch):
    prompts, params = mixed(loras)
    alone, single = [], new_engine(prefix_caching=False, speculation=False)
    for prompt, each in zip(prompts, params, strict=True):
        alone += bits(single.generate([prompt], sampling_params=each))
    assert all(row[4] in ("stop", "length") for row in alone)
    tight = new_engine(max_loras=2, max_cached_loras=3, kv_cache_tokens=128, block_size=4, max_batch_tokens=23)
    engines = [new_engine(max_loras=9), new_engine(max_loras=1), tight]
    monkeypatch.setattr(factory, "has_fast_path", lambda _: False)
    for engine in [*engines, new_engine(max_loras=9)]:
        assert bits(engine.generate(prompts, sampling_params=params)) == alone
    assert tight.scheduler.num_preemptions > 0


def test_the_prefix_cache_goes_by_an_adapters_contents(engine, loras, tmp_path):
    def cached(lora):
        return engine.generate([list(range(40))], sampling_params=lasting(lora, 1))[0].num_cached_tokens

    duplicate = LoRARequest("duplicate", 50, edited_copy(loras[0], tmp_path / "duplicate"))
    assert [cached(lora) for lora in (None, loras[0], loras[1], loras[0], duplicate)] == [0, 0, 0, 32, 32]
    assert engine.remove_lora(1)
    assert cached(LoRARequest("rescaled", 1, edited_copy(loras[0], tmp_path / "rescaled", lora_alpha=1))) == 0


@pytest.mark.parametrize("options", [{}, {"max_loras": 1, "max_batch_size": 2}, {"prefix_caching": False}], ids=str)
def test_scoring_under_adapters(new_engine, made, loras, tmp_path, options):
    engine, duplicate = (
        new_engine(**options),
        LoRARequest("duplicate", 50, edited_copy(loras[0], tmp_path / "duplicate")),
    )
    each = [loras[0], duplicate, None, loras[-1], loras[0], loras[-1]]
    params = [lasting(lora, seed=seed) for seed, lora in enumerate(each)]
    drawn = engine.generate(PROMPTS[:1] * 6, sampling_params=params)
    scored = new_engine(**options).score(PROMPTS[:1] * 6, [result.generated_tokens for result in drawn], lora=each)
    assert [result.generated_log_probs for result in scored] == [result.generated_log_probs for result in drawn]

    lora, theirs = made["added tokens"]
    for result in engine.score(["The", "The sky"], ["<tool> sky", "<done>"], lora=lora):
        ours = result.generated_log_probs
        assert result.generated_tokens[0] >= 320
        assert ours == pytest.approx(peft_log_probs(theirs, result)[-len(ours) :], abs=1e-4)
    bad, fine = engine.score([[1], [1]], [[2], [2]], lora=[LoRARequest("bad", 77, tmp_path / "absent"), None])
    assert "not a folder" in bad.error and fine.error is None
    for cause, given in [("1 adapters for 2 pairs", [lora]), ("must be a LoRARequest", "folder")]:
        with pytest.raises(MegarollError, match=cause):
            engine.score([[1], [1]], [[2], [2]], lora=given)


def test_an_adapter_that_is_read_again_outlives_a_weight_update(tiny, loras):
    """Its copy of the embeddings is that of the old weights, which must not matter only if it has left the cache."""
    found = []
    for cached in (1, 2):
        with megaroll.load(tiny(), max_loras=1, max_cached_loras=cached) as engine:
            engine.add_lora(loras[6])
            engine.add_lora(loras[0])
            engine.update_weights(tiny(seed=1))
            found += bits(engine.generate([[1]], sampling_params=lasting(loras[6])))
    assert found[0] == found[1] and found[0][4] == "length"


def test_adapters_outlive_sleep(engine, loras):
    before = bits(engine.generate(PROMPTS, sampling_params=lasting(loras[0])))
    engine.sleep()
    engine.wake()
    assert bits(engine.generate(PROMPTS, sampling_params=lasting(loras[0]))) == before


def test_a_hundred_adapters_cycle_through_four_slots(new_engine, loras, tmp_path, monkeypatch):
    from megaroll.engines.lora import library

    alive, read = weakref.WeakSet(), library.read_adapter

    def counted(*arguments):
        alive.add(weights := read(*arguments))
        assert len(alive) <= 6 + 4 + 1, "only the cache, the slots and this one may hold weights"
        return weights

    monkeypatch.setattr(library, "read_adapter", counted)
    many = [LoRARequest(str(i), i, edited_copy(loras[5], tmp_path / str(i), lora_alpha=i)) for i in range(1, 101)]
    engine = new_engine(max_loras=4, max_cached_loras=6)
    params = [lasting(lora, 2) for lora in many]
    results = engine.generate([[3, 4, 5]] * 100, sampling_params=params)
    assert len({result.generated_log_probs[0] for result in results}) == 100
    assert engine.list_loras() == set(range(95, 101))
    assert bits(engine.generate([[3, 4, 5]] * 3, sampling_params=params[::40])) == bits(results[::40])
    engine.close()
    gc.collect()
    assert not alive


@pytest.mark.parametrize("policy", ["fcfs", "priority", "lpm"])
def test_requests_wait_for_a_slot_and_none_starves(new_engine, loras, policy):
    """Short requests for the first adapter never stop coming, so its slot would never come free unaided."""
    engine, rng = new_engine(max_loras=1, max_batch_size=4, policy=policy), random.Random(0)
    scheduler = engine.scheduler

    def add(lora):
        return scheduler.add_request(prompt_tokens=[rng.randrange(300)], sampling_params=lasting(lora, 3))

    add(loras[0])
    waiting, passing = add(loras[5]), add(None)
    engine.step()
    assert waiting in scheduler.waiting_request_pool and passing in scheduler.active_request_pool
    for _ in range(20):
        add(loras[0])
        engine.step()
        assert len({each.sampling_params.lora for each in scheduler.active_request_pool.values()} - {None}) <= 1
    assert waiting in scheduler.completed_request_pool
    engine.run_engine()
    assert {each.finish_reason for each in scheduler.completed_request_pool.values()} == {"length"}


def test_add_remove_and_list_while_requests_run(new_engine, loras, tmp_path):
    engine = new_engine(max_loras=1, max_cached_loras=2)
    first, second = (LoRARequest(str(i), i, edited_copy(loras[i], tmp_path / str(i))) for i in (2, 3))
    params = [lasting(first, 30), lasting(second, 30)]
    expected = bits(new_engine().generate(PROMPTS, sampling_params=params))
    chunks = engine.stream(PROMPTS, sampling_params=params)
    next(chunks)
    assert engine.list_loras() == {2, 3}
    assert engine.remove_lora(2) and engine.remove_lora(3) and not engine.remove_lora(3)
    shutil.rmtree(second.path)
    thread = threading.Thread(target=engine.add_lora, args=[LoRARequest("another", 2, loras[0].path)])
    thread.start()
    results = [chunk.result for chunk in chunks if chunk.result]
    thread.join()
    assert bits(results) == expected and engine.list_loras() == {2}


def test_files_that_change_under_an_id_fail_their_requests_alone(new_engine, loras, tmp_path):
    engine = new_engine(max_loras=1, max_cached_loras=1)
    engine.add_lora(lora := LoRARequest("moving", 40, edited_copy(loras[0], tmp_path / "a")))
    engine.add_lora(loras[1])
    shutil.rmtree(lora.path)
    edited_copy(loras[2], tmp_path / "a")
    *failed, fine = engine.generate(PROMPTS, sampling_params=[lasting(lora, n=2), lasting(loras[1])])
    assert all("have changed" in each.error for each in failed) and fine.finish_reason == "length"
    shutil.rmtree(lora.path)
    (deleted,) = engine.generate(PROMPTS[0], sampling_params=lasting(lora))
    assert f"Adapter 'moving': its folder {lora.path} has been deleted" in deleted.error
    assert not any("remove_lora" in each.error for each in (deleted, *failed))  # a server's client has no such call


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


def changed(part, change):
    return lambda tensors: {name: change(x).contiguous() if part in name else x for name, x in tensors.items()}


def without(part):
    return lambda tensors: {name: tensor for name, tensor in tensors.items() if part not in name}


REFUSALS = [
    ("rank 20, but max_lora_rank is 16", 2, None, {}),
    ("adds 2 tokens, but max_lora_extra_vocab is 1", 7, None, {}),
    ("DoRA", 0, None, {"use_dora": True}),
    ("peft_type IA3", 0, None, {"peft_type": "IA3"}),
    ("pissa", 0, None, {"init_lora_weights": "pissa_niter_4"}),
    ("say rank 3", 0, None, {"r": 3}),
    ("lora_alpha must be a number", 0, None, {"lora_alpha": "many"}),
    ("Unknown LoRA target model.layers.0.self_attn.z_proj", 0, renamed("o_proj", "z_proj"), {}),
    ("no layer for its model.layers.7.*another base model", 0, renamed("layers.1", "layers.7"), {}),
    ("has 1 layers.*another base model", 0, without("layers.1"), {}),
    (r"k_proj is \[16, 64\].*another base model", 0, changed("k_proj.lora_B", lambda x: x[:16]), {}),
    ("only one of its two factors", 0, without("up_proj.lora_B"), {}),
    ("NaN", 0, changed("down_proj.lora_A", lambda x: x / 0), {}),
    ("holds no LoRA factors", 6, without("lora_"), {}),
    ("norm.weight is no LoRA factor", 0, lambda t: t | {"base_model.model.model.norm.weight": torch.ones(64)}, {}),
    ("word_embeddings differs", 6, changed("embed_tokens.base_layer", lambda x: x * 1.001), {}),
    ("has 300 tokens, and the model 320.*padding", 7, changed("embed_tokens", lambda x: x[:300]), {}),
    ("lm_head has 300 tokens.*padding", 6, changed("lm_head.lora_B", lambda x: x[:300]), {}),
]


def test_bad_adapters_are_refused_by_name_and_evict_nothing(new_engine, tiny, loras, tmp_path):
    engine = new_engine(max_loras=1, max_cached_loras=1, max_lora_rank=16, max_lora_extra_vocab=1)
    expected = bits(engine.generate(PROMPTS[:1], sampling_params=lasting(loras[0])))
    bad = {
        cause: LoRARequest("bad", 77, edited_copy(loras[source], tmp_path / str(number), edit, **config))
        for number, (cause, source, edit, config) in enumerate(REFUSALS)
    }
    save_megatron(engine.model.architecture, tmp_path / "dora", name="DoRA")
    (edited_copy(loras[0], tmp_path / "cut") / "adapter_model.safetensors").write_bytes(b"\x40" + bytes(9))
    folders = {"DoRA is not": "dora", "not a folder": "absent", "incomplete": "cut", "no adapter_config": tiny()}
    bad |= {cause: LoRARequest("bad", 77, tmp_path / folder) for cause, folder in folders.items()}
    bad["id 1 belongs to 'all projections'"] = LoRARequest("bad", 1, loras[1].path)
    for cause, lora in bad.items():
        with pytest.raises(MegarollError, match=f"Adapter 'bad'.*{cause}"):
            engine.add_lora(lora)
    params = [lasting(lora) for lora in (*bad.values(), loras[0])]
    *failed, fine = engine.generate(PROMPTS[:1] * len(params), sampling_params=params)
    assert all(each.error.startswith("Adapter 'bad'") for each in failed)
    assert bits([fine]) == expected and engine.list_loras() == {1}


@pytest.mark.parametrize(
    ("cause", "make"),
    [
        ("at least 1", lambda: LoRARequest("a", 0, "x")),
        ("must be an integer", lambda: LoRARequest("a", "1", "x")),
        ("must name a folder", lambda: LoRARequest("a", 1, None)),
        ("must be a LoRARequest", lambda: SamplingParams(lora="folder")),
        ("max_cached_loras", lambda: megaroll.load("anything", max_loras=4, max_cached_loras=2)),
    ],
)
def test_bad_arguments(cause, make):
    with pytest.raises(MegarollError, match=cause):
        make()


@pytest.mark.slow
def test_smollm2_matches_peft_and_keeps_its_bits_among_eight_others(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    prompts = ["The capital of France is", "def fibonacci(n):\n", "Once upon a time, in a town by the sea, " * 10]
    kinds = [
        {"r": 16, "lora_alpha": 32},
        {"r": 8, "use_rslora": True, "rank_pattern": {"v_proj": 24}, "alpha_pattern": {"down_proj": 4}},
        {"r": 8, "target_modules": [*PROJECTIONS, *TABLES], "new_tokens": NEW},
    ]
    try:
        engine = megaroll.load(name, device="cpu", max_loras=9)
    except MegarollError:
        pytest.skip(f"{name} cannot be downloaded here")
    with engine:
        loras, alone, worst = [], [], 0
        for number, config in enumerate(kinds, 1):
            loras.append(LoRARequest(str(number), number, tmp_path / str(number)))
            theirs = save_peft(name, loras[-1].path, seed=number, size=0.02, **config)
            alone.append(assert_matches_peft(engine, loras[-1], theirs, prompts, tolerance=5e-4, count=16))
            for result in alone[-1]:
                pairs = zip(
                    result.prompt_log_probs + result.generated_log_probs, peft_log_probs(theirs, result), strict=True
                )
                worst = max(worst, *(abs(a - b) for a, b in pairs))
        print(f"largest difference from peft: {worst:.1e}")
        loras += [LoRARequest(str(i), i, edited_copy(loras[0], tmp_path / str(i), lora_alpha=i)) for i in range(4, 10)]
        together = engine.generate(
            prompts[:1] * 9, sampling_params=[lasting(x, 16, prompt_logprobs=True) for x in loras]
        )
        assert bits(together[:3]) == bits(results[0] for results in alone)
