"""--loss and --answers."""

import itertools
import math
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch
from lm_eval.tasks import manager
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder
from support.command import assert_one_line
from support.evaluation import figures, samples, write_lines, write_task
from support.tiny_hf import TEXT, reference_greedy, tiny_tokenizer
from transformers import AutoModelForCausalLM

from megaroll.cli import eval_inputs
from megaroll.evaluation import matching


def write_indexed(prefix, documents, dtype=np.uint16):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for tokens in documents:
        builder.add_document(torch.tensor(tokens), [len(tokens)])
    builder.finalize(f"{prefix}.idx")
    return prefix


@torch.no_grad()
def total_loss(model, tokens):
    ids = torch.tensor([tokens])
    return AutoModelForCausalLM.from_pretrained(model)(ids, labels=ids).loss.item() * (len(tokens) - 1)


def test_the_loss_on_texts_is_that_of_transformers(tiny, evaluate, tmp_path):
    texts = [TEXT[:60], "Ünïcode\n\nand lines", TEXT[60:]]
    (tmp_path / "whole.txt").write_bytes(b"\xef\xbb\xbf" + texts[1].replace("\n", "\r\n").encode())
    rows = write_lines(tmp_path / "rows.jsonl", [{"Text": text} for text in texts])
    evaluate(tiny(), "--loss", rows, "--loss", tmp_path / "whole.txt")

    tokens = [tiny_tokenizer().encode(text) for text in texts]
    totals, counts = np.array([total_loss(tiny(), [0, *each]) for each in tokens]), np.array(list(map(len, tokens)))
    found, loss = figures(tmp_path / "out"), totals.sum() / counts.sum()
    stderr = (totals - loss * counts).std(ddof=1) / math.sqrt(3) / counts.mean()
    assert found[None, "rows", "loss"] == pytest.approx((loss, stderr), abs=1e-4)
    assert found[None, "rows", "perplexity"][0] == pytest.approx(math.exp(loss), rel=1e-4)
    bits = totals.sum() / math.log(2) / len("".join(texts).encode())
    assert found[None, "rows", "bits_per_byte"][0] == pytest.approx(bits, rel=1e-4)
    assert found[None, "whole", "loss"] == (pytest.approx(totals[1] / counts[1], abs=1e-4), None)


@pytest.mark.parametrize(("suffix", "dtype"), [("", np.uint16), (".bin", np.int32)])
def test_an_indexed_data_set_is_packed_into_full_sequences(tiny, evaluate, tmp_path, suffix, dtype):
    documents = [[*range(1, 20), 0], [*range(100, 120), 0], [5, 6, 0]]
    prefix = write_indexed(tmp_path / "valid.v1_text_document", documents, dtype)
    evaluate(tiny(), "--loss", f"{prefix}{suffix}", "--max-length", 20, "--limit", 2)
    stream = documents[0] + documents[1]
    expected = (total_loss(tiny(), stream[:21]) + total_loss(tiny(), stream[20:])) / 40
    assert figures(tmp_path / "out")[None, prefix.name, "loss"][0] == pytest.approx(expected, abs=1e-4)


def test_free_memory_never_decides_where_a_text_is_cut(tiny, evaluate, tmp_path):
    prefix = write_indexed(tmp_path / "long", [list(range(100))])
    assert "--max-length" in evaluate(tiny(), "--loss", prefix, "--kv-cache-tokens", 64, succeeds=False).stderr
    answers = ["--answers", write_lines(tmp_path / "a.jsonl", [{"prompt": list(range(2, 64)), "answer": 1}])]
    assert "--max-length" in evaluate(tiny(), *answers, "--kv-cache-tokens", 64, succeeds=False).stderr


def test_a_spreadsheet_may_list_several_answers(tmp_path):
    (path := tmp_path / "a.csv").write_text('prompt,Answers\na,"[""neon"", ""argon""]"\nb,xenon\n')
    unset = dict.fromkeys(("prompt_field", "answer_field", "encoding", "limit", "chat", "system_prompt"))
    assert [each.answers for each in eval_inputs.questions(path, **unset)] == [["neon", "argon"], ["xenon"]]


def test_exact_match_reads_a_spreadsheet_like_json_lines(tiny, evaluate, tmp_path):
    tokenizer, prompts = tiny_tokenizer(), ["Once upon a time", "The sky is", "Light", "Why"]
    written = [tokenizer.decode(reference_greedy(tiny(), tokenizer.encode(each), 3)[0]) for each in prompts]
    rows = list(zip(prompts, [*written[:3], "something else"], strict=True))
    write_lines(tmp_path / "a.jsonl", [{"prompt": prompt, "answer": ["no", answer]} for prompt, answer in rows])
    quoted = ['{};"{}"'.format(prompt, answer.replace('"', '""')) for prompt, answer in rows]
    (tmp_path / "b.csv").write_text("\r\n".join(["Question;Answer", "", *quoted]), encoding="utf-8-sig")
    evaluate(tiny(), "--answers", tmp_path / "a.jsonl", "--answers", tmp_path / "b.csv", "--max-tokens", 3)
    expected = {"exact_match": (0.75, 0.25), "mean_length": (3, 0), "truncated": (1, 0)}
    assert figures(tmp_path / "out") == {(None, name, key): each for name in "ab" for key, each in expected.items()}


