"""Each field of SamplingParams, through the engine."""

import math
from collections import Counter

import pytest
import torch
import transformers
from support.results import bits

from megaroll import SamplingParams
from megaroll.controllers.sampling import as_array, new_metadata
from megaroll.ops import sampler_types

PROMPT = [5, 6, 7, 5]


def fixed(*probabilities):
    """A logits processor that makes this the distribution of tokens 10, 11, ..."""
    logits = torch.full((320,), -math.inf)
    logits[10 : 10 + len(probabilities)] = torch.tensor(probabilities).log()
    return lambda _, out: out.copy_(logits)


def frequencies(results):
    counts = Counter(result.generated_tokens[0] for result in results)
    return {token - 10: count / len(results) for token, count in counts.items()}


def test_nine_to_one_over_twenty_thousand_seeds(engine):
    processor = fixed(0.9, 0.1)
    params = [SamplingParams(seed=seed, max_tokens=1, logits_processor=processor) for seed in range(20_000)]
    found = frequencies(engine.generate([[1]] * 20_000, sampling_params=params))
    assert found == pytest.approx({0: 0.9, 1: 0.1}, abs=0.007)


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({"temperature": 0.5}, [0.1**2, 0.4**2, 0.2**2, 0.3**2]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 0, 3]),  # top-p sees what top-k leaves
        ({"temperature": 0.5, "top_p": 0.5}, [0, 1, 0, 0]),
    ],
    ids=str,
)
def test_filters_give_the_distribution_asked_for(engine, fields, weights):
    shared = {"seed": 1, "n": 4000, "max_tokens": 1, "logprobs_mode": "sampled"}
    params = SamplingParams(logits_processor=fixed(0.1, 0.4, 0.2, 0.3), **shared, **fields)
    results = engine.generate([[1]], sampling_params=params)
    expected = {token: weight / sum(weights) for token, weight in enumerate(weights) if weight}
    assert frequencies(results) == pytest.approx(expected, abs=0.025)
    reported = {r.generated_tokens[0] - 10: math.exp(r.generated_log_probs[0]) for r in results}
    assert reported == pytest.approx(expected, abs=1e-5)


@pytest.fixture(scope="module")
def theirs(tiny):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny()).requires_grad_(False)


@pytest.mark.parametrize("mode", ["raw", "scaled", "sampled"])
def test_log_probability_modes(engine, theirs, mode):
    shared = {"temperature": 0.6, "top_p": 0.5, "top_logprobs": 3, "prompt_logprobs": True, "max_tokens": 1}
    (result,) = engine.generate(PROMPT, sampling_params=SamplingParams(seed=0, logprobs_mode=mode, **shared))
    logits = theirs(torch.tensor([PROMPT])).logits[0] / (1 if mode == "raw" else 0.6)
    of_prompt = logits.log_softmax(-1)[range(3), PROMPT[1:]]  # no filter ever applies to these
    last = (transformers.TopPLogitsWarper(0.5)(None, logits) if mode == "sampled" else logits)[-1].log_softmax(-1)
    top = last.topk(3)
    assert result.prompt_log_probs == pytest.approx(of_prompt.tolist(), abs=1e-4)
    assert result.generated_log_probs == pytest.approx([last[result.generated_tokens[0]].item()], abs=1e-4)
    expected = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    assert result.generated_top_logprobs[0] == pytest.approx(expected, abs=1e-4)
    assert [len(top) for top in result.prompt_top_logprobs] == [3, 3, 3]


def test_repetition_penalty_matches_transformers(engine, theirs):
    params = SamplingParams.greedy(repetition_penalty=1.8, max_tokens=40)
    expected = theirs.generate(torch.tensor([PROMPT]), do_sample=False, repetition_penalty=1.8, max_new_tokens=40)
    found = engine.generate(PROMPT, sampling_params=params)[0].generated_tokens
    assert found == expected[0, len(PROMPT) :].tolist()
    assert found != engine.generate(PROMPT, sampling_params=SamplingParams.greedy(max_tokens=40))[0].generated_tokens


def test_bias_and_penalties_come_before_the_processor(engine, theirs):
    seen = []
    edits = {"logit_bias": {9: 50.0}, "presence_penalty": 0.5, "frequency_penalty": 2.0}
    params = SamplingParams.greedy(
        max_tokens=4, logits_processor=lambda _, logits: seen.append(logits.clone()), **edits
    )
    assert engine.generate(PROMPT, sampling_params=params)[0].generated_tokens == [9] * 4
    expected = theirs(torch.tensor([[*PROMPT, 9, 9, 9]])).logits[0, -1]
    expected[9] += 50 - 0.5 - 3 * 2.0
    torch.testing.assert_close(seen[-1], expected, atol=1e-4, rtol=0)


