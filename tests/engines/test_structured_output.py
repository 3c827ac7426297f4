"""Guided samples against Python's `re`, `json` and the jsonschema package, on a model that knows no grammar."""

import dataclasses
import json
import re
from typing import Literal

import jsonschema
import llguidance
import pydantic
import pytest
from support.paths import SHARED
from support.results import bits, mixed_requests

import megaroll
from megaroll import Choice, Grammar, JsonObject, JsonSchema, MegarollError, Regex, SamplingParams, rl
from megaroll.controllers import grammars

SCHEMASTORE = SHARED / "data" / "schemastore"
OPTIONS = ["yes", "yes, and", 'a "quote" \\ /', "naïve 🙂", "two\nlines", "", "a|b.*"]


class Pet(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=4)
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)
    tags: list[bool] = pydantic.Field(max_length=2)


def matching(pattern):
    return lambda text: re.fullmatch(pattern, text)


STRUCTURES = {
    "pydantic": (JsonSchema(Pet), Pet.model_validate_json),
    "regex": (Regex(r"^\d{3}/[a-f]{2,4}(é|!)?$"), matching(r"[0-9]{3}/[a-f]{2,4}(é|!)?")),
    "compiled regex": (Regex(re.compile("ab[c-d]", re.I)), matching("(?i)ab[c-d]")),
    "choice": (Choice(OPTIONS), OPTIONS.__contains__),
    "many choices": (Choice(map(str, range(5000))), lambda text: 0 <= int(text) < 5000),
    "empty": (Regex(""), "".__eq__),
    "lark": (Grammar('?start: "(" start ")" | WORD\r\nWORD: /[xy]/'), matching(r"(\(*)[xy]\)*")),
    "gbnf": (Grammar('# a sum\nroot ::= digit ("+" digit){1,2} "="\ndigit ::= [0-9]'), matching(r"\d(\+\d){1,2}=")),
}


def guided(structure, **fields):
    return SamplingParams(**{"structured_output": structure, "max_tokens": 120, "seed": 0} | fields)


def towards_closing(tokenizer, strength=5):
    """A random model would rarely end a string or an object."""
    return {tokenizer.convert_tokens_to_ids(mark): strength for mark in '"}],'}


def count_steps(engine, monkeypatch):
    runner, steps = engine._driver.loop.runner, []
    launch = runner.launch
    monkeypatch.setattr(runner, "launch", lambda model_input: steps.append(model_input) or launch(model_input))
    return steps


@pytest.mark.parametrize("name", STRUCTURES)
def test_every_sample_has_its_structure(engine, name):
    structure, accepts = STRUCTURES[name]
    kinds = [{"n": 12}, {"temperature": 0}, {"top_k": 3, "n": 3}, {"top_p": 0.5}, {"min_p": 0.2, "ignore_eos": True}]
    results = engine.generate(["The"] * len(kinds), sampling_params=[guided(structure, **kind) for kind in kinds])
    assert [result.finish_reason for result in results] == ["stop"] * len(results)
    assert all(accepts(result.generated_text) for result in results)
    assert name == "empty" or len({result.generated_text for result in results}) > 1


def test_whitespace_is_bounded_and_a_cut_off_says_length(engine, model):
    blanks = {token: 30 for text in "\n \t" for token in model[1].encode(text)}
    params = [guided(JsonSchema(Pet), logit_bias=blanks), guided(JsonSchema(Pet), max_tokens=5)]
    params.append(guided(JsonObject(), n=8, logit_bias=towards_closing(model[1])))
    padded, cut, *objects = engine.generate(["The"] * 3, sampling_params=params)
    assert padded.finish_reason == "stop" and Pet.model_validate_json(padded.generated_text)
    assert cut.finish_reason == "length" and len(cut.generated_tokens) == 5
    assert {type(json.loads(each.generated_text)) for each in objects if each.finish_reason == "stop"} == {dict}


