"""Failures that are not the client's doing get status 500, and a line in the log."""

import shutil

import safetensors.torch
from support.server import listening, serving
from support.traffic import completion

FAILING_SERVER = """
from megaroll.cli import main
from megaroll.engines.step.model_input import StepPlan

plan = StepPlan.__post_init__

def fails_once(self):
    StepPlan.__post_init__ = plan
    raise MemoryError

StepPlan.__post_init__ = fails_once
main()
"""


def test_nan_logits(tiny, tmp_path):
    weights = shutil.copytree(tiny(), tmp_path / "model") / "model.safetensors"
    tensors = safetensors.torch.load(weights.read_bytes())
    tensors["model.norm.weight"][0] = float("nan")
    safetensors.torch.save_file(tensors, weights)
    with serving(weights.parent) as server:
        response = server.send("/v1/completions", completion([5, 6], n=4))
        assert response.status_code == 500 and "NaN" in response.text
        assert server.log.count("Error: A request failed at weight version 0: The logits hold NaN") == 1
        assert server.send("/v1/completions", completion([5, 6], logit_bias={"7": 1})).status_code == 500


def test_logits_that_the_client_made_infinite_are_its_own_fault(server):
    response = server.send("/v1/completions", completion([5, 6], logit_bias={"7": 1e300}))
    assert response.status_code == 400 and "logit_bias" in response.text


def test_a_step_that_raises_is_logged_with_its_traceback(tiny, tmp_path):
    (tmp_path / "serve.py").write_text(FAILING_SERVER)
    with listening(tmp_path / "serve.py", "serve", tiny(), "--port", 0, fork=True) as server:
        statuses = [server.send("/v1/completions", completion([5, 6])).status_code for _ in range(2)]
        assert statuses == [500, 200]
        assert "Traceback" in server.log and "in fails_once" in server.log
