import json
from contextlib import closing

import pytest

from megaroll.base.errors import InvalidInputError
from megaroll.results_file import ResultsFile

SETTINGS = {"n": 2, "temperature": 1.0, "input": "abc", "num_prompts": 3}
CHOSEN = {"random_seed": 7, "iteration": None}
ORDER = [2, 0, 1]


def rows_of(index, reason="stop"):
    return [{"index": index, "sample": sample, "text": "é\u2028", "finish_reason": reason} for sample in range(2)]


def run(path, finish=True, failing=(), **mode):
    with closing(ResultsFile(path, SETTINGS, **mode)) as file:
        file.start(file.chosen or CHOSEN)
        for index in ORDER:
            if index not in file.done:
                file.write(rows_of(index, "error" if index in failing else "stop"))
        if finish:
            file.finish()
    return file


def test_a_file_cut_at_any_byte_resumes_to_the_same_bytes(tmp_path):
    path = tmp_path / "out.jsonl"
    run(path, finish=False)
    unsorted = path.read_bytes()
    for size in range(len(unsorted) + 1):
        path.write_bytes(unsorted[:size])
        file = run(path, resume=True)
        assert file.done == set(ORDER[: unsorted[:size].count(b"\n") // 2])
        assert file.chosen == (CHOSEN if size else {})
        assert list(map(json.loads, path.read_text().splitlines())) == [*rows_of(0), *rows_of(1), *rows_of(2)]


def test_failed_prompts_are_tried_again(tmp_path):
    path = tmp_path / "out.jsonl"
    run(path, failing=[1])
    assert run(path, resume=True, finish=False).done == {0, 2}
    assert run(path, resume=True).done == {0, 1, 2}
    assert [json.loads(line)["finish_reason"] for line in path.read_text().splitlines()] == ["stop"] * 6


def test_refusals_leave_the_file_alone(tmp_path):
    path, record = tmp_path / "out.jsonl", tmp_path / "out.jsonl.run.json"
    run(path)

    def refused(cause, settings=SETTINGS, **mode):
        before = path.read_bytes()
        with pytest.raises(InvalidInputError, match=cause):
            ResultsFile(path, settings, **mode)
        assert path.read_bytes() == before

    refused("exists; pass --resume")
    refused("temperature 1.0, not 0.5", SETTINGS | {"temperature": 0.5}, resume=True)
    refused("another input", SETTINGS | {"input": "xyz"}, resume=True)
    with closing(ResultsFile(path, SETTINGS, overwrite=True)):
        refused("Another run", resume=True)
    path.write_bytes(path.read_bytes() + b"a note\n")
    refused("line 7 is not a result", resume=True)
    record.unlink()
    refused("missing or damaged", resume=True)

    assert run(path, overwrite=True).done == set()
    assert len(path.read_text().splitlines()) == 6


def test_links_and_permissions_survive(tmp_path):
    (tmp_path / "real.jsonl").touch(0o600)
    (tmp_path / "link.jsonl").symlink_to("real.jsonl")
    run(tmp_path / "link.jsonl")
    assert (tmp_path / "link.jsonl").is_symlink()
    assert (tmp_path / "real.jsonl").stat().st_mode & 0o777 == 0o600
    assert len((tmp_path / "real.jsonl").read_text().splitlines()) == 6


def test_the_second_of_two_runs_on_a_new_output_is_told_of_the_first(tmp_path):
    path = tmp_path / "out.jsonl"
    first, second = (ResultsFile(path, SETTINGS, resume=True) for _ in range(2))
    with closing(first):
        first.start(CHOSEN)
        with pytest.raises(InvalidInputError, match="Another run is writing"):
            second.start(CHOSEN)
        first.write(rows_of(0))
        first.finish()
    written = path.read_bytes()
    with pytest.raises(InvalidInputError, match=r"Another run wrote .* --resume"):
        second.start(CHOSEN)
    assert path.read_bytes() == written
