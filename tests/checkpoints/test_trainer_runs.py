"""The run folders of verl, NeMo RL, ms-swift, slime and NeMo's default logger open by their path."""

import json
import shutil
import time
import types
from pathlib import Path

import pytest
import torch
import yaml
from support import stock_megatron as stock
from support.checkpoint_runs import PROMPT, assert_matches, greedy, offered_overrides
from support.command import run_here
from support.evaluation import figures, write_lines
from support.tiny_hf import TEXT, VOCAB_SIZE, tiny_tokenizer
from support.trainer_runs import (
    ARGS,
    LAYOUTS,
    TRACKER,
    Parts,
    save_base,
    save_dist,
    save_run,
    save_transformer_config,
)

import megaroll
from megaroll.base.errors import CheckpointError, InvalidInputError, UnsupportedError
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.describe import describe
from megaroll.checkpoints.source import list_iterations, open_checkpoint
from megaroll.evaluation import sweep

UPSTREAM = Path(__file__).parents[3] / "shared" / "upstream" / "checkpoints"
STEPS = [5, 10]  # as text, they sort the other way round


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return Parts(tmp_path_factory.mktemp("parts"))


def output(engine):
    (result,) = engine.generate([PROMPT], sampling_params=megaroll.SamplingParams.greedy(max_tokens=4, ignore_eos=True))
    return [result.generated_tokens, result.generated_log_probs]


