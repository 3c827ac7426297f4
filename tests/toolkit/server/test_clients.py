from support import clients
from support.command import run_here
from support.evaluation import figures


def test_openai(server, engine):
    clients.check_openai(server.url, engine)


def test_lm_eval_gets_the_figures_of_megaroll_eval(server, root, tmp_path, capfd, monkeypatch):
    found = clients.check_lm_eval(server.url, root / "first", tmp_path)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    flags = ["--tasks", ",".join(found), "--include-path", tmp_path, "--limit", 6, "--output", tmp_path / "out"]
    assert run_here(capfd, "eval", root / "first", *flags).returncode == 0
    stored = figures(tmp_path / "out")
    assert len(stored) == 6
    assert all(value == found[task][f"{metric},none"] for (_, task, metric), (value, _) in stored.items())


def test_trl(server, engine, root):
    clients.check_trl(server.url, engine, root / "adapter")
