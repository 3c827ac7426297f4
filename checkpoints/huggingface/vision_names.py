"""The names that transformers gives a vision tower and a projector, brought to one spelling and back."""

import re
from collections.abc import Mapping

from megaroll.checkpoints.lazy import LazyTensor, View
from megaroll.models.architecture import NativeVision, Vision

TOWER, PROJECTOR = "vision_tower.", "multi_modal_projector."

_LAYER = {
    "input_layernorm": ["layer_norm1"],
    "self_attention.linear_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.linear_proj": ["self_attn.out_proj"],
    "pre_mlp_layernorm": ["layer_norm2"],
    "mlp.linear_fc1": ["mlp.fc1"],
    "mlp.linear_fc2": ["mlp.fc2"],
}
# Megatron's module, and the Hugging Face modules whose rows it holds.
MODULES = {
    **{
        f"vision_model.decoder.layers.{{}}.{ours}": [f"{TOWER}encoder.layers.{{}}.{name}" for name in theirs]
        for ours, theirs in _LAYER.items()
    },
    "vision_model": [f"{TOWER}embeddings"],
    "vision_model.conv1": [f"{TOWER}embeddings.patch_embedding"],
    "vision_model.position_embeddings": [f"{TOWER}embeddings.position_embedding"],
    "vision_model.ln_pre": [f"{TOWER}pre_layrnorm"],  # sic
    "vision_model.ln_post": [f"{TOWER}post_layernorm"],
    "vision_projection.encoder": [f"{PROJECTOR}proj"],
    "vision_projection.encoder.linear_fc1": [f"{PROJECTOR}linear_1"],
    "vision_projection.encoder.linear_fc2": [f"{PROJECTOR}linear_2"],
}
_NATIVE_LAYER = {
    "input_layernorm": ["norm1"],
    "self_attention.linear_qkv": ["attn.qkv"],
    "self_attention.linear_proj": ["attn.proj"],
    "pre_mlp_layernorm": ["norm2"],
}
_NATIVE_MLPS = {
    "qwen2_5_vl": {"mlp.linear_fc1": ["mlp.gate_proj", "mlp.up_proj"], "mlp.linear_fc2": ["mlp.down_proj"]},
    "qwen3_vl": {"mlp.linear_fc1": ["mlp.linear_fc1"], "mlp.linear_fc2": ["mlp.linear_fc2"]},
}
_NATIVE_MERGERS = {
    "qwen2_5_vl": {"patch_norm": "ln_q", "linear_fc1": "mlp.0", "linear_fc2": "mlp.2"},
    "qwen3_vl": {"patch_norm": "norm", "linear_fc1": "linear_fc1", "linear_fc2": "linear_fc2"},
}
_PREFIXES = [
    (re.compile(r"^(model\.)?visual\."), TOWER),
    (re.compile(r"^(model\.)?vision_(tower|model)\.(vision_model\.)?"), TOWER),
    (re.compile(r"^(model\.)?(multi_modal_projector|connector\.modality_projection)\."), PROJECTOR),
    (re.compile(r"^language_model\.lm_head\."), "lm_head."),
    (re.compile(r"^(model\.)?(language|text)_model\.(model\.)?"), "model."),
]
_PUBLISHED = {
    "llava": {
        TOWER: "vision_tower.vision_model.",
        "model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
    },
    "qwen2_5_vl": {TOWER: "visual."},
    "qwen3_vl": {TOWER: "model.visual.", "model.": "model.language_model."},
    "idefics3": {
        TOWER: "model.vision_model.",
        PROJECTOR: "model.connector.modality_projection.",
        "model.": "model.text_model.",
    },
}
_CLASS_EMBEDDING, _CLASS_TOKEN = f"{TOWER}embeddings.class_embedding", f"{TOWER}embeddings.class_token"
LAYER_NUMBER = re.compile(r"vision_(?:tower\.encoder|model\.decoder)\.layers\.(\d+)\.")


def modules_of(vision: Vision | NativeVision) -> dict[str, list[str]]:
    """MODULES, or the same for a native-resolution tower."""
    if isinstance(vision, Vision):
        return MODULES
    modules = {name: [name] for name in ("patch_embed.proj", "pos_embed")}
    for ours, theirs in (_NATIVE_LAYER | _NATIVE_MLPS[vision.kind]).items():
        modules[f"decoder.layers.{{}}.{ours}"] = [f"blocks.{{}}.{name}" for name in theirs]
    for ours, name in _NATIVE_MERGERS[vision.kind].items():
        modules[f"merger.{ours}"] = [f"merger.{name}"]
        modules[f"decoder.deepstack_merger_list.{{}}.{ours}"] = [f"deepstack_merger_list.{{}}.{name}"]
    return {f"vision_model.{ours}": [TOWER + name for name in theirs] for ours, theirs in modules.items()}


def normalize(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The language model's tensors get the names that it has alone, and the others those of MODULES."""
    result = {}
    for name, tensor in tensors.items():
        name = next((pattern.sub(ours, name) for pattern, ours in _PREFIXES if pattern.match(name)), name)
        if name == _CLASS_EMBEDDING:
            result[_CLASS_TOKEN] = _with_two_more_axes(tensor)
        elif name != f"{TOWER}embeddings.position_ids" and not name.startswith(f"{TOWER}head."):
            result[name] = tensor
    return result


def published(tensors: Mapping[str, LazyTensor], model_type: str) -> dict[str, LazyTensor]:
    """The reverse of `normalize`."""
    result, prefixes = {}, _PUBLISHED[model_type]
    for name, tensor in tensors.items():
        if name == _CLASS_TOKEN:
            name, tensor = _CLASS_EMBEDDING, tensor.select(0).select(0)
        ours = next((prefix for prefix in prefixes if name.startswith(prefix)), "")
        result[prefixes.get(ours, "") + name.removeprefix(ours)] = tensor
    return result


def is_unused(name: str, vision: Vision | NativeVision | None) -> bool:
    """Whether a tensor, in either spelling, lies past the layer that the image features are taken from."""
    if not isinstance(vision, Vision):
        return False
    if layer := LAYER_NUMBER.match(name):
        return int(layer[1]) >= vision.tower.num_layers
    return name.startswith(f"{TOWER}post_layernorm.") and not vision.final_norm


def used(tensors: Mapping[str, LazyTensor], vision: Vision | NativeVision | None) -> dict[str, LazyTensor]:
    return {name: tensor for name, tensor in tensors.items() if not is_unused(name, vision)}


def _with_two_more_axes(tensor: LazyTensor) -> LazyTensor:
    return View((1, 1, *tensor.shape), tensor.dtype, lambda out, start: tensor.fill(out[0, 0], start[2:]))
