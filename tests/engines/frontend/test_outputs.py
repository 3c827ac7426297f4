"""Deltas and cursors, on requests that are filled in by hand."""

import pickle
import random

import pytest

from megaroll import SamplingParams, SpeechParams
from megaroll.base.errors import Failure, FailureKind
from megaroll.controllers.request import Request
from megaroll.controllers.speech.request import SpeechRequest
from megaroll.engines.frontend.outputs import Cursor


def new_request(speaks=False):
    shared = {"request_id": 0, "prompt": None, "prompt_tokens": [1, 2]}
    if speaks:
        return SpeechRequest(sampling_params=SpeechParams(), **shared)
    lists = {name: [] for name in ("generated_top_logprobs", "prompt_log_probs", "prompt_top_logprobs")}
    return Request(sampling_params=SamplingParams(), generated_text="", routed_experts=[], **lists, **shared)


def add_token(request, rng):
    token = rng.randrange(100)
    request.generated_tokens.append(token)
    request.generated_log_probs.append(-rng.random())
    request.weight_versions.append(rng.randrange(3))
    if isinstance(request, SpeechRequest):
        request.frames.append([token, 1])
        request.frame_log_probs.append([-rng.random(), -1.0])
    else:
        request.generated_text += rng.choice(["", "a", "é b"])
        request.generated_top_logprobs.append({token: -rng.random()})
        request.routed_experts.append([[token % 4]])


@pytest.mark.parametrize("speaks", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_deltas_rebuild_the_request_however_they_are_taken_and_merged(speaks, seed):
    rng = random.Random(seed)
    original = new_request(speaks)
    copy = new_request(speaks)
    for _ in range(rng.choice([0, 3])):  # a resumed request starts with tokens on every rank
        for request in (original, copy):
            request.generated_tokens.append(5)
            for name in set(request.PER_TOKEN) - {"generated_tokens"}:
                if getattr(request, name) is not None:
                    getattr(request, name).append(None)
    sender = Cursor(original, 7, reader_has_copy=True)
    receiver = Cursor(copy, 7, reader_has_copy=True)
    original.num_cached_tokens = 1
    if not speaks:
        original.prompt_log_probs.append(-0.5)
        original.prompt_top_logprobs.append({2: -0.5})

    unsent = None
    while original.finish_reason is None:
        for _ in range(rng.randrange(3)):
            add_token(original, rng)
        if rng.random() < 0.1:
            original.close(*rng.choice([("stop",), ("error", Failure(FailureKind.INTERNAL, "It broke."))]))
        if unsent is None:
            unsent = sender.advance()
        else:
            unsent.merge(sender.advance())
        if original.finish_reason or rng.random() < 0.5:
            receiver.apply(pickle.loads(pickle.dumps(unsent)))
            unsent = None
    assert copy.serialize() == original.serialize()
    assert (copy.failure, copy.status) == (original.failure, original.status)


def test_text_that_a_follower_has_added_by_aborting_is_not_repeated():
    original = new_request()
    copy = new_request()
    sender = Cursor(original, 0, reader_has_copy=True)
    receiver = Cursor(copy, 0, reader_has_copy=True)
    original.generated_text = "sent"
    receiver.apply(sender.advance())
    for request in (original, copy):
        request.generated_text = "sent, held back"
        request.close("abort")
    receiver.apply(sender.advance())
    assert copy.generated_text == "sent, held back"
