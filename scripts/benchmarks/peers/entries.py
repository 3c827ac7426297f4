"""The engines and modes that can be timed, with the settings that make each fastest."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from benchmarks.peers import machine
from benchmarks.peers.environments import LLAMA_CPP, MEGAROLL, OPENVINO, TRANSFORMERS, Environment


class Role(StrEnum):
    OURS = "ours"
    PEER = "peer"


class Precision(StrEnum):
    """Of the products. An entry is compared with the best peer of its own precision."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    INT8 = "int8"


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    role: Role
    precision: Precision = Precision.FLOAT32
    environment: Environment
    arithmetic: str
    settings: dict[str, Any]
    weight_formats: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    needs_bfloat16: bool = False

    def reason_to_skip(self, cpu_features: set[str]) -> str | None:
        if self.needs_bfloat16 and not cpu_features & {"avx512_bf16", "amx_bf16", "bf16"}:
            return "this processor has no bfloat16 instructions"
        return None


# The peers get huge pages, as megaroll asks for them too.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def _openvino(precision: str, kv_precision: str, activation_group: int) -> dict[str, Any]:
    return {
        "scheduler": {"enable_prefix_caching": True, "max_num_batched_tokens": 512, "cache_size": 1},
        "properties": {
            "INFERENCE_PRECISION_HINT": precision,
            "KV_CACHE_PRECISION": kv_precision,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": activation_group,
        },
    }


def _llama_cpp(weight_format: str) -> dict[str, Any]:
    return {
        "weight_format": weight_format,
        "flash_attention": True,
        "kv_type": "f16",
        "micro_batch_tokens": 512,
        "unified_kv": False,
    }


def llama_cpp_peer(cpu_features: set[str]) -> Entry:
    """Its fastest weights depend on the processor: float32 ones won with AVX-512, but for a single request."""
    weights = "float16 weights, and each product's input rounded to float16"
    settings, formats = _llama_cpp("f16"), ["f16"]
    if "avx512f" in cpu_features:
        weights = f"float32 weights, but on single {weights}"
        settings = _llama_cpp("f32") | {"single": {"weight_format": "f16"}}
        settings |= {workload: {"kv_type": "f32"} for workload in ("prefill", "long")}
        formats.append("f32")
    return Entry(
        name="llama.cpp",
        role=Role.PEER,
        environment=LLAMA_CPP,
        arithmetic=f"{weights}; float32 multiply-adds on x86; float16 KV cache and attention sums when decoding",
        settings=settings,
        weight_formats=tuple(formats),
        variables=HUGE_PAGES,
    )


ENTRIES = (
    Entry(
        name="megaroll",
        role=Role.OURS,
        environment=MEGAROLL,
        arithmetic="weights as stored; float32 activations, arithmetic and KV cache",
        settings={"speculation": False},
    ),
    Entry(
        name="megaroll-speculation",
        role=Role.OURS,
        environment=MEGAROLL,
        arithmetic="as megaroll, with speculation on",
        settings={"speculation": True},
    ),
    Entry(
        name="openvino",
        role=Role.PEER,
        environment=OPENVINO,
        arithmetic="float16 weights and KV cache; float32 activations and arithmetic",
        settings=_openvino("f32", "f16", activation_group=0),
        weight_formats=("fp16",),
        variables=HUGE_PAGES,
    ),
    llama_cpp_peer(machine.features()),
    Entry(
        name="transformers",
        role=Role.PEER,
        environment=TRANSFORMERS,
        arithmetic="float32 throughout",
        settings={"dtype": "float32", "attention": "sdpa"},
        variables=HUGE_PAGES,
    ),
    Entry(
        name="megaroll-bf16",
        role=Role.OURS,
        precision=Precision.BFLOAT16,
        environment=MEGAROLL,
        arithmetic="bfloat16 products with float32 sums; bfloat16 KV cache; float32 elsewhere",
        settings={"speculation": False, "compute_dtype": "bfloat16"},
        needs_bfloat16=True,
    ),
    Entry(
        name="megaroll-int8",
        role=Role.OURS,
        precision=Precision.INT8,
        environment=MEGAROLL,
        arithmetic="weights and each product's input rounded to 8 bits; integer products; bfloat16 KV cache",
        settings={"speculation": False, "compute_dtype": "bfloat16", "quantization": "int8"},
    ),
    Entry(
        name="openvino-bf16",
        role=Role.PEER,
        precision=Precision.BFLOAT16,
        environment=OPENVINO,
        arithmetic="bfloat16 weights, activations and KV cache; bfloat16 products with float32 sums",
        settings=_openvino("bf16", "bf16", activation_group=0),
        weight_formats=("fp16",),
        variables=HUGE_PAGES,
        needs_bfloat16=True,
    ),
    Entry(
        name="openvino-int8",
        role=Role.PEER,
        precision=Precision.INT8,
        environment=OPENVINO,
        arithmetic="8-bit weights and KV cache; with VNNI, activations rounded to 8 bits in groups of 32, and "
        "integer products; float32 elsewhere",
        settings=_openvino("f32", "u8", activation_group=32),
        weight_formats=("int8",),
        variables=HUGE_PAGES,
    ),
    Entry(
        name="llama.cpp-bf16",
        role=Role.PEER,
        precision=Precision.BFLOAT16,
        environment=LLAMA_CPP,
        arithmetic="bfloat16 weights; each product's input rounded to bfloat16; float32 multiply-adds unless the "
        "processor has bfloat16 ones; float16 KV cache",
        settings=_llama_cpp("bf16"),
        weight_formats=("bf16",),
        variables=HUGE_PAGES,
    ),
    Entry(
        name="llama.cpp-q8",
        role=Role.PEER,
        precision=Precision.INT8,
        environment=LLAMA_CPP,
        arithmetic="weights and each product's input rounded to 8 bits in blocks of 32 (Q8_0); integer products; "
        "float16 KV cache",
        settings=_llama_cpp("q8_0"),
        weight_formats=("q8_0",),
        variables=HUGE_PAGES,
    ),
    Entry(
        name="transformers-bf16",
        role=Role.PEER,
        precision=Precision.BFLOAT16,
        environment=TRANSFORMERS,
        arithmetic="bfloat16 weights, activations and KV cache; bfloat16 products with float32 sums",
        settings={"dtype": "bfloat16", "attention": "sdpa"},
        variables=HUGE_PAGES,
        needs_bfloat16=True,
    ),
)
