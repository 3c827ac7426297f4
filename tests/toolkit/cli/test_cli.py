import json
import shutil
import sys

import pytest
import torch
from support.command import MEGAROLL, assert_one_line, parse_rows, run, run_here
from support.tiny_hf import reference_greedy, save_tiny, tiny_tokenizer
from tokenizers.processors import TemplateProcessing

import megaroll
from megaroll.engines.core import EngineCore


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize("arguments", [[], ["generate", "--help"], ["generate", "model", "--input", "missing.txt"]])
def test_help_and_early_mistakes_import_no_torch(arguments):
    result = run(sys.executable, "-X", "importtime", "-m", "megaroll", *arguments)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Usage: megaroll" in result.stdout or "Error: Cannot read" in result.stderr
    assert "megaroll.cli" in imported and not imported & {"torch", "transformers", "megatron"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("generat", "No such command"),
        ("generate", "SOURCE"),
        ("generate ./none", "--prompt"),
        ("generate ./none -p Hi --input in.txt", "one way"),
        ("generate ./none -p Hi --max-token 3", "--max-tokens"),
        ("generate ./none -p Hi --max-tokens 0", "max_tokens"),
        ("generate ./none -p Hi --temperature nan", "temperature"),
        ("generate ./none -p Hi --logit-bias 5", "KEY=VALUE"),
        ("generate ./none -p Hi --chat-template-kwarg mood=glad", "--chat,"),
        ("generate ./none -p Hi --tp 0", "--tp"),
        ("generate ./none -p Hi --tp 1000", "at most 256"),
        ("generate ./none -p Hi --policy best", "policy"),
        ("generate ./none -p Hi --iteration last", "--iteration"),
        ("generate ./none -p Hi --resume", "--output"),
        ("generate ./none -p Hi --output no/out.jsonl", "folder is missing"),
        ("generate ./none -p Hi --output .", "not a regular file"),
        ("generate ./none -p Hi --output in.txt", "exists"),
        ("generate ./none -p Hi --output in.txt --tp 2", "exists"),
        ("generate ./none --input in.txt --output in.txt --overwrite", "is the input"),
        ("generate ./none --input missing.txt", "missing.txt"),
        ("generate ./none -p Hi --output out.jsonl", "none"),
        ("generate ./none -p Hi --output in.txt --overwrite", "none"),
        ("inspect ./none", "none"),
        ("convert ./none dest", "--to"),
        ("convert ./none dest --to hf", "none"),
    ],
)
def test_a_mistake_is_one_line_and_changes_no_file(capfd, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("Hi\n")
    assert_one_line(run_here(capfd, *arguments.split()), cause)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"in.txt": "Hi\n"}


def test_rows_match_transformers_and_bad_rows_fail_alone(capfd, model, tmp_path):
    tokenizer = tiny_tokenizer()
    good = {
        0: ({"id": "a", "prompt": "Once upon a time"}, tokenizer.encode("Once upon a time")),
        2: ({"prompt_tokens": [5, 6, 7]}, [5, 6, 7]),
        4: (
            {"messages": [{"role": "user", "content": "Hi"}]},
            tokenizer.encode("<|start|>user\nHi<|end|>\n<|start|>assistant\n"),
        ),
    }
    lines = [json.dumps(good[0][0]), "", '{"prompt": ', json.dumps(good[2][0]), "[99999]", json.dumps(good[4][0])]
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    flags = ["--temperature", 0, "--max-tokens", 6, "--ignore-eos", "--n", 2]
    result = run_here(capfd, "generate", model, "--input", tmp_path / "in.jsonl", *flags)

    assert result.returncode == 0
    assert "5 prompts (2 failed)" in result.stderr and result.stderr.endswith("tokens/s\n")
    rows = parse_rows(result.stdout)
    assert [(row["index"], row["sample"]) for row in rows] == [(index, s) for index in range(5) for s in range(2)]
    assert {tuple(row) for row in rows} == {
        ("index", "sample", "text", "tokens", "logprobs", "finish_reason", "error", "input")
    }
    for index, (source, ids) in good.items():
        tokens, log_probs = reference_greedy(model, ids, 6)
        row = rows[2 * index]
        assert (row["tokens"], row["input"], row["finish_reason"], row["error"]) == (tokens, source, "length", None)
        assert row["logprobs"] == pytest.approx(log_probs, abs=5e-4)
        assert row["text"] == tokenizer.decode(tokens, skip_special_tokens=True)
    assert rows[2]["error"].startswith("line 3: not valid JSON")
    assert rows[6]["error"].startswith("line 5: ") and "99999" in rows[6]["error"]