def test_numeric_match_and_pass_at_k_follow_the_samples(tiny, evaluate, tmp_path):
    rows = [{"prompt": f"Sum {number}:", "answer": list(range(5))} for number in range(5)]
    evaluate(tiny(), "--answers", write_lines(tmp_path / "sums.jsonl", rows), "-n", 5, "--max-tokens", 24)
    found = {metric: value for (_, _, metric), (value, _) in figures(tmp_path / "out").items()}
    right = [
        [matching.math_verdict(text, list("01234")).is_right for text in row["details"]["responses"]]
        for row in samples(tmp_path / "out", "model", "sums")
    ]
    assert 0 < found["numeric_match"] == pytest.approx(np.mean(right))
    assert found["numeric_match"] < found["pass@5"]
    for k in (1, 2, 4, 5):
        passes = [any(chosen) for row in right for chosen in itertools.combinations(row, k)]
        assert found[f"pass@{k}"] == pytest.approx(np.mean(passes))


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 + 4 is 7.", 7),
        ("It costs $1,234.50 in all", Fraction(2469, 2)),
        ("so -$5", -5),
        ("10-4", 4),
        ("x = \u22120.25", Fraction(-1, 4)),
        ("1, 2,3", 3),
        ("#### 18\nQuestion: 5 more", 18),
        (r"\boxed{\frac{3}{4}} of the 8", Fraction(3, 4)),
        ("1e-3", Fraction(1, 1000)),
        ("wait...5", 5),
        ("1/0", 0),
        ("none", None),
        ("9" * 5000, None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_number_in_an_answer(text, number):
    assert matching.last_number(text) == number


def test_which_expected_answers_are_numbers():
    assert [matching.as_number(text) for text in ("$1,000", "18.0", "Add.\n#### 72", "-3%")] == [1000, 18, 72, -3]
    assert [matching.as_number(text) for text in ("3,5", "B12", "1 or 2")] == [None] * 3
    assert matching.normalized(" New  York.\n") == matching.normalized("new york") != matching.normalized("york")


def test_mistakes_are_named_before_any_weights_load(tiny, evaluate, tmp_path, weight_loads, offline, monkeypatch):
    # lm-eval looks for its own tasks beside this file, and would take many seconds to index them all.
    monkeypatch.setattr(manager, "__file__", str(Path(manager.__file__).parent / "hellaswag" / "manager.py"))

    def file(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    good = '{"prompt": "a", "answer": 1, "text": "b"}\n'
    short, junk = write_indexed(tmp_path / "short", [[1, 2, 3]]), write_indexed(tmp_path / "junk", [[1, 2]])
    file("short.bin", "x"), file("junk.idx", "not an index"), file("lonely.bin", "xx")

    choosing = {"output_type": "multiple_choice", "doc_to_text": "{{q}}", "doc_to_choice": "c", "doc_to_target": "a"}
    row = {"q": "x", "c": ["y", "z"], "a": 0}
    for name, second in {"lost": row, "torn": row, "gap": {"c": ["y"], "a": 0}, "past": row | {"a": 2}}.items():
        write_task(tmp_path, name, [row, second], **choosing)
    write_task(tmp_path, "fine", [row], **choosing)
    write_task(tmp_path, "risky", [row], unsafe_code=True, **choosing)
    (tmp_path / "lost.jsonl").unlink()
    file("torn.jsonl", '{"q": "x"}\n{"q": \n')
    tasks = ["--include-path", tmp_path, "--tasks"]

    for arguments, cause in [
        ([], "Say what to evaluate"),
        (["--answers", tmp_path / "absent.csv"], "absent.csv: No such file"),
        (["--answers", file("a.jsonl", good + '{"prompt": "b"}')], "a.jsonl, line 2: the row has no text or number"),
        (["--answers", file("b.jsonl", good + "{oops")], "b.jsonl, line 2: not valid JSON"),
        (["--answers", file("c.csv", "prompt;answer\na;1\nb;3,5"), "--match", "numeric"], "c.csv, line 3: the answer"),
        (["--answers", file("d.jsonl", good + '{"prompt": [999], "answer": 1}')], "d.jsonl, line 2: Token id 999"),
        (["--answers", file("h.csv", "prompt,answers\na,['b']")], "h.csv, line 2: answers must be a JSON list"),
        (["--answers", file("i.csv", "prompt,answer,image\na,1,i.csv")], "i.csv, line 2: cannot use the image"),
        (["--loss", file("e.jsonl", good + '{"body": "b"}')], "e.jsonl, line 2: the row has no text"),
        (["--loss", file("f.txt", "\n")], "f.txt holds no text"),
        (["--loss", file("g.jsonl", good), "--answers", tmp_path / "g.jsonl"], "g would be reported twice"),
        (["--loss", tmp_path / "g.jsonl", "--temperature", 1], "--temperature applies only to --answers"),
        (["--loss", tmp_path / "g.jsonl", "--iterations", "all"], "is one model, not a run"),
        (["--loss", tmp_path / "g.jsonl", "--iterations", "9-3"], "--iterations takes all"),
        (["--loss", short], "short.bin has 1 bytes, but its index describes 6"),
        (["--loss", junk], "junk.idx is not Megatron's index"),
        (["--loss", tmp_path / "lonely.bin"], "lonely.idx is missing"),
        (["--loss", write_indexed(tmp_path / "other", [[1, 5000]])], "other.bin holds token 5000"),
        ([*tasks, "lost"], "lost.jsonl"),
        ([*tasks, "torn"], "torn.jsonl, line 2: not valid JSON"),
        ([*tasks, "gap"], "gap: row 2: it has no q"),
        ([*tasks, "past"], "past: row 2: its answer 2 is none of its 2 choices"),
        ([*tasks, "risky"], "--allow-unsafe-code"),
        ([*tasks, "fine", "--num-fewshot", 5], "The task fine: "),
        ([*tasks, "fine,helaswag"], "Unknown task 'helaswag'; did you mean 'hellaswag'?"),
    ]:
        assert_one_line(evaluate(tiny(), *arguments, succeeds=False), cause)
    assert weight_loads == []
    assert not (tmp_path / "out" / "settings.json").exists()