def test_forced_tokens_take_one_step_and_keep_the_models_log_probabilities(new_engine, monkeypatch):
    engine = new_engine(speculation=False)
    steps = count_steps(engine, monkeypatch)
    structure = Regex("[12]: the light of the sun is scattered, by Rayleigh's law: [34]")
    (result,) = engine.generate("The", sampling_params=guided(structure))
    assert len(steps) == 2 and len(result.generated_tokens) > 20
    assert not any(model_input.needs_processing for model_input in steps), "masks go to the kernels"
    (scored,) = engine.score([result.prompt_tokens], [result.generated_tokens])
    assert result.generated_log_probs == scored.generated_log_probs
    (drawn,) = engine.generate("The", sampling_params=guided(structure, logprobs_mode="sampled", top_logprobs=3))
    assert set(drawn.generated_log_probs[1:-1]) == {0} and len(drawn.generated_top_logprobs[0]) == 2


def test_a_mask_draws_what_the_same_edit_of_the_logits_draws(engine, model):
    digits = [token for token in range(320) if model[1].decode([token]) in list("0123456789")]

    def only_digits(_, logits):
        logits[[token for token in range(320) if token not in digits]] = float("-inf")

    fields = {"n": 3, "max_tokens": 9, "top_p": 0.9, "logprobs_mode": "sampled", "ignore_eos": True}
    params = [guided(Regex("[0-9]+"), **fields), guided(None, logits_processor=only_digits, **fields)]
    results = bits(engine.generate(["The"] * 2, sampling_params=params))
    assert results[:3] == results[3:]


def test_bits_depend_on_neither_batch_nor_preemption_nor_speculation(new_engine):
    prompts, params = mixed_requests(14, stop=None, max_tokens=40)
    shapes = [
        JsonSchema(Pet),
        None,
        Regex("(ab|cd)+ and then some forced text [a-c]{20}"),
        Choice(OPTIONS[:5]),
        JsonObject(),
    ]
    params = [dataclasses.replace(each, structured_output=shapes[i % 5]) for i, each in enumerate(params)]
    plain, drafting = new_engine(speculation=False, max_batch_tokens=1), new_engine(speculation=True, max_batch_size=1)
    expected = bits(plain.generate(prompts, sampling_params=params))
    assert all(row[4] in ("stop", "length") for row in expected)
    tight = new_engine(kv_cache_tokens=160, block_size=4, max_batch_tokens=31)
    for engine in (new_engine(), drafting, tight):
        assert bits(engine.generate(prompts, sampling_params=params)) == expected
    assert tight.scheduler.num_preemptions > 0


def test_draft_tokens_stay_within_the_grammar(new_engine, monkeypatch):
    params = guided(Regex("[ab]{60}"), logit_bias={66: 20}, temperature=0)
    engine = new_engine(speculation=True)
    steps = count_steps(engine, monkeypatch)
    results = engine.generate("The", sampling_params=params)
    assert bits(results) == bits(new_engine(speculation=False).generate("The", sampling_params=params))
    assert len(steps) < 45


def test_a_processor_runs_once_a_token_and_before_the_grammar(engine):
    calls = []

    def prefer_the_end(generated, logits):
        assert logits.isfinite().all()
        calls.append(len(generated))
        logits[0] = 1e4

    (result,) = engine.generate(
        "The", sampling_params=guided(Regex("forced text:[a-z]*"), logits_processor=prefer_the_end)
    )
    assert result.generated_text == "forced text:" and result.generated_tokens[-1] == 0
    assert calls == list(range(len(result.generated_tokens)))


def test_stop_never_comes_with_a_broken_structure(engine, model):
    words, (dash,) = Regex("[a-c]{2}-[a-c]{2}(;[a-c]{50})?"), model[1].encode("-")
    (semicolon,) = model[1].encode(";")
    params = [
        guided(words, stop="-"),
        guided(words, stop_token_ids=[dash]),
        guided(words, logit_bias={dash: float("-inf")}),
        guided(Grammar("start: <|absent|>")),
        guided(words, stop=";", logit_bias={semicolon: 50}),
        guided(Grammar('start: "a" <|start|> "b"'), skip_special_tokens=False),
    ]
    by_string, by_token, cornered, unknown, whole, special = engine.generate(["The"] * 6, sampling_params=params)
    assert "before it was whole" in by_string.error and "before it was whole" in by_token.error
    assert "ruled out" in cornered.error and "<|absent|>" in unknown.error
    assert whole.finish_reason == "stop" and len(whole.generated_text) == 5
    assert special.generated_text == "a<|start|>b"


