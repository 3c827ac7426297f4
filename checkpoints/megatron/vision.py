"""The vision side of Megatron-LM's LLaVA and NeMo's NeVA checkpoints.

Megatron-LM describes its towers in code and not in the saved arguments, so every size is read off the tensors.
`vision_settings.py` gives what they cannot tell.
"""

import math
from collections.abc import Mapping
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.huggingface import names as hf_names
from megaroll.checkpoints.huggingface import vision_names
from megaroll.checkpoints.huggingface.rules import Rule, without_numbers
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.checkpoints.megatron import config as megatron_config
from megaroll.checkpoints.megatron import vision_settings
from megaroll.checkpoints.megatron.settings import refuse_unsupported
from megaroll.models.architecture import Architecture, Projector, Vision

Tensors = dict[str, LazyTensor]

_FIRST_LAYER = "vision_model.decoder.layers.0."


def has_tower(tensors: Mapping[str, object]) -> bool:
    return any("vision_model." in name for name in tensors)


def read(config: Mapping[str, Any], tensors: Tensors, is_nemo: bool) -> tuple[Vision, Tensors]:
    """The Vision, and all tensors under our names, without those of unused layers."""
    refuse_unsupported(config, vision_settings.REFUSED)
    stated = config.get("vision_model_type")
    if stated not in (None, "clip", "siglip"):
        raise UnsupportedError(f"vision_model_type={stated!r:.80} is not supported; these are: clip, siglip.")
    tensors, theirs = _apart(tensors)
    shapes = {name: tensor.shape for name, tensor in tensors.items()} | _shapes_under_our_names(theirs)
    try:
        vision = _vision(config, shapes, is_nemo)
    except KeyError as error:
        raise CheckpointError(f"The checkpoint has no {error.args[0]}; copy it again.") from None
    if theirs := vision_names.used(theirs, vision):
        tensors |= joined(theirs, hf_names.vision_rules(vision, config["hidden_size"]))
    return vision, vision_names.used(tensors, vision)


def tower_of(config: Mapping[str, Any]) -> Architecture:
    """The layers that a tower's TransformerConfig describes."""
    tower = megatron_config.to_architecture({**config, "seq_length": 1, "position_embedding_type": "none"}, 1, 1)
    for name, value in (("window_size", tower.window), ("num_moe_experts", tower.experts)):
        if value is not None:
            raise UnsupportedError(f"{name} is not supported in a vision tower.")
    return tower


def projector_of(config: Mapping[str, Any], width: int | None, normalization: Any) -> Projector:
    """From its TransformerConfig. `width` is None for an affine one."""
    sizes = {"num_layers": 1, "hidden_size": 1, "num_attention_heads": 1}
    kept = (
        *vision_settings.PROJECTOR_FIELDS,
        "gated_linear_unit",
        "add_bias_linear",
        *vision_settings.ACTIVATION_FIELDS,
    )
    mlp = tower_of({name: config.get(name) for name in kept} | sizes)
    if width is not None and (mlp.activation_func_clamp_value is not None or mlp.glu_linear_offset):
        raise UnsupportedError("activation_func_clamp_value and glu_linear_offset are not supported in a projector.")
    projector: dict[str, Any] = {"add_bias_linear": mlp.add_bias_linear, "ffn_hidden_size": width}
    if width is not None:
        projector |= {"activation": mlp.activation, "gated_linear_unit": mlp.gated_linear_unit}
    if normalization is not None:
        projector |= {"normalization": normalization, "layernorm_epsilon": mlp.layernorm_epsilon}
        projector["layernorm_zero_centered_gamma"] = mlp.layernorm_zero_centered_gamma
    return Projector(**projector)


def _apart(tensors: Tensors) -> tuple[Tensors, Tensors]:
    """NeMo may keep transformers' tower, and a torch Sequential as the projector. Returns that tower second."""
    theirs = {name: tensor for name, tensor in tensors.items() if name.startswith("vision_model.vision_model.")}
    first = "encoder.linear_fc1" if "vision_projection.2.weight" in tensors else "encoder"
    renamed = {"vision_projection.0": first, "vision_projection.2": "encoder.linear_fc2"}
    ours = {}
    for name, tensor in tensors.items():
        module, _, kind = name.rpartition(".")
        if name not in theirs:
            ours[f"vision_projection.{renamed[module]}.{kind}" if module in renamed else name] = tensor
    return ours, vision_names.normalize(theirs)


