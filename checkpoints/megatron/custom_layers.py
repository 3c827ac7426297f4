"""The layer specs and model classes of Megatron-Bridge and slime that change the model in code, and that we know."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.megatron.settings import override_flags, refuse_unsupported
from megaroll.checkpoints.megatron.yaml_configs import short_name
from megaroll.models.architecture import Architecture
from megaroll.models.layers.registry import mixer_settings

_SLIME_GLM = ("slime_plugins.models.glm4", "get_glm_spec")  # it only passes on the two arguments of sandwich norms
SLIME_MINIMAX = ("slime_plugins.models.minimax_m2", "get_minimax_m2_layer_spec")
_GEMMAS = {"gemma2_layer_spec": "Gemma2ModelProvider", "gemma3_layer_spec": "Gemma3ModelProvider"}
# A checkpoint states no release of Bridge. These fields were added a week after each Gemma's windows were mended.
_SINCE_BRIDGE_04 = "yarn_beta_fast"
_SINCE_BRIDGE_06 = "hf_model_revision"
_TE_NORM_EPSILON = 1e-5  # Bridge passes none when it builds the sandwich norms
_NOT_IN_THEIR_ATTENTION = ("qk_l2_norm", "attention_output_gate")


@dataclass(frozen=True)
class Customized:
    """A model as the settings of a plain GPTModel, and what the code changes beyond those."""

    settings: dict[str, Any]
    changes: dict[str, Any] = field(default_factory=dict)  # of the Architecture
    window_rope_base: float | None = None
    window_interpolation: float | None = None
    warnings: tuple[str, ...] = ()

    def apply(self, plain: Architecture) -> Architecture:
        model = replace(plain, **self.changes)
        if self.window_rope_base is None or model.rope is None or model.window is None:
            return model
        local = replace(model.rope, base=self.window_rope_base, interpolation_factor=self.window_interpolation)
        return replace(model, window_rope=None if local == model.rope else local)


def read(settings: Mapping[str, Any], overridden: Collection[str] = ()) -> Customized:
    """Code that we do not know stays named in the settings, and is refused from there."""
    plain = dict(settings)
    wide_norms = {"qk_norm_across_heads": bool(plain.get("qk_layernorm"))}
    slimes_spec = tuple(plain["spec"]) if isinstance(plain.get("spec"), list | tuple) else None
    spec = short_name(plain.get("transformer_layer_spec"))
    if slimes_spec == SLIME_MINIMAX or spec in ("olmoe_layer_spec", "minimax_m2_layer_spec", *_GEMMAS):
        refuse_unsupported(plain, [*_NOT_IN_THEIR_ATTENTION, *(mixer.switch for mixer in mixer_settings())])
    if slimes_spec in (_SLIME_GLM, SLIME_MINIMAX):
        return Customized(plain | {"spec": None}, wide_norms if slimes_spec == SLIME_MINIMAX else {})
    kind = short_name(plain.get("_target_")) or ""
    plain_spec = {"transformer_layer_spec": "default_layer_spec"}
    if spec == "olmoe_layer_spec":
        return Customized(plain | plain_spec, wide_norms)
    if spec == "minimax_m2_layer_spec":  # its own norms, whatever the config says of norms
        if plain.get("layernorm_zero_centered_gamma") or plain.get("normalization") != "RMSNorm":
            raise UnsupportedError(f"transformer_layer_spec={spec} is supported only with plain RMSNorm.")
        return Customized(plain | plain_spec | {"qk_layernorm": True}, {"qk_norm_across_heads": True})
    if spec in _GEMMAS and kind.startswith(_GEMMAS[spec]):
        plain |= plain_spec | {
            "_target_": "GPTModelProvider",
            "post_self_attn_layernorm": True,
            "post_mlp_layernorm": True,
        }
        plain.setdefault("post_norm_epsilon", _TE_NORM_EPSILON)
        gemma = _gemma2(plain, overridden) if spec == "gemma2_layer_spec" else _gemma3(plain, overridden)
        return replace(gemma, changes=gemma.changes | {"embedding_multiplier": math.sqrt(plain["hidden_size"])})
    return Customized(plain)


def _gemma2(config: dict[str, Any], overridden: Collection[str]) -> Customized:
    """Its attention reads neither the softmax's settings nor the pattern of windows, and its spec has no QK norm."""
    refuse_unsupported(config, ["apply_query_key_layer_scaling"])  # it would multiply the scores after their cap
    scalar = checks.positive("query_pre_attn_scalar", config.pop("query_pre_attn_scalar"))
    config |= {"softmax_scale": scalar**-0.5, "softmax_type": "vanilla", "qk_layernorm": False}
    warnings = []
    if "window_attn_skip_freq" not in overridden:
        config["window_attn_skip_freq"] = 2
        if _SINCE_BRIDGE_06 not in config and config.get("window_size"):
            as_trained = {"window_attn_skip_freq": [layer % 2 for layer in range(config["num_layers"])]}
            warnings.append(
                "Before 0.6, Megatron-Bridge gave Gemma 2's window to the odd layers, counted from 0. As Gemma 2 and "
                "later releases do, megaroll gives it to the even ones, which changes only the tokens after the first "
                f"{config['window_size'][0] + 1:,}. For the older form, pass {override_flags(as_trained)}; "
                f"{override_flags({'window_attn_skip_freq': 2})} silences this."
            )
    changes = {"final_logit_softcapping": config.pop("final_logit_softcapping") or None}
    return Customized(config, changes, warnings=tuple(warnings))


def _gemma3(config: dict[str, Any], overridden: Collection[str]) -> Customized:
    """`rotary_base` is (local, global), only the global RoPE is scaled, and the window counts the token itself."""
    for name in ("is_vision_language", "window_attn_skip_freq"):
        if config.pop(name, None):
            raise UnsupportedError(f"The checkpoint's {name} is not supported for Gemma 3.")
    pattern = config.pop("interleaved_attn_pattern")
    layers = range(checks.integer("num_layers", config["num_layers"], 1, 2**16))
    if isinstance(pattern[0], str):
        windowed = [kind == "sliding_attention" for kind in pattern]
    else:
        windowed = [layer % sum(pattern) < pattern[0] for layer in layers]
    window = checks.integer("window_size", config["window_size"], 1)
    warnings = []
    if _SINCE_BRIDGE_04 not in config and "window_size" not in overridden:
        warnings.append(
            f"Before 0.4, Megatron-Bridge made Gemma 3's window one token longer than its {window:,}, which megaroll "
            f"uses. For the older form, pass {override_flags({'window_size': window + 1})}; "
            f"{override_flags({'window_size': window})} silences this."
        )
    if "qk_layernorm" not in overridden:  # in 0.4 and before, the spec has the norms although the config says no
        config["qk_layernorm"] = True
    local_base, global_base = config["rotary_base"]
    interpolation = config.get("seq_len_interpolation_factor")
    factor = config["rope_scaling_factor"] * (interpolation or 1)
    config |= {
        "window_size": (window - 1, 0),
        "window_attn_skip_freq": windowed,
        "rotary_base": global_base,
        "rotary_percent": 1.0,
        "rope_scaling": False,
        "seq_len_interpolation_factor": None if factor == 1 else factor,
    }
    return Customized(config, {}, float(local_base), interpolation, tuple(warnings))
