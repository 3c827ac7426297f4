import datasets
import pytest
from support.command import run_here
from support.evaluation import add_iteration, write_tasks


@pytest.fixture(scope="session")
def offline(tmp_path_factory):
    """The environment in which `datasets` neither calls home nor fills the user's cache."""
    cache = tmp_path_factory.mktemp("datasets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", cache)
        patch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        yield {"HF_DATASETS_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory, offline):
    folder = tmp_path_factory.mktemp("tasks")
    write_tasks(folder)
    return folder


@pytest.fixture(scope="session")
def training_run(tmp_path_factory, tiny):
    """Iterations 10, 20 and 30, whose weights are those of `tiny(seed=iteration)`. Treat it as read-only."""
    run = tmp_path_factory.mktemp("run")
    for iteration in (10, 20, 30):
        add_iteration(run, iteration, tiny(seed=iteration))
    return run


@pytest.fixture
def evaluate(capfd, tmp_path):
    """Runs `megaroll eval` into `tmp_path / output`."""

    def run(*arguments, output="out", succeeds=True):
        result = run_here(capfd, "eval", *arguments, "--output", tmp_path / output)
        assert (result.returncode == 0) == succeeds, result.stderr
        return result

    return run


@pytest.fixture
def weight_loads(monkeypatch):
    """Lists each engine that is built, and the iteration of each swap."""
    from megaroll import TextEngine, loading

    events, build, swap = [], loading.build_model, TextEngine.update_weights

    def building(*arguments, **keywords):
        events.append("build")
        return build(*arguments, **keywords)

    def swapping(engine, source, *, iteration):
        events.append(iteration)
        swap(engine, source, iteration=iteration)

    monkeypatch.setattr(loading, "build_model", building)
    monkeypatch.setattr(TextEngine, "update_weights", swapping)
    return events
