"""Writes a Hugging Face Llama or Granite as a GGUF file, without a vocabulary: the benchmark passes token ids."""

import json
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import load_file

from benchmarks.errors import BenchmarkError
from benchmarks.peers.roofline import Shape


def interleave_rope_halves(weight: np.ndarray, head_size: int) -> np.ndarray:
    """transformers rotates a head's row i with row i + half; llama.cpp rotates neighbours."""
    halves = np.arange(len(weight)).reshape(-1, 2, head_size // 2)
    return weight[halves.transpose(0, 2, 1).ravel()]


def gguf_tensors(name: str, tensor: np.ndarray, names: gguf.TensorNameMap) -> dict[str, np.ndarray]:
    if name.endswith(".input_linear.weight"):  # [experts, gate and up, hidden size]
        layer = name.split(".")[2]
        gate, up = np.split(tensor, 2, axis=1)
        return {f"blk.{layer}.ffn_gate_exps.weight": gate, f"blk.{layer}.ffn_up_exps.weight": up}
    return {names.get_name(name, try_suffixes=(".weight", ".bias")): tensor}


def write_gguf(model: Path, weight_format: str, path: Path) -> None:
    config = json.loads((model / "config.json").read_text(encoding="utf-8-sig"))
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if rope.get("rope_type", rope.get("type", "default")) != "default":
        raise BenchmarkError("The GGUF export does not write RoPE scaling; leave llama.cpp out of --engines.")
    shape, family = Shape.read(model), config["model_type"]  # GGUF has the same names for the families

    writer = gguf.GGUFWriter(path, family)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.vocab_size)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(shape.num_layers)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.ffn_size)
    writer.add_head_count(shape.num_heads)
    writer.add_head_count_kv(shape.num_kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_rope_freq_base(rope.get("rope_theta") or config.get("rope_theta", 10000.0))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if family != "llama":
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    if shape.num_experts > 1:
        writer.add_expert_count(shape.num_experts)
        writer.add_expert_used_count(shape.topk)

    architecture = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names = gguf.get_tensor_name_map(architecture, shape.num_layers)
    for file in sorted(model.glob("*.safetensors")):
        for name, stored in load_file(file).items():
            tensor = stored.astype(np.float32)
            if ".q_proj." in name or ".k_proj." in name:
                tensor = interleave_rope_halves(tensor, shape.head_size)
            # llama.cpp's own converter also keeps routers in float32.
            is_narrowed = tensor.ndim > 1 and ".router." not in name
            kind = gguf.GGMLQuantizationType[weight_format.upper() if is_narrowed else "F32"]
            for gguf_name, part in gguf_tensors(name, tensor, names).items():
                writer.add_tensor(gguf_name, gguf.quantize(np.ascontiguousarray(part), kind), raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
