import pytest
from support.tiny_speech import SMALL, never_ending, save_tiny_speech

import megaroll
from megaroll.models.speech.codec import Codec


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    """The folder of a model that sometimes draws its end token."""
    return save_tiny_speech(tmp_path_factory.mktemp("speaker"))


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """The folder of one that never does."""
    return save_tiny_speech(tmp_path_factory.mktemp("talker"), change=never_ending)


@pytest.fixture(scope="session")
def controllers(speaker, talker):
    with megaroll.load(speaker, **SMALL) as first, megaroll.load(talker, **SMALL) as second:
        yield first.text_generation_controller, second.text_generation_controller


@pytest.fixture
def new(controllers):
    """`new(ends=False, **options)` is a fresh engine. None may leak a request or a block."""
    engines = []

    def make(ends=False, **options):
        engines.append(megaroll.SpeechEngine(controllers[not ends], **SMALL | options))
        return engines[-1]

    yield make
    for engine in engines:
        scheduler = engine.scheduler
        assert not scheduler.requests and not scheduler.completed_request_pool and not engine._codec_states._open
        assert scheduler.pool.num_available == scheduler.pool.num_blocks
        engine.close()


@pytest.fixture
def decoded(monkeypatch):
    """The frames of each piece that the codec decodes. `decoded.after_piece` is called after each."""

    class Pieces(list):
        after_piece = staticmethod(lambda: None)

    pieces, decode = Pieces(), Codec.decode

    def watched(codec, frames, state):
        done = 0
        for samples in decode(codec, frames, state):
            pieces.append(frames[done : (done := done + len(samples) // 2048)].tolist())
            pieces.after_piece()
            yield samples

    monkeypatch.setattr(Codec, "decode", watched)
    return pieces
