"""Qwen3-Next and Qwen3.5's language models: gated delta nets, with gated attention in some layers."""

import copy
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.huggingface import key_sets
from megaroll.checkpoints.huggingface.families.family import Family, Tensors
from megaroll.checkpoints.huggingface.rules import Rule
from megaroll.checkpoints.lazy import LazyTensor, View
from megaroll.models.architecture import Architecture, DeltaNet, Experts

_SIZES = {field.name: f"linear_{field.name}" for field in fields(DeltaNet)}
_KEYS = (
    key_sets.DECODER.plus(read=" ".join(_SIZES.values()))
    .plus(read="layer_types full_attention_interval attention_bias attn_output_gate")
    .plus(refused="use_sliding_window sliding_window output_gate_type")
    .plus(harmless="mamba_ssm_dtype mtp_num_hidden_layers mtp_use_dedicated_embeddings")
)
_EXPERT_KEYS = _KEYS.plus(**key_sets.EXPERTS).plus(read="moe_intermediate_size shared_expert_intermediate_size")


@dataclass(frozen=True)
class _ZeroCentered(Rule):
    """transformers stores this one norm's whole gain. In float32, taking 1 from it and adding it back is exact."""

    def join(self, tensors: Mapping[str, LazyTensor]) -> LazyTensor:
        return _plus(tensors[self.sources[0]], -1)

    def split(self, tensor: LazyTensor) -> dict[str, LazyTensor]:
        return {self.sources[0]: _plus(tensor, 1)}


def _plus(tensor: LazyTensor, term: int) -> LazyTensor:
    def fill(out: torch.Tensor, start: tuple[int, ...]) -> None:
        out.copy_(tensor.read(slice(start[0], start[0] + len(out))).float() + term)

    return View(tensor.shape, torch.float32, fill)


