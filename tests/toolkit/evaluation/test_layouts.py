"""Every layout gives the files of one process, to the bit. All share one launch."""

import json
import re
import shutil

from support import evaluation_ranks, forked
from support.evaluation import add_iteration, contents, write_lines, write_tasks
from support.evaluation_ranks import attached, through_python
from support.paths import FIXTURES
from support.tiny_hf import TEXT

FIXTURE = FIXTURES / "llama_tp2pp2_dist"


def test_layouts(training_run, tiny, task_folder, evaluate, offline, tmp_path):
    source = shutil.copytree(training_run, tmp_path / "run", ignore=shutil.ignore_patterns("iter_0000020"))
    add_iteration(source, 20, tiny(), edit=lambda tensor: tensor * float("nan"))
    questions = write_lines(tmp_path / "questions.jsonl", [{"prompt": word, "answer": 1} for word in TEXT.split()[:5]])
    texts = write_lines(tmp_path / "texts.jsonl", [{"text": TEXT}])
    sweep = [source, "--iterations", "all", "--tasks", "both,write,rolling", "--include-path", task_folder]
    sweep += ["--num-fewshot", 2, "--answers", questions, "-n", 2, "--max-tokens", 5, "--loss", texts]
    jobs = {"sweep": ([*sweep, "--max-length", 64], ["--pp", "--dp", "--tp"])}
    if FIXTURE.exists():  # Megatron-LM wrote it, and its tokenizer reads numbers
        write_tasks(tmp_path, words=list(map(str, range(1, 60))), prefix="ids_")
        tasks = ["--tasks", "ids_both,ids_write,ids_rolling", "--include-path", tmp_path]
        jobs["fixture"] = ([FIXTURE, *tasks], ["--tp"])

    commands = [
        list(map(str, ["eval", *arguments, flag, 2, "--output", tmp_path / f"{name}{flag}"]))
        for name, (arguments, flags) in jobs.items()
        for flag in flags
    ]
    python = {"model": str(tiny()), "folder": str(task_folder)}
    live = list(map(str, (tiny(), questions, texts, task_folder, tmp_path / "live--dp")))
    work = {"commands": commands, "python": python | {"pipeline_parallel": 2}, "attached": live}
    (tmp_path / "jobs.json").write_text(json.dumps(work))
    result = forked.run_ranks(2, evaluation_ranks.__file__, tmp_path / "jobs.json", **offline)
    assert result.returncode == 0, result.stderr
    assert (
        result.stderr.count("Iteration 20 is left out")
        == len(re.findall("Best checkpoint|clearly the best", result.stdout))
        == 3
    )

    for name, (arguments, flags) in jobs.items():
        evaluate(*arguments, output=name)
        for flag in flags:
            assert contents(tmp_path / f"{name}{flag}") == contents(tmp_path / name), (name, flag)
    expected = [through_python(**python), attached(*live[:-1], tmp_path / "live")]
    assert contents(tmp_path / "live--dp") == contents(tmp_path / "live")
    assert [json.loads((tmp_path / f"jobs.{rank}.json").read_text()) for rank in (0, 1)] == [expected] * 2
