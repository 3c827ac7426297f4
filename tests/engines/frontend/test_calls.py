"""The engine's calls: their inputs, failures, aborts and streams."""

import asyncio
import gc
import random
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from support import command
from support.results import bits, mixed_requests, random_prompt
from support.tiny_hf import save_tiny

import megaroll
from megaroll import MegarollError, SamplingParams
from megaroll.base.errors import FailureKind
from megaroll.engines.frontend.window import NumberedPrompt
from megaroll.engines.scheduling.block_pool import BlockPool
from megaroll.engines.step.model_input import StepPlan
from megaroll.models.compat import AbstractEngine, InferenceRequest, Scheduler
from megaroll.models.stages.cpu import CpuStage

LONG = SamplingParams(seed=0, max_tokens=40, ignore_eos=True)
CHAT = [{"role": "user", "content": "Why is the sky blue?"}]


def test_the_classes_are_megatrons(engine):
    assert isinstance(engine, AbstractEngine) and isinstance(engine.scheduler, Scheduler)
    assert isinstance(engine.generate("a")[0], InferenceRequest)
    assert not engine.scheduler.completed_request_pool


def test_forms_of_prompts(engine, model):
    tokenizer = model[1]
    text, chat = tokenizer.encode("the sky"), tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)
    for given, expected in [
        ("the sky", [text]),
        (CHAT, [chat["input_ids"]]),
        ([4, 5], [[4, 5]]),
        (torch.tensor([[4, 5], [6, 7]]), [[4, 5], [6, 7]]),
        (["the sky", np.array([4]), CHAT], [text, [4], chat["input_ids"]]),
        ([], []),
    ]:
        assert [result.prompt_tokens for result in engine.generate(given)] == expected


def test_chat_settings_reach_the_template(engine):
    template = {"chat_template": "{{ mood }} {{ tools[0].name }}", "mood": "sky"}
    (result,) = engine.generate(CHAT, chat_template_kwargs=template, tools=[{"name": "sun"}])
    assert engine.text_generation_controller.detokenize(result.prompt_tokens) == "sky sun"


def test_score_splits_the_joined_text(engine, model):
    (result,) = engine.score(["the sky "], ["is blue"])
    assert result.prompt_tokens == model[1].encode("the sky") and result.generated_text == " is blue"
    assert result.prompt_tokens + result.generated_tokens == model[1].encode("the sky is blue")
    assert engine.score(["the sky"], [""])[0].generated_log_probs == []


@pytest.mark.parametrize(
    ("prompt", "fields", "cause"),
    [
        ("", {}, "empty"),
        ([], {}, "empty"),
        ([1] * 256, {}, "256 tokens"),
        ("a" * 10**7, {}, "10,000,000 characters"),
        ([1, 320], {}, "320 is outside the vocabulary"),
        ([-1], {}, "-1 is outside the vocabulary"),
        ([1.5], {}, "integers"),
        (None, {}, "not None"),
        ("\ud800", {}, "cannot read"),
        ([{"text": "hi"}], {}, "role"),
        ([1], {"logit_bias": {999: 1}}, "999 is outside"),
        ([1], {"logits_processor": lambda _, logits: logits.fill_(torch.nan)}, "NaN"),
        ([1], {"logits_processor": lambda _, logits: logits.fill_(-torch.inf)}, "ruled out"),
    ],
    ids=range(13),
)
def test_a_bad_request_fails_alone(engine, caplog, prompt, fields, cause):
    expected = bits(engine.generate([[3], [4]], sampling_params=LONG))
    first, bad, last = engine.generate([[3], prompt, [4]], sampling_params=[LONG, SamplingParams(**fields), LONG])
    assert bad.finish_reason == "error" and cause in bad.error and cause in caplog.text
    kinds = {"NaN": FailureKind.NOT_FINITE, "ruled out": FailureKind.NO_TOKEN_ALLOWED}
    assert bad.failure == (kinds.get(cause, FailureKind.INVALID_INPUT), bad.error)
    assert bits([first, last]) == expected


