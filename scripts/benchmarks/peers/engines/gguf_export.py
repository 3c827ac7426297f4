"""Writes a Hugging Face model as a GGUF file, without a vocabulary: the benchmark passes token ids."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from safetensors.numpy import load_file

from benchmarks.errors import BenchmarkError
from benchmarks.peers.roofline import Shape

Named = Iterator[tuple[str, np.ndarray]]


class Llama:
    """What llama.cpp needs to know of a family."""

    architecture = "llama"

    def __init__(self, config: dict[str, Any], shape: Shape) -> None:
        self.config = config
        self.shape = shape

    def settings(self) -> dict[str, Any]:
        """Each is the argument of the GGUFWriter's method `add_NAME`."""
        config, shape = self.config, self.shape
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        if rope.get("rope_type", rope.get("type", "default")) != "default":
            raise BenchmarkError("The GGUF export does not write RoPE scaling; leave llama.cpp out of --engines.")
        experts = {"expert_count": shape.num_experts, "expert_used_count": shape.topk} if shape.num_experts > 1 else {}
        return experts | {
            "tokenizer_model": "none",
            "vocab_size": shape.vocab_size,
            "context_length": config["max_position_embeddings"],
            "block_count": shape.num_layers,
            "embedding_length": shape.hidden_size,
            "feed_forward_length": config["intermediate_size"],
            "head_count": shape.num_heads,
            "head_count_kv": shape.num_kv_heads,
            "key_length": shape.head_size,
            "value_length": shape.head_size,
            "rope_dimension_count": shape.head_size,
            "rope_freq_base": rope.get("rope_theta") or config.get("rope_theta", 10000.0),
            "layer_norm_rms_eps": config["rms_norm_eps"],
        }

    def tensors(self, stored: Mapping[str, np.ndarray]) -> Named:
        """As llama.cpp wants them, under GGUF's names or any that its table of names knows."""
        for name, tensor in stored.items():
            if ".q_proj." in name or ".k_proj." in name:
                # transformers rotates a head's row i with row i + half; llama.cpp rotates neighbours.
                halves = np.arange(len(tensor)).reshape(-1, 2, self.shape.head_size // 2)
                tensor = tensor[halves.transpose(0, 2, 1).ravel()]
            yield name, tensor

    def stays_float32(self, name: str, tensor: np.ndarray) -> bool:
        """As in llama.cpp's own converter. `name` is GGUF's."""
        return tensor.ndim == 1 or ".ffn_gate_inp." in name


class Granite(Llama):
    architecture = "granite"

    def settings(self) -> dict[str, Any]:
        scales = {f"{name}_scale": self.config[f"{name}_multiplier"] for name in ("attention", "embedding", "residual")}
        return super().settings() | scales | {"logit_scale": self.config["logits_scaling"]}


class GraniteMoe(Granite):
    architecture = "granitemoe"

    def tensors(self, stored: Mapping[str, np.ndarray]) -> Named:
        for name, tensor in super().tensors(stored):
            if name.endswith(".input_linear.weight"):  # [experts, gate and up, hidden size]
                for part, half in zip(("gate", "up"), np.split(tensor, 2, axis=1), strict=True):
                    yield f"blk.{name.split('.')[2]}.ffn_{part}_exps.weight", half
            else:
                yield name, tensor


class DeepSeek(Llama):
    """In the form that llama.cpp's converter writes, with a latent cache."""

    architecture = "deepseek2"

    def settings(self) -> dict[str, Any]:
        config = self.config
        return super().settings() | {
            "key_length": config["kv_lora_rank"] + config["qk_rope_head_dim"],
            "value_length": config["kv_lora_rank"],
            "key_length_mla": self.shape.head_size,
            "value_length_mla": config["v_head_dim"],
            "rope_dimension_count": config["qk_rope_head_dim"],
            "q_lora_rank": config["q_lora_rank"] or 0,
            "kv_lora_rank": config["kv_lora_rank"],
            "leading_dense_block_count": config["first_k_dense_replace"],
            "expert_feed_forward_length": config["moe_intermediate_size"],
            "expert_shared_count": config["n_shared_experts"],
            "expert_group_count": config["n_group"],
            "expert_group_used_count": config["topk_group"],
            "expert_weights_scale": config["routed_scaling_factor"],
            "expert_weights_norm": config["norm_topk_prob"],
            "expert_gating_func": gguf.ExpertGatingFuncType.SIGMOID,
        }

    def tensors(self, stored: Mapping[str, np.ndarray]) -> Named:
        for name, tensor in stored.items():
            if ".experts.0." in name:
                experts = [stored[name.replace("experts.0", f"experts.{e}")] for e in range(self.shape.num_experts)]
                yield name.replace("experts.0", "experts"), np.stack(experts)
            elif ".kv_b_proj." in name:
                heads = tensor.reshape(self.shape.num_heads, -1, tensor.shape[1])
                keys, values = np.split(heads, [self.config["qk_nope_head_dim"]], axis=1)
                yield name.replace("kv_b_proj", "k_b_proj"), keys.transpose(0, 2, 1)
                yield name.replace("kv_b_proj", "v_b_proj"), values
            elif ".experts." not in name:
                yield name.replace("correction_bias", "correction.bias"), tensor


class Qwen35(Llama):
    architecture = "qwen35"

    def settings(self) -> dict[str, Any]:
        config = self.config
        interval = config["layer_types"].index("full_attention") + 1
        kinds = enumerate(config["layer_types"], 1)
        is_regular = all((kind == "full_attention") == (number % interval == 0) for number, kind in kinds)
        if config["linear_num_key_heads"] != config["linear_num_value_heads"] or not is_regular:
            raise BenchmarkError(
                "The GGUF export writes neither shared key heads nor uneven layers; leave llama.cpp out of --engines."
            )
        rotated = int(self.shape.head_size * config["rope_parameters"]["partial_rotary_factor"])
        return super().settings() | {
            "rope_dimension_count": rotated,
            "rope_dimension_sections": [*config["rope_parameters"].get("mrope_section", (11, 11, 10)), 0],
            "full_attention_interval": interval,
            "ssm_conv_kernel": config["linear_conv_kernel_dim"],
            "ssm_state_size": config["linear_key_head_dim"],
            "ssm_group_count": config["linear_num_key_heads"],
            "ssm_time_step_rank": config["linear_num_value_heads"],
            "ssm_inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        }

    def tensors(self, stored: Mapping[str, np.ndarray]) -> Named:
        for name, tensor in stored.items():
            if name.endswith(".A_log"):
                tensor = -np.exp(tensor.astype(np.float32))
            elif ".conv1d." in name:
                tensor = tensor[:, 0]
            elif name.endswith("norm.weight") and ".linear_attn." not in name:  # zero-centred
                tensor = tensor.astype(np.float32) + 1
            yield name.replace("language_model.", "").replace("dt_bias", "dt_proj.bias"), tensor

    def stays_float32(self, name: str, tensor: np.ndarray) -> bool:
        return super().stays_float32(name, tensor) or ".ssm_conv1d." in name


# By model_type. Each also has its entry in `roofline.SHAPES`.
FAMILIES = {"llama": Llama, "granite": Granite, "granitemoe": GraniteMoe, "deepseek_v3": DeepSeek}
FAMILIES["qwen3_5_text"] = Qwen35


def write_gguf(model: Path, weight_format: str, path: Path) -> None:
    config = json.loads((model / "config.json").read_text(encoding="utf-8-sig"))
    shape = Shape.read(model)
    family = FAMILIES[config["model_type"]](config, shape)
    writer = gguf.GGUFWriter(path, family.architecture, use_temp_file=True)
    for name, value in family.settings().items():
        getattr(writer, f"add_{name}")(value)

    architecture = next(each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == family.architecture)
    names = gguf.get_tensor_name_map(architecture, shape.num_layers)
    stored = {name: tensor for file in sorted(model.glob("*.safetensors")) for name, tensor in load_file(file).items()}
    for name, tensor in family.tensors(stored):
        name = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
        kind = gguf.GGMLQuantizationType["F32" if family.stays_float32(name, tensor) else weight_format.upper()]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(tensor, np.float32), kind), raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
