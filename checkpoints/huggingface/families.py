"""The language-model families of transformers that we run. Each is one class, listed in FAMILIES.

A class says how the family's config becomes an Architecture, how an Architecture becomes its config, and what
it calls Megatron's modules. Loading, converting and weight updates all work from that.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from megaroll.base import checks
from megaroll.checkpoints.huggingface import spellings
from megaroll.models.architecture import MULTIPLIERS, Architecture, Experts, Rope, YarnScaling

EXPERT = "mlp.experts.local_experts.{}"  # {} is an expert's number


class Family:
    """What Llama and its relatives have in common."""

    model_class: str
    has_experts = False
    has_rope = True
    transposed = False  # whether a linear layer's weight has its inputs first

    # Megatron's module, and the family's modules whose rows it holds: outside the layers, and in each of them.
    root, layers = "model", "layers"
    end_modules: Mapping[str, str] = {"embedding.word_embeddings": "embed_tokens", "decoder.final_layernorm": "norm"}
    layer_modules: Mapping[str, list[str]] = {
        "input_layernorm": ["input_layernorm"],
        "self_attention.linear_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "self_attention.q_layernorm": ["self_attn.q_norm"],
        "self_attention.k_layernorm": ["self_attn.k_norm"],
        "self_attention.linear_proj": ["self_attn.o_proj"],
        "pre_mlp_layernorm": ["post_attention_layernorm"],
        "mlp.linear_fc1": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.linear_fc2": ["mlp.down_proj"],
        "mlp.router": ["mlp.gate"],
        f"{EXPERT}.linear_fc1": ["mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"],
        f"{EXPERT}.linear_fc2": ["mlp.experts.{}.down_proj"],
    }

    # Modules that its files name otherwise than the table above. With the experts' number left out, all are stacked.
    stored_names: Mapping[str, str] = {}

    def architecture(self, config: Any) -> Architecture:
        """From transformers' config object."""
        heads, rope = config.num_attention_heads, spellings.read_rope(config)
        max_positions = config.max_position_embeddings
        if isinstance(rope.scaling, YarnScaling):  # Qwen's recipe adds YaRN and leaves the length as it was
            max_positions = max(max_positions, rope.scaling.reach)
        return Architecture(
            num_layers=config.num_hidden_layers,
            hidden_size=config.hidden_size,
            ffn_hidden_size=config.intermediate_size,
            num_attention_heads=heads,
            num_query_groups=config.num_key_value_heads or heads,
            kv_channels=getattr(config, "head_dim", None) or config.hidden_size // heads,
            vocab_size=config.vocab_size,
            padded_vocab_size=config.vocab_size,
            max_positions=max_positions,
            tied_embeddings=config.tie_word_embeddings,
            layernorm_epsilon=config.rms_norm_eps,
            activation=spellings.read_activation(config.hidden_act),
            rope=rope,
        )

    def settings(self, model: Architecture) -> dict[str, Any]:
        """The config.json that comes nearest to `model`. The writer reads it back to see what it lacks."""
        return {
            "num_hidden_layers": model.num_layers,
            "hidden_size": model.hidden_size,
            "intermediate_size": model.ffn_hidden_size,
            "num_attention_heads": model.num_attention_heads,
            "num_key_value_heads": model.num_query_groups,
            "head_dim": model.kv_channels,
            "vocab_size": model.vocab_size,
            "max_position_embeddings": model.max_positions,
            "tie_word_embeddings": model.tied_embeddings,
            "rms_norm_eps": model.layernorm_epsilon,
            "hidden_act": spellings.write_activation(model.activation),
            "rope_parameters": spellings.write_rope(model.rope or Rope()),
        }

    def may_fit(self, model: Architecture) -> bool:
        """Whether `settings` can be asked for `model`."""
        return self.has_experts == (model.experts is not None)

    def has_bias(self, config: Any, in_attention: bool) -> bool:
        """Whether it stores a bias that Megatron's model has. Megatron has one switch for attention and the MLP."""
        return True


class Llama(Family):
    model_class = "LlamaForCausalLM"

    def architecture(self, config: Any) -> Architecture:
        return replace(super().architecture(config), add_bias_linear=config.attention_bias or config.mlp_bias)

    def settings(self, model: Architecture) -> dict[str, Any]:
        return super().settings(model) | {"attention_bias": model.add_bias_linear, "mlp_bias": model.add_bias_linear}

    def may_fit(self, model: Architecture) -> bool:
        # Its config refuses heads that do not divide the width, and Mistral's fits such a model as well.
        return super().may_fit(model) and model.hidden_size % model.num_attention_heads == 0

    def has_bias(self, config: Any, in_attention: bool) -> bool:
        return bool(config.attention_bias if in_attention else config.mlp_bias)