@pytest.mark.parametrize("first", [float("nan"), 7, {"text": "hi"}], ids=str)
def test_a_bad_first_prompt_does_not_turn_the_list_into_one_prompt(engine, first):
    assert [bool(result.error) for result in engine.generate([first, "the sky", [4]])] == [True, False, False]


def test_a_continuation_that_merges_into_the_prompt_is_scored_by_tokens_of_its_own(engine, model):
    assert len(model[1].encode("is the")) <= len(model[1].encode("is th"))
    merged, whole = engine.score(["is th", "is"], ["e", " the"])
    (by_ids,) = engine.score([model[1].encode("is th")], [model[1].encode("e")])
    assert merged.generated_log_probs == by_ids.generated_log_probs and merged.generated_text == "e"
    assert len(whole.generated_log_probs) == 1


def test_nan_from_the_weights_fails_only_the_requests_that_meet_it(tmp_path):
    file = save_tiny("llama", tmp_path) / "model.safetensors"
    weights = safetensors.torch.load_file(file)
    weights["model.embed_tokens.weight"][9] = torch.nan
    safetensors.torch.save_file(weights, file)
    params = SamplingParams(seed=0, logit_bias={9: -100})
    with megaroll.load(tmp_path, kv_cache_tokens=64) as engine:
        expected = bits(engine.generate([[1, 2]], sampling_params=params))
        bad, good = engine.generate([[1] + [9] * 30, [1, 2]], sampling_params=params)
        assert "NaN" in bad.error and bits([good]) == expected
        assert bits(engine.generate([[1, 2]] * 4, sampling_params=params)) == expected * 4  # in blocks that held NaN


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"temperature": -1}, "temperature must be at least 0"),
        ({"temperature": float("nan")}, "finite"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"n": 2.5}, "integer"),
        ({"min_tokens": 20}, "min_tokens is 20"),
        ({"stop": [""]}, "stop must be"),
        ({"logprobs_mode": "cooked"}, "raw, scaled, sampled"),
        ({"temprature": 1}, "did you mean 'temperature'"),
    ],
)
def test_an_invalid_parameter_is_named(fields, cause):
    with pytest.raises(MegarollError, match=cause):
        SamplingParams(**fields)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"max_batchsize": 1}, "did you mean 'max_batch_size'"),
        ({"policy": "lifo"}, "fcfs"),
        ({"dtype": "int8"}, "bfloat16"),
        ({"device": "abacus"}, "device must be"),
        ({"kv_cache_tokens": 32, "max_length": 64}, "holds 32 tokens"),
        ({"tensor_parallel": 2}, "torchrun"),
        ({"source": "/no/such/model"}, "does not exist"),
    ],
)
def test_a_bad_load_is_named(tiny, arguments, cause):
    with pytest.raises(MegarollError, match=cause):
        megaroll.load(**{"source": tiny()} | arguments)


def test_a_processor_that_raises_is_not_called_again(engine):
    calls = []

    def processor(generated, _):
        calls.append(len(generated))
        assert len(generated) < 2, "third token"

    params = SamplingParams(logits_processor=processor, ignore_eos=True)
    bad, good = engine.generate([[1], [2]], sampling_params=[params, LONG])
    assert calls == [0, 1, 2] and len(bad.generated_tokens) == 2 and "third token" in bad.error
    assert bad.failure.kind is FailureKind.LOGITS_PROCESSOR and good.finish_reason == "length"


def during_step(monkeypatch, number, action):
    """Run `action` inside the model's forward of that step."""
    forward, steps = CpuStage.forward, iter(range(10**6))

    def hooked(*arguments, **keywords):
        if next(steps) == number:
            action()
        return forward(*arguments, **keywords)

    monkeypatch.setattr(CpuStage, "forward", hooked)


def test_an_exception_fails_its_step_and_leaves_the_engine_usable(new_engine, monkeypatch):
    prompts, engine = [[1] * 40, [1] * 40], new_engine(max_batch_size=1)
    expected = bits(new_engine().generate(prompts[0], sampling_params=LONG))
    during_step(monkeypatch, 0, lambda: 1 / 0)
    failed, waited = engine.generate(prompts, sampling_params=LONG)
    assert "ZeroDivisionError" in failed.error and failed.failure.kind is FailureKind.INTERNAL
    assert bits([waited]) == expected  # it did not find the blocks that the failed step never wrote


