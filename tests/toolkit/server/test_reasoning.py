"""A model whose template opens its reasoning, through the openai client."""

import json
import shutil

import openai
import pytest
from support.chats import QUESTION, TOOLS, template
from support.server import MODEL, serving

SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 1}
SHAPED = {"response_format": {"type": "json_schema", "json_schema": {"name": "flags", "schema": SCHEMA}}}


@pytest.fixture(scope="module")
def chat(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(max_position_embeddings=2048), tmp_path_factory.mktemp("glm") / "model")
    (folder / "chat_template.jinja").write_text(template("glm4_7"))
    with serving(folder, "--separate-reasoning") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")

        def chat(extra, **fields):
            fields |= {"model": MODEL, "messages": QUESTION, "seed": 0, "max_tokens": 200, "extra_body": extra}
            (choice,) = client.chat.completions.create(**fields).choices
            deltas = [chunk.choices[0].delta for chunk in client.chat.completions.create(**fields, stream=True)]
            for name in ("reasoning", "content"):
                streamed = "".join(getattr(delta, name, None) or "" for delta in deltas)
                assert streamed == (getattr(choice.message, name, None) or "")
            return choice

        yield chat
        assert "Traceback" not in server.log


def test_json_follows_the_reasoning(chat):
    message = chat({"thinking_token_budget": 6}, **SHAPED).message
    assert message.reasoning == message.reasoning_content != "" and json.loads(message.content) in ([True], [False])
    hidden = chat({"thinking_token_budget": 6, "include_reasoning": False}, **SHAPED).message
    assert hidden.content == message.content and not hasattr(hidden, "reasoning")
    assert json.loads(chat({"separate_reasoning": False}, **SHAPED).message.content) in ([True], [False])


def test_a_forced_call_follows_the_reasoning(chat):
    tools = [{"type": "function", "function": {"name": "now"}}]
    choice = chat({"thinking_token_budget": 6}, tools=tools, tool_choice="required")
    assert choice.message.reasoning and choice.message.tool_calls[0].function.name == "now"


def test_a_call_in_the_reasoning_is_no_call(chat):
    call = "<tool_call>weather<arg_key>days</arg_key><arg_value>%d</arg_value></tool_call>"
    choice = chat({"separate_reasoning": False, "guided_choice": [f"{call % 1}</think>{call % 2}"]}, tools=TOOLS)
    assert [json.loads(each.function.arguments) for each in choice.message.tool_calls] == [{"days": 2}]
    assert (choice.message.content, choice.finish_reason) == (f"{call % 1}</think>", "tool_calls")
