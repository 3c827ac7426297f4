"""One budget for all pools, and engines whose windowed layers give back their blocks."""

import pytest
from support.mtp import Watch
from support.results import bits, mixed_requests
from support.running_ahead import AheadStage

import megaroll
from megaroll import SamplingParams
from megaroll.engines import sizing
from megaroll.engines.step import runner
from megaroll.models.stages import factory

ALTERNATING = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
MODELS = {"all windowed": ("mistral", {}), "alternating": ("qwen2", ALTERNATING)}


@pytest.fixture(scope="module", params=MODELS)
def model(tiny, request):
    family, config = MODELS[request.param]
    with megaroll.load(tiny(family, **config)) as engine:
        yield engine.model, engine.text_generation_controller.tokenizer


def give_memory(monkeypatch, num_bytes):
    monkeypatch.setattr(sizing, "_spare_memory", lambda *_: num_bytes)
    monkeypatch.setattr(sizing, "commits_cache", lambda _: True)


def cache_bytes(engine):
    return sum(cache.pages.nbytes for cache in engine._driver.loop.runner.stage.cache.caches)


@pytest.mark.parametrize("stage", ["native", "ahead", "general"])
def test_giving_back_blocks_changes_no_bit(new_engine, model, monkeypatch, stage):
    prompts, params = mixed_requests(5 if stage == "general" else 11, max_tokens=20)
    choices = [prompts[0]] * 3, [[1] * 20, [1, 1, 2, 3], [4, 5]]

    def results(engine):
        return bits(engine.generate(prompts, sampling_params=params) + engine.score(*choices))

    with monkeypatch.context() as patch:
        costs = sizing._Costs(model[0].cache_bytes_per_token, 0, 0, 0)
        patch.setattr(sizing, "_costs", lambda *_: costs)
        keeps_all = new_engine()
    assert keeps_all.scheduler.windows is None
    expected = results(keeps_all)
    if stage == "ahead":
        monkeypatch.setattr(runner, "new_stage", AheadStage)
    monkeypatch.setattr(factory, "has_fast_path", lambda _: stage != "general")
    give_memory(monkeypatch, 2 * 160 * costs.token)
    for options in ({"block_size": 16}, {"block_size": 3, "max_batch_tokens": 20, "max_batch_size": 4}):
        engine = new_engine(speculation=stage != "ahead", **options)
        watch = Watch(engine)
        assert results(engine) == expected and bool(watch.counts["ahead"]) == (stage == "ahead")


def test_the_same_memory_holds_a_longer_sequence(new_engine, model, monkeypatch):
    budget = 160 * 2 * sizing.bytes_per_token(model[0].states[:1], model[0].kernels, model[0].activation_dtype)
    give_memory(monkeypatch, budget)
    engine = new_engine(kv_cache_memory_fraction=1.0, max_batch_size=1, max_batch_tokens=16)
    assert cache_bytes(engine) <= budget and engine.max_length == 256
    (result,) = engine.generate([[5] * 200], sampling_params=SamplingParams(max_tokens=56, ignore_eos=True, seed=0))
    assert len(result.generated_tokens) == 56
    engine.sleep()
    give_memory(monkeypatch, budget // 2)
    engine.wake()
    assert cache_bytes(engine) < budget * 0.6
    (shorter,) = engine.generate([[5] * 80], sampling_params=SamplingParams(max_tokens=9, ignore_eos=True))
    assert len(shorter.generated_tokens) == 9


def test_recurrent_state_shares_the_budget_and_serves_every_kind_of_request(tiny, monkeypatch):
    def results(engine):
        first = engine.generate([list(range(5, 40))], sampling_params=SamplingParams(n=3, seed=0, max_tokens=20))
        again = first[1].prompt_tokens + first[1].generated_tokens + [7]
        turn = engine.generate([again], sampling_params=SamplingParams.greedy(max_tokens=12, logit_bias={7: 9.0}))
        return first + turn + engine.score([again] * 3, [[1, 2, 3], [1, 2, 4, 5], [6, 7]])

    with megaroll.load(tiny("qwen3_5_text"), prefix_caching=False, speculation=False, max_batch_size=1) as plain:
        expected = bits(results(plain))
        budget = 24 * plain.model.state_bytes_per_slot
        give_memory(monkeypatch, 2 * budget)
        monkeypatch.setattr(runner, "new_stage", AheadStage)
        with megaroll.TextEngine(plain.text_generation_controller, block_size=4) as engine:
            watch = Watch(engine)
            assert engine.scheduler.limits.num_state_slots == 12
            assert cache_bytes(engine) == pytest.approx(budget / 2, rel=0.05)  # in whole pages
            found = results(engine)
            assert bits(found) == expected and found[3].num_cached_tokens >= 48 and watch.counts["accepted"]
            engine.sleep()
            give_memory(monkeypatch, budget * 9 // 10)
            engine.wake()
            assert engine.scheduler.limits.num_state_slots == 5 and bits(results(engine)) == expected