def test_flags_mean_what_the_parameters_mean(capfd, model):
    flags = "--seed 3 -n 2 --max-tokens 9 --temperature 0.8 --top-k 40 --top-p 0.9 --repetition-penalty 1.2"
    flags += " --logit-bias 7=2.5 --stop-token-id 7 --top-logprobs 2 --prompt-logprobs --logprobs-mode scaled"
    command = ["generate", model, "--chat", "--prompt", "Why?", *flags.split()]
    params = megaroll.SamplingParams(
        **{"seed": 3, "n": 2, "max_tokens": 9, "temperature": 0.8, "top_k": 40, "top_p": 0.9},
        **{"repetition_penalty": 1.2, "logit_bias": {7: 2.5}, "stop_token_ids": [7], "top_logprobs": 2},
        **{"prompt_logprobs": True, "logprobs_mode": "scaled"},
    )
    with megaroll.load(model) as engine:
        expected = engine.generate([{"role": "user", "content": "Why?"}], sampling_params=params)

    for row, result in zip(parse_rows(run_here(capfd, *command).stdout), expected, strict=True):
        assert (row["tokens"], row["logprobs"]) == (result.generated_tokens, result.generated_log_probs)
        assert (row["prompt_tokens"], row["prompt_logprobs"]) == (result.prompt_tokens, result.prompt_log_probs)
        assert row["top_logprobs"] == json.loads(json.dumps(result.generated_top_logprobs))
    assert run_here(capfd, *command, "--format", "text").stdout == "".join(
        f"--- prompt 0, sample {result.sample_index}\n{result.generated_text}\n" for result in expected
    )


def test_the_other_flags_reach_the_engine(capfd, model, monkeypatch):
    seen, run_prompts = {}, EngineCore.generate_as_finished

    def watched(core, prompts, **more):
        prompts = list(prompts)
        runner = core.driver.loop.runner
        seen.update(vars(core.driver.scheduler.limits), **vars(prompts[0].params), max_length=core.intake.max_length)
        seen.update(drafter=core.driver.scheduler._drafter, threads=runner.num_threads, dtype=runner.model.chosen_dtype)
        return run_prompts(core, prompts, **more)

    monkeypatch.setattr(EngineCore, "generate_as_finished", watched)
    same = {"max_length": 20, "max_batch_size": 3, "max_batch_tokens": 5, "block_size": 4, "policy": "lpm"}
    same |= {"min_tokens": 2, "min_p": 0.25, "presence_penalty": 0.5, "frequency_penalty": 0.75}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in same.items()]
    flags += ["--kv-cache-tokens=40", "--no-prefix-caching", "--no-speculation", "--num-threads=3", "--dtype=float16"]
    flags += ["--stop", "a", "--stop", "b", "--no-skip-special-tokens", "--ignore-eos"]
    assert run_here(capfd, "generate", model, "-p", "Once", *flags).returncode == 0
    expected = same | {"num_blocks": 10, "prefix_caching": False, "drafter": None, "threads": 3, "stop": ("a", "b")}
    expected |= {"dtype": torch.float16, "skip_special_tokens": False, "ignore_eos": True}
    assert {name: seen[name] for name in expected} == expected


def test_chat_template_variables_shape_the_prompt_and_are_kept_for_resuming(capfd, model, tmp_path):
    output, template = tmp_path / "out.jsonl", "chat_template={{ 'sun' if thinking is false else 'air' }}"
    command = ["generate", model, "--chat", "-p", "Why?", "--max-tokens", 1, "--prompt-logprobs", "-o", output]
    command += ["--resume", "--chat-template-kwarg", template]
    assert run_here(capfd, *command, "--chat-template-kwarg", "thinking=false").returncode == 0
    assert parse_rows(output.read_text())[0]["prompt_tokens"] == tiny_tokenizer().encode("sun")
    assert_one_line(run_here(capfd, *command), "chat_template_kwarg")


def test_a_run_in_which_every_prompt_fails_exits_with_an_error(capfd, model):
    result = run_here(capfd, "generate", model, "--prompt", "word " * 500)
    assert result.returncode == 1
    assert [row["finish_reason"] for row in parse_rows(result.stdout)] == ["error"]


