"""What a fresh interpreter does before its first token. `scripts/benchmark startup` times it."""

import json
import subprocess
import sys

import pytest

FIRST_TOKEN = """
import gc, json, sys
from megaroll import SamplingParams, load
with load(sys.argv[1], device="cpu") as engine:
    (result,) = engine.generate(["Once"], sampling_params=SamplingParams(max_tokens=1, ignore_eos=True))
assert result.generated_tokens and gc.isenabled()
print(json.dumps([list(sys.modules), gc.get_stats()[2]["collections"], gc.get_freeze_count()]))
"""
NOT_NEEDED = {
    *("transformers.modeling_utils", "transformers.generation.utils", "transformers.processing_utils"),
    *("transformers.models.llama.modeling_llama", "peft", "lm_eval", "datasets", "pandas", "scipy", "sklearn"),
    *("fastapi", "uvicorn", "typer", "soundfile", "av", "matplotlib"),
    *("megaroll.server", "megaroll.evaluation", "megaroll.rl", "megaroll.ops.cuda"),
}


@pytest.mark.heavy
def test_a_first_token_needs_no_heavy_import_and_hardly_a_full_collection(tiny):
    output = subprocess.check_output([sys.executable, "-P", "-c", FIRST_TOKEN, tiny()], text=True)
    modules, full_collections, frozen = json.loads(output)
    assert "transformers" in modules and not NOT_NEEDED.intersection(modules)
    # Where the interpreter freezes objects of its own, as 3.12 does, each large import ends in one.
    assert full_collections <= (4 if frozen else 1)
