"""Calls as the families' own chat templates write them, read back from any split of the text."""

import json
import random
from importlib.resources import files

import pytest
from support.tiny_hf import tiny_tokenizer

from megaroll.server.fields import Fields
from megaroll.server.tools import Tools

PROPERTIES = {
    "city": {"type": "string"},
    "zip": {"type": "string"},
    "days": {"type": "integer"},
    "at": {"type": "array"},
}
FUNCTION = {"name": "weather", "description": "Forecast.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"city": 'Zürich "}"\nWest', "zip": "8000", "days": 3, "at": [1.5, None]}
QUESTION = [{"role": "user", "content": "Weather?"}]


def tokenizer_with(name):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    tokenizer.bos_token, tokenizer.eos_token = "<|start|>", "</s>"
    return tokenizer


def read(tokenizer, text, seed):
    tools, rng, content = Tools(Fields({"tools": TOOLS}), tokenizer), random.Random(seed), ""
    tools.adjust({})
    reader = tools.reader()
    while text:
        size = rng.choice([1, 2, 7, 1000])
        content, text = content + reader.feed(text[:size]), text[size:]
    rest, calls = reader.finish()
    return content + rest, [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in calls]


@pytest.mark.parametrize(
    ("name", "end", "content", "count"),
    [
        ("qwen2_5", "<|im_end|>", "Let me look.", 2),
        ("qwen3_instruct_2507", "<|im_end|>", "", 2),
        ("qwen3_coder", "<|im_end|>", "Let me look.", 2),
        ("llama3_1", "<|eot_id|>", "", 1),
        ("mistral_medium_3_5", "</s>", "", 2),
    ],
)
def test_what_a_template_writes_is_read_back(name, end, content, count):
    tokenizer = tokenizer_with(name)
    calls = [{"id": "a1b2c3d4e", "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}] * count
    answer = {"role": "assistant", "content": content, "tool_calls": calls}
    prompt = tokenizer.apply_chat_template(QUESTION, tools=TOOLS, tokenize=False, add_generation_prompt=True)
    whole = tokenizer.apply_chat_template([*QUESTION, answer], tools=TOOLS, tokenize=False)
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt).partition(end)[0]
    for seed in range(20):
        assert read(tokenizer, text, seed) == (content, [("weather", ARGUMENTS)] * count)
    for cut in range(len(text)):  # a call that is cut short is text, and nothing of it is lost
        found, some = read(tokenizer, text[:cut], cut)
        assert found == text[:cut] or some == [("weather", ARGUMENTS)] * len(some) != []


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1"])
@pytest.mark.parametrize(
    "text", ["a < b <tool \n", '{"answer": 5}', '<tool_call>{"name": "other"}</tool_call>', "<tool_call>" + "[" * 5000]
)
def test_other_text_stays_text(name, text):
    assert read(tokenizer_with(name), text, 0) == (text, [])


def test_a_marker_that_is_a_special_token_is_kept_and_the_others_are_hidden():
    tokenizer, sampling = tokenizer_with("mistral_medium_3_5"), {}
    tokenizer.add_tokens(["[TOOL_CALLS]"], special_tokens=True)
    tools = Tools(Fields({"tools": TOOLS}), tokenizer)
    tools.adjust(sampling)
    reader = tools.reader()
    assert sampling == {"skip_special_tokens": False}
    assert reader.feed('<|start|>Hi[TOOL_CALLS] [{"name": "weather", "arguments": {}}]<|end|>') == "Hi"
    rest, (call,) = reader.finish()
    assert (rest, call["function"]) == ("", {"name": "weather", "arguments": "{}"})
