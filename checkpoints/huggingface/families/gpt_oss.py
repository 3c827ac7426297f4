"""gpt-oss. A layer's experts are stacked, each with its inputs first, and its gate and up channels alternate."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.huggingface import key_sets
from megaroll.checkpoints.huggingface.families.family import Family, Tensors
from megaroll.checkpoints.huggingface.families.llama import (
    Mistral,
    expert_settings,
    experts_in_every_layer,
    layer_types,
)
from megaroll.checkpoints.lazy import LazyTensor, interleave, stack
from megaroll.models.architecture import Architecture

_QUICK_GELU = 1.702
_STACKED = re.compile(r"(.*\.mlp\.experts)\.(gate_up_proj|down_proj)(_bias)?")
_SINGLE = re.compile(r"(.*\.mlp\.experts)\.\d+\.(gate_proj|up_proj|down_proj)\.(weight|bias)")


class GptOss(Mistral):
    model_class = "GptOssForCausalLM"
    has_experts = True
    keys = (
        key_sets.WINDOWED.plus(**key_sets.EXPERTS)
        .plus(read="attention_bias swiglu_alpha swiglu_limit")
        .plus(harmless="experts_per_token initial_context_length")
        .ignoring("hidden_act")
    )
    layer_modules: Mapping[str, list[str]] = {**Family.layer_modules, "mlp.router": ["mlp.router"]}
    layer_tensors: Mapping[str, list[str]] = {"self_attention.core_attention.softmax_offset": ["self_attn.sinks"]}

    def architecture(self, config: Any) -> Architecture:
        if (alpha := getattr(config, "swiglu_alpha", _QUICK_GELU)) != _QUICK_GELU:
            raise UnsupportedError(f"swiglu_alpha={alpha!r:.40} is not supported; only {_QUICK_GELU} is.")
        return replace(
            super().architecture(config),
            activation="quick_gelu",
            activation_func_clamp_value=float(getattr(config, "swiglu_limit", 7)),
            glu_linear_offset=1.0,
            add_bias_linear=True,
            softmax_type="learnable",
            experts=experts_in_every_layer(config),
        )

    def settings(self, model: Architecture) -> dict[str, Any]:
        return (super().settings(model) | expert_settings(model)) | {
            "hidden_act": "silu",
            "swiglu_limit": model.activation_func_clamp_value or 7.0,
            "sliding_window": model.window or model.max_positions,  # transformers makes a mask of it in any case
            "layer_types": layer_types(model),
        }

    def may_fit(self, model: Architecture) -> bool:
        return super().may_fit(model) and model.softmax_type == "learnable"

    def has_bias(self, config: Any, in_attention: bool) -> bool:
        return config.attention_bias or not in_attention

    def from_stored(self, model: Architecture, tensors: Tensors) -> Tensors:
        result = {}
        for name, tensor in tensors.items():
            found = _STACKED.fullmatch(name)
            if not found or len(tensor.shape) != (2 if found[3] else 3):
                result[name] = tensor
                continue
            kind = "bias" if found[3] else "weight"
            modules = ["gate_proj", "up_proj"] if found[2] == "gate_up_proj" else ["down_proj"]
            for number, expert in enumerate(tensor.unbind()):
                parts = expert.transposed().deinterleave(len(modules))
                result |= {
                    f"{found[1]}.{number}.{module}.{kind}": part for module, part in zip(modules, parts, strict=True)
                }
        return result

    def to_stored(self, model: Architecture, tensors: Tensors) -> Tensors:
        result = {}
        experts = defaultdict[tuple[str, str], dict[str, list[LazyTensor]]](dict)
        for name, tensor in tensors.items():
            if found := _SINGLE.fullmatch(name):
                experts[found[1], found[3]].setdefault(found[2], []).append(tensor)
            else:
                result[name] = tensor
        for (root, kind), modules in experts.items():
            suffix = "_bias" if kind == "bias" else ""
            fused = [interleave(pair) for pair in zip(modules["gate_proj"], modules["up_proj"], strict=True)]
            result[f"{root}.gate_up_proj{suffix}"] = stack([each.transposed() for each in fused])
            result[f"{root}.down_proj{suffix}"] = stack([each.transposed() for each in modules["down_proj"]])
        return result
