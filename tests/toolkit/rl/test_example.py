"""scripts/examples, on a tiny model."""

import runpy
import shutil
import sys

import pytest
from support import command, rl_loop
from support.tiny_hf import CHAT_TEMPLATE
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from megaroll.checkpoints.source import list_iterations

SCRIPT = command.ROOT / "scripts/examples/grpo.py"


@pytest.mark.heavy
def test_it_trains_plots_and_saves_under_torchrun(tiny, tmp_path):
    settings = f"--model={tiny()} --output={tmp_path} --steps=3 --every=2 --prompts=2 --unseen=4".split()
    done = command.run(*command.torchrun(2), SCRIPT, *settings)
    assert done.returncode == 0, done.stderr[-4000:]
    rows = command.parse_rows((tmp_path / "log.jsonl").read_text())
    assert rows == command.parse_rows(done.stdout) and [row["mismatch"] for row in rows[1:]] == [0, 0, 0]
    assert [row["step"] for row in rows if "unseen" in row] == list(list_iterations(tmp_path)) == [0, 2, 3]
    assert len(command.parse_rows((tmp_path / "unseen.jsonl").read_text())) == 4
    assert "unseen prompts" in (tmp_path / "reward.svg").read_text()


def run_here(script, flags, monkeypatch, capsys):
    """Its rows, without their times."""
    monkeypatch.setattr(sys, "argv", [script, *flags.split()])
    runpy.run_path(str(SCRIPT.with_name(script)), run_name="__main__")
    return [row | {"seconds": None} for row in command.parse_rows(capsys.readouterr().out)]


@pytest.fixture(scope="module")
def counting(tiny, tmp_path_factory):
    """A model whose every token but the special ones is a number or a call, so that some answers earn a reward."""
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("counting") / "model")
    words = [f"{number}{mark} " for number in range(72, 100) for mark in ".,;:!?-+*/"]
    words += [f"multiply({number}, 7) " for number in range(36)]
    core = Tokenizer(
        models.WordLevel({word: id for id, word in enumerate(["<|end|>", "<|start|>", "?", "!", *words])}, "?")
    )
    core.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    core.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=CHAT_TEMPLATE).save_pretrained(
        folder
    )
    return folder


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("script", "flags", "resume"),
    [("grpo.py", "--every 1 --prompts 16 --unseen 2", "--resume"), ("tool_use.py", "--prompts 1 --latency 0.01", "")],
)
def test_a_resumed_example_is_the_uninterrupted_one(counting, tmp_path, monkeypatch, capsys, script, flags, resume):
    def run(name, more):
        return run_here(script, f"--model {counting} --output {tmp_path / name} {flags} {more}", monkeypatch, capsys)

    whole = run("whole", "--steps 2")
    assert run("parts", "--steps 1") + run("parts", f"--steps 2 {resume}") == whole
    assert whole[-1]["mismatch"] == 0 and any(row.get("reward" if resume else "calls") for row in whole)
    assert rl_loop.stored(tmp_path / "parts/iter_0000002") == rl_loop.stored(tmp_path / "whole/iter_0000002")


@pytest.mark.heavy
def test_overlapping_rollouts_with_training_changes_no_number(counting, monkeypatch, capsys):
    flags = f"--model {counting} --steps 3 --prompts 16 --latency 0.01 --lr 1e-3"
    rows = run_here("overlap.py", flags, monkeypatch, capsys)
    assert rows == run_here("overlap.py", f"{flags} --sequential", monkeypatch, capsys)
    assert [row["sampled_at"] for row in rows] == [0, 0, 1] and rows[0]["max_ratio"] == 1 < rows[2]["max_ratio"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--output . --model ./none", "already exists"),
        ("--output new --model ./none", "none does not exist"),
        ("--output new --model ./none --every 0", "--every: must be 1 or more"),
    ],
)
def test_a_mistake_is_named_and_an_earlier_run_is_kept(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), *flags.split()])
    (tmp_path / "unseen.jsonl").write_text("earlier")
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(SCRIPT), run_name="__main__")
    assert cause in f"{ending.value} {capsys.readouterr().err}"
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"unseen.jsonl": "earlier"}
