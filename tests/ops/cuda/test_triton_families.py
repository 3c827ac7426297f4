"""Each row of support/families.py on the Triton kernels."""

import pytest
from support import new_blocks
from support.families import cases, unless_refused
from support.tiny_hf import reference_greedy

import megaroll
from megaroll import SamplingParams, rl

pytest.importorskip("triton")
from megaroll.models.stages.cuda import CudaStage

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("few_programs", "graphs_on_demand")]
PROMPT = [7, 8, 9, 30, 41, 5, 17, 3]  # the second token that follows it leaves a row's window


@pytest.mark.parametrize("name", cases(costly=True))
def test_it_matches_transformers_and_its_training_pass(device, tiny, name):
    with unless_refused(name, "triton"):
        with megaroll.load(tiny(name), device=device, kv_cache_tokens=512) as engine:
            assert type(engine._driver.loop.runner.stage) is CudaStage
            (result,) = engine.generate([PROMPT], sampling_params=SamplingParams.greedy(max_tokens=2, ignore_eos=True))
        tokens, log_probs = reference_greedy(tiny(name), PROMPT, 2)
        assert result.generated_tokens == tokens
        assert result.generated_log_probs == pytest.approx(log_probs, abs=5e-4)
        model = rl.training_model(tiny(name), device=device)
        (values,) = new_blocks.training_log_probs(model, [(PROMPT, tokens, None)])
        assert values.tolist() == result.generated_log_probs
