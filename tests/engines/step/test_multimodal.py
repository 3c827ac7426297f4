"""Embeddings that a request brings, and the salts of its prefix keys, on a text model."""

import functools
import hashlib
import random

import pytest
import torch
from support.results import bits
from transformers import AutoModelForCausalLM

import megaroll
from megaroll import SamplingParams
from megaroll.base.prefix_hash import extend_keys
from megaroll.controllers.request import MultimodalPlaceholder
from megaroll.engines.step import multimodal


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


@pytest.mark.parametrize("num_fitting", [0, 1, 2, 5])
def test_the_encoder_cache_never_evicts_what_its_step_needs(tiny, monkeypatch, num_fitting):
    choices = random.Random(num_fitting)
    with megaroll.load(tiny()) as engine:
        width = engine.model.architecture.hidden_size
        monkeypatch.setattr(multimodal, "CACHE_BYTES", max(num_fitting * 4 * width, 1))
        cache = multimodal.EncoderCache(engine.model)
        num_misses = 0
        for _ in range(50):
            images = choices.choices(range(5), k=choices.randint(1, 4))
            step = multimodal.MultimodalInput()
            for row, image in enumerate(images):
                load = functools.partial(torch.full, (1, width), float(image))
                step.add([MultimodalPlaceholder(0, 1, bytes([image]), load)], range(1), row)
            cache.load_sources(step)
            num_misses += len(step.sources)
            assert cache.merge_into(torch.empty(len(images), width), step)[:, 0].tolist() == images
            assert len(cache._cache) <= max(num_fitting, 1)
    assert (num_misses == 5) == (num_fitting == 5)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("chunk", [7, 512])
def test_a_position_need_not_be_its_slot_in_the_cache(tiny, family, chunk):
    """From the placeholder on, RoPE and a learned table see positions that lie 6 before the tokens' own."""
    prompt = list(range(10, 40))
    with megaroll.load(tiny(family), max_batch_tokens=chunk, block_size=4) as engine:
        embeddings = engine.model.embed(torch.tensor(prompt[9:10]), torch.tensor([3]))
        params = SamplingParams(seed=1, max_tokens=5, ignore_eos=True)
        request_id = engine.scheduler.add_request(prompt_tokens=prompt, inference_parameters=params)
        placeholder = MultimodalPlaceholder(9, 1, b"key", lambda: embeddings, position_delta=6)
        engine.scheduler.requests[request_id].decoding.add_placeholder(placeholder)
        engine.run_engine()
        result = engine.scheduler.completed_request_pool.pop(request_id)

    ids = torch.tensor([prompt + result.generated_tokens])
    positions = torch.arange(ids.shape[1])
    reference = AutoModelForCausalLM.from_pretrained(tiny(family), dtype=torch.float32)

    def log_probs(position_ids):
        # With no mask, transformers would take positions that go back for the start of a packed sequence.
        logits = reference(ids, position_ids=position_ids[None], attention_mask=torch.ones_like(ids)).logits
        return logits[0, len(prompt) - 1 : -1].log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0].tolist()

    assert result.generated_log_probs == pytest.approx(log_probs(positions - 6 * (positions >= 9)), abs=1e-4)
    assert result.generated_log_probs != pytest.approx(log_probs(positions), abs=1e-3)