@pytest.mark.parametrize(("owner", "name"), [(StepPlan, "__post_init__"), (BlockPool, "publish")])
def test_a_step_whose_planning_raises_caches_nothing(new_engine, monkeypatch, caplog, owner, name):
    prompt, engine = list(range(1, 41)), new_engine()
    expected = bits(new_engine().generate(prompt, sampling_params=LONG))
    original = getattr(owner, name)

    def failing(*arguments):
        original(*arguments)
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, failing)
        failed = engine.generate(prompt, sampling_params=SamplingParams(n=3))
    assert [result.failure.kind for result in failed] == [FailureKind.INTERNAL] * 3
    assert any(record.levelname == "ERROR" and record.exc_info[0] is MemoryError for record in caplog.records)
    assert not engine.scheduler.requests and not any(engine.scheduler.pool.holders)
    (again,) = engine.generate(prompt, sampling_params=LONG)
    assert again.num_cached_tokens == 0 and bits([again]) == expected


def test_a_second_ctrl_c_interrupts_a_stuck_logits_processor(engine):
    def stuck(*_):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        went_on.append(True)

    went_on = []
    with pytest.raises(KeyboardInterrupt):
        engine.generate([1], sampling_params=SamplingParams(logits_processor=stuck))
    assert not went_on and not engine.scheduler.requests and not any(engine.scheduler.pool.holders)


def test_ctrl_c_aborts_the_call_and_is_raised_again(engine, monkeypatch, request):
    # A test run in the background inherits a SIGINT that is ignored.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    expected = bits(engine.generate([[1], [2]], sampling_params=LONG))
    during_step(monkeypatch, 3, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        engine.generate([[1]] * 300, sampling_params=LONG)
    assert not engine.scheduler.requests and not engine.scheduler.completed_request_pool
    assert bits(engine.generate([[1], [2]], sampling_params=LONG)) == expected


def test_importing_leaves_signals_as_they_were():
    code = "import megaroll, signal; megaroll.load; signal.raise_signal(signal.SIGTERM)"
    done = command.run(sys.executable, "-c", code)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, "")


def test_aborts_at_the_lower_level(new_engine, monkeypatch):
    engine = new_engine(max_batch_size=2, speculation=False)
    scheduler, tokens = engine.scheduler, engine.text_generation_controller.tokenize_prompt("the sky")
    running, other, waiting = (scheduler.add_request("the sky", tokens, inference_parameters=LONG) for _ in range(3))
    engine.step()
    assert [*scheduler.active_request_pool] == [running, other] and [*scheduler.waiting_request_pool] == [waiting]
    engine.abort(waiting)
    assert scheduler.completed_request_pool[waiting].finish_reason == "abort"

    def abort_in_flight():
        engine.abort(running)
        engine.abort(running)
        assert running in scheduler.active_request_pool

    during_step(monkeypatch, 2, abort_in_flight)
    engine.run_engine()
    engine.abort(other)
    aborted, whole = scheduler.completed_request_pool[running], scheduler.completed_request_pool[other]
    assert (aborted.finish_reason, whole.finish_reason) == ("abort", "length")
    assert aborted.generated_tokens == whole.generated_tokens[:3]


def test_aborting_the_sample_that_prefills_leaves_the_others_whole(engine, monkeypatch):
    params = SamplingParams(n=2, seed=0, prompt_logprobs=True)
    expected = engine.generate([1, 2, 3], sampling_params=params)
    during_step(monkeypatch, 0, lambda: engine.abort(next(iter(engine.scheduler.active_request_pool))))
    aborted, other = engine.generate([1, 2, 3], sampling_params=params)
    assert aborted.finish_reason == "abort" and bits([other]) == bits(expected[1:])


def test_a_long_run_lets_go_of_its_results(new_engine):
    prompts = [NumberedPrompt(token, [token], LONG) for token in range(5)]
    run = new_engine(max_batch_size=1)._core.generate_as_finished(prompts)
    first = weakref.ref(next(run)[0])
    assert next(run)[0].prompt_index == 1
    gc.collect()
    assert first() is None
    run.close()