def spelling(engine, text):
    tokens = engine.text_generation_controller.tokenize_prompt(text)

    def force(generated, logits):
        logits[tokens[len(generated)]] += 1000

    return force


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "the é sky"),
        ({"skip_special_tokens": False}, "the é sky<|end|>"),
        ({"stop": ["zzz", "é s"]}, "the "),
        ({"stop": "sky!"}, "the é sky"),
        ({"ignore_eos": True, "stop": "ue"}, "the é sky is bl"),
        ({"stop_token_ids": [0], "ignore_eos": True}, "the é sky"),
    ],
    ids=str,
)
def test_endings(engine, fields, text):
    params = SamplingParams(logits_processor=spelling(engine, "the é sky<|end|> is blue"), max_tokens=30, **fields)
    (result,) = engine.generate(PROMPT, sampling_params=params)
    assert (result.generated_text, result.finish_reason) == (text, "stop")
    assert "".join(chunk.text for chunk in engine.stream(PROMPT, sampling_params=params)) == text


def test_min_tokens_holds_the_end_back(engine):
    (result,) = engine.generate(PROMPT, sampling_params=SamplingParams(logit_bias={0: 100}, min_tokens=3))
    assert result.generated_tokens.index(0) == 3 and result.finish_reason == "stop"


def test_no_max_tokens_runs_to_the_end_of_the_context(new_engine):
    (result,) = new_engine(max_length=20).generate(
        PROMPT, sampling_params=SamplingParams(max_tokens=None, ignore_eos=True)
    )
    assert (len(result.generated_tokens), result.finish_reason) == (16, "length")
    assert len(result.generated_log_probs) == len(result.weight_versions) == 16


def test_unseeded_requests_follow_the_engines_seed(new_engine):
    def two_calls(seed):
        engine = new_engine(random_seed=seed)
        return [bits([result]) for _ in range(2) for result in engine.generate([PROMPT] * 2)]

    first = two_calls(0)
    assert len({repr(sample) for sample in first}) == 4
    assert two_calls(0) == first != two_calls(1)
    assert two_calls(None) != two_calls(None)


def test_megatrons_own_parameters_keep_their_meaning(engine):
    from megatron.core.inference.sampling_params import SamplingParams as Theirs

    found = engine.generate(PROMPT, common_inference_params=Theirs(top_k=1, top_p=0.0, num_tokens_to_generate=5))
    assert bits(found) == bits(engine.generate(PROMPT, sampling_params=SamplingParams.greedy(max_tokens=5)))


def test_megatrons_way_to_score_a_prompt_alone(engine):
    from megatron.core.inference.sampling_params import SamplingParams as Theirs

    (expected,) = engine.generate(PROMPT, sampling_params=SamplingParams(prompt_logprobs=True))
    scored, lone = engine.generate(
        [PROMPT, [5]], sampling_params=Theirs(num_tokens_to_generate=0, return_log_probs=True)
    )
    assert (scored.prompt_log_probs, scored.generated_tokens) == (expected.prompt_log_probs, [])
    assert (lone.prompt_log_probs, lone.error) == ([], None)
    assert "num_tokens_total" in engine.generate(PROMPT, sampling_params=Theirs(num_tokens_total=2))[0].error


def test_a_processor_may_use_tensors_that_require_gradients(engine):
    bias = torch.nn.Parameter(100.0 * (torch.arange(320) == 9))
    params = SamplingParams(max_tokens=2, logits_processor=lambda _, logits: logits.add_(bias))
    assert engine.generate(PROMPT, sampling_params=params)[0].generated_tokens == [9, 9]


def test_the_edited_logits_of_many_samples_are_held_a_few_at_a_time(engine):
    sizes = []
    params = SamplingParams(
        n=300, max_tokens=1, logits_processor=lambda _, logits: sizes.append(logits.untyped_storage().nbytes())
    )
    engine.generate(PROMPT, sampling_params=params)
    assert len(sizes) == 300 and max(sizes) <= 128 * 320 * 4


def test_each_field_of_the_metadata_reaches_the_kernel_under_its_name():
    fields = {name: number for number, name in enumerate(sampler_types.SAMPLING_METADATA.names, 1)}
    (record,) = as_array([new_metadata(**fields)])
    assert {name: record[name] for name in fields} == fields


@pytest.mark.parametrize(("stop", "token"), [("<|start|>", 1), ("<|end|>", 0)])
def test_a_stop_string_that_is_a_special_token_stops(engine, stop, token):
    (letter,) = engine.text_generation_controller.tokenize_prompt("a")

    def two_letters_first(generated, logits):
        logits[letter if len(generated) < 2 else token] = 1000

    params = SamplingParams(stop=stop, ignore_eos=True, logits_processor=two_letters_first)
    (whole,) = engine.generate(PROMPT, sampling_params=params)
    chunks = list(engine.stream(PROMPT, sampling_params=params))
    assert (whole.generated_text, whole.generated_tokens, whole.finish_reason) == (
        "aa",
        [letter, letter, token],
        "stop",
    )
    assert "".join(chunk.text for chunk in chunks) == "aa" and chunks[-1].finish_reason == "stop"
