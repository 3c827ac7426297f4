"""Patterns as Python users write them, and grammars and adapters beside the engine's other features."""

import re

import pytest
from support.lora import save_peft

from megaroll import LoRARequest, Regex, SamplingParams, rl
from megaroll.controllers.grammars import Compiler
from megaroll.controllers.guide import Guide

VERBOSE = r"""
    \d{2}    # a comment (with a bracket
    [ #] \#  # these two count
    [a-c]
"""


@pytest.mark.parametrize(
    "pattern", [re.compile(VERBOSE, re.VERBOSE), "(?xi)" + VERBOSE, re.compile(r"\w{6}[\s-]", re.ASCII)]
)
def test_a_patterns_flags_mean_what_they_do_in_python(engine, pattern):
    results = engine.generate("The", sampling_params=SamplingParams(structured_output=Regex(pattern), n=8, seed=0))
    assert all(result.finish_reason == "stop" and re.fullmatch(pattern, result.generated_text) for result in results)


@pytest.mark.parametrize("pattern", [r"<\|start\|>[ab]<\|end\|>", r"[ab]x <\|end\|><\|start\|> and [ab]{2}"])
def test_text_that_looks_like_a_special_token_stays_text(engine, pattern):
    params = SamplingParams(structured_output=Regex(pattern), n=4, seed=0, max_tokens=40)
    for result in engine.generate("The", sampling_params=params):
        assert result.finish_reason == "stop" and re.fullmatch(pattern, result.generated_text), result


def test_a_draft_ends_at_a_placeholder_outside_the_vocabulary(model):
    (letter,), guide = model[1].encode("a"), Guide(Compiler(model[1], 320, [0]), Regex("(?s).+"), [0])
    assert guide.draft([], [letter, -200, letter]) == [letter]
    assert guide.draft([], [-20000]) == []


def test_an_environment_may_reply_with_an_adapters_tokens(engine, tiny, tmp_path):
    save_peft(tiny(), tmp_path, new_tokens=["<tool>"])
    params = SamplingParams(lora=LoRARequest("a", 1, tmp_path), max_tokens=1)
    replies = {1: "<tool>", 2: [320]}
    (sample,) = rl.rollout(
        engine, ["The"], sampling_params=params, environment=lambda sample: replies.get(len(sample.turns))
    ).samples
    assert sample.error is None and sample.tokens[1::2] == [320, 320]
