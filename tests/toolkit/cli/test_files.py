"""The files that users have, in and out, and the settings of their rows."""

import csv
import datetime
import json
import shutil

import datasets
import pytest
from openai.types.chat import ChatCompletion
from pyarrow import parquet
from support.chats import QUESTION, TOOLS, template
from support.command import assert_one_line, parse_rows, run_here
from support.evaluation import write_lines
from transformers import AutoTokenizer

SYSTEM = {"role": "system", "content": "Be brief."}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(max_position_embeddings=1024), tmp_path_factory.mktemp("qwen") / "model")
    (folder / "chat_template.jinja").write_text(template("qwen3"))
    return folder


@pytest.fixture
def generate(capfd, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: run_here(capfd, "generate", model, "--seed", 1, "--max-tokens", 3, *flags)


@pytest.fixture(scope="module")
def tokens(model):
    render = AutoTokenizer.from_pretrained(model).apply_chat_template
    return lambda messages, **more: render(messages, add_generation_prompt=True, return_dict=False, **more)


def test_parquet_as_verl_writes_it(generate, tokens):
    row = {"data_source": "gsm8k", "prompt": QUESTION, "reward_model": {"ground_truth": "4"}}
    rows = [row | {"day": datetime.date(2020, 1, 2), "weight": float("nan")}, row | {"prompt": None}]
    rows[1]["reward_model"] = {"ground_truth": "5", "style": "rule"}
    datasets.Dataset.from_list(rows).to_parquet("in.parquet")
    good, bad = parse_rows(generate("-i", "in.parquet", "--prompt-logprobs", "--system-prompt", "Be brief.").stdout)
    assert good["prompt_tokens"] == tokens([SYSTEM, *QUESTION])
    assert good["input"] == row | {"day": "2020-01-02", "weight": None} and "row 2: the prompt is empty" in bad["error"]
    with open("in.parquet", "r+b") as file:
        file.truncate(100)
    assert_one_line(generate("-i", "in.parquet"), "it is not valid Parquet")


def test_sharegpt_rows_and_nested_fields(generate, tokens, tmp_path):
    turns = [("system", "Be brief."), ("human", "Weather?"), ("gpt", "Rain.")]
    rows = [{"conversations": [{"from": who, "value": text} for who, text in turns], "task": {"text": "Weather?"}}]
    write_lines(tmp_path / "in.jsonl", rows)
    (row,) = parse_rows(generate("-i", "in.jsonl", "--prompt-logprobs").stdout)
    assert row["prompt_tokens"] == tokens([SYSTEM, *QUESTION])
    (row,) = parse_rows(generate("-i", "in.jsonl", "--prompt-logprobs", "--prompt-field", "task.text", "--chat").stdout)
    assert row["prompt_tokens"] == tokens(QUESTION)


def test_an_output_has_the_format_of_its_suffix_and_resumes(generate, tmp_path):
    write_lines(tmp_path / "in.jsonl", [{"prompt": "One", "n": 2}, {"prompt": "Two", "extra": [1]}, {"prompt": ""}])
    flags = ["-i", "in.jsonl", "--row-settings", "--choice", "=1", "-o"]
    for suffix in ("jsonl", "parquet", "json", "CSV"):
        assert generate(*flags, f"out.{suffix}").returncode == 0
    rows = parse_rows((tmp_path / "out.jsonl").read_text())
    assert [(row["index"], row["sample"]) for row in rows] == [(0, 0), (0, 1), (1, 0), (2, 0)]
    assert json.loads((tmp_path / "out.json").read_text()) == rows
    assert [row | {"input": json.loads(row["input"])} for row in parquet.read_table("out.parquet").to_pylist()] == rows
    with open("out.CSV", newline="") as file:
        cells = [(row["text"], json.loads(row["tokens"])) for row in csv.DictReader(file)]
    assert cells == [("'=1" if row["text"] else "", row["tokens"]) for row in rows]

    whole = (tmp_path / "out.parquet").read_bytes()
    assert_one_line(generate(*flags, "out.parquet"), "out.parquet exists")
    lines = tmp_path / "out.parquet.jsonl"
    for num_kept, num_done in ((1, 0), (2, 1)):
        (tmp_path / "out.parquet").unlink()
        lines.write_bytes(b"".join(lines.read_bytes().splitlines(keepends=True)[:num_kept]))
        assert ("Resuming: 1 of 3" in generate(*flags, "out.parquet", "--resume").stderr) == num_done
        assert (tmp_path / "out.parquet").read_bytes() == whole
    assert_one_line(generate(*flags, "out.jsonl.gz"), "Cannot write .gz files")


def test_a_row_has_its_own_settings_only_under_the_flag(generate, tokens, tmp_path):
    with open("in.csv", "w", newline="") as file:
        header = ["prompt", "Max Tokens", "system", "tools", "chat_template_kwargs", "ignore_eos"]
        own = ["Weather?", "5.0", "Be brief.", json.dumps(TOOLS), '{"enable_thinking": false}', "TRUE"]
        rows = [own, ["Weather?"], ["Weather?", "many"], ["Weather?", "", "", "", '{"chat_template": "x"}']]
        csv.writer(file).writerows([header, *rows])
    carried = generate("-i", "in.csv", "--chat", "--prompt-logprobs")
    assert carried.stderr.count(f"only copied to the output: {', '.join(header[1:])}.") == 1
    assert [row["prompt_tokens"] for row in parse_rows(carried.stdout)] == [tokens(QUESTION)] * 4

    applied = generate("-i", "in.csv", "--chat", "--prompt-logprobs", "--row-settings")
    own, plain, *bad = parse_rows(applied.stdout)
    assert own["prompt_tokens"] == tokens([SYSTEM, *QUESTION], tools=TOOLS, enable_thinking=False)
    assert len(own["tokens"]) == 5 and plain == parse_rows(carried.stdout)[1] and "only copied" not in applied.stderr
    assert "max_tokens must be an integer" in bad[0]["error"] and "cannot set chat_template" in bad[1]["error"]


def test_an_openai_batch_file(generate, tmp_path):
    text = '<think>Hm.</think><tool_call>{"name": "weather", "arguments": {"days": 1}}</tool_call>'
    bodies = [
        {"messages": QUESTION, "tools": TOOLS, "max_completion_tokens": 99, "structured_output": {"choice": [text]}},
        {"messages": QUESTION, "response_format": {"type": "json_object"}, "stream": False},
        {"messages": QUESTION, "temperatur": 0},
    ]
    head = {"method": "POST", "url": "/v1/chat/completions"}
    rows = [head | {"custom_id": f"r{at}", "body": {"model": "m", **body}} for at, body in enumerate(bodies)]
    result = generate("-i", write_lines(tmp_path / "in.jsonl", rows), "--separate-reasoning")
    called, shaped, bad = parse_rows(result.stdout)
    (choice,) = ChatCompletion.model_validate(called["response"]["body"]).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("tool_calls", '{"days": 1}')
    assert (called["reasoning"], called["content"]) == ("Hm.", "")
    assert called["tool_calls"][0]["function"] == {"name": "weather", "arguments": {"days": 1}}
    assert shaped["text"].startswith("{") and (bad["custom_id"], bad["response"]) == ("r2", None)
    assert "did you mean 'temperature'" in bad["error"]


def test_a_flag_of_vllm_gets_ours(generate):
    assert_one_line(
        generate("-p", "Hi", "--max-model-len", 9), "--max-model-len; that is vLLM's name. Use --max-length."
    )
