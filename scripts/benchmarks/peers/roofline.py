"""The least time that a workload can take on a machine, from the model's shape."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.errors import BenchmarkError
from benchmarks.workloads import Workload

WEIGHT_BYTES = 2
KV_BYTES = 4


@dataclass(frozen=True)
class Limits:
    flops_per_second: float
    bytes_per_second: float

    def seconds(self, flops: float, bytes_read: float) -> float:
        return max(flops / self.flops_per_second, bytes_read / self.bytes_per_second)


@dataclass(frozen=True)
class Shape:
    """A decoder with gated MLPs. A dense one counts as having one expert."""

    num_layers: int
    hidden_size: int
    ffn_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    vocab_size: int
    num_experts: int = 1
    topk: int = 1

    @staticmethod
    def read(folder: Path) -> "Shape":
        config = json.loads((folder / "config.json").read_text(encoding="utf-8-sig"))
        if (family := config.get("model_type")) not in SHAPES:
            raise BenchmarkError(f"{folder} holds a {family!r} model; the benchmark takes {', '.join(SHAPES)}.")
        return SHAPES[family].of(config)

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Shape":
        num_heads = config["num_attention_heads"]
        return cls(
            num_layers=config["num_hidden_layers"],
            hidden_size=config["hidden_size"],
            ffn_size=config["intermediate_size"],
            num_heads=num_heads,
            num_kv_heads=config.get("num_key_value_heads") or num_heads,
            head_size=config.get("head_dim") or config["hidden_size"] // num_heads,
            vocab_size=config["vocab_size"],
            num_experts=config.get("num_local_experts", 1),
            topk=config.get("num_experts_per_tok", 1),
        )

    @property
    def layer_weights(self) -> int:
        """The matrices' elements, over all layers."""
        return self._weights_with(self.num_experts)

    def layer_weights_used(self, tokens: int) -> int:
        """Those that any of `tokens` tokens goes through, if each picks its experts at random."""
        return self._weights_with(self.num_experts * (1 - (1 - self.topk / self.num_experts) ** tokens))

    def _weights_with(self, experts: float) -> int:
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_size
        router = self.num_experts if self.num_experts > 1 else 0
        return round(self.num_layers * self.hidden_size * (attention + router + 3 * self.ffn_size * experts))

    @property
    def output_weights(self) -> int:
        return self.hidden_size * self.vocab_size

    @property
    def kv_values_per_token(self) -> int:
        return 2 * self.num_layers * self.num_kv_heads * self.head_size

    @property
    def flops_per_pair(self) -> int:
        """Of attention, for a token and a position that it sees."""
        return 4 * self.num_layers * self.num_heads * self.head_size

    @property
    def state_values(self) -> int:
        """Of one sequence's recurrent layers."""
        return 0


@dataclass(frozen=True, kw_only=True)
class DeltaNetShape(Shape):
    """Qwen3.5's. The layers that are no delta nets have gated attention."""

    delta_layers: int
    keys: int  # of all heads
    values: int
    key_size: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "DeltaNetShape":
        return cls(
            **vars(Shape.of(config)),
            delta_layers=config["layer_types"].count("linear_attention"),
            keys=config["linear_num_key_heads"] * config["linear_key_head_dim"],
            values=config["linear_num_value_heads"] * config["linear_value_head_dim"],
            key_size=config["linear_key_head_dim"],
        )

    def _weights_with(self, experts: float) -> int:
        attention = (3 * self.num_heads + 2 * self.num_kv_heads) * self.head_size
        delta_net = 2 * self.keys + 3 * self.values
        mixers = (self.num_layers - self.delta_layers) * attention + self.delta_layers * delta_net
        return self.hidden_size * (mixers + 3 * self.num_layers * self.ffn_size)

    @property
    def kv_values_per_token(self) -> int:
        return 2 * (self.num_layers - self.delta_layers) * self.num_kv_heads * self.head_size

    @property
    def flops_per_pair(self) -> int:
        return 4 * (self.num_layers - self.delta_layers) * self.num_heads * self.head_size

    @property
    def state_values(self) -> int:
        return self.delta_layers * self.key_size * self.values