class Mistral(Family):
    model_class = "MistralForCausalLM"

    def architecture(self, config: Any) -> Architecture:
        model, layers = super().architecture(config), tuple(range(config.num_hidden_layers))
        if not config.sliding_window:
            return model
        if kinds := getattr(config, "layer_types", None):
            layers = tuple(layer for layer in layers if kinds[layer] == "sliding_attention")
        return replace(model, window=config.sliding_window, window_layers=layers) if layers else model

    def settings(self, model: Architecture) -> dict[str, Any]:
        return super().settings(model) | {"sliding_window": model.window}


class Mixtral(Mistral):
    model_class = "MixtralForCausalLM"
    has_experts = True
    layer_modules: Mapping[str, list[str]] = {
        **Family.layer_modules,
        "mlp.router": ["block_sparse_moe.gate"],
        f"{EXPERT}.linear_fc1": ["block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"],
        f"{EXPERT}.linear_fc2": ["block_sparse_moe.experts.{}.w2"],
    }

    def architecture(self, config: Any) -> Architecture:
        return replace(super().architecture(config), experts=_experts_in_every_layer(config))

    def settings(self, model: Architecture) -> dict[str, Any]:
        return super().settings(model) | _expert_settings(model)


def _experts_in_every_layer(config: Any) -> Experts:
    return Experts(
        num_experts=config.num_local_experts,
        topk=config.num_experts_per_tok,
        ffn_hidden_size=config.intermediate_size,
        layers=tuple(range(config.num_hidden_layers)),
    )


def _expert_settings(model: Architecture) -> dict[str, Any]:
    assert model.experts is not None
    return {
        "num_local_experts": model.experts.num_experts,
        "num_experts_per_tok": model.experts.topk,
        "intermediate_size": model.experts.ffn_hidden_size,
    }


class _Qwen(Mistral):
    def settings(self, model: Architecture) -> dict[str, Any]:
        settings = super().settings(model) | {"use_sliding_window": model.window is not None}
        if not self.has_experts:  # with experts, a window covers all layers
            windowed = (layer in model.window_layers for layer in range(model.num_layers))
            settings["layer_types"] = ["sliding_attention" if each else "full_attention" for each in windowed]
        return settings


class Qwen2(_Qwen):
    model_class = "Qwen2ForCausalLM"

    def architecture(self, config: Any) -> Architecture:
        return replace(super().architecture(config), add_qkv_bias=True)


class Qwen3(_Qwen):
    model_class = "Qwen3ForCausalLM"

    def architecture(self, config: Any) -> Architecture:
        return replace(super().architecture(config), qk_layernorm=True, add_bias_linear=config.attention_bias)

    def settings(self, model: Architecture) -> dict[str, Any]:
        return super().settings(model) | {"attention_bias": model.add_bias_linear}

    def has_bias(self, config: Any, in_attention: bool) -> bool:
        return in_attention


class Qwen3Moe(Qwen3):
    model_class = "Qwen3MoeForCausalLM"
    has_experts = True

    def architecture(self, config: Any) -> Architecture:
        model, step, dense = super().architecture(config), config.decoder_sparse_step, config.mlp_only_layers
        if not config.num_experts:
            return model
        experts = Experts(
            num_experts=config.num_experts,
            topk=config.num_experts_per_tok,
            ffn_hidden_size=config.moe_intermediate_size,
            layers=tuple(layer for layer in range(model.num_layers) if (layer + 1) % step == 0 and layer not in dense),
            pre_softmax=not config.norm_topk_prob,  # renormalizing the top k is a softmax over them alone
        )
        return replace(model, experts=experts)

    def settings(self, model: Architecture) -> dict[str, Any]:
        assert model.experts is not None
        return super().settings(model) | {
            "num_experts": model.experts.num_experts,
            "num_experts_per_tok": model.experts.topk,
            "moe_intermediate_size": model.experts.ffn_hidden_size,
            "norm_topk_prob": not model.experts.pre_softmax,
            "mlp_only_layers": [layer for layer in range(model.num_layers) if layer not in model.experts.layers],
        }


class _Granite(Family):
    def architecture(self, config: Any) -> Architecture:
        multipliers: dict[str, Any] = {name: checks.positive(name, getattr(config, name)) for name in MULTIPLIERS}
        scale = checks.positive("attention_multiplier", config.attention_multiplier)
        return replace(super().architecture(config), softmax_scale=scale, **multipliers)

    def settings(self, model: Architecture) -> dict[str, Any]:
        multipliers = {name: getattr(model, name) for name in MULTIPLIERS}
        scale = model.softmax_scale or model.kv_channels**-0.5
        return super().settings(model) | multipliers | {"attention_multiplier": scale}