def assert_matches_stock(found, model):
    """Over the real tokens: the padding rows have random weights too."""
    with stock.on_cpu():
        assert_matches(found, lambda tokens: stock.log_probs(model, tokens)[:, :VOCAB_SIZE].log_softmax(-1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_load_inspect_and_update_weights(layout, parts, tmp_path):
    run = save_run(layout, parts, tmp_path, STEPS)
    facts = describe(run)
    assert (facts["iteration"], facts["iterations"], facts["unknown_settings"]) == (10, STEPS, {})
    with megaroll.load(run, device="cpu") as engine:
        assert_matches_stock(output(engine), parts.model(10))
        assert engine.generate("sky", sampling_params=megaroll.SamplingParams(max_tokens=1))[0].prompt_tokens == (
            tiny_tokenizer().encode("sky")
        )
        engine.update_weights(run, iteration=5)
        assert_matches_stock(output(engine), parts.model(5))


@pytest.mark.heavy
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_watched_step_is_taken_once_it_is_whole(layout, parts, tmp_path, capfd, monkeypatch):
    run, out = tmp_path / "run", tmp_path / "out"
    run.mkdir()
    text = write_lines(tmp_path / "text.jsonl", [{"text": TEXT[:80]}])

    def evaluate(*flags):
        result = run_here(capfd, "eval", run, "--loss", text, "--output", out, *flags)
        assert result.returncode == 0 and "left out" not in result.stderr, result.stderr
        return result.stderr.count(": done in")

    def evaluated():
        return sorted({iteration for iteration, _, _ in figures(out)}) if (out / "results.jsonl").exists() else []

    def training():
        """Goes on by one write whenever the sweep sleeps."""
        for number, step in enumerate(STEPS):
            for _ in LAYOUTS[layout](parts, run, step):
                yield
                assert evaluated() == STEPS[:number]
            yield

    writes = training()
    monkeypatch.setattr(sweep, "time", types.SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: next(writes)))
    assert evaluate("--watch", "--iterations", "0-10") == 2 and evaluated() == STEPS
    assert len({figures(out)[step, "text", "loss"] for step in STEPS}) == 2
    assert evaluate("--iterations", "all") == evaluate() == 0


@pytest.mark.parametrize(
    ("layout", "path", "iteration"),
    [
        ("verl-0.9", "global_step_5", 5),
        ("verl-0.9", "global_step_5/actor", 5),
        ("verl-0.9", "global_step_5/actor/model", 5),
        ("verl-0.9", "global_step_5/actor/model/dist_ckpt", None),
        ("verl-0.9", "global_step_5/actor/model/huggingface", None),
        ("verl-0.7-exported", "global_step_5/actor/huggingface", None),
        ("nemo-rl", "step_5", 5),
        ("nemo-rl", "step_5/policy", 5),
        ("nemo-rl", "step_5/policy/weights", 0),
        ("swift-4", "checkpoint-5", 5),
        ("swift-4", "checkpoint-5/iter_0000005", 5),
        ("swift-4-exported", "checkpoint-5", None),
        ("nemo-default-logger", "checkpoints/*", None),
    ],
)
def test_a_folder_inside_a_run(layout, path, iteration, parts, tmp_path):
    """One that holds the weights itself keeps the iteration under which evaluations have stored its results."""
    (folder,) = save_run(layout, parts, tmp_path, [5]).glob(path)
    checkpoint = open_checkpoint(folder)
    assert checkpoint.iteration == open_checkpoint(folder, iteration=iteration).iteration == iteration
    assert torch.equal(checkpoint.read("decoder.final_layernorm.weight"), parts.model(5).decoder.final_layernorm.weight)
    with pytest.raises((InvalidInputError, CheckpointError), match="iteration"):
        open_checkpoint(folder, iteration=6)


def test_exports_beside_a_megatron_run_are_not_its_iterations(parts, tmp_path):
    shutil.copytree(parts.megatron(5), tmp_path / "checkpoints")
    for place in (tmp_path, tmp_path / "checkpoints"):
        shutil.copytree(parts.huggingface(10), place / "checkpoint-10")
        assert describe(place)["iterations"] == [5]


def test_steps_that_verl_has_pruned_or_not_finished(parts, tmp_path):
    run = save_run("verl-0.5", parts, tmp_path, [3, *STEPS])
    shutil.rmtree(run / "global_step_3" / "actor")
    assert list_iterations(run) == STEPS
    (run / "global_step_10" / "data.pt").unlink()
    (run / TRACKER).unlink()
    assert open_checkpoint(run).iteration == 5


def test_verl_without_a_config(parts, tmp_path):
    run = save_run("verl-0.9", parts, tmp_path, [5])
    shutil.rmtree(run / "global_step_5/actor/model/huggingface")
    with pytest.raises(CheckpointError, match=f"copy the base model's config.json and tokenizer into {run}."):
        open_checkpoint(run)
    arguments = {name: value for name, value in ARGS.items() if "token" not in name}
    assert greedy(run, config_overrides=arguments) == greedy(parts.megatron(5))
    assert greedy(save_base(run)) == greedy(parts.megatron(5))
    with pytest.raises(CheckpointError, match=r"word_embeddings.weight is \[384, 32\], not \[400, 32\]"):
        open_checkpoint(run, config_overrides={"vocab_size": 400})


def test_verl_follows_the_config_that_megatron_had(tmp_path, caplog):
    """Without a bridge, verl routes Mixtral's tokens with the softmax first, which config.json cannot say."""
    experts = {"num_experts": 4, "moe_router_topk": 2, "moe_ffn_hidden_size": 48, "moe_router_pre_softmax": True}
    actor = tmp_path / "global_step_1" / "actor"
    with stock.on_cpu():
        model = stock.build(ARGS | experts)
        save_dist(stock.sharded(model), actor / "dist_ckpt")
    save_base(actor / "huggingface", "mixtral", num_local_experts=4, num_experts_per_tok=2, rope_theta=10000.0)
    as_transformers = greedy(tmp_path)
    save_transformer_config(model, actor)
    assert_matches_stock(as_trained := greedy(tmp_path), model)
    assert "pre_softmax=True" in caplog.text
    assert greedy(tmp_path, config_overrides={"moe_router_pre_softmax": False}) == as_transformers != as_trained

    assert open_checkpoint(tmp_path, config_overrides={"rms_norm_eps": 0.5}).architecture.layernorm_epsilon == 0.5

    path = actor / "transformer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"logit_gain": 2}))
    assert describe(tmp_path)["unknown_settings"] == {"logit_gain": "2"}
    assert describe(tmp_path, config_overrides={"logit_gain": None})["unknown_settings"] == {}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"experimental_attention_variant": "dsa"}))
    with pytest.raises(UnsupportedError, match="experimental_attention_variant"):
        open_checkpoint(tmp_path)


TIED = ARGS | {"untie_embeddings_and_output_weights": False}
BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 10000.0, "factor": 8.0, **BANDS}


def verl_with_rope(run, rope, **bridge_fields):
    """A step with tied embeddings, whose config.json has `rope`."""
    actor = run / "global_step_1" / "actor"
    with stock.on_cpu():
        model = stock.build(TIED)
        save_dist(stock.sharded(model), actor / "dist_ckpt")
    save_base(actor / "huggingface", tie_word_embeddings=True, rope_parameters=rope, max_position_embeddings=16384)
    save_transformer_config(model, actor)
    path = actor / "transformer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | bridge_fields))
    return run


