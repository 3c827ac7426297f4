"""Writing an adapter that was trained here as a PEFT folder."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.huggingface.families import FAMILIES, Family
from megaroll.checkpoints.huggingface.row_orders import fused_rows
from megaroll.checkpoints.huggingface.writer import matching_config
from megaroll.models.architecture import Architecture, Vision
from megaroll.models.lora.slots import output_parts


def write_peft(
    folder: Path, architecture: Architecture, tensors: Mapping[str, Tensor], rank: int, alpha: float
) -> None:
    """`tensors` are whole, under the names of `TrainedAdapter.shapes`. Each projection gets a copy of a shared `a`."""
    modules = {name.split(".", 3)[3].rpartition(".")[0] for name in tensors}
    family = _family_of(architecture, modules)
    root = _root(family, architecture)
    saved = {}
    targets = set()
    for name in (name.removesuffix(".lora_a") for name in tensors if name.endswith(".lora_a")):
        _, _, layer, module = name.split(".", 3)
        a = tensors[f"{name}.lora_a"].cpu()
        b = tensors[f"{name}.lora_b"].cpu()
        parts = output_parts(architecture, name, len(b))
        for projection, rows in _projections(architecture, family.layer_modules[module], parts).items():
            path = f"{root}.{family.layers}.{layer}.{projection}"
            saved[f"base_model.model.{path}.lora_A.weight"] = a.clone()
            saved[f"base_model.model.{path}.lora_B.weight"] = b[torch.from_numpy(rows)]
            # With experts, only some layers may have the module. A tower has modules of the same names.
            targets.add(projection if architecture.experts is None and architecture.vision is None else path)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": alpha,
        "target_modules": sorted(targets),
        "fan_in_fan_out": family.transposed,
    }
    (folder / "adapter_model.safetensors").write_bytes(save(saved, {"format": "pt"}))
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def _root(family: Family, architecture: Architecture) -> str:
    """Where transformers' model has the language model."""
    if (vision := architecture.vision) is None:
        return family.root
    is_idefics = isinstance(vision, Vision) and vision.projector.ffn_hidden_size is None
    return "model.text_model" if is_idefics else "model.language_model"


def _family_of(architecture: Architecture, modules: set[str]) -> Family:
    try:
        return FAMILIES[matching_config(architecture).model_type]
    except UnsupportedError:  # transformers cannot run this model, and we read any family's names
        for family in [FAMILIES["nemotron_h"]] if architecture.is_hybrid else FAMILIES.values():
            if family.layer_modules.keys() >= modules:
                return family
        raise


def _projections(architecture: Architecture, names: list[str], parts: np.ndarray) -> dict[str, np.ndarray]:
    """The rows of Megatron's fused layer that each of a family's modules has."""
    scattered = {name: runs for name in names if (runs := fused_rows(architecture, name.rpartition(".")[2]))}
    if scattered:
        return {name: np.concatenate(runs) for name, runs in scattered.items()}
    if len(names) == 1 or not parts.any():  # the family fuses them too, or the MLP has no gate
        return {names[-1]: np.argsort(parts, kind="stable")}
    return {name: np.flatnonzero(parts == part) for part, name in enumerate(names)}
