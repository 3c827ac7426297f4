"""The table of families. tests/engines/test_families.py holds every row to the same checks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Row:
    """A tiny model that `tiny_hf.save_tiny` builds with transformers. TP 2 and 4, PP 2 and EP 2 must divide it."""

    config: Mapping[str, Any]
    model_type: str | None = None  # if it is not the row's name
    # Unmodified megatron-core on the iteration that `convert` wrote: True for the plain GPTModel of
    # `stock_megatron`, False if it has no such model, or a function from that folder and tokens to their logits.
    stock: bool | Callable[[Path, list[int]], Any] = True
    lora_targets: tuple[str, ...] = ("q_proj", "v_proj", "o_proj")  # as PEFT names them
    refused: Mapping[str, str] = field(default_factory=dict)  # a check, and words of the error that it must end in
    leads: bool = False  # the first with some block, so the costly checks run on it outside `slow` too


DENSE = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_GRANITE = DENSE | {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.44,
    "logits_scaling": 1.5,
}

ROWS = {
    "llama": Row(DENSE),
    "mistral": Row(DENSE | {"sliding_window": 8}),
    "qwen2": Row(DENSE),
    "qwen3": Row(DENSE | {"head_dim": 32}),
    "gpt2": Row({"n_layer": 2, "n_embd": 64, "n_head": 4, "n_positions": 256}, lora_targets=("c_attn", "c_fc")),
    "mixtral": Row(DENSE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3_moe": Row(DENSE | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}),
    "granite": Row(_GRANITE, stock=False),
    "granitemoe": Row(
        _GRANITE | {"num_local_experts": 8, "num_experts_per_tok": 4, "intermediate_size": 32}, stock=False
    ),
}