def test_an_engine_that_began_in_inference_mode_runs_outside_it(tiny):
    folder, params = tiny("gpt2"), SamplingParams(n=2, seed=0, max_tokens=3)
    with torch.inference_mode():
        engine = megaroll.load(folder)
        inside = engine.generate([1, 2, 3], sampling_params=params)
    with engine:
        assert bits(engine.generate([1, 2, 3], sampling_params=params)) == bits(inside) and not inside[0].error


def test_streams_add_up_to_the_results(engine):
    prompts, params = mixed_requests(12)
    chunks = list(engine.stream([*prompts, ""], sampling_params=[*params, LONG]))
    for result in engine.generate([*prompts, ""], sampling_params=[*params, LONG]):
        own = [c for c in chunks if (c.prompt_index, c.sample_index) == (result.prompt_index, result.sample_index)]
        assert "".join(chunk.text for chunk in own) == (result.generated_text or "")
        assert [value for chunk in own for value in chunk.log_probs] == result.generated_log_probs
        assert [chunk.finish_reason for chunk in own] == [None] * (len(own) - 1) + [result.finish_reason]


def test_an_aborted_stream_closes_with_nothing_further(engine):
    stream = engine.stream([[1], [2]], sampling_params=LONG)
    first = next(stream)
    engine.abort(first.request_id)
    assert {chunk.prompt_index for chunk in stream} == {1 - first.prompt_index}


def test_leaving_a_stream_frees_its_requests(engine):
    stream = engine.stream([[1] * 20], sampling_params=SamplingParams(n=2, max_tokens=99, ignore_eos=True))
    next(stream)
    assert any(engine.scheduler.pool.holders)
    stream.close()
    assert not engine.scheduler.active_request_pool and not engine.scheduler.completed_request_pool


def test_asyncio_streams_share_the_engine_and_can_be_cancelled(engine):
    async def collect(prompt, started=None):
        tokens = []
        async for chunk in engine.astream([prompt], sampling_params=LONG):
            tokens += chunk.tokens
            if started:
                started.set()
                await asyncio.sleep(60)
        return tokens

    async def main():
        started = asyncio.Event()
        leaving = asyncio.create_task(collect([9], started))
        await started.wait()
        leaving.cancel()
        return await asyncio.gather(*(collect([token]) for token in range(1, 6)))

    expected = engine.generate([[token] for token in range(1, 6)], sampling_params=LONG)
    assert asyncio.run(main()) == [result.generated_tokens for result in expected]


def test_megatrons_async_stream_ends(engine):
    async def main():
        request_id = engine.scheduler.add_request(prompt_tokens=[1], sampling_params=LONG, streaming=True)
        engine.run_engine()
        return [request async for request in engine.scheduler.streams[request_id].generator()]

    assert len(asyncio.run(main())[-1].generated_tokens) == 40


def test_calls_from_several_threads(engine):
    rng = random.Random(0)
    calls = [[random_prompt(rng) for _ in range(3)] for _ in range(12)]
    expected = [bits(engine.generate(prompts, sampling_params=LONG)) for prompts in calls]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompts: bits(engine.generate(prompts, sampling_params=LONG)), calls)) == expected


def test_closing_gives_the_model_back_and_ends_open_streams(tiny):
    engine = megaroll.load(tiny())
    model, stream = weakref.ref(engine.model), engine.stream([[1]], sampling_params=LONG)
    next(stream)
    engine.close()
    assert list(stream) == []
    gc.collect()
    assert model() is None
    with pytest.raises(MegarollError, match="closed"):
        engine.generate("a")


def test_loading_and_generating_leave_the_process_as_it_was(tiny):
    folder = tiny()
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    with megaroll.load(folder, num_threads=1) as engine:
        engine.generate("the sky")
    assert torch.equal(torch.get_rng_state(), state) and torch.get_num_threads() == threads
    assert torch.is_grad_enabled() and not torch.distributed.is_initialized()
