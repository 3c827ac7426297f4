"""Scoring sequences that share a prefix."""

import random

import pytest
from support.results import bits, random_prompt


def branching_pairs(rng, count):
    """Each pair repeats some of an earlier one, and is split at a random place."""
    texts = [random_prompt(rng, 2, 30)]
    for _ in range(count - 1):
        earlier = rng.choice(texts)
        text = earlier[: rng.choice([0, len(earlier), rng.randint(1, len(earlier))])]
        texts.append((text + random_prompt(rng, max(0, 2 - len(text)), 9))[:40])
    cuts = [rng.choice([1, len(text) - 1, rng.randint(1, len(text))]) for text in texts]
    return [text[:cut] for text, cut in zip(texts, cuts, strict=True)], [
        text[cut:] for text, cut in zip(texts, cuts, strict=True)
    ]


def count_work(engine):
    """The tokens that the model is fed, and the rows of logits that it makes."""
    runner, counts = engine._driver.loop.runner, [0, 0]

    def launch(model_input, real=runner.launch):
        counts[0] += len(model_input.batch.tokens)
        counts[1] += len(model_input.batch.outputs)
        real(model_input)

    runner.launch = launch
    return counts


@pytest.mark.parametrize("seed", range(12))
def test_sharing_changes_no_bit_however_tight_the_engine(new_engine, seed):
    rng = random.Random(seed)
    pairs = branching_pairs(rng, 60)
    alone = new_engine(prefix_caching=False).score(*pairs, top_logprobs=1)
    engine = new_engine(
        block_size=rng.choice([1, 4, 16]),
        kv_cache_tokens=rng.choice([48, 96, 2000]),
        max_batch_size=rng.choice([2, 5, 128]),
        max_batch_tokens=rng.choice([7, 512]),
    )
    for _ in range(2):  # the second time, from whatever the first left in the prefix cache
        assert bits(engine.score(*pairs, top_logprobs=1)) == bits(alone)
    assert [result.generated_tokens for result in alone] == pairs[1]


def test_a_context_and_its_logits_are_computed_once(engine):
    context, counts = list(range(1, 38)), count_work(engine)
    engine.score([context] * 4, [[50], [51], [52], [53]])
    assert counts == [37, 1]

    engine.reset_prefix_cache()
    counts[:] = 0, 0
    results = engine.score([context] * 3, [[50, 60, 70], [51, 61], [50, 60, 71, 80]])
    assert counts == [37 + 2 + 1 + 1, 1 + 2 + 1 + 1]
    assert [result.num_cached_tokens for result in results] == [0, 37, 39]


def test_examples_before_every_question_are_computed_once(engine):
    examples, counts = list(range(1, 97)), count_work(engine)
    contexts = [[*examples, 100 + question, 7, 8] for question in range(50) for _ in range(3)]
    engine.score(contexts, [[10, 11], [12, 13], [14, 15]] * 50)
    assert counts[0] == 96 + 50 * (3 + 3)


@pytest.mark.parametrize("aborted", range(4))
def test_the_others_of_a_group_outlive_one_that_is_aborted(new_engine, aborted):
    pairs = [[1, 2]] * 4, [[3, 4, 5, 6], [3, 7, 8, 9], [3, 7, 10, 11], [3, 7, 10, 12, 13]]
    expected, engine = bits(new_engine().score(*pairs)), new_engine()
    runner = engine._driver.loop.runner

    def launch(model_input, real=runner.launch):
        engine.scheduler.abort_request(aborted)
        real(model_input)

    runner.launch = launch
    found = bits(engine.score(*pairs))
    assert found.pop(aborted) != expected.pop(aborted)
    assert found == expected
