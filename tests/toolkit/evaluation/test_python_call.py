"""`megaroll.evaluate` inside a training loop, adapters, and Weights & Biases."""

import json
import random

import numpy as np
import pytest
import torch
from support.evaluation import contents, figures, write_lines
from support.lora import quietly, save_peft
from support.tiny_hf import TEXT

import megaroll
from megaroll import LoRARequest, MegarollError, SamplingParams, rl


@pytest.fixture
def files(tmp_path):
    questions = write_lines(tmp_path / "sums.jsonl", [{"prompt": word, "answer": 1} for word in TEXT.split()[:3]])
    return {"answers": questions, "loss": write_lines(tmp_path / "texts.jsonl", [{"text": TEXT}])}


def test_it_follows_the_weights_and_leaves_the_loop_alone(tiny, evaluate, files, task_folder, tmp_path):
    model = rl.training_model(tiny())
    options = {"tasks": "write", "include_path": task_folder, "n": 2, "max_tokens": 4, "output": tmp_path / "live"}

    def draw(engine):
        tokens = rl.rollout(engine, ["The"], sampling_params=SamplingParams()).tokens
        return tokens, random.random(), np.random.random(), torch.rand(1).item()

    draws = []
    for evaluates in (False, True):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        with megaroll.attach(model, random_seed=0) as engine:
            before = megaroll.evaluate(engine, iteration=0, **files, **options) if evaluates else None
            draws.append(draw(engine))
    assert draws[0] == draws[1]
    flags = ["--tasks", "write", "--include-path", task_folder, "--answers", files["answers"], "--loss", files["loss"]]
    evaluate(tiny(), *flags, "-n", 2, "--max-tokens", 4)
    assert before == {f"{task}/{metric}": value for (_, task, metric), (value, _) in figures(tmp_path / "out").items()}

    with megaroll.attach(model) as engine, torch.no_grad():
        model.decoder.final_layernorm.weight.mul_(2)
        after = megaroll.evaluate(engine, iteration=1, **files, **options)
        with pytest.raises(MegarollError, match="did you mean 'answers'"):
            megaroll.evaluate(engine, answer=files["answers"])
    assert [figures(tmp_path / "live")[at, "texts", "loss"][0] for at in (0, 1)] == [
        before["texts/loss"],
        after["texts/loss"],
    ]
    assert before["texts/loss"] != after["texts/loss"]


def test_an_adapter_has_the_loss_of_peft(tiny, evaluate, files, tmp_path):
    with quietly():
        tuned = save_peft(tiny(), tmp_path / "adapter")
    flags = ["--answers", files["answers"], "--loss", files["loss"], "--max-tokens", 4]
    evaluate(tiny(), *flags, "--lora", tmp_path / "adapter")
    with megaroll.load(tiny()) as engine:
        ids = torch.tensor([[0, *engine.text_generation_controller.tokenizer.encode(TEXT)]])
        lora = LoRARequest("tuned", 1, tmp_path / "adapter")
        megaroll.evaluate(engine, **files, max_tokens=4, lora=lora, output=tmp_path / "python")
        megaroll.evaluate(engine, **files, max_tokens=4, output=tmp_path / "base")
    assert figures(tmp_path / "out")[None, "texts", "loss"][0] == pytest.approx(
        tuned(ids, labels=ids).loss.item(), abs=1e-4
    )
    assert contents(tmp_path / "python") == contents(tmp_path / "out")
    name = "samples/model/sums.jsonl"
    assert contents(tmp_path / "base")[name] != contents(tmp_path / "out")[name]
    assert "lora" in evaluate(tiny(), *flags, succeeds=False).stderr


def history(folder):
    """The rows that W&B would upload, from its own log."""
    from wandb.proto.wandb_internal_pb2 import Record

    log, at, records = next(folder.glob("wandb/offline-run-*/*.wandb")).read_bytes(), 7, []
    assert len(log) < 32768  # one block of LevelDB's log format, so no record is split
    while at < len(log):
        end = at + 7 + int.from_bytes(log[at + 4 : at + 6], "little")
        records.append(Record.FromString(log[at + 7 : end]))
        at = end
    rows = (record.history.item for record in records if record.HasField("history"))
    return [{item.key or item.nested_key[0]: json.loads(item.value_json) for item in row} for row in rows]


@pytest.mark.heavy
def test_weights_and_biases(training_run, tiny, evaluate, files, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "home"))
    import wandb

    try:
        evaluate(training_run, "--iterations", "all", "--loss", files["loss"], "--wandb", "tests")
        with wandb.init(dir=tmp_path) as run, megaroll.load(tiny()) as engine:
            found = megaroll.evaluate(engine, loss=files["loss"], iteration=7, wandb=run)
            run.log({"reward": 1}, step=0)  # a trainer's own count goes on
    finally:
        wandb.teardown()
    expected = {at: figures(tmp_path / "out")[at, "texts", "loss"][0] for at in (10, 20, 30)}
    assert {row["eval/iteration"]: row["eval/texts/loss"] for row in history(tmp_path / "out")} == expected
    (row,) = history(tmp_path)
    assert (row["reward"], row["eval/iteration"], row["eval/texts/loss"]) == (1, 7, found["texts/loss"])
