"""Damaged prompts, task files, images and earlier results either work or give one line that names them."""

import json

import numpy as np
import pytest
import torch
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from support import tiny_vlm
from support.evaluation import add_iteration, write_lines, write_task
from support.fuzzing import fuzz
from typer.main import get_command

from megaroll import SamplingParams
from megaroll.base.errors import InvalidInputError
from megaroll.cli import app, eval_inputs, prompts
from megaroll.cli.request_flags import RowParams
from megaroll.controllers import pictures
from megaroll.evaluation.answers import AnswersTask
from megaroll.results_file import json_line

ROWS = [
    {"prompt": "Once upon", "answer": 7, "text": "a time", "structured_output": {"choice": ["a", "b"]}, "lora": "x"},
    {"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}], "answers": ["1/2"], "text": "é"},
    {"prompt_tokens": [5, 17], "target": "#### 3", "text": "the sky", "images": []},
]
FILES = {
    "rows.jsonl": "".join(json.dumps(row) + "\n" for row in ROWS).encode(),
    "rows.json": json.dumps({"data": ROWS}, indent=1).encode(),
    "rows.csv": b'A title\r\nprompt;answer;text;image\r\n"a;""b""\nc";1;x;\r\nd;2;y;\r\n',
    "rows.tsv": "prompt_tokens\tanswers\ttext\n1,2\t[3]\tx\n".encode("utf-16"),
    "rows.txt": "\ufeffOnce upon\n\na time\n".encode(),
}
COMMAND = get_command(app)


def command(*arguments):
    """Without what turns an error into a line."""
    COMMAND.main(list(map(str, arguments)), standalone_mode=False)


@pytest.mark.parametrize("name", FILES)
def test_prompts(name, tmp_path):
    (path := tmp_path / name).write_bytes(FILES[name])
    each = RowParams(SamplingParams(), None, None, None, uses_rows=True)

    def read():
        for prompt in each.checked(prompts.from_file(path, chat=True), warns=False):
            assert prompt.error or each.of(prompt)
            json_line({"input": prompt.row, "error": prompt.error}).encode()

    fuzz(tmp_path, read, 200)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.csv"])
def test_answers_and_texts(name, tmp_path):
    (path := tmp_path / name).write_bytes(FILES[name])
    unset = dict.fromkeys(("prompt_field", "answer_field", "encoding", "limit"))

    def read():
        AnswersTask("rows", eval_inputs.questions(path, chat=False, system_prompt="Be brief.", **unset), {})
        eval_inputs.loss_task(path, field="text", encoding=None, limit=None)

    fuzz(tmp_path, read, 200)


def test_indexed_data_sets(tmp_path):
    builder = IndexedDatasetBuilder(str(tmp_path / "data.bin"), np.uint16)
    for length in (5, 1, 9):
        builder.add_document(torch.arange(length), [length])
    builder.finalize(str(tmp_path / "data.idx"))

    def read():
        eval_inputs.loss_task(tmp_path / "data", field="text", encoding=None, limit=2).prepare(None, 320)

    fuzz(tmp_path, read, 150)


def test_lm_eval_tasks(tmp_path, tmp_path_factory, monkeypatch):
    import datasets

    from megaroll.evaluation.lm_eval_tasks import TaskOptions, find_tasks

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("datasets"))
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    rows = [{"q": "The sky is", "choices": ["blue", "red"], "label": label} for label in (0, 1)]
    fields = {"doc_to_text": "{{q}}", "doc_to_target": "label", "doc_to_choice": "choices"}
    write_task(tmp_path, "colours", rows, output_type="multiple_choice", metric_list=[{"metric": "acc"}], **fields)
    # Only the rows are damaged: lm-eval reads the YAML, and would look for a misspelt data set on the hub.
    fuzz(tmp_path, lambda: find_tasks(["colours"], [tmp_path], TaskOptions(), False), 8, ["*.jsonl"], ["colours"])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "GIF", "TIFF", "BMP", "PPM", "ICO", "TGA"])
def test_images(kind, tmp_path):
    tiny_vlm.picture(0).save(path := tmp_path / "picture", kind)

    def read():
        try:
            assert pictures.read(path).rgb().mode == "RGB"
        except InvalidInputError as error:
            raise InvalidInputError(f"{pictures.label(path)}: {error}") from error

    fuzz(tmp_path, read, 40)


def test_resuming_generate(tiny, tmp_path):
    (folder := tmp_path / "out").mkdir()
    output, path = folder / "rows.jsonl", write_lines(tmp_path / "in.jsonl", ["Once", "upon", "a time"])
    arguments = ["generate", tiny(), "-i", path, "-o", output, "-n", 2, "--max-tokens", 1, "--kv-cache-tokens", 64]

    def read():
        command(*arguments, "--seed", 0, "--resume")
        rows = map(json.loads, output.read_bytes().split(b"\n")[:-1])  # a stray CR within a line is JSON's whitespace
        assert [(row["index"], row["sample"]) for row in rows] == [(i // 2, i % 2) for i in range(6)]

    fuzz(folder, read, 40)


def test_resuming_eval(tiny, tmp_path):
    for iteration in (1, 2):
        add_iteration(tmp_path / "run", iteration, tiny())
    path = write_lines(tmp_path / "sums.jsonl", [{"prompt": "1 + 1 =", "answer": 2}, {"prompt": "2 =", "answer": 2}])
    flags = ["--answers", path, "--iterations", "all", "--max-tokens", 1, "--kv-cache-tokens", 256]

    def read():
        command("eval", tmp_path / "run", *flags, "--output", tmp_path / "out")

    fuzz(tmp_path / "out", read, 40, ["settings.json", "figures/1/*", "samples/2/*"])
