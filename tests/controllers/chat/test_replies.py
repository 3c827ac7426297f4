"""Replies as the families' own chat templates write them, read back from any split of the text."""

import random

import pytest
from support.chats import ARGUMENTS, CALL, QUESTION, TOOLS, tokenizer_with

from megaroll import MegarollError
from megaroll.controllers.chat.replies import ReplyParser
from megaroll.controllers.chat.tool_calls import JSON_LIST, schemas_of
from megaroll.controllers.tokenizer import Tokenizer

WEATHER = ("weather", ARGUMENTS)
BAR = "\uff5c"
DEEPSEEK_END = f"<{BAR}end\u2581of\u2581sentence{BAR}>"
HARMONY = ("<|channel|>", "<|message|>", "<|call|>", "<|return|>")
DRAFT = 'I could write <tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>.\n\nOr <tool_call>.'


def read(tokenizer, text, seed=0, prompt="", **settings):
    parser = ReplyParser(Tokenizer(tokenizer), schemas_of(TOOLS), **settings)
    reader, rng, pieces = parser.reader(tokenizer.encode(prompt)), random.Random(seed), []
    cuts = tokenizer.encode(text) if parser.needs_special_tokens else text  # a special token comes whole
    while cuts:
        size = len(cuts) if parser.needs_special_tokens and not text.isascii() else rng.choice([1, 2, 7, 1000])
        pieces.append(reader.feed(cuts[:size] if isinstance(cuts, str) else tokenizer.decode(cuts[:size])))
        cuts = cuts[size:]
    pieces.append(reader.feed("", is_last=True))
    reasoning, content = ("".join(piece[at] for piece in pieces) for at in (0, 1))
    return reasoning, content, [call[:2] for call in pieces[-1].calls]


