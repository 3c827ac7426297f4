"""Reasoning before the answer, and tools and template variables for each prompt."""

import json
import re

import pytest
from support.chats import QUESTION, TOOLS, template

import megaroll
from megaroll import JsonSchema, MegarollError, Regex, SamplingParams, rl

OPENS, MAY_OPEN = ({"chat_template": template(name)} for name in ("qwen3_thinking_2507", "qwen3"))
SCHEMA = JsonSchema({"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 1})


@pytest.fixture(scope="module")
def engine(tiny):
    with megaroll.load(tiny(max_position_embeddings=1024), device="cpu", num_threads=1) as engine:
        engine.text_generation_controller.tokenizer.chat_template = MAY_OPEN["chat_template"]
        yield engine


def wanting(engine, text, **fields):
    """Parameters under which the model writes `text` where it may, and then ends."""
    tokens = [*engine.text_generation_controller.tokenizer.encode(text), 0]

    def prefer(generated, logits):
        logits[tokens[min(len(generated), len(tokens) - 1)]] += 100

    return SamplingParams(logits_processor=prefer, max_tokens=200, seed=0, **fields)


@pytest.mark.parametrize(
    ("variables", "wanted", "expected"),
    [
        (OPENS, "Hm, [1].\n</think>[true]", r"Hm, \[1\]\.\n</think>\[true\]"),
        (OPENS, "Hm.", r"(?s)Hm\..+"),  # it may not end before its answer
        (MAY_OPEN, "<think>Hm.</think>no", r"<think>Hm\.</think>\[(true|false)\]"),
        (MAY_OPEN, "[false]", r"\[false\]"),
        (MAY_OPEN | {"enable_thinking": False}, "<think>Hm.", r"\[(true|false)\]"),
    ],
    ids=range(5),
)
def test_a_structure_begins_after_the_reasoning(engine, variables, wanted, expected):
    params = wanting(engine, wanted, structured_output=SCHEMA, after_reasoning=True)
    (result,) = engine.generate([QUESTION], params, chat_template_kwargs=variables)
    assert re.fullmatch(expected, result.generated_text) and result.error is None


def test_stop_strings_begin_with_the_answer(engine):
    wanted = "One.\n\nTwo.\n</think>\n\nFour.\n\nFive."
    params = [wanting(engine, wanted, stop="\n\n", after_reasoning=flag) for flag in (False, True)]
    early, late = engine.generate([QUESTION] * 2, params, chat_template_kwargs=OPENS)
    assert (early.generated_text, late.generated_text) == ("One.", "One.\n\nTwo.\n</think>\n\nFour.")
    assert engine.parse(late) == {"role": "assistant", "reasoning_content": "One.\n\nTwo.", "content": "Four."}
    assert engine.parse(early) == {"role": "assistant", "reasoning_content": "One.", "content": ""}


@pytest.mark.parametrize("budget", [0, 1, 7])
@pytest.mark.parametrize("structure", [None, Regex("[a-c]{3}")])
def test_a_budget_closes_the_reasoning(engine, budget, structure):
    fields = {"seed": 1, "max_tokens": 24, "ignore_eos": structure is None, "logit_bias": {70: 6.0}}
    limited = SamplingParams(thinking_token_budget=budget, after_reasoning=True, structured_output=structure, **fields)
    free, result = engine.generate([QUESTION] * 2, [SamplingParams(**fields), limited], chat_template_kwargs=OPENS)
    closing = engine.text_generation_controller.tokenizer.encode("</think>")
    assert result.generated_tokens[budget : budget + len(closing)] == closing
    assert structure is not None or result.generated_tokens[:budget] == free.generated_tokens[:budget]
    assert structure is None or re.fullmatch("[a-c]{3}", engine.parse(result)["content"])
    (scored,) = engine.score([result.prompt_tokens], [result.generated_tokens])
    assert scored.generated_log_probs == result.generated_log_probs


def test_each_prompt_has_its_own_tools_and_variables(engine):
    tools, variables = [TOOLS, None, []], [None, {"enable_thinking": False}, {}]
    render = engine.text_generation_controller.tokenizer.apply_chat_template
    expected = [
        render(QUESTION, tools=own or None, add_generation_prompt=True, return_dict=False, **values or {})
        for own, values in zip(tools, variables, strict=True)
    ]
    given = {"tools": tools, "chat_template_kwargs": variables}
    params = SamplingParams(max_tokens=1)
    assert [each.prompt_tokens for each in engine.generate([QUESTION] * 3, params, **given)] == expected
    assert [each.prompt_tokens for each in engine.score([QUESTION] * 3, [[5]] * 3, **given)] == expected
    assert rl.rollout(engine, [QUESTION] * 3, sampling_params=params, **given).prompt_tokens == expected
    with pytest.raises(MegarollError, match="tools has 3 entries for 2 prompts"):
        engine.generate([QUESTION] * 2, tools=tools)


def test_an_environment_reads_each_turn_as_a_message(engine):
    call = {"name": "weather", "arguments": {"days": 2}}
    messages = []

    def environment(sample):
        messages.append(engine.parse(sample, TOOLS))
        return None if len(messages) == 2 else [{"role": "tool", "content": "Rain."}]

    params = wanting(engine, f"<think>Hm.</think><tool_call>{json.dumps(call)}</tool_call>")
    (sample,) = rl.rollout(engine, [QUESTION], sampling_params=params, environment=environment).samples
    assert sample.error is None and engine.parse(sample, TOOLS) == messages[1]
    assert [(each["reasoning_content"], each["tool_calls"][0]["function"]) for each in messages] == [("Hm.", call)] * 2
    assert messages[0]["tool_calls"][0]["id"] != messages[1]["tool_calls"][0]["id"]


def test_a_text_model_refuses_other_parts(engine):
    (result,) = engine.generate([[{"role": "user", "content": [{"type": "image", "image": "cat.png"}]}]])
    assert "This is a text model" in result.error


def test_a_name_of_vllm_gets_ours(tiny):
    with pytest.raises(MegarollError, match=r"vLLM's name\. Use tensor_parallel"):
        megaroll.load(tiny(), tensor_parallel_size=2)
    with pytest.raises(MegarollError, match=r"vLLM's name\. Use top_logprobs"):
        SamplingParams(logprobs=1)