def joined(theirs: Tensors, rules: list[Rule]) -> Tensors:
    """Under our names. What no rule takes stays as it is, so that the check of all tensors reports it."""
    rules = [rule for rule in rules if theirs.keys() >= set(rule.sources)]
    taken = {name for rule in rules for name in rule.sources}
    return {rule.name: rule.join(theirs) for rule in rules} | {name: theirs[name] for name in theirs.keys() - taken}


def _shapes_under_our_names(theirs: Tensors) -> dict[str, tuple[int, ...]]:
    modules = {sources[0]: (ours, len(sources)) for ours, sources in vision_names.MODULES.items()}
    shapes = {}
    for name, tensor in theirs.items():
        module, _, kind = name.rpartition(".")
        key, numbers = without_numbers(module)
        if key in modules:
            ours, num_sources = modules[key]
            shapes[f"{ours.format(*numbers)}.{kind}"] = (num_sources * tensor.shape[0], *tensor.shape[1:])
    return shapes


def _vision(config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], is_nemo: bool) -> Vision:
    kind: Any = "clip" if "vision_model.ln_pre.weight" in shapes else "siglip"
    hidden, *_, patch = shapes["vision_model.conv1.weight"]
    class_tokens = shapes.get("vision_model.class_token", (0, 0))[1]
    side = math.isqrt(shapes["vision_model.position_embeddings.weight"][0] - class_tokens) * patch
    tower, mlp = vision_settings.tower_and_projector(config, kind, hidden, is_nemo)
    projector, inputs = _projector(mlp, shapes)
    dropped = config.get("vision_dropped_tokens", class_tokens) if config.get("disable_vision_class_token") else 0
    return Vision(
        kind=kind,
        tower=tower_of(tower | _tower_sizes(shapes, tower["num_attention_heads"], config.get("vision_feature_layer"))),
        projector=projector,
        image_height=config.get("img_h") or side,
        image_width=config.get("img_w") or side,
        patch_size=patch,
        class_tokens=class_tokens,
        dropped_tokens=dropped,
        final_norm=kind == "siglip" and "vision_model.ln_post.weight" in shapes,
        shuffle=math.isqrt(inputs // hidden),
        causal=bool(config.get("vision_causal")),
        image_token=Vision.image_token if config.get("image_token_index") is None else config["image_token_index"],
    )


def _tower_sizes(shapes: Mapping[str, tuple[int, ...]], heads: Any, feature_layer: int | None) -> dict[str, Any]:
    hidden, channels = shapes[_FIRST_LAYER + "self_attention.linear_proj.weight"]
    if heads is None:
        raise CheckpointError(
            f"The checkpoint does not say how many heads its vision tower of width {hidden} has; give "
            "vision_num_attention_heads in config_overrides, and vision_activation_func unless it is the usual one."
        )
    size = channels // checks.integer("vision_num_attention_heads", heads, 1, channels)
    count = 1 + max(int(found[1]) for name in shapes if (found := vision_names.LAYER_NUMBER.match(name)))
    width = shapes[_FIRST_LAYER + "mlp.linear_fc2.weight"][1]
    return {
        "num_layers": checks.integer("vision_feature_layer", feature_layer or -1, -count, count) % (count + 1),
        "hidden_size": hidden,
        "ffn_hidden_size": width,
        "kv_channels": size,
        "num_query_groups": (shapes[_FIRST_LAYER + "self_attention.linear_qkv.weight"][0] - channels) // (2 * size),
        "gated_linear_unit": shapes[_FIRST_LAYER + "mlp.linear_fc1.weight"][0] == 2 * width,
        "add_bias_linear": _FIRST_LAYER + "mlp.linear_fc2.bias" in shapes,
        "add_qkv_bias": _FIRST_LAYER + "self_attention.linear_qkv.bias" in shapes,
        "normalization": "LayerNorm" if _FIRST_LAYER + "input_layernorm.bias" in shapes else "RMSNorm",
        "qk_layernorm": _FIRST_LAYER + "self_attention.q_layernorm.weight" in shapes,
    }


def _projector(config: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]]) -> tuple[Projector, int]:
    """Also returns its number of inputs."""
    root = "vision_projection.encoder."
    first = root if root + "weight" in shapes else root + "linear_fc1."
    outputs, inputs = shapes[first + "weight"]
    width = None if first == root else shapes[root + "linear_fc2.weight"][1]
    norm = "LayerNorm" if first + "layer_norm.bias" in shapes else "RMSNorm"
    sizes = {"gated_linear_unit": outputs != width, "add_bias_linear": first + "bias" in shapes}
    return projector_of({**config, **sizes}, width, norm if first + "layer_norm.weight" in shapes else None), inputs