class Qwen35(Family):
    model_class = "Qwen3_5ForCausalLM"
    keys = _KEYS.plus(harmless="mlp_only_layers")
    partial_rope = True
    layer_modules: Mapping[str, list[str]] = {
        **Family.layer_modules,
        "self_attention.in_proj": [f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a")],
        "self_attention.conv1d": ["linear_attn.conv1d"],
        "self_attention.out_norm": ["linear_attn.norm"],
        "self_attention.out_proj": ["linear_attn.out_proj"],
        "mlp.shared_experts.linear_fc1": ["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
        "mlp.shared_experts.linear_fc2": ["mlp.shared_expert.down_proj"],
    }
    layer_tensors: Mapping[str, list[str]] = {
        "self_attention.A_log": ["linear_attn.A_log"],
        "self_attention.dt_bias": ["linear_attn.dt_bias"],
        "mlp.shared_experts.gate_weight": ["mlp.shared_expert_gate.weight"],
    }

    def architecture(self, config: Any) -> Architecture:
        if config.attention_bias or not getattr(config, "attn_output_gate", True):
            setting = "attention_bias=True" if config.attention_bias else "attn_output_gate=False"
            raise UnsupportedError(f"{setting} is not supported for {config.model_type} models.")
        if odd := set(config.layer_types) - {"linear_attention", "full_attention"}:
            raise UnsupportedError(f"layer_types with {odd.pop()!r} is not supported for {config.model_type} models.")
        model = replace(
            super().architecture(config),
            layernorm_zero_centered_gamma=True,
            qk_layernorm=True,
            attention_output_gate=True,
            experts=self._experts(config),
        )
        sizes = DeltaNet(**{name: getattr(config, key) for name, key in _SIZES.items()})
        layers = [layer for layer, kind in enumerate(config.layer_types) if kind == "linear_attention"]
        return model.with_delta_net(sizes, layers)

    def _experts(self, config: Any) -> Experts | None:
        return None

    def settings(self, model: Architecture) -> dict[str, Any]:
        mixers = (model.blocks_of(layer).mixer for layer in range(model.num_layers))
        kinds = ["linear_attention" if mixer == "delta_net" else "full_attention" for mixer in mixers]
        sizes = {_SIZES[name]: size for name, size in asdict(model.delta_net).items()} if model.delta_net else {}
        # Outside RoPE's own dict the factor has a default that would take the other's place.
        factor = {"partial_rotary_factor": model.rope.percent} if model.rope else {}
        return super().settings(model) | sizes | factor | {"layer_types": kinds}

    def may_fit(self, model: Architecture) -> bool:
        return super().may_fit(model) and (model.attention_output_gate or model.delta_net is not None)

    def rule(self, model: Architecture, name: str, shape: tuple[int, ...]) -> Rule:
        rule = super().rule(model, name, shape)
        is_shifted = name.endswith(".out_norm.weight") and model.layernorm_zero_centered_gamma
        return _ZeroCentered(**vars(rule)) if is_shifted else rule

    def from_stored(self, model: Architecture, tensors: Tensors) -> Tensors:
        """transformers saves the language model of Qwen3.5 under the names that it has beside a tower."""
        return {name.replace("model.language_model.", "model."): tensor for name, tensor in tensors.items()}


class Qwen35Moe(Qwen35):
    model_class = "Qwen3_5MoeForCausalLM"
    keys = _EXPERT_KEYS.plus(harmless="mlp_only_layers").ignoring("intermediate_size")
    has_experts = True

    def architecture(self, config: Any) -> Architecture:
        config = copy.copy(config)
        config.intermediate_size = self._dense_size(config)
        return super().architecture(config)

    def _dense_size(self, config: Any) -> int:
        return config.moe_intermediate_size  # it has no dense MLP

    def _experts(self, config: Any) -> Experts | None:
        return Experts(
            num_experts=config.num_experts,
            topk=config.num_experts_per_tok,
            ffn_hidden_size=config.moe_intermediate_size,
            layers=tuple(range(config.num_hidden_layers)),
            shared_ffn_hidden_size=config.shared_expert_intermediate_size,
            shared_gate=True,
        )

    def settings(self, model: Architecture) -> dict[str, Any]:
        assert model.experts is not None
        return super().settings(model) | {
            "num_experts": model.experts.num_experts,
            "num_experts_per_tok": model.experts.topk,
            "moe_intermediate_size": model.experts.ffn_hidden_size,
            "shared_expert_intermediate_size": model.experts.shared_ffn_hidden_size or 1,
        }


class Qwen3Next(Qwen35Moe):
    model_class = "Qwen3NextForCausalLM"
    keys = _EXPERT_KEYS.plus(read="norm_topk_prob decoder_sparse_step mlp_only_layers")
    layer_modules: Mapping[str, list[str]] = {
        **Qwen35.layer_modules,
        "self_attention.in_proj": ["linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"],
    }

    def may_fit(self, model: Architecture) -> bool:
        """Qwen3.5 with experts computes the same. All that tells it apart is that it has no size of a dense MLP."""
        experts = model.experts
        is_qwen35 = experts and experts.ffn_hidden_size == model.ffn_hidden_size and not experts.pre_softmax
        return super().may_fit(model) and (model.has_dense_mlp or not is_qwen35)

    def _dense_size(self, config: Any) -> int:
        return config.intermediate_size

    def _experts(self, config: Any) -> Experts | None:
        experts, step = super()._experts(config), config.decoder_sparse_step
        assert experts is not None
        layers = tuple(each for each in experts.layers if (each + 1) % step == 0 and each not in config.mlp_only_layers)
        if not (experts.num_experts and layers):
            return None
        return replace(experts, layers=layers, pre_softmax=not config.norm_topk_prob)

    def settings(self, model: Architecture) -> dict[str, Any]:
        assert model.experts is not None
        dense = [layer for layer in range(model.num_layers) if layer not in model.experts.layers]
        return super().settings(model) | {"norm_topk_prob": not model.experts.pre_softmax, "mlp_only_layers": dense}
