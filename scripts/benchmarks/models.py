"""Finds the Hugging Face folder of the model to time."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.errors import BenchmarkError

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Configs of models with random bfloat16 weights. They borrow DEFAULT's tokenizer, and by default its vocabulary's size.
RANDOM: dict[str, dict[str, Any]] = {
    "random-1b": {  # 1.01 billion parameters
        "model_type": "llama",
        "num_hidden_layers": 18,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    },
    "random-qwen3.5-0.8b": {  # 752 million, in the shape of Qwen3.5-0.8B
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "vocab_size": 248320,
        "tie_word_embeddings": True,
    },
    "random-deepseek-1b": {  # 1.07 billion, with DeepSeek V3's sizes of a head and of the latent
        "model_type": "deepseek_v3",
        "num_hidden_layers": 12,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 768,
        "first_k_dense_replace": 1,
        "n_routed_experts": 32,
        "num_experts_per_tok": 4,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "moe_intermediate_size": 448,
    },
}


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Gives an empty folder that becomes `folder` once it is whole."""
    partial = folder.with_name(folder.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    partial.rename(folder)


def find(model: str, cache: Path) -> Path:
    if model in RANDOM:
        folder = cache / "models" / model
        if not folder.exists():
            with building(folder) as partial:
                write_random(RANDOM[model], partial, tokenizer_folder=download(DEFAULT))
        return folder
    folder = Path(model).resolve() if Path(model).is_dir() else download(model)
    for name in ("config.json", "tokenizer.json"):
        if not (folder / name).exists():
            raise BenchmarkError(f"{model} has no {name}; give --model a Hugging Face model with its tokenizer.")
    return folder


def download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=["*.safetensors", "config.json", "*token*.json"]))
    except (OSError, ValueError) as error:
        raise BenchmarkError(
            f"{name} is not a folder, nor a model that the hub gave ({type(error).__name__})."
        ) from error


def write_random(settings: dict[str, Any], folder: Path, tokenizer_folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    config = AutoConfig.for_model(**{"vocab_size": len(tokenizer), "max_position_embeddings": 8192} | settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
