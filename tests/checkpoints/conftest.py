import shutil
from types import SimpleNamespace

import pytest
from support import stock_megatron as stock
from support.checkpoint_runs import greedy
from support.tiny_hf import tiny_tokenizer

from megaroll.checkpoints import hub


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """`trained(args)` is a model that stock Megatron built and saved as torch_dist. Treat it as read-only."""
    known = {}

    def save(args=stock.LLAMA_ARGS):
        if (key := repr(args)) not in known:
            run = tmp_path_factory.mktemp("trained")
            with stock.on_cpu():
                model = stock.build(args)
                folder = stock.save_dist(model, args, run)
            state = model.state_dict_for_save_checkpoint()
            known[key] = SimpleNamespace(args=args, run=run, folder=folder, state=state, output=greedy(run))
        return known[key]

    return save


@pytest.fixture
def run(trained, tmp_path):
    """A copy of a run folder with iteration 1, for a test to change."""
    return shutil.copytree(trained().run, tmp_path / "run")


@pytest.fixture
def legacy(trained, tmp_path):
    """`legacy(state, **args)` writes a legacy run, by default with the weights and arguments of `trained()`."""

    def save(state=None, iteration=1, **args):
        source = trained()
        return stock.save_legacy([state or source.state], source.args | args, tmp_path / "legacy", iteration).parent

    return save


@pytest.fixture
def hub_names(monkeypatch, tmp_path):
    """The hub names asked for. Each gets a tiny tokenizer, without the network."""
    asked = []
    tiny_tokenizer().save_pretrained(tmp_path / "hub")
    monkeypatch.setattr(hub, "cached", lambda name, files: asked.append(name) or tmp_path / "hub")
    return asked
