import pytest

import megaroll


@pytest.fixture(scope="module")
def model(tiny):
    """One loaded model and its tokenizer, for engines with different options."""
    with megaroll.load(tiny()) as engine:
        yield engine.model, engine.text_generation_controller.tokenizer


@pytest.fixture
def new_engine(model):
    engines = []

    def make(**options):
        engines.append(megaroll.TextEngine(megaroll.TextGenerationController(*model), **options))
        return engines[-1]

    yield make
    for engine in engines:
        assert not engine.scheduler.requests and not any(any(pool.holders) for pool in engine.scheduler.pools), "a leak"
        engine.close()


@pytest.fixture
def engine(new_engine):
    return new_engine()
