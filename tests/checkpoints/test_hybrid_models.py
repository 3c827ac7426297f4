"""HybridModel, and GPTModel with gated delta nets, as Megatron-LM, Megatron-Bridge and slime have them."""

import functools
import json
import re

import pytest
import torch
import yaml
from megatron.core.models.gpt import GPTModel
from safetensors.torch import load_file, save_file
from support import forked, hybrid_ranks, stock_hybrids
from support import stock_megatron as stock
from support.checkpoint_runs import PROMPT, assert_matches, greedy, offered_overrides
from support.stock_hybrids import HAS_HYBRID_MODEL, PATTERN
from transformers import AutoModelForCausalLM

import megaroll
from megaroll import SamplingParams, rl
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.convert import convert
from megaroll.checkpoints.huggingface.reader import open_weights
from megaroll.checkpoints.megatron import args as megatron_args
from megaroll.checkpoints.megatron import config as megatron_config
from megaroll.checkpoints.source import open_checkpoint

run = functools.partial(greedy, kv_cache_tokens=256)
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
    "linear_conv_kernel_dim": 3,
}
QWEN = stock.LLAMA_ARGS | DELTA_NET
QWEN |= {"attention_output_gate": True, "qk_layernorm": True, "layernorm_zero_centered_gamma": True}
NEMOTRON = stock.MOE_ARGS | {
    "position_embedding_type": "none",
    "swiglu": False,
    "squared_relu": True,
    "mamba_num_heads": 4,
    "mamba_head_dim": 12,
    "mamba_state_dim": 8,
    "mamba_num_groups": 2,
    "moe_latent_size": 16,
    "moe_router_score_function": "sigmoid",
    "moe_router_enable_expert_bias": True,
    "moe_shared_expert_intermediate_size": 24,
}
NO_ROUTER = {"moe_ffn_hidden_size": None, "moe_shared_expert_intermediate_size": None}
MODELS = {
    "delta net": QWEN | {"experimental_attention_variant": "gated_delta_net", "linear_attention_freq": 2},
    "mamba": NEMOTRON | {"num_layers": 6, PATTERN: "M-ME*M"},
    "only mamba": NEMOTRON | {"num_experts": None, "moe_latent_size": None, PATTERN: "MM"} | NO_ROUTER,
    "attention": stock.LLAMA_ARGS | {"num_layers": 4, PATTERN: "*-*-", "rotary_base": 5_000_000, "rotary_percent": 0.5},
}
if HAS_HYBRID_MODEL:
    MODELS["hybrid delta net"] = QWEN | {"num_layers": 4, PATTERN: "G-*-"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A stock model's iteration, and our output on it, which is held to the model's own."""

    @functools.cache
    def of(name):
        with stock_hybrids.on_cpu():
            model = stock_hybrids.build(MODELS[name])
            folder = stock.save_dist(model, MODELS[name], tmp_path_factory.mktemp("run"))
            output = run(folder)
            assert_matches(output, functools.partial(stock.log_probs, model))
        return folder, output

    return of


@pytest.mark.parametrize("name", MODELS)
def test_a_stock_model_loads_attaches_and_takes_its_weights_back(saved, tmp_path, name):
    folder, output = saved(name)
    trained = rl.training_model(folder, device="cpu")
    ours = rl.save_checkpoint(trained, tmp_path / "ours", 1)
    assert torch.load(ours / "common.pt", weights_only=False)["megaroll"]["version"] == 1
    assert_matches(output, functools.partial(stock_hybrids.logits, ours))
    with stock_hybrids.on_cpu():
        model = stock_hybrids.build(MODELS[name], seed=1)
        if name != "mamba":  # Megatron saves experts only by process groups, which a model of one process lacks
            ours = stock.save_dist(trained, MODELS[name], tmp_path / "by megatron")
        stock.load_dist(model, ours)
        assert hybrid_ranks.attached_output(model) == output


@pytest.mark.heavy
@pytest.mark.parametrize("name", MODELS)
def test_it_converts_to_the_family_that_computes_it(saved, tmp_path, name):
    folder, _ = saved(name)
    overrides = {"rotary_percent": 1.0} if name == "attention" else {}
    converted = convert(folder, tmp_path / "hf", to="hf", config_overrides=overrides)
    model = AutoModelForCausalLM.from_pretrained(converted)
    assert (
        model.config.model_type
        == {"mamba": "nemotron_h", "attention": "llama", "net": "qwen3_5_text"}[name.split()[-1]]
    )
    output = run(folder, config_overrides=overrides)
    assert run(converted) == output
    with torch.no_grad():
        assert_matches(output, lambda tokens: model(torch.tensor([tokens]), use_cache=False).logits[0].log_softmax(-1))


def test_one_with_only_attention_has_the_bits_of_gpt_model(saved, tmp_path):
    folder, output = saved("attention")
    args = MODELS["attention"] | {"num_layers": 2, PATTERN: None}
    with stock_hybrids.on_cpu():
        hybrid, gpt = stock_hybrids.build(MODELS["attention"]), stock.build(args)
        stock.load_dist(hybrid, folder)
        halved = functools.partial(re.sub, r"(?<=layers\.)\d+", lambda found: str(int(found[0]) // 2))
        state = {halved(name).replace("final_norm", "final_layernorm"): x for name, x in hybrid.state_dict().items()}
        gpt.load_state_dict(state)
        assert run(stock.save_dist(gpt, args, tmp_path)) == output


@pytest.mark.heavy
def test_stock_ranks_shard_and_cut_them_as_we_do(saved, tmp_path):
    cut = {PATTERN: "M-|ME*M"} if HAS_HYBRID_MODEL else {}
    layouts = {
        ("delta net", "tp"): {"tensor_model_parallel_size": 2},
        ("mamba", "tp"): {"tensor_model_parallel_size": 2},
        ("mamba", "pp"): {"pipeline_model_parallel_size": 2} | cut,
    }
    places = {key: tmp_path / " ".join(key) for key in layouts}
    jobs = {
        key: (2, hybrid_ranks.reshard, saved(key[0])[0], MODELS[key[0]] | layout, places[key])
        for key, layout in layouts.items()
    }
    for key, attached in forked.run(tmp_path, jobs).items():
        loaded = [run(places[key] / kind) for kind in ("torch_dist", "legacy")]
        assert [*attached, *loaded] == [saved(key[0])[1]] * 4, key


def test_our_layers_train_a_stock_gpt_model_with_delta_nets(saved):
    folder, output = saved("delta net")
    with stock.on_cpu():
        config = stock._config(MODELS["delta net"] | {"attention_dropout": 0.0, "hidden_dropout": 0.0})
        model = GPTModel(config, rl.layer_spec(config), stock.VOCAB_SIZE, 64, position_embedding_type="rope")
        stock.load_dist(model, folder)
        assert_matches(output, functools.partial(stock.log_probs, model))
        assert hybrid_ranks.attached_output(model) == output


def test_the_tensors_show_a_pattern_that_was_given_as_ratios(saved):
    folder, output = saved("mamba")
    assert run(folder, config_overrides={PATTERN: None, "hybrid_attention_ratio": 0.2}) == output


def test_a_pattern_may_have_cuts_and_depths_but_no_unknown_layer():
    def read(pattern):
        return megatron_config.to_architecture(megatron_args.to_config(NEMOTRON | {PATTERN: pattern}), 128, 128)

    assert read("M*|E-/*E/*E") == read("M*E-") and read("M*E-").experts.layers == (2,)
    with pytest.raises(UnsupportedError, match="has a layer K"):
        read("MK")


@pytest.mark.parametrize(
    ("name", "overrides", "words"),
    [
        ("delta net", {"experimental_attention_variant": "gdn2"}, "gdn2"),
        ("delta net", {"swiglu": False, "squared_relu": True}, "only with SiLU"),
        ("delta net", {"linear_attention_freq": [1]}, "does not cover"),
        ("delta net", {"linear_num_key_heads": 3}, "do not divide"),
        ("mamba", {"mamba_state_dim": 16}, "wrong shape"),
        ("mamba", {"num_experts": None}, "has an E"),
        ("mamba", {"spec": ["megatron.core.models.hybrid.hybrid_layer_specs", "gdp_stack_spec"]}, "gdp_stack_spec"),
    ],
)
def test_other_settings_are_refused_by_name(saved, name, overrides, words):
    with pytest.raises((CheckpointError, UnsupportedError), match=words):
        open_checkpoint(saved(name)[0], config_overrides=overrides)


def test_a_live_mixer_with_other_arguments_is_refused():
    with stock_hybrids.on_cpu():
        model = stock_hybrids.build(MODELS["mamba"])
        model.decoder.layers[0].mixer.norm_before_gate = True
        with pytest.raises(UnsupportedError, match="norm_before_gate"):
            megaroll.attach(model, vocab_size=stock.VOCAB_SIZE)


@pytest.mark.parametrize(
    ("name", "bridge"),
    [
        ("mamba", {"_target_": "megatron.bridge.models.hybrid.hybrid_provider.HybridModelProvider"}),
        ("delta net", {"transformer_layer_spec": "get_transformer_block_with_experimental_attention_variant_spec"}),
    ],
)
def test_bridge_describes_them_in_its_run_config(saved, tmp_path, name, bridge):
    _, output = saved(name)
    fields = megatron_args.to_config(MODELS[name]) | bridge
    with stock_hybrids.on_cpu():
        model = stock_hybrids.build(MODELS[name])
        copy = stock.start_iteration(tmp_path, 1)
        stock.dist_checkpointing.save(stock.sharded(model), str(copy))
    (copy / "run_config.yaml").write_text(yaml.safe_dump({"model": fields}))
    assert open_checkpoint(copy).format == "megatron_bridge" and run(copy) == output


@pytest.mark.parametrize(("family", "plugin"), [("qwen3_5_text", "qwen3_5"), ("qwen3_next", "qwen3_next")])
def test_slime_keeps_the_delta_net_of_transformers(tiny, tmp_path, family, plugin):
    """Its layers have that module whole on every rank, and the norm before it, under `self_attention`."""
    checkpoint = open_checkpoint(tiny(family))
    model = checkpoint.architecture
    tensors = {name: tensor.read() for name, tensor in checkpoint.tensors.items()}
    for layer in (index for index, blocks in enumerate(model.blocks) if blocks.mixer == "delta_net"):
        prefix = f"decoder.layers.{layer}.self_attention."
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
        tensors[f"{prefix}input_layernorm.weight"] = tensors.pop(f"decoder.layers.{layer}.input_layernorm.weight")
        for name, tensor in open_weights(tiny(family)).items():
            if found := re.search(rf"layers\.{layer}\.(linear_attn\..*)", name):
                tensors[prefix + found[1]] = tensor.read()
    args = {
        name: value for name, value in megatron_args.from_architecture(model)[0].items() if "linear_" not in name[:7]
    }
    args |= {"experimental_attention_variant": None, "use_gated_attention": True, "hf_checkpoint": "/gone/base/model"}
    args |= {"spec": [f"slime_plugins.models.{plugin}", f"get_{plugin}_spec"], "tokenizer_type": "NullTokenizer"}
    folder = stock.save_legacy(tensors, args, tmp_path)
    with pytest.raises(CheckpointError) as refusal:
        open_checkpoint(folder)
    assert offered_overrides(refusal.value) == [{"hf_checkpoint": "FOLDER"}]
    assert run(folder, config_overrides={"hf_checkpoint": str(tiny(family))}) == run(tiny(family))


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
@pytest.mark.heavy
def test_300_tokens_match_transformers_and_the_state_does_not_grow(tiny, family):
    folder = tiny(family, max_position_embeddings=512)
    options = {"kv_cache_tokens": 1024, "max_batch_tokens": 50, "prefix_caching": False, "speculation": False}
    used_slots = []
    for prompt, count in ((PROMPT, 4), (PROMPT * 8, 108)):
        with megaroll.load(folder, device="cpu", **options) as engine:
            params = SamplingParams(max_tokens=count, ignore_eos=True, seed=0, prompt_logprobs=True)
            (result,) = engine.generate([prompt], sampling_params=params)
            (pool,) = engine._driver.loop.runner.stage.cache.recurrent.pools
            used_slots.append(int(pool.floats.flatten(1).any(1).sum()))
    assert used_slots[0] == used_slots[1] > 0
    tokens = torch.tensor(PROMPT * 8 + result.generated_tokens)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder)(tokens[None, :-1], use_cache=False).logits[0]
    expected = logits.log_softmax(-1).gather(1, tokens[1:, None])[:, 0]
    assert result.prompt_log_probs + result.generated_log_probs == pytest.approx(expected.tolist(), abs=5e-4)


def test_a_gain_that_transformers_stores_in_bfloat16_keeps_its_bits(tiny, tmp_path):
    """Megatron stores it less 1, which bfloat16 would round."""
    folder = convert(tiny("qwen3_5_text", dtype=torch.bfloat16), tmp_path / "source", to="hf")
    tensors = load_file(folder / "model.safetensors")
    name = next(name for name in tensors if name.endswith("linear_attn.norm.weight"))
    tensors[name] = torch.linspace(0.01, 0.4, len(tensors[name])).bfloat16()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    model = rl.training_model(folder, device="cpu", dtype="bfloat16")
    back = convert(rl.save_checkpoint(model, tmp_path / "run", 1), tmp_path / "back", to="hf")
    assert torch.equal(load_file(back / "model.safetensors")[name], tensors[name].float())
    assert json.loads((back / "config.json").read_text())["dtype"] == "bfloat16"
