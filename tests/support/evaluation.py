"""Task files and training runs for the evaluation tests."""

import json
import os
import random
import shutil

import pytest
import yaml
from support import command

from megaroll.checkpoints.megatron.writer import save_iteration
from megaroll.checkpoints.source import open_checkpoint

WORDS = ["the", "little", "model", "said", "that", "sky", "is", "blue", "and", "light", "of", "sun", "in", "air"]


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_task(folder, name, rows, **config):
    data = {"data_files": {"test": str(write_lines(folder / f"{name}.jsonl", rows))}}
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"} | config
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))


def write_tasks(folder, words=WORDS, prefix=""):
    """A task of each of lm-eval's kinds, and a group of two."""
    rng = random.Random(0)

    def text(low, high):
        return " ".join(rng.choices(words, k=rng.randint(low, high)))

    def metrics(*names):
        return [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in names]

    choosing = {"output_type": "multiple_choice", "doc_to_target": "label", "doc_to_choice": "choices"}
    rows = [{"q": text(3, 9), "choices": [text(1, 3) for _ in range(3)], "label": rng.randrange(3)} for _ in range(12)]
    shots = {"fewshot_split": "test", "fewshot_delimiter": " \n"}
    write_task(
        folder,
        f"{prefix}choice",
        rows,
        doc_to_text="{{q}}",
        metric_list=metrics("acc", "acc_norm"),
        **choosing,
        **shots,
    )
    write_task(folder, f"{prefix}pairs", rows, doc_to_text="", num_fewshot=0, metric_list=metrics("acc"), **choosing)
    write_task(
        folder,
        f"{prefix}write",
        [{"q": text(3, 9), "a": text(1, 1)} for _ in range(6)],
        output_type="generate_until",
        doc_to_text="{{q}}",
        doc_to_target="{{a}}",
        generation_kwargs={"until": ["e", "7"], "max_gen_toks": 12},
        metric_list=metrics("exact_match"),
        **shots,
    )
    documents = [{"text": text(2, 60)} for _ in range(4)]
    write_task(
        folder,
        f"{prefix}rolling",
        documents,
        output_type="loglikelihood_rolling",
        doc_to_target="{{text}}",
        doc_to_text="",
    )
    members = [f"{prefix}choice", f"{prefix}pairs"]
    group = {"group": f"{prefix}both", "task": members, "aggregate_metric_list": [{"metric": "acc"}]}
    (folder / f"{prefix}both.yaml").write_text(yaml.safe_dump(group))


def add_iteration(run, iteration, model, edit=lambda tensor: tensor):
    """Save the Hugging Face `model` as an iteration of `run`."""
    checkpoint = open_checkpoint(model)

    def read(*arguments):
        return edit(checkpoint.read(*arguments))

    return save_iteration(checkpoint.architecture, read, run, iteration, checkpoint.load_tokenizer(), [0])


def figures(output):
    rows = map(json.loads, (output / "results.jsonl").read_text().splitlines())
    return {(row["iteration"], row["task"], row["metric"]): (row["value"], row["stderr"]) for row in rows}


def samples(output, iteration, task):
    return list(map(json.loads, (output / "samples" / str(iteration) / f"{task}.jsonl").read_bytes().splitlines()))


def in_browser(page, scratch):
    """The page's HTML after Chromium has run its script."""
    if (browser := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("needs chromium on PATH")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", f"--user-data-dir={scratch / 'profile'}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    return command.run(browser, *flags, "--dump-dom", page.as_uri()).stdout


def contents(output):
    """All that a sweep has stored, but the times of the checkpoints' files."""
    files = [output / "results.jsonl", *output.glob("samples/*/*")]
    return {str(file.relative_to(output)): file.read_bytes() for file in files}
