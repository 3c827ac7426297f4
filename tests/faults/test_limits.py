"""Each row of docs/limits.md, at its value and just past it. The server, router and speech tests try their own."""

import dataclasses
import itertools
import json
import struct
import time
import types
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import tiny_vlm
from support.caps import capped
from support.command import ROOT
from support.limits import documented, limit
from support.lora import save_peft
from support.tiny_speech import save_tiny_speech

import megaroll
from megaroll import Choice, Grammar, JsonSchema, MegarollError, Regex, SamplingParams
from megaroll.base.options import EngineOptions
from megaroll.checkpoints import image_processors
from megaroll.checkpoints.adapter_formats import open_adapter
from megaroll.checkpoints.checkpoint import check_architecture
from megaroll.checkpoints.files import read_json
from megaroll.checkpoints.huggingface import speech
from megaroll.checkpoints.megatron.yaml_configs import read_run_config
from megaroll.checkpoints.safetensors_files import open_safetensors
from megaroll.checkpoints.source import open_checkpoint
from megaroll.checkpoints.tokenizers import TokenizerSource
from megaroll.cli import eval_inputs
from megaroll.cli.eval import SweepFlags, TaskFlags
from megaroll.cli.flags import ModelFlags
from megaroll.cli.request_flags import RequestFlags
from megaroll.controllers import pictures, schemas
from megaroll.controllers.speech import reading
from megaroll.evaluation import changes, matching
from megaroll.rows import read_rows


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(name, content=b"", size=None):
    """`size` pads it with a hole, which takes no room."""
    with open(name, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
        file.truncate(size)
    return Path(name)


def rows(name, content=b"", size=None):
    if errors := [row.error for row in read_rows(saved(name, content, size), ["prompt"]) if row.error]:
        raise MegarollError(errors[0])


def png(width, height):
    """Only the header of one."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 0, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"


def yaml_of(count):
    """With `count` values, of which 1,006 are written out before the aliases."""
    aliases, rest = divmod(count - 1006, 1000)
    return f"model: {{}}\na: &a [{'0,' * 999}]\nb: [{'*a,' * aliases}{'0,' * rest}]"


def tokenizer_with(token):
    saved("merges.txt", "a b")
    TokenizerSource().at(saved("vocab.json", json.dumps({"a": 0, "b": 1, "ab": token}))).load()


def json_schema_file(size):
    """One that is read whole has too many characters, which is another row's limit."""
    try:
        RequestFlags(json_schema=str(saved("schema.json", "{}", size))).structure()
    except MegarollError as error:
        if f"has {size:,} characters" not in str(error):
            raise


CHEAP = {
    "Samples of a prompt (n)": lambda n: SamplingParams(n=n),
    "top_logprobs": lambda n: SamplingParams(top_logprobs=n),
    "Stop strings": lambda n: SamplingParams(stop=["a"] * n),
    "top_k": lambda n: SamplingParams(top_k=n),
    "seed": lambda n: SamplingParams(seed=n),
    "Bytes of a --json-schema or --grammar file": json_schema_file,
    "block_size": lambda n: EngineOptions(block_size=n),
    "num_threads": lambda n: EngineOptions(num_threads=n),
    "timeout_seconds": lambda n: EngineOptions(timeout_seconds=n),
    "max_loras": lambda n: EngineOptions(max_loras=n),
    "max_lora_rank": lambda n: EngineOptions(max_lora_rank=n),
    "max_lora_extra_vocab": lambda n: EngineOptions(max_lora_extra_vocab=n),
    "Ranks that the command starts itself": lambda n: ModelFlags(source="run", dp=n),
    "Title lines above a CSV header": lambda n: rows("a.csv", "title\n" * n + "prompt\na\n"),
    "CSV rows with broken quotes": lambda n: read_rows(saved("a.csv", "id,prompt\n" + '1,"a"b\n' * n), ["prompt"]),
    "Characters of a row": lambda n: rows("a.txt", "x" * n),
    "Levels of nesting in a row": lambda n: rows("a.jsonl", '{"prompt":' * n + "1" + "}" * n),
    "--limit": lambda n: TaskFlags(tasks=["a"], limit=n),
    "--poll-seconds": lambda n: SweepFlags(output=Path("out"), poll_seconds=n),
    "Digits of an iteration": lambda n: ModelFlags(source="run", iteration="9" * n),
    "An image's long side over its short side": lambda n: pictures.read(Image.new("L", (n, 1))),
    "Channels of a voice reference given as samples": lambda n: reading.fetch((np.zeros((4410, n)), 44100)),
    "Levels of nesting in a YAML config": lambda n: read_run_config(
        saved("a.yaml", "model: {}\na: " + "[" * (n - 1) + "]" * (n - 1))
    ),
    "Values in a YAML config, with its aliases spelled out": lambda n: read_run_config(saved("a.yaml", yaml_of(n))),
}
# At their values these would take long, so the refusal must quote the value.
COSTLY = {
    "Bytes of an input file": lambda n: rows("a.txt", size=n),
    "Lines or rows of an input file": lambda n: rows("a.txt", "a\n" * n),
    "Characters of a .txt file for --loss": lambda n: eval_inputs.loss_task(
        saved("a.txt", "text", n), field="text", encoding=None, limit=None
    ),
    "Bytes of an image": lambda n: pictures.read(saved("a.png", size=n)),
    "Pixels of an image": lambda n: pictures.read(png(-(-n // 8000), 8000)).rgb(),
    "Bytes of a checkpoint's or adapter's JSON, YAML or tracker file": lambda n: read_json(saved("a.json", size=n)),
    "Bytes of a safetensors header": lambda n: open_safetensors(saved("a", n.to_bytes(8, "little"), n + 8)),
    "A token's id in a tokenizer's vocabulary": tokenizer_with,
}


def assert_bounds(name, attempt):
    with limit(name) as most:
        attempt(most)
        with pytest.raises(MegarollError):
            attempt(most + 1)


def test_every_row_is_tried():
    sources = [text for path in ROOT.glob("tests/**/*.py") if "support.limits" in (text := path.read_text())]
    table = [line for line in (ROOT / "docs/limits.md").read_text().splitlines() if line.startswith("| ")]
    assert len(documented()) == len(table) - 1
    assert [name for name in documented() if not any(f'"{name}"' in text for text in sources)] == []


@pytest.mark.parametrize("name", CHEAP)
def test_accepted_and_refused(name):
    assert_bounds(name, CHEAP[name])


@pytest.mark.parametrize("name", COSTLY)
def test_refused(name):
    with limit(name) as most, pytest.raises(MegarollError, match=f" {most:,}[ ;)]"):
        COSTLY[name](most + 1)


def test_structures():
    with limit("Characters of a schema, pattern, grammar or choice list") as most:
        for make in (Regex, Grammar, lambda text: Choice([text]), lambda text: JsonSchema({"const": text})):
            with pytest.raises(MegarollError, match=f"limit is {most:,};"):
                make("a" * (most + 1))


@pytest.mark.parametrize("option", ["max_batch_size", "max_batch_tokens", "max_length", "kv_cache_tokens"])
def test_an_engine_of_the_largest_sizes_runs_or_says_what_to_lower(option, tiny):
    folder, name = tiny(), "max_batch_size, max_batch_tokens, max_length, kv_cache_tokens"
    assert_bounds(name, lambda n: EngineOptions(**{option: n}))
    megaroll.load(folder, device="cpu").close()  # so that its imports are not counted
    with limit(name, megabytes=512) as most:
        try:
            with megaroll.load(folder, device="cpu", **{"kv_cache_tokens": 256, option: most}) as engine:
                assert engine.generate("Once")[0].error is None
        except MegarollError as error:
            assert option in str(error)


def test_a_long_prompt(tiny):
    with (
        megaroll.load(tiny(), device="cpu", max_length=16, kv_cache_tokens=64) as engine,
        limit("Characters of a prompt, for each token of max_length") as most,
    ):
        at, past = engine.generate(["x" * 16 * most, "x" * (16 * most + 1)])
    assert "characters" not in at.error and "characters" in past.error


def test_patterns_that_backtrack(tiny):
    def gives_up(name, attempt):
        with limit(name) as seconds:
            start = time.monotonic()
            attempt()
            assert seconds <= time.monotonic() - start

    def check_schema():
        assert JsonSchema({"type": "string", "pattern": "^(?=a)(a|a)+$"}, strict=False).fault(f'"{"a" * 99}!"')

    def check_adapter():
        with pytest.raises(MegarollError, match=r"adapter_config\.json.*Timeout"):
            open_adapter(Path("adapter"))

    save_peft(tiny(), "adapter")
    config = read_json(Path("adapter/adapter_config.json")) | {"rank_pattern": {r"(.|.|.|.)*\d\d\d": 4}}
    saved("adapter/adapter_config.json", json.dumps(config))
    gives_up("Seconds to check a finished text against one pattern of a schema", check_schema)
    gives_up("Seconds to match one pattern of an adapter's config", check_adapter)


def test_references_that_fan_out(monkeypatch):
    levels = {f"{level}": {"allOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(40)}
    schema = JsonSchema({"type": "null", "if": {"$ref": "#/$defs/0"}, "$defs": levels | {"40": {}}}, strict=False)
    clock = itertools.count(step=0.01)
    monkeypatch.setattr(schemas, "time", types.SimpleNamespace(thread_time=lambda: next(clock)))
    with limit("CPU seconds to check a finished text against a whole schema") as seconds:
        assert "timed out" in schema.fault("null") and seconds < next(clock) < seconds + 1


def test_a_long_number():
    with limit("Characters of a number in an answer") as most:
        assert matching.as_number("9" * most) == 10**most - 1 and matching.as_number("9" * (most + 1)) is None


def test_a_long_report():
    """Each sample has 1,000 characters."""
    with limit("Characters of changed samples in a report") as most:
        records = [types.SimpleNamespace(iteration=step, name="task", stamp="") for step in (1, 2)]
        store = types.SimpleNamespace(
            name="",
            records={},
            ordered=lambda: records,
            samples=lambda record: (
                {"task": "t", "id": i, "prompt": "", "target": "", "answer": str(record.iteration) * 500, "score": 0}
                for i in range(most // 1000 + 1)
            ),
        )
        (task,) = changes.Changes(store).tasks()
        assert ["answers" in row for row in task["rows"]] == [True] * (most // 1000) + [False]


def test_architectures(tiny, tmp_path):
    replace, model = dataclasses.replace, open_checkpoint(tiny("mixtral")).architecture
    llava = open_checkpoint(tiny_vlm.save_tiny_vlm("clip", tmp_path / "llava")).architecture
    for name, change in {
        "Layers of a model": lambda n: replace(model, num_layers=n),
        "Experts of a layer": lambda n: replace(model, experts=replace(model.experts, num_experts=n)),
        "A model's widths, heads, vocabulary and positions": lambda n: replace(model, max_positions=n),
        "Pixels along a side of a vision tower's input": lambda n: replace(
            llava, vision=replace(llava.vision, image_width=n)
        ),
    }.items():
        assert_bounds(name, lambda n, change=change: check_architecture(change(n)))
    tiling = {"use_tiling": True}
    assert_bounds("max_num_tiles", lambda n: image_processors.build(llava.vision, None, tiling | {"max_num_tiles": n}))


def test_codebooks(tmp_path):
    settings = read_json(save_tiny_speech(tmp_path) / "config.json")
    fast = settings.pop("audio_decoder_config")
    assert_bounds(
        "Codebooks of a speech model",
        lambda n: speech.to_architecture(settings | {"audio_decoder_config": fast | {"num_codebooks": n}}),
    )


@pytest.mark.parametrize("family", ["qwen2", "qwen3_moe"])
def test_a_huge_count_in_a_config_is_refused_before_it_is_counted_up_to(family, tiny):
    config = read_json(tiny(family) / "config.json")
    config.pop("layer_types", None)
    saved("config.json", json.dumps(config | {"num_hidden_layers": 2**31 - 1}))
    with capped(), pytest.raises(MegarollError, match="layers must be at most"):
        open_checkpoint(".")
