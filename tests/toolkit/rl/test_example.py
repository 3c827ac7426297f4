"""scripts/examples/grpo.py, on a tiny model."""

import runpy
import sys

import pytest
from support import command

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
