"""What scripts/setup says when it cannot work. Every CI run starts with a set-up that does."""

import pytest
from support.command import ROOT, assert_one_line, run


@pytest.mark.parametrize(("variable", "cause"), [("PYTHON", "Python 3.11 or newer"), ("CXX", "C++ compiler")])
def test_a_missing_tool_is_one_line(tmp_path, monkeypatch, variable, cause):
    monkeypatch.chdir(tmp_path)
    result = run(ROOT / "scripts" / "megaroll", "--help", MEGAROLL_VENV="venv", **{variable: "no-such-tool"})
    assert_one_line(result, cause)
    assert not (tmp_path / "venv").exists()
