"""Each row of support/families.py on the Triton kernels."""

import pytest
import transformers
from packaging.version import Version
from support import new_blocks
from support.families import cases, unless_refused
from support.tiny_hf import reference_greedy

import megaroll
from megaroll import SamplingParams, rl

pytest.importorskip("triton")
from megaroll.models.stages.cuda import CudaStage

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("few_programs", "graphs_on_demand")]
PROMPT = [7, 8, 9, 30, 41, 5, 17, 3]  # the second token that follows it leaves a row's window
# Older releases of transformers ignore these rows' `swiglu_limit`, cap on the scores and `rotary_dim`.
FOR_OLD_TRANSFORMERS = {
    "gpt_oss": {"swiglu_limit": 7.0},
    "gemma2": {"attn_logit_softcapping": None},
    "minimax_m2": {"partial_rotary_factor": 0.5},
}


@pytest.mark.parametrize("name", cases(costly=True))
def test_it_matches_transformers_and_its_training_pass(device, tiny, name):
    is_old = Version(transformers.__version__) < Version("5.27")
    folder = tiny(name, **FOR_OLD_TRANSFORMERS.get(name, {}) if is_old else {})
    with unless_refused(name, "triton"):
        with megaroll.load(folder, device=device, kv_cache_tokens=512) as engine:
            assert type(engine._driver.loop.runner.stage) is CudaStage
            (result,) = engine.generate([PROMPT], sampling_params=SamplingParams.greedy(max_tokens=2, ignore_eos=True))
        tokens, log_probs = reference_greedy(folder, PROMPT, 2)
        assert result.generated_tokens == tokens
        assert result.generated_log_probs == pytest.approx(log_probs, abs=5e-4)
        model = rl.training_model(folder, device=device)
        (values,) = new_blocks.training_log_probs(model, [(PROMPT, tokens, None)])
        assert values.tolist() == result.generated_log_probs
