"""What the classes in a Megatron-Bridge or NeMo config do in code, and what they leave out of the saved file."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.megatron.settings import chosen_mixer, override_flags
from megaroll.checkpoints.megatron.yaml_configs import imported_tokenizer, short_name

_STACK_SPECS = ("hybrid_stack_spec", "mamba_stack_spec")
# The keys, beside config fields, that this file reads.
NAMES = {"_target_", "_builder_", "transformer", "transformer_layer_spec", "dataset_seq_length", *_STACK_SPECS}

# A config's class can change the model in code, as Gemma's does (custom_layers.py). These do not.
_BASE_CLASSES = re.compile(r"(Bridge)?(GPT|Hybrid|Mamba|MLA)(Model)?(Config|Provider)")
_FAMILY_CLASSES = re.compile(
    r"(GPT|GPTOSS|Llama[23]?|Llama3[123]|CodeLlama|Llama31Nemotron(Nano8B|70B)|Mistral|MistralNeMo|MistralSmall3"
    r"|Mixtral|Nemotron[34]?|Phi3|Qwen2|Qwen25|Qwen3|Qwen3MoE|Starcoder2?|GLMMoE|GLM45(Air)?|ChatGLM[23]?|Baichuan2"
    r"|Qwen3Next|NemotronH|NemotronNano(9|12)Bv2|Nemotron3(Nano|Super)"
    r"|SarvamMoE|OlMoE|DeepSeek(V2|V2Lite|V3)?|KimiK2|Moonlight)(Model)?(Config|Provider)(\d\w*|Mini)?"
)
_PLAIN_SPECS = (
    "default_layer_spec",
    "local_layer_spec",
    "transformer_engine_layer_spec",
    "get_deepseek_decoder_block_spec",
    "get_gpt_decoder_block_spec",
    "get_gpt_layer_local_spec",
    "get_gpt_layer_with_transformer_engine_spec",
    "get_transformer_block_with_experimental_attention_variant_spec",
)
_PLAIN_STACKS = re.compile(r"(get_default_|transformer_engine_)?(hybrid|mamba)_stack_spec")

# Bridge 0.3 keeps YaRN in attributes that it does not save. Its GPTOSSBridge, the only code that sets the first five
# fields so, always sets the others to these values (models/gpt_oss/gpt_oss_bridge.py).
_GPT_OSS_FIELDS = {
    "activation_func": "quick_gelu",
    "activation_func_clamp_value": 7.0,
    "glu_linear_offset": 1.0,
    "softmax_type": "learnable",
    "window_attn_skip_freq": 2,
}
_GPT_OSS_YARN = {
    "yarn_rotary_scaling_factor": 32.0,
    "yarn_original_max_position_embeddings": 4096,
    "yarn_correction_range_round_to_int": False,
}
_LONG_CONTEXT = 32768


def completed_config(settings: Mapping[str, Any], overridden: Collection[str]) -> dict[str, Any]:
    """The config fields of the model that was trained. Raises if the file leaves one open.

    `settings` already holds the overrides.
    """
    config = dict(settings)
    _refuse_custom_code(config)
    _refuse_class_defaults(config)
    if "transformer" in config and "activation_func" not in config:
        config["activation_func"] = _unsaved_activation(config)
    config = with_rope_fields(config)
    # Some classes keep the model's limit beside the training length.
    has_table = config.get("position_embedding_type") in (None, "learned_absolute")
    if config.get("max_position_embeddings") and not has_table and "seq_length" not in overridden:
        config["seq_length"] = max(config["max_position_embeddings"], config.get("seq_length") or 0)
    return config


def with_rope_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """With YaRN's fields as GPTModel read them."""
    refuse_stray_yarn(config)
    return {**config, **_yarn(config)} if config.get("position_embedding_type") == "yarn" else dict(config)


def has_training_length(config: Mapping[str, Any]) -> bool:
    """Whether `seq_length` may be less than the model's limit. An import saves that limit, and training replaces it."""
    length = config["seq_length"]
    if length == config.get("max_position_embeddings"):
        return False
    if "dataset_seq_length" not in config and imported_tokenizer(config):  # imported, and not trained by Bridge since
        return False
    return length == config.get("dataset_seq_length") or length < _LONG_CONTEXT


