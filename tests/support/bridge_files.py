"""The tiny Qwen-VL models in the names and settings of Megatron-Bridge, without its code.

frameworks/test_bridge_vision.py holds both to those of its own bridges.
"""

import json
import re
import shutil

import torch
import yaml
from megatron.core import dist_checkpointing
from support import stock_megatron, tiny_qwen_vl

_PROVIDERS = {
    "qwen2_5_vl": "qwen25_vl_provider.Qwen25VLModelProvider",
    "qwen3_vl": "qwen3_vl_provider.Qwen3VLModelProvider",
    "qwen3_vl_moe": "qwen3_vl_provider.Qwen3VLMoEModelProvider",
    "qwen3_5": "qwen35_vl_provider.Qwen35VLModelProvider",
    "qwen3_5_moe": "qwen35_vl_provider.Qwen35VLMoEModelProvider",
}
_HYBRID_SPEC = (
    "megatron.core.models.gpt.experimental_attention_variant_module_specs."
    "get_transformer_block_with_experimental_attention_variant_spec"
)


def provider_fields(kind):
    """Those that shape the model."""
    config = tiny_qwen_vl.config_of(kind)
    text = config.text_config
    fields = tiny_qwen_vl.TOKENS | {
        "_target_": f"megatron.bridge.models.qwen_vl.{_PROVIDERS[kind]}",
        "num_layers": text.num_hidden_layers,
        "hidden_size": text.hidden_size,
        "num_attention_heads": text.num_attention_heads,
        "num_query_groups": text.num_key_value_heads,
        "kv_channels": getattr(text, "head_dim", None),
        "ffn_hidden_size": getattr(text, "intermediate_size", None),
        "vocab_size": text.vocab_size,
        "seq_length": text.max_position_embeddings,
        "share_embeddings_and_output_weights": config.tie_word_embeddings,
        "normalization": "RMSNorm",
        "layernorm_epsilon": text.rms_norm_eps,
        "activation_func": {"_target_": "torch.nn.functional.silu", "_call_": False},
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "add_qkv_bias": kind == "qwen2_5_vl",
        "qk_layernorm": kind != "qwen2_5_vl",
        "position_embedding_type": "mrope",
        "rotary_base": text.rope_parameters["rope_theta"],
        "rotary_percent": text.rope_parameters.get("partial_rotary_factor", 1.0),
        "mrope_section": text.rope_parameters["mrope_section"],
    }
    if kind.endswith("moe"):
        fields |= {"num_moe_experts": text.num_experts, "moe_router_topk": text.num_experts_per_tok}
        fields |= {"moe_ffn_hidden_size": text.moe_intermediate_size, "moe_grouped_gemm": True}
    if kind.startswith("qwen3_5"):
        fields |= {name: value for name, value in vars(text).items() if name.startswith("linear_")}
        fields |= {
            "transformer_layer_spec": {"_target_": _HYBRID_SPEC, "_call_": False},
            "experimental_attention_variant": "gated_delta_net",
            "linear_attention_freq": [int(each == "linear_attention") for each in text.layer_types],
            "layernorm_zero_centered_gamma": True,
            "attention_output_gate": True,
        }
    if kind == "qwen3_5_moe":
        fields["moe_shared_expert_intermediate_size"] = text.shared_expert_intermediate_size
        fields["moe_shared_expert_gate"] = True
    return fields | {"vision_config": json.loads(config.vision_config.to_json_string(use_diff=False))}


def named(state_dict, their_tower=None):
    """From one of our models' state dict, as on Transformer Engine's layers. Qwen2.5-VL has transformers' tower."""
    tensors = {name: value for name, value in state_dict.items() if torch.is_tensor(value) and "_extra_" not in name}
    found = {} if their_tower is None else their_tower.state_dict(prefix="visual.")
    for name, value in tensors.items():
        layer = name.rsplit(".", 2)[0]
        first = "in_proj" if f"{layer}.self_attention.A_log" in tensors else "linear_qkv"
        name = name.replace("input_layernorm.", f"self_attention.{first}.layer_norm_")
        if f"{layer}.mlp.router.weight" not in tensors:
            name = name.replace("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_")
        name = re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)
        if not name.startswith("vision_model."):
            found[f"language_model.{name}"] = value
        elif their_tower is None:
            found[name] = value
    return found


def as_sharded(tensors):
    return {name: dist_checkpointing.ShardedTensor.from_rank_offsets(name, value) for name, value in tensors.items()}


def save(sharded, fields, run):
    """As Bridge lays an iteration out."""
    folder = stock_megatron.start_iteration(run, 1)
    dist_checkpointing.save(sharded, str(folder))
    (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": fields, "tokenizer": {}}))
    return folder


def as_verl_saves(iteration, fields, base, run):
    """With the weights of `iteration`, beside the config and tokenizer of the Hugging Face folder `base`."""
    actor = run / "global_step_1" / "actor"
    shutil.copytree(iteration, actor / "model" / "dist_ckpt", ignore=shutil.ignore_patterns("run_config.yaml"))
    shutil.copytree(base, actor / "model" / "huggingface", ignore=shutil.ignore_patterns("*.safetensors"))
    plain = {name: value for name, value in fields.items() if not (isinstance(value, dict) and "_call_" in value)}
    del plain["_target_"]
    (actor / "transformer_config.json").write_text(json.dumps(plain))
    return actor
