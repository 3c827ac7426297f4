"""A KV cache that takes all its memory at once, as a GPU's does, beside a trainer whose needs grow.

The CPU's kernels do the work, and a ledger stands in for the GPU's memory.
"""

import pytest
from support.results import bits

import megaroll
from megaroll import MegarollError, SamplingParams, rl
from megaroll.engines import sizing

PROMPTS = [[1, 2, 3] * 5, [4] * 20, [5]]
PARAMS = SamplingParams(max_tokens=30, seed=0, ignore_eos=True)


class Ledger:
    """In tokens of KV cache."""

    total = 1000
    trainer = 0
    engine = None

    @property
    def cache(self):
        if self.engine is None or not self.engine._driver.loop.runner.stage.cache.is_allocated:
            return 0
        return self.engine._driver.loop.runner.stage._options.num_blocks * 16

    @property
    def free(self):
        return self.total - self.trainer - self.cache


@pytest.fixture
def ledger(monkeypatch):
    ledger = Ledger()
    monkeypatch.setattr(sizing, "commits_cache", lambda _: True)
    monkeypatch.setattr(sizing, "_spare_memory", lambda _, model: ledger.free * model.cache_bytes_per_token)
    return ledger


def test_waking_fits_the_cache_into_what_the_optimizer_left(ledger, new_engine):
    engine = ledger.engine = new_engine(kv_cache_memory_fraction=0.9)
    expected = bits(engine.generate(PROMPTS, sampling_params=PARAMS))
    assert ledger.cache == 896
    for taken, cache in [(50, 896), (900, 80), (0, 896)]:
        engine.sleep()
        ledger.trainer = taken
        engine.wake()
        assert ledger.cache == cache == engine.scheduler.pool.num_blocks * 16
        assert bits(engine.generate(PROMPTS, sampling_params=PARAMS)) == expected


def test_only_what_no_longer_fits_fails(ledger, new_engine):
    engine = ledger.engine = new_engine(kv_cache_memory_fraction=0.9)
    (expected,) = bits(engine.generate([[5]], sampling_params=PARAMS))
    engine.sleep()
    ledger.trainer = 995
    with pytest.raises(MegarollError, match="No memory is left"):
        engine.wake()
    ledger.trainer = 960
    engine.wake()
    long, growing, short = engine.generate([[1] * 40, [4] * 20, [5]], sampling_params=PARAMS)
    assert "40 tokens" in long.error and "33 tokens" in growing.error and "only 32" in growing.error
    assert bits([short]) == [expected]


def test_an_attached_engine_holds_the_cache_only_while_it_has_work(ledger, tiny):
    with megaroll.attach(rl.training_model(tiny())) as engine:
        ledger.engine = engine
        assert ledger.cache == 0
        expected = bits(engine.generate(PROMPTS, sampling_params=PARAMS))
        assert ledger.cache == 0
        ledger.trainer = 800
        for _ in engine.stream([[7]], sampling_params=SamplingParams(max_tokens=2, ignore_eos=True)):
            assert bits(engine.generate(PROMPTS, sampling_params=PARAMS)) == expected
            assert 0 < ledger.cache <= 200
        assert ledger.cache == 0

        request_id = engine.scheduler.add_request(prompt_tokens=PROMPTS[0], sampling_params=PARAMS)
        engine.step()
        assert ledger.cache
        engine.sleep()
        engine.wake()
        engine.run_engine()
        assert bits([engine.scheduler.completed_request_pool[request_id]]) == expected[:1] and ledger.cache == 0


def test_a_cache_of_a_given_size_stays_between_calls(ledger, tiny):
    with megaroll.attach(rl.training_model(tiny()), kv_cache_tokens=256) as engine:
        cached = [engine.generate([[4] * 20], sampling_params=PARAMS)[0].num_cached_tokens for _ in range(2)]
        assert cached == [0, 16]
