"""What the checkpoint tests run on a model. As a script, `checkpoint_runs.py JOBS.json` writes JOBS.RANK.json."""

import json
import os
import re
import shlex
import sys
from pathlib import Path

import pytest

import megaroll
from megaroll import SamplingParams
from megaroll.cli.flags import parse_pairs

PROMPT = [(37 * position + 11) % 127 for position in range(24)]
COUNT = 8


def greedy(source, prompt=PROMPT, count=COUNT, **options):
    """The greedy tokens and their log-probabilities."""
    with megaroll.load(source, device="cpu", **options) as engine:
        (result,) = engine.generate([prompt], sampling_params=SamplingParams.greedy(max_tokens=count, ignore_eos=True))
    assert result.error is None
    return [result.generated_tokens, result.generated_log_probs]


def assert_matches(output, reference, tolerance=1e-4, prompt=PROMPT):
    """`reference(tokens)` gives another implementation's log-probabilities, [position, token]."""
    tokens, log_probs = output
    best = reference(prompt + tokens[:-1])[len(prompt) - 1 :].max(-1)
    assert tokens == best.indices.tolist()
    assert log_probs == pytest.approx(best.values.tolist(), abs=tolerance)


def our_warnings(caplog):
    """Newer releases of megatron-core log some of their own."""
    return [record.message for record in caplog.records if record.name.startswith("megaroll")]


def offered_overrides(message):
    """Each `--config-override` in an error or a warning, as a shell and then the command line read it."""
    words = re.findall(r"--config-override ((?:'[^']*'|[^\s'])+)", str(message))
    return [parse_pairs("--config-override", shlex.split(word.rstrip(",.;"))) for word in words]


def _run(job):
    try:
        return greedy(**job)
    except megaroll.MegarollError as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    results = {name: _run(job) for name, job in json.loads(path.read_text()).items()}
    path.with_suffix(f".{os.environ['RANK']}.json").write_text(json.dumps(results))