class Granite(_Granite, Llama):
    model_class = "GraniteForCausalLM"


class GraniteMoe(_Granite):
    model_class = "GraniteMoeForCausalLM"
    has_experts = True
    layer_modules: Mapping[str, list[str]] = {
        **Family.layer_modules,
        "mlp.router": ["block_sparse_moe.router"],
        f"{EXPERT}.linear_fc1": ["block_sparse_moe.input_linear.{}"],
        f"{EXPERT}.linear_fc2": ["block_sparse_moe.output_linear.{}"],
    }
    stored_names: Mapping[str, str] = {
        "block_sparse_moe.router": "block_sparse_moe.router.layer",
        "block_sparse_moe.input_linear.{}": "block_sparse_moe.input_linear",
        "block_sparse_moe.output_linear.{}": "block_sparse_moe.output_linear",
    }

    def architecture(self, config: Any) -> Architecture:
        experts = _experts_in_every_layer(config)
        return replace(super().architecture(config), experts=experts, add_bias_linear=config.attention_bias)

    def settings(self, model: Architecture) -> dict[str, Any]:
        return super().settings(model) | _expert_settings(model) | {"attention_bias": model.add_bias_linear}

    def has_bias(self, config: Any, in_attention: bool) -> bool:
        return in_attention


class GPT2(Family):
    model_class = "GPT2LMHeadModel"
    has_rope = False
    transposed = True

    root, layers = "transformer", "h"
    end_modules: Mapping[str, str] = {
        "embedding.word_embeddings": "wte",
        "embedding.position_embeddings": "wpe",
        "decoder.final_layernorm": "ln_f",
    }
    layer_modules: Mapping[str, list[str]] = {
        "input_layernorm": ["ln_1"],
        "self_attention.linear_qkv": ["attn.c_attn"],
        "self_attention.linear_proj": ["attn.c_proj"],
        "pre_mlp_layernorm": ["ln_2"],
        "mlp.linear_fc1": ["mlp.c_fc"],
        "mlp.linear_fc2": ["mlp.c_proj"],
    }

    def architecture(self, config: Any) -> Architecture:
        return Architecture(
            num_layers=config.n_layer,
            hidden_size=config.n_embd,
            ffn_hidden_size=config.n_inner or 4 * config.n_embd,
            num_attention_heads=config.n_head,
            num_query_groups=config.n_head,
            kv_channels=config.n_embd // config.n_head,
            vocab_size=config.vocab_size,
            padded_vocab_size=config.vocab_size,
            max_positions=config.n_positions,
            tied_embeddings=config.tie_word_embeddings,
            normalization="LayerNorm",
            layernorm_epsilon=config.layer_norm_epsilon,
            activation=spellings.read_activation(config.activation_function),
            gated_linear_unit=False,
            add_bias_linear=True,
            learned_positions=True,
            rope=None,
            softmax_scale=None if config.scale_attn_weights else 1.0,
        )

    def settings(self, model: Architecture) -> dict[str, Any]:
        return {
            "n_layer": model.num_layers,
            "n_embd": model.hidden_size,
            "n_inner": model.ffn_hidden_size,
            "n_head": model.num_attention_heads,
            "vocab_size": model.vocab_size,
            "n_positions": model.max_positions,
            "tie_word_embeddings": model.tied_embeddings,
            "layer_norm_epsilon": model.layernorm_epsilon,
            "activation_function": spellings.write_activation(model.activation),
            "scale_attn_weights": model.softmax_scale is None,
        }


# By model_type. A model is converted to the first that can express it.
FAMILIES: dict[str, Family] = {
    "llama": Llama(),
    "mistral": Mistral(),
    "qwen2": Qwen2(),
    "qwen3": Qwen3(),
    "gpt2": GPT2(),
    "mixtral": Mixtral(),
    "qwen3_moe": Qwen3Moe(),
    "granite": Granite(),
    "granitemoe": GraniteMoe(),
}


def spelled_like(names: Iterable[str]) -> str:
    """For tensors that come without a config: the first model_type that knows the most of their modules."""
    joined = " ".join(names)

    def known(model_type: str) -> int:
        modules = (module for group in FAMILIES[model_type].layer_modules.values() for module in group)
        return sum(f".{module.format(0)}." in joined for module in modules)

    return max(FAMILIES, key=known)
