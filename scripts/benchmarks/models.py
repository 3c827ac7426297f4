"""Finds the Hugging Face folder of the model to time."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.errors import BenchmarkError

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANDOM_1B = "random-1b"


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Gives an empty folder that becomes `folder` once it is whole."""
    partial = folder.with_name(folder.name + ".partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    partial.rename(folder)


def find(model: str, cache: Path) -> Path:
    if model == RANDOM_1B:
        folder = cache / "models" / RANDOM_1B
        if not folder.exists():
            with building(folder) as partial:
                write_random_1b(partial, tokenizer_folder=download(DEFAULT))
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


def write_random_1b(folder: Path, tokenizer_folder: Path) -> None:
    """1.01 billion bfloat16 parameters. No size but the vocabulary is SmolLM2's, whose tokenizer it borrows."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    config = LlamaConfig(
        num_hidden_layers=18,
        hidden_size=2048,
        intermediate_size=5632,
        num_attention_heads=16,
        num_key_value_heads=4,
        vocab_size=len(tokenizer),
        max_position_embeddings=8192,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
