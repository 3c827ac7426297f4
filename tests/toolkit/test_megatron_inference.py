"""Scripts in the style of Megatron's inference examples, and the hook for its training loop."""

import asyncio
import importlib.util
import re
from types import SimpleNamespace

import pytest
import torch
from megatron.core.inference.sampling_params import SamplingParams as TheirParams
from support import forked, megatron_scripts, pretrain_on_cpu
from support import stock_megatron as stock
from support.megatron_scripts import ARGS, PROMPTS, Digits

import megaroll
from megaroll import MegarollError, inference, rl

GREEDY = {"top_k": 1, "num_tokens_to_generate": 6, "termination_id": -1, "return_log_probs": True}


@pytest.fixture(scope="module")
def model():
    with stock.on_cpu():
        yield stock.build(ARGS)


@pytest.fixture(scope="module")
def expected(model):
    """For each prompt: stock Megatron's greedy tokens, and all log-probabilities at their positions."""
    results = []
    for prompt in PROMPTS:
        tokens = Digits().tokenize(prompt)[1:]
        for _ in range(6):
            tokens.append(int(stock.log_probs(model, tokens)[-1].argmax()))
        results.append((tokens[-6:], stock.log_probs(model, tokens)[-7:-1]))
    return results


def check(results, expected):
    for result, prompt, (tokens, log_probs) in zip(results, PROMPTS, expected, strict=True):
        assert (result.prompt, list(result.generated_tokens)) == (prompt, tokens)
        assert len(result.prompt_top_n_logprobs) == len(result.prompt_log_probs) == len(prompt.split()) - 1
        for entries, row in zip(result.generated_top_n_logprobs, log_probs, strict=True):
            values, ids = row.topk(3)
            assert list(entries) == [Digits().detokenize([token]) for token in ids.tolist()]
            assert list(entries.values()) == pytest.approx(values.tolist(), abs=1e-4)


async def streamed(engine, prompts, params):
    """The texts as a reader of the streams sees them grow, and the results."""

    async def read(stream):
        return [output.generated_text async for output in stream]

    ids = [engine.add_request(prompt=prompt, sampling_params=params, streaming=True) for prompt in prompts]
    readers = [asyncio.create_task(read(engine.get_stream_generator(each))) for each in ids]
    await engine.run_engine_async()
    return await asyncio.gather(*readers), [engine.scheduler.completed_request_pool[each] for each in ids]


@torch.inference_mode()
def test_the_static_engine_generates_and_streams(model, expected):
    wrapped = inference.GPTInferenceWrapper(model, inference.StaticInferenceContext(2, 2560))
    controller = inference.TextGenerationController(inference_wrapped_model=wrapped, tokenizer=Digits())
    engine = inference.StaticInferenceEngine(text_generation_controller=controller, legacy=True, speculation=False)
    params = TheirParams(**GREEDY, top_n_logprobs=3)
    check(results := engine.generate(prompts=PROMPTS, sampling_params=params), expected)
    assert results[0].generated_tokens.tolist() == expected[0][0]
    texts, results = asyncio.run(streamed(engine, PROMPTS, params))
    check(results, expected)
    for seen, (tokens, _) in zip(texts, expected, strict=True):
        assert seen == [Digits().detokenize(tokens[:count]) for count in range(1, 7)]
    assert engine.generate(["5 6"], add_BOS=True)[0].prompt_tokens == [Digits.bos, 5, 6]
    engine.close()


def test_a_loaded_engine_has_the_same_methods(tiny):
    with megaroll.load(tiny(), kv_cache_tokens=256) as engine:
        params = TheirParams(**GREEDY, top_n_logprobs=2)
        ((*_, text),), (result,) = asyncio.run(streamed(engine, ["Once upon"], params))
        (whole,) = engine.generate(["Once upon"], sampling_params=params)
        assert text == whole.generated_text and result.generated_top_n_logprobs == whole.generated_top_n_logprobs
        first = engine.text_generation_controller.tokenizer.decode(whole.generated_tokens[:1])
        assert whole.generated_top_n_logprobs[0][first] == whole.generated_log_probs[0]
        assert engine.get_stream_generator(engine.add_request("Once")) is None


