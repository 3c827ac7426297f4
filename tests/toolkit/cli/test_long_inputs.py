"""`generate` holds only the prompts in flight, and its results do not show it."""

import json

import pytest
from support import forked, small_window
from support.command import parse_rows, run_here

import megaroll
from megaroll.cli import batch_job, spool
from megaroll.engines.frontend.intake import Intake
from megaroll.results_file import ResultsFile

NUM_PROMPTS = 300


@pytest.fixture
def command(tiny, tmp_path):
    lines = [json.dumps(f"Story {number}:") for number in range(NUM_PROMPTS)]
    lines[-1] = "{cut"
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    files = ["--input", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl"]
    return ["generate", tiny(), *files, "--n", 2, "--max-tokens", 2, "--max-batch-size", 4, "--resume"]


def test_few_prompts_are_in_flight_and_the_samples_are_those_of_one_call(capfd, command, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Intake, "window", 16)
    monkeypatch.setattr(batch_job, "ROWS_PER_CHUNK", 4)
    monkeypatch.setattr(spool, "_BYTES_IN_MEMORY", 1)
    events = []
    make, write, share = Intake.for_generating, ResultsFile.write, batch_job.launch.on_first_rank

    def sharing(work, ranks):
        shared = share(work, ranks)
        events.extend(["read"] * len(shared) if isinstance(shared, list) else [])
        return shared

    monkeypatch.setattr(batch_job.launch, "on_first_rank", sharing)
    monkeypatch.setattr(Intake, "for_generating", lambda *given: events.append("made") or make(*given))
    monkeypatch.setattr(ResultsFile, "write", lambda *given: events.append("written") or write(*given))
    assert f"line {NUM_PROMPTS}: not valid JSON" in run_here(capfd, *command).stderr
    assert events[0] == "written"  # the malformed last row
    del events[0]
    for kind, most in (("made", 8), ("read", 8 + 4)):
        in_flight = [events[:end].count(kind) - events[:end].count("written") for end in range(len(events))]
        assert 8 <= max(in_flight) <= most

    seed = json.loads((tmp_path / "out.jsonl.run.json").read_text())["chosen"]["random_seed"]
    with megaroll.load(tiny(), random_seed=seed) as engine:
        texts = [f"Story {number}:" for number in range(NUM_PROMPTS - 1)]
        expected = engine.generate(texts, sampling_params=megaroll.SamplingParams(n=2, max_tokens=2))
    whole = (tmp_path / "out.jsonl").read_bytes()
    assert [row["tokens"] for row in parse_rows(whole.decode())[:-2]] == [each.generated_tokens for each in expected]

    (tmp_path / "out.jsonl").write_bytes(whole[: len(whole) // 3])
    assert run_here(capfd, *command).returncode == 0
    assert (tmp_path / "out.jsonl").read_bytes() == whole


@pytest.mark.heavy
@pytest.mark.parametrize("layout", ["--dp", "--pp", "--ep"])
def test_ranks_take_prompts_in_step(capfd, tiny, tmp_path, layout):
    lines = [json.dumps("Story " * (number % 9) * (100 if number % 20 == 1 else 1)) for number in range(60)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))  # some are empty, and some too long
    command = ["generate", tiny("mixtral"), "--input", tmp_path / "in.jsonl", "--n", 2, "--max-tokens", 4]
    command += ["--stop", "e", "--max-batch-size", 4, "--output", tmp_path / "out.jsonl", "--resume"]
    assert run_here(capfd, *command).returncode == 0
    expected = (tmp_path / "out.jsonl").read_bytes()
    (tmp_path / "out.jsonl").write_bytes(expected[: len(expected) // 10])
    done = forked.run_ranks(2, small_window.__file__, *command, layout, 2)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "out.jsonl").read_bytes() == expected