@pytest.mark.parametrize(
    ("name", "end", "reasoning", "content", "count"),
    [
        ("qwen2_5", "<|im_end|>", "", "Let me look.", 2),
        ("qwen3", "<|im_end|>", DRAFT, "Let me look.", 2),
        ("qwen3_thinking_2507", "<|im_end|>", DRAFT, "", 1),
        ("qwen3_coder", "<|im_end|>", "", "Let me look.", 2),
        ("qwen3_5_think", "<|im_end|>", DRAFT, "Let me look.", 2),
        ("qwen3_5_nothink", "<|im_end|>", "", "Write <think> here.", 0),
        ("nemotron_3_nano", "<|im_end|>", "Hm.", "", 2),
        ("glm4moe", "<|user|>", DRAFT, "Let me look.", 2),
        ("glm4_7", "<|user|>", DRAFT, "Let me look.", 2),
        ("deepseekv3_v4", DEEPSEEK_END, "", "Let me look.", 2),
        ("deepseekv3_v5", DEEPSEEK_END, "", "Let me look.", 2),
        ("deepseekv4_1_flash", DEEPSEEK_END, "Hm.", "Let me look.", 2),
        ("llama3_1", "<|eot_id|>", "", "", 1),
        ("gptoss", "<|call|>", "Hm.", "", 1),
        ("gptoss", "<|return|>", "Hm.", "It rains.", 0),
        ("mistral_medium_3_5", "</s>", "Hm.", "", 2),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_a_template_writes_is_read_back(name, end, reasoning, content, count):
    tokenizer = tokenizer_with(name, *HARMONY * (name == "gptoss"))
    answer = {"role": "assistant", "content": content, "reasoning": reasoning or None, "tool_calls": [CALL] * count}
    prompt = Tokenizer(tokenizer).render_chat(QUESTION, tools=TOOLS)
    whole = Tokenizer(tokenizer).render_chat([*QUESTION, answer], tools=TOOLS, add_generation_prompt=False)
    assert whole.startswith(prompt)
    text = whole.removeprefix(prompt).partition(end)[0].removesuffix("<|end|>")
    prompt = prompt[-40:]
    for seed in range(10):
        assert read(tokenizer, text, seed, prompt) == (reasoning, content, [WEATHER] * count)
    for cut in range(0, len(text) * (name != "gptoss"), 5):  # a call that is cut short is text, and none of it is lost
        _, found, some = read(tokenizer, text[:cut], cut, prompt, separates=False)
        assert found == text[:cut] or some == [WEATHER] * len(some) != []


def test_kimi_calls_keep_their_ids():
    """trl has no template of Kimi's, so this text follows the format that Moonshot documents."""
    tokenizer = tokenizer_with("qwen2")
    tokenizer.chat_template += "{# <|tool_call_begin|> #}"
    calls = "".join(
        f'<|tool_call_begin|>functions.weather:{at}<|tool_call_argument_begin|>{{"days": {at}}}<|tool_call_end|>'
        for at in range(2)
    )
    text = f"<think>Hm.</think>Sure.<|tool_calls_section_begin|>{calls}<|tool_calls_section_end|>"
    reply = ReplyParser(Tokenizer(tokenizer), schemas_of(TOOLS)).reader([]).read(text)
    assert reply == ("Hm.", "Sure.", [("weather", {"days": at}, f"functions.weather:{at}") for at in range(2)], False)


def test_kimi_sees_a_calls_name_in_its_id_whoever_made_the_call():
    tokenizer = tokenizer_with("qwen2")
    tokenizer.chat_template = (
        "{% for message in messages %}{{ message.tool_call_id }}{{ message.content }}"
        "{% for call in message.tool_calls %}<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>"
        "{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}{% endfor %}"
    )
    calls = [CALL | {"id": "functions.weather:7"}, CALL]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": ";"} for call in calls]
    text = Tokenizer(tokenizer).render_chat([{"role": "assistant", "tool_calls": calls}, *results])
    reply = ReplyParser(Tokenizer(tokenizer), schemas_of(TOOLS)).reader([]).read(text)
    assert reply.calls == [(*WEATHER, "functions.weather:7"), (*WEATHER, "functions.weather:1")]
    assert reply.content == "functions.weather:7;functions.weather:1;" and CALL["id"] == "a1b2c3d4e"


def test_gpt_oss_may_name_the_tool_after_the_channel():
    text = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.weather "
    text += '<|constrain|>json<|message|>{"days": 1}<|call|>'
    assert read(tokenizer_with("gptoss", *HARMONY), text) == ("", "Wait.", [("weather", {"days": 1})])


@pytest.mark.parametrize(
    ("name", "reasoning"),
    [
        ("qwen3", "<think>Hm.</think>"),
        ("gptoss", "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_a_forced_call_is_read_after_the_reasoning(name, reasoning):
    tokenizer = tokenizer_with(name, *HARMONY * (name == "gptoss"))
    text = reasoning + '[{"name": "weather", "arguments": {"days": 1}}]'
    for seed in range(10):
        assert read(tokenizer, text, seed, forced=JSON_LIST) == ("Hm.", "", [("weather", {"days": 1})])


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "glm4moe", "qwen3_coder"])
@pytest.mark.parametrize(
    "text",
    [
        "a < b <tool \n",
        '{"answer": 5}',
        '<tool_call>{"name": "other"}</tool_call>',
        "<tool_call>" + "[" * 5000,
        "<tool_call><function=weather><parameter=city>Bern<parameter=days>3</parameter></function></tool_call>",
        "<tool_call><function=weather><parameter=city>Bern</parameter><parameter=days>3</function></tool_call>",
        "<tool_call>weather<arg_key>city</arg_key><arg_value>Bern"
        "<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>",
    ],
    ids=lambda text: text[:20] + text[-30:],
)
def test_other_text_stays_text(name, text):
    assert read(tokenizer_with(name), text) == ("", text, [])


def test_reasoning_that_stays_in_the_content_makes_no_calls():
    text = f"<think>{DRAFT}</think>Now."
    call = '\n<tool_call>{"name": "weather", "arguments": {"days": 1}}</tool_call>'
    for seed in range(10):
        assert read(tokenizer_with("qwen3"), text + call, seed, separates=False) == (
            "",
            text,
            [("weather", {"days": 1})],
        )


@pytest.mark.parametrize("name", ["smollm2", "gemma4", "olmo3_instruct", "lfm2_2_5", "minicpm5", "inkling"])
def test_an_unknown_form_is_an_error(name):
    with pytest.raises(MegarollError, match="no form of tool call"):
        read(tokenizer_with(name), "")


def test_a_marker_that_is_a_special_token_is_kept_and_the_others_are_hidden():
    tokenizer = tokenizer_with("mistral_medium_3_5", "[TOOL_CALLS]")
    text = '<|start|>Hi[TOOL_CALLS] [{"name": "weather", "arguments": {}}]<|end|>'
    assert read(tokenizer, text) == ("", "Hi", [("weather", {})])


@pytest.mark.parametrize(
    ("prompt", "reasoning"),
    [
        ("<|start|>assistant\n<think>\n", "A"),
        ("<|start|>assistant\n<think>\nSo far, and for a good many tokens, I have only thought", "A"),
        ("<|start|>user\nUse a <think> tag<|end|><|start|>assistant\n", ""),
        ("<|start|>assistant\n<think>\n\n</think>\n\n", ""),
        ("Use a <think> tag.\nAssistant:", ""),
        ("Use a tag.\nAssistant: <think>", "A"),
    ],
)
def test_only_the_turn_itself_opens_the_reasoning(prompt, reasoning):
    assert read(tokenizer_with("qwen3"), "A", prompt=prompt)[0] == reasoning
