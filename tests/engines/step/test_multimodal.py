"""Embeddings that a request brings, and the salts of its prefix keys, on a text model."""

import hashlib

import pytest
import torch
from support.results import bits

import megaroll
from megaroll import SamplingParams
from megaroll.base.prefix_hash import extend_keys
from megaroll.controllers.request import MultimodalPlaceholder


def test_a_salt_changes_the_keys_from_its_block_on():
    def keys(*salts):
        found = []
        extend_keys(found, range(16), 4, salts)
        return found

    plain, salted = keys(), keys((5, b"a"))
    assert [a == b for a, b in zip(plain, salted, strict=True)] == [True, False, False, False]
    assert len({salted[1], keys((6, b"a"))[1], keys((5, b"b"))[1], keys((5, b"a"), (5, b"b"))[1]}) == 4


@pytest.mark.parametrize("chunk", [7, 512])
def test_a_tokens_own_embeddings_give_its_bits(tiny, chunk):
    params, prompt = SamplingParams(seed=1, max_tokens=5), list(range(10, 60))
    with megaroll.load(tiny(), max_batch_tokens=chunk, block_size=4) as engine:
        table, scheduler = engine.model.state_dict()["embedding.word_embeddings.weight"], engine.scheduler

        def with_inserted(tokens):
            request_id = scheduler.add_request(
                prompt_tokens=prompt[:9] + [0] * 20 + prompt[29:], inference_parameters=params
            )
            key = hashlib.sha256(repr(tokens).encode()).digest()
            scheduler.requests[request_id].decoding.add_placeholder(
                MultimodalPlaceholder(9, 20, key, lambda: table[torch.tensor(tokens)])
            )
            engine.run_engine()
            return scheduler.completed_request_pool.pop(request_id)

        middles = [prompt[9:29], prompt[9:29][::-1], prompt[9:29]]
        results = [with_inserted(middle) for middle in middles]
        wanted = engine.generate([prompt[:9] + middle + prompt[29:] for middle in middles], sampling_params=params)
    assert bits(results) == bits(wanted)
    assert [result.num_cached_tokens for result in results] == [0, 8, 48]
