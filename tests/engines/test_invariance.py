"""A token's log-probability depends on the weights and its prefix, and on nothing else."""

import dataclasses

import pytest
from support.results import bits, mixed_requests

import megaroll
from megaroll import SamplingParams
from megaroll.models.stages import factory

PROMPTS, PARAMS = mixed_requests(61)
PLAIN = {"prefix_caching": False, "speculation": False}


@pytest.fixture(scope="module")
def alone(model):
    engine = megaroll.TextEngine(megaroll.TextGenerationController(*model), **PLAIN)
    results = [r for prompt, p in zip(PROMPTS, PARAMS, strict=True) for r in engine.generate(prompt, sampling_params=p)]
    assert {result.finish_reason for result in results} == {"stop", "length"}
    return bits(results)


@pytest.mark.parametrize(
    "options",
    [
        PLAIN,
        {},
        {"max_batch_tokens": 7},
        {"max_batch_size": 2, "speculation": True},
        {"num_threads": 1},
        {"num_threads": 2},
        {"num_threads": 3},
        {"block_size": 1},
        {"block_size": 5, "policy": "lpm"},
        {"block_size": 64, "policy": "priority"},
    ],
    ids=str,
)
def test_among_sixty_others(new_engine, alone, options):
    assert bits(new_engine(**options).generate(PROMPTS, sampling_params=PARAMS)) == alone


def test_from_the_prefix_cache(engine, alone):
    engine.generate(PROMPTS, sampling_params=PARAMS)
    again = engine.generate(PROMPTS, sampling_params=PARAMS)
    assert bits(again) == alone
    for result in again:
        whole_blocks = (len(result.prompt_tokens) - 1) // 16 * 16
        assert result.num_cached_tokens == (0 if result.sampling_params.prompt_logprobs else whole_blocks)
    engine.reset_prefix_cache()
    assert engine.generate(max(PROMPTS, key=len))[0].num_cached_tokens == 0


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_after_preemption(new_engine, alone, prefix_caching):
    engine = new_engine(kv_cache_tokens=128, block_size=4, prefix_caching=prefix_caching)
    assert bits(engine.generate(PROMPTS, sampling_params=PARAMS)) == alone
    assert engine.scheduler.num_preemptions > 0


@pytest.mark.parametrize(("mode", "temperature"), [("raw", 1.0), ("scaled", 0.7)])
def test_when_scored_afterwards(engine, mode, temperature):
    params = SamplingParams(temperature=0.7, top_p=0.9, seed=3, logprobs_mode=mode, prompt_logprobs=True)
    made = engine.generate(PROMPTS[:9], sampling_params=params)
    scored = engine.score(PROMPTS[:9], [result.generated_tokens for result in made], temperature=temperature)
    assert [r.generated_log_probs for r in scored] == [r.generated_log_probs for r in made]
    whole = engine.generate(made[0].prompt_tokens + made[0].generated_tokens, sampling_params=params)
    assert whole[0].prompt_log_probs == made[0].prompt_log_probs + made[0].generated_log_probs


def test_a_sample_does_not_depend_on_how_many_others_there_are(engine):
    params = SamplingParams(seed=1, n=8, ignore_eos=True)
    eight = engine.generate(PROMPTS[0], sampling_params=params)
    assert len({tuple(result.generated_tokens) for result in eight}) == 8
    assert bits(engine.generate(PROMPTS[0], sampling_params=dataclasses.replace(params, n=3))) == bits(eight[:3])


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gpt2", "mixtral"])
def test_the_fast_path_has_the_bits_of_the_autograd_executor(tiny, family, monkeypatch):
    with megaroll.load(tiny(family), max_batch_tokens=64) as engine:
        fused = bits(engine.generate(PROMPTS[:6], sampling_params=PARAMS[:6]))
        monkeypatch.setattr(factory, "has_fast_path", lambda _: False)
        general, calls = megaroll.TextEngine(engine.text_generation_controller), []
        engine.model.decoder.layers[0].register_forward_hook(lambda *_: calls.append(1))
        engine.generate([[1]])
        assert not calls
        assert bits(general.generate(PROMPTS[:6], sampling_params=PARAMS[:6])) == fused and calls


@pytest.mark.parametrize("temperature", [0, 0.3])
def test_speculation_saves_steps_and_changes_no_bit(new_engine, temperature):
    """The bias makes the text repeat itself, as a quotation would."""
    seen = []
    params = SamplingParams(
        temperature=temperature,
        seed=0,
        max_tokens=120,
        logit_bias={7: 7.0, 8: 5.0},
        ignore_eos=True,
        logits_processor=lambda generated, _: seen.append(len(generated)),
    )
    chunks = {on: list(new_engine(speculation=on).stream([[7, 8, 9]], sampling_params=params)) for on in (False, True)}
    assert bits([chunks[True][-1].result]) == bits([chunks[False][-1].result])
    assert len(chunks[False]) == 120 and len(chunks[True]) < 90
    assert seen == [*range(120)] * 2  # the processor never sees a draft