def _refuse_custom_code(config: Mapping[str, Any]) -> None:
    kind = short_name(config.get("_target_"))
    if kind and not _BASE_CLASSES.fullmatch(kind) and not _FAMILY_CLASSES.fullmatch(kind):
        raise UnsupportedError(
            f"The model class {kind} is not supported. If it builds a plain GPTModel, "
            f"pass {override_flags({'_target_': None})}."
        )
    builder = short_name(config.get("_builder_"))
    if builder not in (None, "GPTModelBuilder", "HybridModelBuilder", "MambaModelBuilder"):
        raise UnsupportedError(
            f"The model builder {builder} is not supported. If it builds a plain GPTModel, "
            f"pass {override_flags({'_builder_': None})}."
        )
    remedy = f"If it builds plain GPT layers, pass {override_flags({'transformer_layer_spec': None})}."
    spec = short_name(config.get("transformer_layer_spec"))
    if spec and spec not in _PLAIN_SPECS:
        raise UnsupportedError(f"transformer_layer_spec={spec} is not supported. {remedy}")
    for name in _STACK_SPECS:
        if (stack := short_name(config.get(name))) and not _PLAIN_STACKS.fullmatch(stack):
            raise UnsupportedError(
                f"{name}={stack} is not supported. If it builds Megatron's own layers, "
                f"pass {override_flags({name: None})}."
            )
    # Before megatron-core 0.21, GPTModelConfig leaves out each field that holds a function.
    if builder == "GPTModelBuilder" and "transformer_layer_spec" not in config:
        raise UnsupportedError(f"The model has a transformer_layer_spec that its config does not name. {remedy}")


def _refuse_class_defaults(config: Mapping[str, Any]) -> None:
    """A family's class has defaults that we do not know, and no tensor's shape would show a wrong guess at these."""
    kind = short_name(config.get("_target_"))
    if not kind or _BASE_CLASSES.fullmatch(kind):
        return
    needed = ["activation_func", "layernorm_epsilon", "position_embedding_type"]
    if config.get("position_embedding_type") == "rope":
        needed += ["rotary_base", "rotary_percent"]
    if re.match(r"Llama3[123]", kind) and not config.get("rope_scaling"):
        needed.append("scale_factor")
    if mixer := chosen_mixer(config):
        needed += mixer.set_by_classes.split()
    if lacking := [name for name in needed if name not in config]:
        raise CheckpointError(
            f"The saved config leaves {', '.join(lacking)} to the defaults of its class {kind}; "
            f"give the values with {override_flags(dict.fromkeys(lacking, 'VALUE'))}."
        )


def _unsaved_activation(config: Mapping[str, Any]) -> str:
    """Before megatron-core 0.21, GPTModelConfig does not save activation_func."""
    if config.get("gated_linear_unit"):
        choices = {"silu": "SwiGLU (Llama, Mistral, Qwen)", "gelu": "GeGLU", "quick_gelu": "gpt-oss"}
    elif config.get("bias_activation_fusion"):  # without a gate, Megatron's MLP fuses no other
        return "gelu"
    else:
        choices = {"gelu": "GELU", "squared_relu": "squared ReLU (Nemotron)", "relu": "ReLU"}
    options = [f"{override_flags({'activation_func': name})} for {models}" for name, models in choices.items()]
    raise CheckpointError(f"The saved config does not name its activation_func. Pass {', or '.join(options)}.")


def _yarn(config: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in config.items() if str(name).startswith("yarn_")}
    if "hf_model_id" not in config:  # NeMo's spelling. Bridge's providers have this field too, but only MLA reads it.
        fields.setdefault("yarn_rotary_scaling_factor", config.get("rotary_scaling_factor"))
    elif all(config.get(name) == value for name, value in _GPT_OSS_FIELDS.items()):
        fields = _GPT_OSS_YARN | fields
    needed = {"yarn_rotary_scaling_factor": "FACTOR", "yarn_original_max_position_embeddings": "LENGTH"}
    if lacking := {name: value for name, value in needed.items() if fields.get(name) is None}:
        raise CheckpointError(
            f"The saved config has position_embedding_type=yarn, but no {' or '.join(lacking)}. Pass "
            f"{override_flags(lacking)}, with the values under rope_scaling in the model's Hugging Face config."
        )
    # Bridge's default is None, which GPTModel takes for False.
    fields["yarn_correction_range_round_to_int"] = bool(fields.get("yarn_correction_range_round_to_int", True))
    return fields


def refuse_stray_yarn(config: Mapping[str, Any]) -> None:
    """Megatron's attention reads YaRN's factor from the config whatever the type of positions."""
    if config.get("position_embedding_type") == "rope" and (config.get("yarn_rotary_scaling_factor") or 1) > 1:
        raise UnsupportedError(
            "With position_embedding_type=rope, yarn_rotary_scaling_factor scales attention under some RoPE kernels "
            f"and not under others. To run without it, pass {override_flags({'yarn_rotary_scaling_factor': None})}."
        )