@torch.inference_mode()
def test_the_dynamic_engine_steps_under_the_callers_ids(model, expected):
    context = inference.DynamicInferenceContext(model.config, SimpleNamespace(max_sequence_length=32, max_requests=2))
    controller = inference.TextGenerationController(inference.GPTInferenceWrapper(model, context), Digits())
    engine = inference.DynamicInferenceEngine(controller, context)
    for number, prompt in enumerate(PROMPTS):
        engine.add_request(100 + number, prompt, TheirParams(**GREEDY, top_n_logprobs=3))
    finished = {}
    while engine.has_unfinished_requests():
        finished |= {each.merge().request_id: each.merge() for each in engine.step_modern()["finished_request_records"]}
        if context.step_count == 2:
            engine.suspend()
            with pytest.raises(inference.EngineSuspendedError):
                engine.step_modern()
            engine.resume()
    check([finished[100 + number] for number in range(len(PROMPTS))], expected)
    assert finished[100].prompt_tokens.tolist() == [5, 6, 7] and 0 < finished[100].ttft < finished[100].latency
    engine.close()
    with pytest.raises(MegarollError, match="logprobs_mode"):
        inference.DynamicInferenceContext(model.config, SimpleNamespace(logprobs_mode="processed_logprobs"))


def test_the_high_level_classes(model, expected):
    params = TheirParams(**GREEDY, top_n_logprobs=3)
    with inference.MegatronLLM(model=model, tokenizer=Digits(), use_coordinator=False) as llm:
        check(llm.generate(PROMPTS, params), expected)

    async def main():
        async with inference.MegatronAsyncLLM(model=model, tokenizer=Digits()) as llm:
            return await asyncio.gather(*(llm.generate(prompt, params) for prompt in PROMPTS))

    check(asyncio.run(main()), expected)


def test_the_hook_logs_figures_of_the_live_weights(model, expected, capsys):
    def evaluate(engine):
        results = engine.score([[5, 6, 7]], [expected[0][0]])
        return {"log-prob": results[0].generated_log_probs, "one": 1}

    hooks = rl.pretrain_hooks(evaluate, tokenizer=Digits(), kv_cache_tokens=64)
    logged = []
    writer = SimpleNamespace(add_scalar=lambda *row: logged.append(row))
    hooks["process_non_loss_data_func"](hooks["non_loss_data_func"]([model]), 20, writer)
    mean = expected[0][1].max(-1).values.mean().item()
    assert logged == [("log-prob validation", pytest.approx(mean, abs=1e-4), 20), ("one validation", 1, 20)]
    assert "| one: 1" in capsys.readouterr().out
    with pytest.raises(MegarollError, match="kv_cache_tokens"):
        rl.pretrain_hooks(evaluate, kv_cache_token=64)
    with pytest.raises(MegarollError, match="must be a number"):
        rl.pretrain_hooks(lambda _: {"text": "no"}, tokenizer=Digits())["non_loss_data_func"]([model])


@pytest.mark.heavy
def test_on_two_replicas_of_two_ranks(model, expected, tmp_path):
    folder = stock.save_dist(model, ARGS, tmp_path)
    by_rank = forked.run(tmp_path, {"all": (4, megatron_scripts.on_ranks, folder, GREEDY)})["all"]
    tokens = [each for each, _ in expected]
    assert [rank["coordinated"] for rank in by_rank] == [tokens, None, None, None]
    for rank in by_rank:
        assert rank["streamed"] == tokens and rank["figures"] == {"replica": 0.5, "examples": 2 / 3}
        assert rank["top"] == by_rank[0]["top"] and len(rank["top"]) == 6


PRETRAIN = """
--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16 --swiglu
--position-embedding-type rope --normalization RMSNorm --disable-bias-linear --untie-embeddings-and-output-weights
--hidden-dropout 0 --attention-dropout 0 --tokenizer-type NullTokenizer --vocab-size 20 --mock-data --num-workers 0
--micro-batch-size 1 --global-batch-size 2 --train-iters 12 --lr 0.02 --eval-interval 4 --eval-iters 1 --split 8,1,1
--transformer-impl local --distributed-backend gloo --use-cpu-initialization --no-gradient-accumulation-fusion
--no-masked-softmax-fusion --no-persist-layer-norm --no-rope-fusion --no-bias-swiglu-fusion --no-one-logger
"""


@pytest.mark.heavy
@pytest.mark.skipif(not importlib.util.find_spec("megatron.training"), reason="needs megatron-core 0.21, which has it")
@pytest.mark.parametrize("flags", ["--tensor-model-parallel-size 2", "--use-distributed-optimizer"])
def test_the_hook_in_megatron_lms_own_pretrain(flags):
    done = forked.run_ranks(
        2, pretrain_on_cpu.__file__, *f"{PRETRAIN} {flags}".split(), CUDA_DEVICE_MAX_CONNECTIONS="1"
    )
    assert done.returncode == 0, done.stderr[-4000:]
    ours, counting, theirs = (
        [float(value) for value in re.findall(rf"{name}: (\S+)", done.stdout)]
        for name in ("our loss", "counting", "lm loss value")
    )
    assert ours == pytest.approx(theirs, abs=1e-4) and len(ours) >= 4
    assert ours[0] > ours[1] > ours[2] and counting[-1] == 1
