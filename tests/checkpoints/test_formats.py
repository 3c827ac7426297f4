"""One model in every stored form gives the same bits."""

import json
import re
import shutil

import pytest
import torch
import yaml
from megatron.core import dist_checkpointing
from support import stock_megatron as stock
from support.checkpoint_runs import greedy
from support.stock_megatron import GPT_ARGS, LLAMA_ARGS, MOE_ARGS
from support.tiny_hf import tiny_tokenizer

import megaroll
from megaroll.base.errors import CheckpointError, InvalidInputError, UnsupportedError
from megaroll.checkpoints.describe import describe
from megaroll.checkpoints.source import open_checkpoint

MIXED = MOE_ARGS | {"moe_layer_freq": [0, 1], "add_bias_linear": True}
# LLAMA_ARGS as Megatron-Bridge and NeMo spell them.
CONFIG = {
    "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
    "add_bias_linear": False,
    "attention_backend": {"_args_": [5], "_call_": True, "_target_": "megatron.core.transformer.enums.AttnBackend"},
    "bias_activation_fusion": True,
    "ffn_hidden_size": 48,
    "gated_linear_unit": True,
    "hidden_size": 32,
    "kv_channels": 16,
    "layernorm_epsilon": 1e-5,
    "normalization": "RMSNorm",
    "num_attention_heads": 4,
    "num_layers": 2,
    "num_moe_experts": None,
    "num_query_groups": 2,
    "position_embedding_type": "rope",
    "rotary_base": 10000.0,
    "rotary_percent": 1.0,
    "seq_length": 64,
    "share_embeddings_and_output_weights": False,
    "transformer_layer_spec": {"_call_": False, "_target_": "megatron.bridge.models.gpt_provider.default_layer_spec"},
    "vocab_size": 128,
}
PROVIDER = {"_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider"}


def with_te_names(state):
    """Transformer Engine fuses norms into the linear layers after them, groups experts, and keeps FP8 state."""
    renamed = {}
    for name, tensor in state.items():
        layer = re.match(r"decoder\.layers\.\d+\.", name)
        name = name.replace("input_layernorm.", "self_attention.linear_qkv.layer_norm_")
        if layer and f"{layer[0]}mlp.router.weight" not in state:
            name = name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        name = re.sub(r"local_experts\.(\d+)\.(linear_fc\d\.(weight|bias))", r"\2\1", name)
        renamed[name] = torch.zeros(5, dtype=torch.uint8) if name.endswith("_extra_state") else tensor
    assert renamed.keys() != state.keys()
    return renamed


@pytest.mark.parametrize("args", [LLAMA_ARGS, GPT_ARGS, MIXED], ids=["llama", "gpt", "experts"])
def test_legacy_under_local_and_te_names(args, trained, legacy):
    source = trained(args)
    assert greedy(legacy(source.state, **args)) == source.output
    assert greedy(legacy(with_te_names(source.state), **args)) == source.output


def test_legacy_grouped_gemm_experts(trained, legacy):
    """GroupedMLP views weight1 as [experts, hidden, channels] and weight2 as [experts, channels, hidden]."""
    source = trained(MOE_ARGS)
    state = {name: tensor for name, tensor in source.state.items() if "local_experts" not in name}
    for root in ("decoder.layers.0.mlp.experts", "decoder.layers.1.mlp.experts"):
        for part, shape in ((1, (32, -1)), (2, (-1, 32))):
            experts = [source.state[f"{root}.local_experts.{expert}.linear_fc{part}.weight"].T for expert in range(8)]
            state[f"{root}.weight{part}"] = torch.stack(experts).view(shape)
    assert greedy(legacy(state, **MOE_ARGS)) == source.output
    del state["decoder.layers.1.mlp.experts.weight2"]
    with pytest.raises(CheckpointError, match=r"missing: decoder.layers.1.mlp.experts.local_experts.0.linear_fc2"):
        greedy(legacy(state, **MOE_ARGS))


@pytest.mark.parametrize("args", [LLAMA_ARGS, MIXED], ids=["llama", "experts"])
def test_singleton_shards(args, trained, tmp_path):
    with stock.on_cpu():
        stock.save_dist(stock.build(args), args, tmp_path, singleton_local_shards=True)
    assert greedy(tmp_path) == trained(args).output


@pytest.fixture(scope="module")
def weights_only(tmp_path_factory):
    """Iterations without arguments: under Bridge's keys, and under NeMo's."""
    folders = {prefix: tmp_path_factory.mktemp("weights") for prefix in ("", "module.")}
    with stock.on_cpu():
        for prefix, folder in folders.items():
            dist_checkpointing.save(stock.sharded(stock.build(LLAMA_ARGS), prefix) | {"iteration": 5}, str(folder))
    return folders


@pytest.fixture
def bridge(weights_only, tmp_path):
    folder = shutil.copytree(weights_only[""], tmp_path / "bridge" / "iter_0000005")

    def save(model, **sections):
        tokenizer = {"tokenizer_type": "NullTokenizer", "vocab_size": 127}
        (folder / "run_config.yaml").write_text(yaml.dump({"model": model, "tokenizer": tokenizer} | sections))
        return folder.parent

    return save


def test_bridge(bridge, trained):
    generation = {"generation_config": {"_call_": True, "config_dict": {"eos_token_id": [3, 4]}}}
    run = bridge(PROVIDER | CONFIG | generation)
    assert greedy(run) == trained().output
    checkpoint = open_checkpoint(run)
    assert (checkpoint.format, checkpoint.iteration, checkpoint.end_tokens) == ("megatron_bridge", 5, (3, 4, 127))


