"""The options of an engine and its parallel layout."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from megaroll.base import checks, vllm_names
from megaroll.base.errors import InvalidInputError

POLICIES = ("fcfs", "priority", "lpm")
COMPUTE_DTYPES = ("auto", "float32", "bfloat16")
QUANTIZATIONS = ("int8",)
SPECULATIONS = ("ngram", "mtp")
MAX_TIMEOUT_SECONDS = 7 * 86_400


@dataclass(frozen=True)
class Precision:
    """What a model's products and attention compute in. The default is the device's own way."""

    compute_dtype: str = "auto"
    quantization: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "compute_dtype", str(self.compute_dtype).removeprefix("torch."))
        checks.one_of("compute_dtype", self.compute_dtype, COMPUTE_DTYPES)
        if self.quantization is not None:
            checks.one_of("quantization", self.quantization, QUANTIZATIONS)


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The `**options` of `megaroll.load`. `None` lets the engine choose."""

    compute_dtype: str = "auto"
    quantization: str | None = None
    max_batch_size: int | None = None
    max_batch_tokens: int | None = None
    max_length: int | None = None
    kv_cache_tokens: int | None = None
    kv_cache_memory_fraction: float | None = None
    block_size: int = 16
    policy: str = "fcfs"
    random_seed: int | None = None
    num_threads: int | None = None
    deterministic: bool = True
    share_prompts: bool = True
    softmax_over_padding: bool = False
    config_overrides: Mapping[str, Any] | None = None
    processor_options: Mapping[str, Any] | None = None
    max_loras: int = 8
    max_cached_loras: int | None = None
    max_lora_rank: int = 64
    max_lora_extra_vocab: int = 256
    prefix_caching: bool | None = None
    speculation: bool | str | None = None
    timeout_seconds: float = 1800.0

    def __post_init__(self) -> None:
        Precision(self.compute_dtype, self.quantization)
        for name in ("max_batch_size", "max_batch_tokens", "max_length", "kv_cache_tokens"):
            if getattr(self, name) is not None:
                checks.integer(name, getattr(self, name), 1, 2**31 - 1)
        if self.num_threads is not None:
            checks.integer("num_threads", self.num_threads, 1, 512)
        if self.random_seed is not None:
            checks.integer("random_seed", self.random_seed)
        if self.kv_cache_memory_fraction is not None:
            checks.positive("kv_cache_memory_fraction", self.kv_cache_memory_fraction, 1)
        _check_timeout(self.timeout_seconds)
        checks.integer("block_size", self.block_size, 1, 4096)
        checks.integer("max_loras", self.max_loras, 1, 4096)
        if self.max_cached_loras is not None:
            checks.integer("max_cached_loras, which includes max_loras,", self.max_cached_loras, self.max_loras)
        checks.integer("max_lora_rank", self.max_lora_rank, 1, 1024)
        checks.integer("max_lora_extra_vocab", self.max_lora_extra_vocab, 0, 1 << 16)
        checks.one_of("policy", self.policy, POLICIES)
        checks.flag("deterministic", self.deterministic)
        checks.flag("share_prompts", self.share_prompts)
        checks.flag("softmax_over_padding", self.softmax_over_padding)
        if self.prefix_caching is not None:
            checks.flag("prefix_caching", self.prefix_caching)
        if isinstance(self.speculation, str):
            checks.one_of("speculation", self.speculation, SPECULATIONS)
        elif self.speculation is not None:
            checks.flag("speculation", self.speculation)
        for name in ("config_overrides", "processor_options"):
            if not isinstance(getattr(self, name), Mapping | None):
                raise InvalidInputError(f"{name} must be a dict of settings and their values.")

    @property
    def precision(self) -> Precision:
        return Precision(self.compute_dtype, self.quantization)

    @classmethod
    def from_keywords(cls, options: Mapping[str, Any]) -> "EngineOptions":
        checks.known_names("option", options, [field.name for field in fields(cls)], vllm_names.hint)
        return cls(**options)

    @classmethod
    def timeout_in(cls, options: Mapping[str, Any]) -> float:
        """Ranks need it to join each other. A wrong value is refused after that, so that all of them raise."""
        try:
            return _check_timeout(options.get("timeout_seconds", cls.timeout_seconds))
        except InvalidInputError:
            return cls.timeout_seconds


def _check_timeout(seconds: float) -> float:
    checks.number("timeout_seconds", seconds, 1, MAX_TIMEOUT_SECONDS)
    return float(seconds)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How one replica of a model is sharded. Any further ranks form data-parallel replicas."""

    tensor_parallel: int = 1
    pipeline_parallel: int = 1
    expert_parallel: int = 1

    def __post_init__(self) -> None:
        for field in fields(self):
            checks.integer(field.name, getattr(self, field.name), 1)

    @property
    def num_ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel * self.expert_parallel

    def __str__(self) -> str:
        return f"TP {self.tensor_parallel} x PP {self.pipeline_parallel} x EP {self.expert_parallel}"
