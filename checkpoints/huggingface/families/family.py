"""What a language-model family of transformers says about itself.

A class says how the family's config becomes an Architecture, how an Architecture becomes its config, and what
it calls Megatron's tensors. Loading, converting and weight updates all work from that.
"""

from collections.abc import Mapping
from typing import Any

from megaroll.checkpoints.huggingface import key_sets, spellings
from megaroll.checkpoints.huggingface.rules import Rule, rule_for, without_numbers
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.models.architecture import Architecture, Rope, YarnScaling

EXPERT = "mlp.experts.local_experts.{}"  # {} is an expert's number
Tensors = dict[str, LazyTensor]


class Family:
    """What Llama and its relatives have in common."""

    model_class: str
    keys: key_sets.Keys  # of its config.json
    own_overrides: tuple[str, ...] = ()  # keys that a user may set, although transformers lacks them
    config_type: str | None = None  # the model_type of its config class, if transformers has none of its own
    has_experts = False
    has_rope = True
    partial_rope = False  # whether it reads `partial_rotary_factor`
    # If `rope_parameters` has a dict for each type of layer: those types, and the older key of each one's base.
    rope_layer_types: Mapping[str, str] = {}
    activation_key = "hidden_act"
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
        "mlp.shared_experts.linear_fc1": ["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"],
        "mlp.shared_experts.linear_fc2": ["mlp.shared_experts.down_proj"],
    }
    # The same for single tensors of a layer, whose own name is not `weight` or `bias` on both sides.
    layer_tensors: Mapping[str, list[str]] = {"mlp.router.expert_bias": ["mlp.gate.e_score_correction_bias"]}

    # Modules that its files name otherwise than the table above. With the experts' number left out, all are stacked.
    stored_names: Mapping[str, str] = {}

    def architecture(self, config: Any) -> Architecture:
        """From transformers' config object."""
        heads, rope = config.num_attention_heads, self.read_rope(config)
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
            activation=spellings.read_activation(getattr(config, self.activation_key)),
            rope=rope,
        )

    def read_rope(self, config: Any) -> Rope:
        return spellings.read_rope(config, self.partial_rope)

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
            self.activation_key: spellings.write_activation(model.activation),
            "rope_parameters": spellings.write_rope(model.rope or Rope(), self.partial_rope),
        }

    def may_fit(self, model: Architecture) -> bool:
        """Whether `settings` can be asked for `model`."""
        return self.has_experts == (model.experts is not None)

    def has_bias(self, config: Any, in_attention: bool) -> bool:
        """Whether it stores a bias that Megatron's model has. Megatron has one switch for attention and the MLP."""
        return True

    def sources(self, model: Architecture, name: str) -> list[str]:
        """The family's tensors whose rows Megatron's tensor `name` holds. KeyError if it has none."""
        module, _, kind = name.rpartition(".")
        if module == "output_layer":
            return [f"lm_head.{kind}"]
        if not name.startswith("decoder.layers."):
            return [f"{self.root}.{self.end_modules[module]}.{kind}"]
        key, (layer, *numbers) = without_numbers(name)
        key = key.removeprefix("decoder.layers.{}.")
        names = self.layer_tensors.get(key) or [f"{each}.{kind}" for each in self.layer_modules[key.rpartition(".")[0]]]
        return [f"{self.root}.{self.layers}.{layer}.{each.format(*numbers)}" for each in names]

    def rule(self, model: Architecture, name: str, shape: tuple[int, ...]) -> Rule:
        """How its `sources` become that tensor, and back. A subclass of Rule can rearrange them in any way."""
        return rule_for(name, shape, self.sources(model, name), model, self.transposed)

    def from_stored(self, model: Architecture, tensors: Tensors) -> Tensors:
        """The first step in reading: bring other spellings to those of `sources`, and drop what is never run."""
        return tensors

    def to_stored(self, model: Architecture, tensors: Tensors) -> Tensors:
        """The last step in writing, which `from_stored` undoes."""
        return tensors
