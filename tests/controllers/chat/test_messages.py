"""Every way to write a message gives what transformers renders from the template's own form."""

import json

import pytest
from support.chats import ARGUMENTS, CALL, QUESTION, TOOLS, tokenizer_with

from megaroll.controllers.tokenizer import Tokenizer

PARTS = [{"type": "text", "text": "Name a fruit."}]
AS_TEXT = CALL | {"function": {"name": "weather", "arguments": json.dumps(ARGUMENTS, ensure_ascii=False)}}


def rendered(name, given, native):
    tokenizer = tokenizer_with(name)
    expected = tokenizer.apply_chat_template(native, tools=TOOLS, tokenize=False, add_generation_prompt=True)
    assert Tokenizer(tokenizer).render_chat(given, tools=TOOLS) == expected
    return expected


@pytest.mark.parametrize(("name", "native"), [("qwen3", "Name a fruit."), ("smolvlm", PARTS), ("gemma3", PARTS)])
@pytest.mark.parametrize("content", ["Name a fruit.", PARTS, ["Name a fruit."], [PARTS[0] | {"type": "input_text"}]])
def test_text(name, native, content):
    given = [{"role": "user", "content": content, "name": None}]
    assert "Name a fruit." in rendered(name, given, [{"role": "user", "content": native}])


@pytest.mark.parametrize(
    ("name", "native"),
    [
        ("qwen3_coder", {"content": "", "tool_calls": [CALL]}),
        ("deepseekv3_v5", {"content": "", "tool_calls": [AS_TEXT]}),
        ("gptoss", {"content": "", "thinking": "Hm.", "tool_calls": [CALL]}),
        ("glm4moe", {"content": "", "reasoning_content": "Hm.", "tool_calls": [CALL]}),
    ],
)
@pytest.mark.parametrize("call", [CALL, AS_TEXT])
def test_calls_and_reasoning(name, native, call):
    result = {"role": "tool", "content": "Rain."}
    given = {"role": "assistant", "content": None, "reasoning": "Hm.", "tool_calls": [call]}
    assert "8000" in rendered(name, [*QUESTION, given, result], [*QUESTION, {"role": "assistant", **native}, result])


def test_a_developer_is_the_system():
    given, native = ([{"role": role, "content": "Be brief."}, *QUESTION] for role in ("developer", "system"))
    assert "Be brief." in rendered("qwen3", given, native)