def test_unenforced_keywords_are_checked_on_the_finished_text(engine):
    schema = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2, "uniqueItems": True}
    results = engine.generate("The", sampling_params=guided(JsonSchema(schema, strict=False), n=30, temperature=9))
    outcomes = {(result.generated_text in ("[1, 2]", "[2, 1]"), result.finish_reason) for result in results}
    assert outcomes == {(True, "stop"), (False, "error")}
    assert all("uniqueItems" in result.error for result in results if result.error)


def test_streams_and_resumed_rollouts_follow_the_grammar(engine):
    params = guided(JsonSchema(Pet))
    (whole,) = engine.generate("The", sampling_params=params)
    assert "".join(chunk.text for chunk in engine.stream("The", sampling_params=params)) == whole.generated_text
    both = [guided(Regex("[a-z]{7}")), params]
    expected = rl.rollout(engine, ["A", "B"], sampling_params=both).samples
    assert all(sample.finish_reason == "stop" for sample in expected)
    partial = rl.rollout(engine, ["A", "B"], sampling_params=both, min_groups=1)
    assert partial.unfinished[0][0].tokens
    (resumed,) = rl.rollout(engine, [], sampling_params=params, resume=partial).samples
    assert Pet.model_validate_json(resumed.text)


def test_compiled_grammars_are_cached_within_bounds(engine):
    params = [guided(Regex(f"a{number}"), n=2) for number in range(grammars.CACHE_SIZE + 9)]
    results = engine.generate(["The"] * len(params), sampling_params=params)
    assert [result.generated_text for result in results[::2]] == [f"a{number}" for number in range(len(params))]
    cache = engine.text_generation_controller._compiler.compiled.cache_info()
    assert cache.currsize == grammars.CACHE_SIZE and cache.hits >= len(params)


def test_without_a_tokenizer_only_the_guided_request_fails(model):
    with megaroll.TextEngine(megaroll.TextGenerationController(model[0], None)) as engine:
        failed, fine = engine.generate([[1], [2]], sampling_params=[guided(Regex("a")), guided(None, max_tokens=2)])
    assert "needs a tokenizer" in failed.error and fine.error is None


def check_schemastore(engine, prompt_for, **fields):
    if not SCHEMASTORE.is_dir():
        pytest.skip("the schemas in ../shared are absent")
    accepted, cases = {True: set(), False: set()}, []
    stored = {path.name: json.loads(path.read_bytes()) for path in sorted(SCHEMASTORE.glob("*.json"))}
    for name, schema in stored.items():
        for strict in (True, False):
            try:
                structure = JsonSchema(schema, strict=strict)
            except MegarollError:
                continue
            accepted[strict].add(name)
            cases.append((name, strict, structure))
    alone = llguidance.LLMatcher
    theirs = {name for name, each in stored.items() if not alone.validate_grammar(alone.grammar_from_json_schema(each))}
    assert len(stored) == 100 and len(theirs) >= 58 and theirs <= accepted[True] and len(accepted[False]) >= 95
    params = [guided(structure, seed=seed, **fields) for seed, (_, _, structure) in enumerate(cases)]
    results = engine.generate([prompt_for(name) for name, _, _ in cases], sampling_params=params)
    reasons = [result.finish_reason for result in results]
    for result in results:
        name, strict, _ = cases[result.prompt_index]
        if result.finish_reason == "stop":
            validator = jsonschema.validators.validator_for(stored[name])
            validator(stored[name]).validate(json.loads(result.generated_text))
        assert result.error is None or (not strict and "breaks the schema" in result.error), (name, result.error)
    print(f"accepted {len(accepted[True])} strictly and {len(accepted[False])} in all", end="; ")
    print({reason: reasons.count(reason) for reason in set(reasons)})
    assert reasons.count("stop") > len(results) / 2


@pytest.mark.heavy
def test_schemastore(engine, model):
    check_schemastore(engine, lambda name: name, n=2, logit_bias=towards_closing(model[1]))


@pytest.mark.slow
def test_schemastore_on_smollm2():
    try:
        engine = megaroll.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")
    except MegarollError:
        pytest.skip("SmolLM2 cannot be downloaded here")
    with engine:
        check_schemastore(engine, lambda name: f"A short {name}:\n", max_tokens=96, temperature=0.7)