def assert_runs_as(run, changes, overrides=None):
    with stock.on_cpu():
        model = stock.build(TIED | changes)
    found = greedy(run, max_length=64, config_overrides=overrides)
    with stock.on_cpu():
        assert_matches(found, lambda tokens: stock.log_probs(model, tokens)[:, :VOCAB_SIZE].log_softmax(-1), 2e-5)


def test_verl_does_not_show_how_it_scaled_rope(tmp_path):
    run = verl_with_rope(tmp_path, LLAMA3)
    with pytest.raises(CheckpointError, match="do not show what training made") as error:
        open_checkpoint(run)
    models = [{"rotary_seq_len_interpolation_factor": 8}, {"use_rope_scaling": True}, {}]
    for changes, overrides in zip(models, offered_overrides(error.value), strict=True):
        assert_runs_as(run, changes, overrides)


@pytest.mark.parametrize(
    ("rope", "saved", "changes"),
    [
        (LLAMA3, {"rope_scaling": True, "rope_scaling_factor": 8.0}, {"use_rope_scaling": True}),
        (LLAMA3, {"scale_factor": 8.0}, {"use_rope_scaling": True}),
        ({"rope_type": "yarn", "factor": 4.0, "rope_theta": 10000.0}, {"rope_scaling": False}, {}),
        (None, {"seq_len_interpolation_factor": 2}, {"rotary_seq_len_interpolation_factor": 2}),
        (None, {"activation_func_clamp_value": 0.5}, {"activation_func_clamp_value": 0.5}),
    ],
)
def test_verl_with_megatron_bridge_runs_as_its_saved_config_says(rope, saved, changes, tmp_path):
    if "activation_func_clamp_value" in changes and "activation_func_tanh_clamp_scale" in stock.FIELDS:
        pytest.skip("this megatron-core clamps SwiGLU only in a model with experts")
    run = verl_with_rope(tmp_path, rope, position_embedding_type="rope", rotary_base=10000.0, **saved)
    assert_runs_as(run, changes)
    assert bool(open_checkpoint(run).warnings) == (rope != LLAMA3)
    assert open_checkpoint(run, config_overrides={"rope_scaling": LLAMA3}).architecture.rope.scaling.factor == 8


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["global_step_1/actor/model_world_size_2_rank_0.pt", "global_step_1/actor/huggingface/config.json"], "merger"),
        (["global_step_1/actor/model/mp_rank_00/model.pt"], "model_merger"),
        (["global_step_1/actor/model/huggingface/adapter/adapter_config.json"], "LoRA"),
        (["step_1/policy/weights/.metadata"], "convert_dcp_to_hf"),
        (["checkpoint-1/adapter_config.json"], "LoRARequest"),
    ],
)
def test_steps_that_we_cannot_read_say_what_to_do(files, cause, tmp_path):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("{}")
    with pytest.raises(UnsupportedError, match=cause):
        open_checkpoint(tmp_path)


def test_swift_takes_its_changes_to_the_base_model(parts, tmp_path):
    def opened(name, **arguments):
        return open_checkpoint(save_run("swift-4", parts, tmp_path / name, [5], **arguments))

    assert opened("plain").architecture.max_positions == 256
    assert opened("rope", rope_scaling={"type": "linear", "factor": 4.0}).architecture.rope.interpolation_factor == 4
    assert opened("extra", megatron_extra_kwargs={"softmax_scale": 0.5}).architecture.softmax_scale == 0.5
    assert opened("data", template="qwen3", dataset=["a.jsonl"], max_length=2048).unknown_settings == {}
    forked = opened("fork", logit_gain=2, megatron_extra_kwargs={"seq_len_interpolation_factor": 4})
    assert forked.unknown_settings == {"logit_gain": "2", "seq_len_interpolation_factor": "4"}
    silenced = open_checkpoint(tmp_path / "fork", config_overrides=dict.fromkeys(forked.unknown_settings))
    assert silenced.unknown_settings == {}
    grown = opened("tokens", new_special_tokens=["<tool>"])
    assert grown.architecture.vocab_size == 384 and grown.load_tokenizer().encode("<tool>") == [len(tiny_tokenizer())]
    with pytest.raises(UnsupportedError, match="task_type='seq_cls'"):
        opened("classifier", task_type="seq_cls")
    with pytest.raises(CheckpointError, match=f"not at /gone or org/base; copy .* into {tmp_path / 'moved'}"):
        opened("moved", model_dir="/gone")
    assert greedy(save_base(tmp_path / "moved")) == greedy(parts.megatron(5))