@dataclass(frozen=True, kw_only=True)
class LatentShape(Shape):
    """DeepSeek's. `head_size` is that of a query, and `ffn_size` that of an expert."""

    q_rank: int  # 0 with no down projection
    kv_rank: int
    rope_size: int
    value_size: int
    dense_layers: int
    dense_ffn_size: int
    shared_experts: int

    @classmethod
    def of(cls, config: dict[str, Any]) -> "LatentShape":
        return cls(
            num_layers=config["num_hidden_layers"],
            hidden_size=config["hidden_size"],
            ffn_size=config["moe_intermediate_size"],
            num_heads=config["num_attention_heads"],
            num_kv_heads=1,
            head_size=config["qk_nope_head_dim"] + config["qk_rope_head_dim"],
            vocab_size=config["vocab_size"],
            num_experts=config["n_routed_experts"],
            topk=config["num_experts_per_tok"],
            q_rank=config["q_lora_rank"] or 0,
            kv_rank=config["kv_lora_rank"],
            rope_size=config["qk_rope_head_dim"],
            value_size=config["v_head_dim"],
            dense_layers=config["first_k_dense_replace"],
            dense_ffn_size=config["intermediate_size"],
            shared_experts=config["n_shared_experts"],
        )

    def _weights_with(self, experts: float) -> int:
        down = self.hidden_size * (self.q_rank + self.kv_rank + self.rope_size)
        query = (self.q_rank or self.hidden_size) * self.head_size
        key_and_value = self.kv_rank * (self.head_size - self.rope_size + self.value_size)
        attention = down + self.num_heads * (query + key_and_value + self.value_size * self.hidden_size)
        sparse = self.num_experts + 3 * self.ffn_size * (experts + self.shared_experts)
        mlps = self.dense_layers * 3 * self.dense_ffn_size + (self.num_layers - self.dense_layers) * sparse
        return round(self.num_layers * attention + self.hidden_size * mlps)

    @property
    def kv_values_per_token(self) -> int:
        return self.num_layers * (self.kv_rank + self.rope_size)

    @property
    def flops_per_pair(self) -> int:
        """With expanded keys and values, the cheaper form."""
        return 2 * self.num_layers * self.num_heads * (self.head_size + self.value_size)


SHAPES: dict[str, type[Shape]] = {"llama": Shape, "granite": Shape, "granitemoe": Shape, "deepseek_v3": LatentShape}
SHAPES["qwen3_5_text"] = DeltaNetShape


def tokens_per_second(workload: Workload, shape: Shape, limits: Limits, kv_bytes: int = KV_BYTES) -> float:
    """The roofline for 16-bit weights, and a KV cache of `kv_bytes` a value.

    A step is its matrix products, then its attention, each bound by arithmetic or by reading, whichever is
    slower. The samples of a prompt share its prefill and one read of its KV. Every token goes through every
    layer, and only sampled positions go through the output layer. All else is free.
    """

    def step(tokens: int, logit_rows: int, attended_pairs: int, kv_tokens: int) -> float:
        products = limits.seconds(
            2 * (tokens * shape.layer_weights_used(1) + logit_rows * shape.output_weights),
            WEIGHT_BYTES * (shape.layer_weights_used(tokens) + shape.output_weights),
        )
        attention = limits.seconds(
            attended_pairs * shape.flops_per_pair,
            kv_bytes * kv_tokens * shape.kv_values_per_token,
        )
        # Each sequence's float32 state is read once, and a token takes three multiply-adds a value.
        recurrence = limits.seconds(6 * tokens * shape.state_values, 4 * logit_rows * shape.state_values)
        return products + attention + recurrence

    length, rows = workload.prompt_tokens, workload.num_sequences
    prompt_tokens = workload.num_prompts * length
    seconds = step(prompt_tokens, workload.num_prompts, prompt_tokens * (length + 1) // 2, prompt_tokens)
    for generated in range(1, workload.new_tokens):
        seconds += step(rows, rows, rows * (length + generated), prompt_tokens + rows * generated)
    return workload.counted_tokens / seconds