def test_bridge_llama31_scaling(bridge, trained):
    provider = {"_target_": "megatron.bridge.models.llama.llama_provider.Llama31ModelProvider"}
    scaling = {"scale_factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}
    expected = trained(LLAMA_ARGS | {"use_rope_scaling": True, "rope_scaling_factor": 32.0}).output
    assert greedy(bridge(provider | CONFIG | scaling)) == expected != trained().output
    with pytest.raises(CheckpointError, match="leaves scale_factor to the defaults of its class Llama31ModelProvider"):
        greedy(bridge(provider | CONFIG))
    assert greedy(bridge(provider | CONFIG), config_overrides={"scale_factor": 32}) == expected


@pytest.mark.parametrize(
    ("change", "sections", "cause"),
    [
        ({"_target_": "megatron.bridge.models.gemma.gemma_provider.GemmaModelProvider"}, {}, "GemmaModelProvider"),
        ({"transformer_layer_spec": {"_target_": "ours.special_spec"}}, {}, "special_spec"),
        ({"activation_func": {"_target_": "ours.xielu"}}, {}, "xielu"),
        ({"multi_latent_attention": True, "rope_type": "spiral"}, {}, "rope_type"),
        ({}, {"peft": {"_target_": "megatron.bridge.peft.lora.LoRA"}}, "only an adapter"),
    ],
)
def test_bridge_refusals(change, sections, cause, bridge):
    with pytest.raises(UnsupportedError, match=cause):
        greedy(bridge(PROVIDER | CONFIG | change, **sections))


def test_yaml_runs_no_code_and_reads_as_windows_saves_it(bridge, trained, tmp_path):
    run = bridge(PROVIDER | CONFIG)
    path, mark = run / "iter_0000005" / "run_config.yaml", tmp_path / "mark"
    text = path.read_text() + f"\nhook: !!python/object/apply:os.mkdir ['{mark}']\n"
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text.replace("1.0e-05", "1e-5"), encoding, newline="\r\n")
        assert greedy(run) == trained().output
    assert not mark.exists()


def test_weights_without_any_settings(weights_only, trained):
    with pytest.raises(CheckpointError, match=r"neither training arguments nor a run_config\.yaml"):
        greedy(weights_only[""])
    args = {name: value for name, value in LLAMA_ARGS.items() if name != "null_tokenizer_eod_id"}
    assert greedy(weights_only[""], config_overrides=args) == trained().output
    with pytest.raises(InvalidInputError, match="num_layer"):
        greedy(weights_only[""], config_overrides={"num_layer": 2})


def test_nemo(weights_only, trained, tmp_path):
    run = tmp_path / "checkpoints"
    folder = run / "llama--val_loss=1.20-step=99-consumed_samples=800.0-last"
    shutil.copytree(weights_only["module."], folder / "weights")
    tiny_tokenizer().save_pretrained(folder / "context" / "nemo_tokenizer")
    model = {
        "_target_": "nemo.collections.llm.gpt.model.llama.LlamaModel",
        "config": CONFIG | {"_target_": "nemo.collections.llm.gpt.model.llama.Llama3Config8B"},
        "tokenizer": {"pretrained_model_name": "nemo_tokenizer"},
    }
    (folder / "context" / "model.yaml").write_text(yaml.dump(model))
    assert greedy(folder) == greedy(run) == greedy(tmp_path) == trained().output
    assert (describe(run)["format"], describe(run)["iterations"]) == ("nemo2", [99])
    with megaroll.load(run, device="cpu") as engine:
        assert engine.generate("Z")[0].prompt_tokens == tiny_tokenizer().encode("Z")

    (folder / "weights" / "metadata.json").write_text(json.dumps({"sharded_backend": "zarr"}))
    with pytest.raises(UnsupportedError, match="zarr"):
        greedy(run)
    folder.with_name(folder.name + "-unfinished").touch()
    with pytest.raises(CheckpointError, match="unfinished"):
        greedy(run)


def test_optimizer_state_is_not_read(trained, tmp_path):
    moment = torch.full((64, 64), 7.0)
    with stock.on_cpu():
        state = stock.sharded(stock.build(LLAMA_ARGS))
        state["optimizer"] = dist_checkpointing.ShardedTensor.from_rank_offsets("optimizer.state.exp_avg.x", moment)
        dist_checkpointing.save(state | {"args": LLAMA_ARGS}, str(tmp_path))
    # Wipe the state's bytes, and the headers before them, without which no reader gets to them.
    (file,) = [path for path in tmp_path.glob("*.distcp") if moment.numpy().tobytes() in path.read_bytes()]
    data = bytearray(file.read_bytes())
    start = data.index(moment.numpy().tobytes())
    data[start - 200 : start + moment.nbytes] = bytes(200 + moment.nbytes)
    file.write_bytes(data)
    assert greedy(tmp_path) == trained().output


def test_describe(trained):
    source = trained(MOE_ARGS)
    facts = json.loads(json.dumps(describe(source.run)))
    count = sum(tensor.numel() for tensor in source.state.values() if tensor is not None)
    assert facts | {"architecture": facts["architecture"]["experts"]["num_experts"]} == {
        "path": str(source.folder),
        "format": "torch_dist",
        "iteration": 1,
        "iterations": [1],
        "saved_layout": {"tensor_parallel": 1, "pipeline_parallel": 1, "expert_parallel": 1},
        "tokenizer": "NullTokenizer",
        "dtype": "float32",
        "parameters": count,
        "bytes": 4 * count,
        "unknown_settings": {},
        "warnings": [],
        "architecture": 8,
        "layouts": {"tensor_parallel": [1, 2, 4], "pipeline_parallel": [1, 2], "expert_parallel": [1, 2, 4, 8]},
    }
