"""What `megaroll inspect` reports about a checkpoint."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from megaroll.base.errors import LayoutError
from megaroll.base.options import Layout
from megaroll.checkpoints import hub
from megaroll.checkpoints.huggingface import reader as hf_reader
from megaroll.checkpoints.megatron import runs
from megaroll.checkpoints.source import Source, open_checkpoint, refuse_iteration
from megaroll.models.architecture import Architecture
from megaroll.models.shapes import check_layout, tensor_shapes


def describe(
    source: Source, *, iteration: int | str | None = None, config_overrides: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """JSON-ready facts, found without reading or downloading weights.

    Under `layouts` are the sizes that each kind of parallelism can take. Any combination runs.
    """
    if hub.is_hub_name(source):
        refuse_iteration(source, iteration)
        return _describe_hub_model(str(source), config_overrides)
    checkpoint = open_checkpoint(source, iteration=iteration, config_overrides=config_overrides)
    step = checkpoint.iteration_folder
    return {
        "path": str(checkpoint.path),
        "format": checkpoint.format,
        "iteration": checkpoint.iteration,
        "iterations": runs.list_iterations(step.parent) if step else [],
        "saved_layout": checkpoint.saved_layout,
        "tokenizer": checkpoint.tokenizer_source.kind,
        "dtype": str(checkpoint.dtype).removeprefix("torch."),
        "bytes": sum(tensor.num_bytes for tensor in checkpoint.tensors.values()),
        "unknown_settings": dict(checkpoint.unknown_settings),
        "warnings": [warning for warning in (*checkpoint.warnings, checkpoint.length_warning) if warning],
    } | _describe_architecture(checkpoint.architecture)


def _describe_hub_model(name: str, overrides: Mapping[str, Any] | None) -> dict[str, Any]:
    folder = hub.cached(name, hub.CONFIG_FILES)
    if not folder or not (folder / "config.json").exists():
        folder = hub.download(name, hub.CONFIG_FILES)
    config, architecture, unknown = hf_reader.read_config(folder, overrides)
    facts = _describe_architecture(architecture)
    return {
        "path": name,
        "format": "huggingface",
        "iteration": None,
        "iterations": [],
        "saved_layout": None,
        "tokenizer": None,
        "dtype": str(config.dtype or "float32").removeprefix("torch."),
        "bytes": facts["parameters"] * getattr(config.dtype, "itemsize", 4),
        "unknown_settings": unknown,
        "warnings": [],
    } | facts


def _describe_architecture(architecture: Architecture) -> dict[str, Any]:
    limits = {
        "tensor_parallel": architecture.num_attention_heads,
        "pipeline_parallel": architecture.num_layers,
        "expert_parallel": architecture.experts.num_experts if architecture.experts else 1,
    }
    return {
        "parameters": sum(map(math.prod, tensor_shapes(architecture).values())),
        "architecture": json.loads(json.dumps(asdict(architecture))),
        "layouts": {
            kind: [size for size in range(1, limit + 1) if _runs_on(architecture, Layout(**{kind: size}))]
            for kind, limit in limits.items()
        },
    }


def _runs_on(architecture: Architecture, layout: Layout) -> bool:
    try:
        check_layout(architecture, layout)
    except LayoutError:
        return False
    return True