def test_nemo_rl_has_its_own_tokenizer(parts, tmp_path):
    run = save_run("nemo-rl", parts, tmp_path / "run", [5])
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(tmp_path / "instruct")
    policy = {"model_name": "org/base", "tokenizer": {"name": str(tmp_path / "instruct"), "chat_template": "{{ 1 }}"}}
    (run / "step_5" / "config.yaml").write_text(yaml.dump({"policy": policy}))
    loaded = open_checkpoint(run).load_tokenizer()
    assert (len(loaded), loaded.chat_template) == (len(tokenizer), "{{ 1 }}")

    # The DTensor backend, with save_consolidated.
    shutil.copytree(parts.huggingface(10), run / "step_10/policy/weights/model/consolidated")
    tokenizer.save_pretrained(run / "step_10/policy/tokenizer")
    assert len(open_checkpoint(run).load_tokenizer()) == len(tokenizer)
    assert greedy(run) == greedy(parts.megatron(10))


def test_nemo_folders_that_do_not_tell_their_step(parts, tmp_path, caplog):
    run = save_run("nemo-default-logger", parts, tmp_path, STEPS) / "checkpoints"
    (common,) = run.glob("*=640.0-last/weights/common.pt")
    torch.save({}, common)
    assert list_iterations(run) == [5, 640]
    common.write_bytes(b"damaged")
    assert list_iterations(run) == list_iterations(run) == [5] and caplog.text.count("is left out") == 1


def test_nemo_rl_before_megatron_bridge(parts, tmp_path):
    (path,) = save_run("nemo-rl", parts, tmp_path, [5]).rglob("run_config.yaml")
    sections = yaml.safe_load(path.read_text())
    sections["model"]["_target_"] = "nemo.collections.llm.gpt.model.llama.Llama3Config8B"
    path.write_text(yaml.dump({f"{name}_config": section for name, section in sections.items()}))
    assert greedy(tmp_path) == greedy(parts.megatron(5))


def test_the_folder_above_a_trainers_dated_runs(tmp_path):
    for name in ("v0-20260101-120000", "v1-20260102-090000"):
        (tmp_path / name).mkdir()
    with pytest.raises(CheckpointError, match=r"point at one, such as .*v1-20260102-090000"):
        open_checkpoint(tmp_path)


@pytest.mark.skipif(not UPSTREAM.is_dir(), reason="the trainers' own files in ../shared are absent")
@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("bridge080-llama", "step_19/policy/weights"),
        ("bridge031-qwen3moe", "step_19/policy/weights"),
        ("bridge080-qwen3", "global_step_19/actor"),
        ("bridge031-qwen3moe", "global_step_19/actor"),
        ("nemo-gptoss", "checkpoints/default--val_loss=1.2345-epoch=0-consumed_samples=1280.0-last"),
    ],
)
def test_files_of_bridge_and_nemo_in_these_layouts(name, place, parts, tmp_path):
    source, folder = UPSTREAM / name, tmp_path / place
    if place.startswith("global_step"):  # verl keeps the fields of Bridge's config that hold plain values
        iteration = source / "iter_0000000"
        shutil.copytree(iteration, folder / "dist_ckpt", ignore=shutil.ignore_patterns("run_config.yaml"))
        (convert(source, folder / "huggingface", to="hf", tokenizer=parts.base) / "model.safetensors").unlink()
        model = yaml.safe_load((iteration / "run_config.yaml").read_text())["model"]
        fields = model.get("transformer", {}) | model
        plain = {key: value for key, value in fields.items() if not isinstance(value, dict)}
        (folder / "transformer_config.json").write_text(json.dumps(plain))
    else:
        shutil.copytree(source, folder)
    expected, checkpoint = json.loads((source / "expected.json").read_text()), open_checkpoint(tmp_path)
    assert (checkpoint.iteration, checkpoint.unknown_settings, checkpoint.warnings) == (19, {}, ())
    with megaroll.load(tmp_path, device="cpu") as engine:
        params = megaroll.SamplingParams(max_tokens=1, prompt_logprobs=True)
        (result,) = engine.generate([expected["tokens"]], sampling_params=params)
    assert result.prompt_log_probs == pytest.approx(expected["log_probs"], abs=1e-4)
