"""Every command and Python example of the docs runs, page by page, with tiny models under the real ones' names."""

import functools
import re
import runpy
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import datasets
import lm_eval
import pytest
from lm_eval.tasks import TaskManager
from support.command import MEGAROLL, ROOT, run, run_here
from support.doc_examples import PAGES, blocks, commands, furnish
from support.server import listening
from support.tiny_vlm import picture
from trl import GRPOConfig

import megaroll
from megaroll import rl

# Set-up, tests, benchmarks, and what needs several machines or Ray. Only their scripts' presence is checked.
NOT_RUN = re.compile(r"pip install|verl|^ray |scripts/(test|benchmark|gpu-|launch/(multi-node|slurm))")
SHORTER = {
    "speak": ["--max-frames", "4"],
    "eval": ["--max-length", "64"],
    "grpo.py": ["--steps", "6", "--prompts", "2", "--unseen", "2"],
    "tool_use.py": ["--steps", "1", "--prompts", "1", "--latency", "0"],
    "overlap.py": ["--steps", "1", "--prompts", "1", "--latency", "0"],
}


def rl_names():
    def your_loss(values, rollouts):
        return sum(value.sum() for value in values)

    def your_reward(completions, **_):
        return [float(len(text)) for text in completions]

    small = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 4}
    return {
        "batches": [["Once upon a time"], ["The sky is"]],
        "your_loss": your_loss,
        "your_reward": your_reward,
        "config": GRPOConfig("trl", use_cpu=True, bf16=False, report_to=[], **small),
        "dataset": datasets.Dataset.from_dict({"prompt": ["The sky is"] * 2}),
    }


def vision_names():
    model = rl.training_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    given = {"prompts": ["<image> is"], "images": [picture(0)], "params": megaroll.SamplingParams(max_tokens=2)}
    return given | {"llava_model": model, "tokenizer": model.tokenizer, "rl": rl}


READERS_OWN = {"rl.md": rl_names, "lora.md": rl_names, "vision.md": vision_names}  # names left to the reader


class Reader:
    """Follows one page. Without `real_ranks`, a command for several ranks runs as one."""

    def __init__(self, capfd, servers, real_ranks):
        self.capfd, self.servers, self.real_ranks = capfd, servers, real_ranks
        self.urls = {}  # by the docs' port

    def with_real_urls(self, text):
        return re.sub(r"http://127\.0\.0\.1:(\d+)", lambda match: self.urls[match[1]], text)

    def shell(self, words):
        for script in (word for word in words if word.startswith("scripts/")):
            assert (ROOT / script).exists()
        if NOT_RUN.search(" ".join(words)):
            return
        words = [self.with_real_urls(word) for word in words if word != "&"]
        words += [flag for name, flags in SHORTER.items() if name in map(_name, words) for flag in flags]
        words += ["--include-path", "tasks"] if "--tasks" in words else []
        start = next((at for at, word in enumerate(words) if _name(word) in ("megaroll", "one-node")), None)
        if start is not None and words[start + 1] in ("serve", "route"):
            return self._listen(words[start + 1 :])
        if self.real_ranks or words[0] == "curl":
            done = run("env", *map(_located, words), PYTHON=sys.executable)
        elif start is not None:
            done = run_here(self.capfd, *_without(words[start + 1 :], "--tp", "--pp", "--ep", "--dp"))
        else:
            return _run_script(words)
        assert done.returncode == 0 and not re.search(r"[1-9]\d* failed", done.stderr), (words, done.stderr[-3000:])

    def _listen(self, words):
        port = words[words.index("--port") + 1] if "--port" in words else "8000"
        server = listening(MEGAROLL, *_without(words, "--port"), "--port", 0, fork=not self.real_ranks)
        self.urls[port] = self.servers.enter_context(server).url


def _run_script(words):
    (start,) = (at for at, word in enumerate(words) if word.endswith(".py"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", words[start:])
        runpy.run_path(str(ROOT / words[start]), run_name="__main__")


def _name(word):
    return Path(word).name


def _located(word):
    if word == "scripts/megaroll":  # which would set up
        return MEGAROLL
    return ROOT / word if word.startswith("scripts/") else word


def _without(words, *flags):
    return [word for before, word in zip(["", *words], words, strict=False) if not {before, word} & {*flags}]


def _needs_ranks(page):
    shell = "".join(code for language, code in blocks(page) if language == "sh")
    return re.search(r"torchrun|--[tped]p ", shell)


@pytest.fixture(scope="module")
def furnished(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("furnished"))


@pytest.mark.parametrize(
    ("page", "real_ranks"),
    [pytest.param(page, False, id=page.name) for page in PAGES if blocks(page)]
    + [
        pytest.param(page, True, id=f"{page.name}-ranks", marks=pytest.mark.slow)
        for page in PAGES
        if _needs_ranks(page)
    ],
)
def test_page(page, real_ranks, furnished, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(shutil.copytree(furnished, tmp_path / "work"))
    monkeypatch.setenv("PATH", str(MEGAROLL.parent), prepend=":")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    tasks = TaskManager(include_path="tasks", include_defaults=False)
    monkeypatch.setattr(lm_eval, "simple_evaluate", functools.partial(lm_eval.simple_evaluate, task_manager=tasks))
    names = {"__name__": "example"} | READERS_OWN.get(page.name, dict)()
    with ExitStack() as servers:
        reader = Reader(capfd, servers, real_ranks)
        for language, code in blocks(page):
            assert language in ("sh", "python", "json", "yaml", "text"), code
            if language == "python":
                exec(reader.with_real_urls(code), names)
            for words in commands(code) if language == "sh" else ():
                reader.shell(words)
