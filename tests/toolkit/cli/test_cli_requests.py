"""Structured output and adapters from the command line."""

import json
import re

import pytest
from support.command import assert_one_line, parse_rows, run_here
from support.lora import save_peft

import megaroll

SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 1}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for seed, folder in enumerate(folders):
        save_peft(tiny(), folder, seed=seed)
    return folders


@pytest.fixture
def generate(capfd, tiny):
    return lambda *flags: run_here(capfd, "generate", tiny(), "--seed", 1, "--max-tokens", 12, *flags)


def test_each_flag_shapes_the_text(generate, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA | {"uniqueItems": True}, indent=1), "utf-16")
    (tmp_path / "sum.gbnf").write_bytes(b'\xef\xbb\xbfroot ::= digit "+" digit\r\n\r\ndigit ::= [0-9]\r\n')
    for pattern, *flags in [
        (r"\[(true|false)\]", "--json-schema", json.dumps(SCHEMA)),
        (r"\[(true|false)\]", "--json-schema", tmp_path / "schema.json", "--no-strict"),
        (r"\{.*", "--json-object"),
        ("[a-c]{3}", "--regex", "[a-c]{3}"),
        ("up|down", "--choice", "up", "--choice", "down"),
        (r"\d\+\d", "--grammar", tmp_path / "sum.gbnf"),
        ("x", "--grammar", 'start: "x"'),
    ]:
        (row,) = parse_rows(generate("-p", "The", *flags).stdout)
        assert re.fullmatch(pattern, row["text"], re.S), flags


def test_rows_choose_their_own_and_fail_alone(generate, tiny, adapters, tmp_path):
    rows = [
        {},
        {"lora": str(adapters[1]), "structured_output": {"choice": ["sun", "sky"]}},
        {"structured_output": {"regex": "("}},
        {"lora": str(tmp_path / "absent")},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"prompt": "The"} | row) for row in rows))
    done = generate("-i", tmp_path / "rows.jsonl", "--lora", adapters[0], "--max-loras", 1)
    first, second, bad_pattern, absent = parse_rows(done.stdout)
    assert "pattern '('" in bad_pattern["error"] and "not a folder" in absent["error"]
    with megaroll.load(tiny()) as engine:
        for number, (row, structure) in enumerate([(first, None), (second, megaroll.Choice(["sun", "sky"]))]):
            lora = megaroll.LoRARequest("a", number + 1, adapters[number])
            params = megaroll.SamplingParams(seed=1, max_tokens=12, lora=lora, structured_output=structure)
            (result,) = engine.generate("The", sampling_params=params)
            assert row["text"] == result.generated_text
            assert row["logprobs"] == pytest.approx(result.generated_log_probs, abs=1e-6)


def test_mistakes_are_one_line(generate, adapters, tmp_path):
    for cause, *flags in [
        ("Choose one of", "--regex", "a", "--json-object"),
        ("uniqueItems", "--json-schema", '{"uniqueItems": true}'),
        ("Cannot read absent.json", "--json-schema", "absent.json"),
        ("is not a folder", "--lora", tmp_path / "absent"),
        ("max_lora_rank is 2", "--lora", adapters[0], "--max-lora-rank", 2),
    ]:
        assert_one_line(generate("-p", "The", *flags), cause)
