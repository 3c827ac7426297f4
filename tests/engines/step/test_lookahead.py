"""Launching steps early under heavy traffic. The CPU's kernels do the GPU's work, so that there can be many steps."""

from array import array

import pytest
from support.results import bits, mixed_requests

from megaroll.engines.step.lookahead import Lookahead


@pytest.mark.parametrize(
    "options",
    [{}, {"max_batch_size": 4, "block_size": 1}, {"kv_cache_tokens": 160, "block_size": 4}, {"policy": "lpm"}],
    ids=str,
)
def test_it_changes_no_bit_and_leaks_no_block(new_engine, options):
    prompts, params = mixed_requests(31, max_tokens=40, repetition_penalty=1.0, presence_penalty=0.0)
    expected = bits(new_engine().generate(prompts, sampling_params=params))
    engine = new_engine(speculation=False, **options)
    loop, fed = engine._driver.loop, []
    loop._lookahead, launch = Lookahead(engine.scheduler, 128), loop.runner.launch

    def feed_and_launch(model_input):
        fed.append(bool(model_input.batch.feed))
        if model_input.batch.feed:
            model_input.batch.tokens = array(
                "i", loop.runner._outputs[-1].sampler_output.tokens[model_input.batch.feed].tolist()
            )
        launch(model_input)

    loop.runner.launch = feed_and_launch
    assert bits(engine.generate(prompts, sampling_params=params)) == expected
    assert sum(fed) > len(fed) / 2 and not loop.runner._outputs
    assert engine.scheduler.num_preemptions or "kv_cache_tokens" not in options