def test_unseeded_runs_differ_and_resume_to_their_own_rows(capfd, model, tmp_path):
    source, output = tmp_path / "in.txt", tmp_path / "out.jsonl"
    source.write_text("Once\n" * 6)
    command = ["generate", model, "--input", source, "--output", output, "--max-tokens", 8, "--n", 2]
    assert run_here(capfd, *command).stdout == ""
    whole = output.read_bytes()
    assert len({tuple(row["tokens"]) for row in parse_rows(whole.decode())}) > 6

    output.write_bytes(b"".join(whole.splitlines(keepends=True)[:6])[:-20])
    assert_one_line(run_here(capfd, *command, "--resume", "--top-k", 5), "top_k 0, not 5")
    assert "2 of 6 prompts are done" in run_here(capfd, *command, "--resume", "--max-batch-size", 3).stderr
    assert output.read_bytes() == whole
    assert run_here(capfd, *command, "--resume").returncode == 0
    assert output.read_bytes() == whole

    assert run_here(capfd, *command, "--overwrite").returncode == 0
    assert output.read_bytes() != whole
    source.write_text("Twice\n" * 6)
    assert_one_line(run_here(capfd, *command, "--resume"), "another input")


def test_an_override_opens_a_checkpoint_that_is_refused_without_it(capfd, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    config = json.loads((copy / "config.json").read_text())
    (copy / "config.json").write_text(json.dumps(config | {"hidden_act": "unheard_of"}))
    flags = ["--prompt", "Once", "--seed", 1, "--max-tokens", 4]
    assert_one_line(run_here(capfd, "generate", copy, *flags), "unheard_of")
    mended = run_here(capfd, "generate", copy, *flags, "--config-override", "hidden_act=silu", "--no-speculation")
    assert parse_rows(mended.stdout) and mended.stdout == run_here(capfd, "generate", model, *flags).stdout


def test_inspect_the_installation(capfd):
    facts = json.loads(run_here(capfd, "inspect", "--json").stdout)
    assert facts["megaroll"] == megaroll.__version__
    assert facts["kernels"] in ("avx512", "avx2", "neon", "portable")
    assert ["kernels", facts["kernels"]] in [line.split() for line in run_here(capfd, "inspect").stdout.splitlines()]


def test_a_converted_checkpoint_is_described_and_gives_the_same_rows(capfd, model, tmp_path):
    assert run_here(capfd, "convert", model, tmp_path / "run", "--to", "megatron").returncode == 0
    assert json.loads(run_here(capfd, "inspect", tmp_path / "run", "--json").stdout)["format"] == "torch_dist"
    assert "torch_dist" in run_here(capfd, "inspect", tmp_path / "run").stdout
    flags = ["--prompt", "Once", "--seed", 1, "--max-tokens", 8]
    rows = [parse_rows(run_here(capfd, "generate", source, *flags).stdout) for source in (model, tmp_path / "run")]
    assert rows[0] == rows[1] and rows[0][0]["tokens"]


@pytest.mark.heavy
def test_a_real_model_answers():
    command = [MEGAROLL, "generate", "HuggingFaceTB/SmolLM2-135M-Instruct", "--chat"]
    result = run(*command, "--prompt", "Why is the sky blue?", "--max-tokens", 64, "--seed", 0)
    assert result.returncode == 0, result.stderr
    (row,) = parse_rows(result.stdout)
    assert "blue" in row["text"] and 0 < len(row["tokens"]) <= 64
    assert result.stderr.endswith("tokens/s\n") and "Warning" not in result.stderr


def test_inspect_applies_overrides(capfd, model):
    shown = run_here(capfd, "inspect", model, "--json", "--config-override", "max_position_embeddings=77").stdout
    assert json.loads(shown)["architecture"]["max_positions"] == 77


def test_inspect_gives_a_run_of_sizes_by_its_ends(capfd, tiny):
    assert run_here(capfd, "inspect", tiny(num_hidden_layers=5)).stdout.splitlines()[-2].endswith("  1 to 5")


def test_texts_that_start_with_bos_get_one_warning_and_a_flag_that_helps(capfd, model, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.bos_token = "<|start|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|start|> $A", special_tokens=[("<|start|>", 1)])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "in.jsonl").write_text('{"prompt": "<|start|>sky", "answer": 1}\n' * 2)
    shared = [model, "--tokenizer", tmp_path / "tokenizer", "--max-tokens", 1]
    generate = ["generate", *shared, "--input", tmp_path / "in.jsonl", "--prompt-logprobs"]
    evaluate = ["eval", *shared, "--answers", tmp_path / "in.jsonl", "--output", tmp_path / "out"]
    for flags, num_bos in (([], 2), (["--no-add-special-tokens"], 1)):
        generated = run_here(capfd, *generate, *flags)
        assert [row["prompt_tokens"].count(1) for row in parse_rows(generated.stdout)] == [num_bos] * 2
        for result in (generated, run_here(capfd, *evaluate, *flags, "--overwrite")):
            assert result.returncode == 0 and result.stderr.count("two BOS tokens") == num_bos - 1
    assert_one_line(run_here(capfd, *evaluate), "no_add_special_tokens")
    assert "BOS" not in run_here(capfd, "generate", *shared, "--prompt", "sky").stderr
