"""lm-eval's image tasks, beside its own back end for transformers' vision-language models."""

import json

import datasets
import lm_eval
import pytest
import yaml
from lm_eval.models.hf_vlms import HFMultimodalLM
from lm_eval.tasks import TaskManager
from support.evaluation import samples
from support.tiny_qwen_vl import Reference, save_tiny_qwen_vl
from support.tiny_vlm import chat, picture, save_tiny_vlm

pytestmark = pytest.mark.heavy
QUESTIONS = ["Why is the sky blue?", "What is it?", "Then?"]
CHOICES = ["the sun", "the air"]


@pytest.fixture(scope="module")
def tasks(tmp_path_factory, offline):
    folder = tmp_path_factory.mktemp("image_tasks")
    rows = {"question": QUESTIONS, "image": [picture(seed, 37, 21) for seed in range(3)], "answer": [0, 1, 0]}
    datasets.Dataset.from_dict(rows).to_parquet(folder / "rows.parquet")
    shared = {
        "dataset_path": "parquet",
        "dataset_kwargs": {"data_files": {"test": str(folder / "rows.parquet")}},
        "test_split": "test",
        "doc_to_image": ["image"],
        "doc_to_text": "<image>{{question}}",
        "doc_to_target": "answer",
        "doc_to_choice": CHOICES,
    }
    written = {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 6, "do_sample": False},
    }
    for name, own in {"seen": written, "chosen": {"output_type": "multiple_choice"}}.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(shared | own | {"task": name}))
    return folder


def responses(folder, task):
    return [each["details"]["responses"] for each in samples(folder, "model", task)]


@pytest.mark.parametrize("as_chat", [False, True])
def test_answers_are_those_of_hf_multimodal(evaluate, tasks, tmp_path, monkeypatch, as_chat):
    model = save_tiny_vlm("idefics3", tmp_path / "model")
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it runs pip, for seconds
    theirs = HFMultimodalLM(str(model), device="cpu", dtype="float32", batch_size=1)
    manager = TaskManager(include_path=tasks, include_defaults=False)
    expected = lm_eval.simple_evaluate(theirs, tasks=["seen"], task_manager=manager, apply_chat_template=as_chat)
    evaluate(model, "--tasks", "seen", "--include-path", tasks, *["--chat"] * as_chat)
    assert responses(tmp_path / "out", "seen") == [each["resps"] for each in expected["samples"]["seen"]]


def test_choices_are_scored_and_a_run_resumes(evaluate, tasks, tiny, tmp_path, weight_loads):
    model = save_tiny_qwen_vl("qwen3_vl", tmp_path / "model")
    arguments = "--tasks", "chosen", "--include-path", tasks, "--chat"
    evaluate(model, *arguments)
    reference = Reference(model)
    for seed, (question, found) in enumerate(zip(QUESTIONS, responses(tmp_path / "out", "chosen"), strict=True)):
        prompt, pixels = reference.inputs(chat(question, picture(seed, 37, 21)))
        encode = reference.tokenizer.encode
        expected = [reference.log_probs(prompt[:-1], encode("\n" + choice), pixels).sum().item() for choice in CHOICES]
        assert [each[0][0] for each in found] == pytest.approx(expected, abs=1e-3)
    evaluate(model, *arguments)
    assert weight_loads == ["build"]
    assert "this is a text model" in evaluate(tiny(), *arguments, output="text", succeeds=False).stderr


def test_a_damaged_image_is_reported_before_the_weights_load(evaluate, tasks, tiny, tmp_path, weight_loads):
    (tmp_path / "noise.png").write_bytes(b"noise")
    (tmp_path / "rows.jsonl").write_text(
        json.dumps({"question": "Why?", "image": str(tmp_path / "noise.png"), "answer": 0})
    )
    task = yaml.safe_load((tasks / "chosen.yaml").read_text())
    task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}}}
    (tmp_path / "chosen.yaml").write_text(yaml.safe_dump(task))
    error = evaluate(tiny(), "--tasks", "chosen", "--include-path", tmp_path, succeeds=False).stderr
    assert "row 1: cannot use the image" in error and not weight_loads
