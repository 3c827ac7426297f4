"""GPT-2."""

from collections.abc import Mapping
from typing import Any

from megaroll.checkpoints.huggingface import key_sets, spellings
from megaroll.checkpoints.huggingface.families.family import Family
from megaroll.models.architecture import Architecture


class GPT2(Family):
    model_class = "GPT2LMHeadModel"
    keys = (
        key_sets.TEXT.plus(read="n_layer n_embd n_inner n_head n_positions")
        .plus(read="layer_norm_epsilon activation_function scale_attn_weights")
        .plus(refused="scale_attn_by_inverse_layer_idx add_cross_attention")
        .plus(harmless="n_ctx reorder_and_upcast_attn attn_pdrop embd_pdrop resid_pdrop")
        .plus(harmless="summary_type summary_use_proj summary_activation summary_proj_to_labels summary_first_dropout")
    )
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
