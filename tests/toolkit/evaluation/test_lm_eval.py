"""The back end, beside lm-eval's own for transformers."""

import lm_eval
import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from support.evaluation import figures, samples
from support.tiny_hf import TEXT, reference_greedy, tiny_tokenizer
from tokenizers.processors import TemplateProcessing

import megaroll
from megaroll import LMEvalModel, MegarollError

MAX_LENGTH = 64  # so that documents are cut into windows, and examples cut off


def theirs(model, **options):
    return HFLM(str(model), device="cpu", dtype="float32", batch_size=4, max_length=MAX_LENGTH, **options)


@pytest.fixture(scope="module")
def ours(tiny):
    backend = LMEvalModel(tiny(), device="cpu", max_length=MAX_LENGTH)
    yield backend
    backend.engine.close()


@pytest.fixture
def simple_evaluate(task_folder, monkeypatch):
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)  # it runs pip, for seconds
    manager = TaskManager(include_path=task_folder, include_defaults=False)
    return lambda model, tasks, **options: lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, **options)


def flat(value):
    return [leaf for item in value for leaf in flat(item)] if isinstance(value, list | tuple) else [value]


def responses(results):
    return flat([sample["resps"] for task in results["samples"].values() for sample in task])


def requests(kind, *arguments):
    return [Instance(kind, {}, each, 0) for each in arguments]


@pytest.mark.parametrize(
    ("options", "flags"),
    [
        ({}, []),
        ({"num_fewshot": 3}, ["--num-fewshot", 3]),
        (
            {"num_fewshot": 1, "apply_chat_template": True, "system_instruction": "Be brief."},
            ["--num-fewshot", 1, "--chat", "--system-prompt", "Be brief."],
        ),
    ],
    ids=["zero-shot", "few-shot", "chat"],
)
def test_every_kind_of_task_gets_the_same_answers(
    tiny, ours, simple_evaluate, evaluate, task_folder, tmp_path, options, flags
):
    tasks = ["both", "write", "rolling"]
    expected, found = (simple_evaluate(model, tasks, **options) for model in (theirs(tiny()), ours))
    assert responses(found) == pytest.approx(responses(expected), abs=1e-3)
    assert any(sample["resps"][0][0] for sample in expected["samples"]["write"])

    evaluate(tiny(), "--tasks", ",".join(tasks), "--include-path", task_folder, "--max-length", MAX_LENGTH, *flags)
    stored = figures(tmp_path / "out")
    assert len(stored) == 8
    for (_, task, metric), (value, stderr) in stored.items():
        assert value == pytest.approx(expected["results"][task][f"{metric},none"], rel=1e-4)
        assert stderr == (None if task == "rolling" else expected["results"][task][f"{metric}_stderr,none"])
    for name in tasks:
        rows, logged = samples(tmp_path / "out", "model", name), found["samples"]
        assert flat([row["details"]["responses"] for row in rows]) == flat(
            [logged[row["task"]][row["id"]]["resps"] for row in rows]
        )
    for row in samples(tmp_path / "out", "model", "both"):
        assert row["answer"] == row["target"] or row["score"] == 0


def test_lm_eval_builds_it_by_name_and_keeps_its_own_models(tiny, ours, simple_evaluate):
    arguments = f"pretrained={tiny()},max_length={MAX_LENGTH}"
    by_name = simple_evaluate("megaroll", ["pairs"], model_args=arguments, batch_size="auto", device="cpu")
    assert responses(by_name) == responses(simple_evaluate(ours, ["pairs"]))
    assert get_model("hf") is HFLM


def test_only_the_greedy_continuation_is_greedy(tiny, ours):
    tokens, log_probs = reference_greedy(tiny(), [5, 6, 7], 4)
    wrong = [[*tokens[:3], tokens[3] ^ 1], [tokens[0] ^ 1, *tokens[1:]]]
    found = ours._loglikelihood_tokens([(None, [5, 6, 7], each) for each in (tokens, tokens[:2], *wrong)])
    assert [is_greedy for _, is_greedy in found] == [True, True, False, False]
    assert found[0][0] == pytest.approx(sum(log_probs), abs=1e-4)


def test_a_tokenizer_that_adds_a_first_token_is_used_as_transformers_uses_it(tiny):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<|start|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 1)])
    assert tokenizer.encode("sky")[0] == 1
    pairs = requests("loglikelihood", ("the sky ", "is"), ("<|start|>the sky", " is"), ("", "the sun"))
    documents = requests("loglikelihood_rolling", (TEXT,))
    with megaroll.load(tiny(), tokenizer=tokenizer, max_length=MAX_LENGTH) as engine:
        found, expected = (
            flat([model.loglikelihood(pairs), model.loglikelihood_rolling(documents)])
            for model in (LMEvalModel(engine), theirs(tiny(), tokenizer=tokenizer))
        )
    assert found == pytest.approx(expected, abs=1e-3)


def test_repeats_are_different_samples_that_do_not_depend_on_other_requests(ours):
    settings = {"do_sample": True, "temperature": 1.0, "max_gen_toks": 8}
    repeats = requests("generate_until", *[("the sky", settings)] * 3)
    texts = ours.generate_until(repeats)
    assert len(set(texts)) == 3
    assert ours.generate_until(requests("generate_until", ("the sun", settings)) + repeats)[1:] == texts


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"num_beams": 4}, "no beam search"), ({"top_kk": 1}, "'top_k'"), ({"max_gen_toks": 64}, "max_length is 64")],
)
def test_a_generation_setting_that_cannot_be_kept_is_refused(ours, settings, cause):
    with pytest.raises(MegarollError, match=cause):
        ours.generate_until(requests("generate_until", ("the sky", settings)))


@pytest.mark.parametrize(("context", "continuation"), [("is th", "e"), ("is th", "e sky")])
def test_a_continuation_that_merges_into_the_context_is_scored_whole(tiny, ours, context, continuation):
    tokenizer = tiny_tokenizer()
    start = tokenizer.encode(context)
    assert tokenizer.encode(context + continuation)[: len(start)] != start
    (expected,) = theirs(tiny())._loglikelihood_tokens([(None, start, tokenizer.encode(continuation))])
    (found,) = ours.loglikelihood(requests("loglikelihood", (context, continuation)))
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("pair", [("the sky", ""), ("", ""), ("", "<|end|>")])
def test_a_continuation_without_tokens_is_refused(ours, pair):
    with pytest.raises(MegarollError, match="has no tokens"):
        ours.loglikelihood(requests("loglikelihood", pair))


@pytest.mark.parametrize("as_id", [False, True])
def test_think_end_token(tiny, ours, as_id):
    tokens, _ = reference_greedy(tiny(), tiny_tokenizer().encode("The sky"), 16)
    texts = [tiny_tokenizer().decode([token]) for token in tokens]
    first, *_, end, _ = (at for at, text in enumerate(texts) if text.isascii() and text.strip())
    asks = requests("generate_until", ("The sky", {"until": [texts[first]], "max_gen_toks": 16}))
    marker = tokens[end] if as_id else texts[end]
    # lm-eval's transformers back end would stop within the reasoning; its vLLM one sends no stop strings, as we do.
    unstopped = requests("generate_until", ("The sky", {"until": [], "max_gen_toks": 16}))
    (expected,) = theirs(tiny(), think_end_token=marker).generate_until(unstopped)
    (found,) = LMEvalModel(ours.engine, think_end_token=marker).generate_until(asks)
    assert found == expected.partition(texts[first])[0] and found not in ("", *ours.generate_until(asks))
