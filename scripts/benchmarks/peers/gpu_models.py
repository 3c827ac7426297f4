"""Models with random weights and a made-up tokenizer, so that a GPU needs no download.

Their folders hold no weights: each engine makes the same ones on its device, which is quicker than reading them.
"""

import os
from pathlib import Path
from typing import Any

from benchmarks.models import building

_LONG = {"num_attention_heads": 32, "max_position_embeddings": 40960}
_LLAMA = _LONG | {"num_key_value_heads": 8, "vocab_size": 128256}
_QWEN = _LONG | {"model_type": "qwen3_moe", "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
# The shapes of Llama 3.1 8B, of Llama 3.2 1B, and of Qwen3-30B-A3B with 12 of its 48 layers, so that two copies fit.
SHAPES: dict[str, dict[str, Any]] = {
    "random-llama-8b": _LLAMA | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
    "random-llama-1b": _LLAMA
    | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "tie_word_embeddings": True},
    "random-qwen3-moe": _QWEN | _EXPERTS | {"num_hidden_layers": 12, "hidden_size": 2048},
}
_TINY = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
_TINY_MLP = {"intermediate_size": 32, "moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2}


def is_rehearsal() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def precision() -> Any:
    import torch

    return torch.float16 if is_rehearsal() else torch.bfloat16  # The interpreter cannot multiply bfloat16.


def shrunk(shape: dict[str, Any]) -> dict[str, Any]:
    """Small enough for Triton's interpreter."""
    mlp = {name: size for name, size in _TINY_MLP.items() if name in shape}
    return shape | _TINY | mlp | {"vocab_size": 320, "max_position_embeddings": 64}


def find(name: str, cache: Path, tiny: bool = False) -> Path | None:
    """The folder of one of SHAPES, written on first use."""
    if name not in SHAPES:
        return None
    folder = cache / "shapes" / (f"{name}-tiny" if tiny else name)
    if not folder.exists():
        with building(folder) as partial:
            write(shrunk(SHAPES[name]) if tiny else SHAPES[name], partial)
    return folder


def write(shape: dict[str, Any], folder: Path, with_weights: bool = False) -> None:
    from transformers import AutoConfig

    AutoConfig.for_model(**{"model_type": "llama"} | shape).save_pretrained(folder)
    _write_tokenizer(shape["vocab_size"], folder)
    if with_weights:
        transformers_model(folder, "cpu").save_pretrained(folder)


def has_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors"))


def transformers_model(folder: Path, device: str) -> Any:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {"dtype": precision(), "attn_implementation": "sdpa"}
    if has_weights(folder):
        return AutoModelForCausalLM.from_pretrained(folder, **settings).to(device)
    torch.manual_seed(0)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), **settings).eval()


def checkpoint(folder: Path, device: str) -> Any:
    """The weights of `transformers_model`, as megaroll's `Checkpoint`."""
    from megaroll.checkpoints.checkpoint import Checkpoint
    from megaroll.checkpoints.huggingface import config
    from megaroll.checkpoints.lazy import in_memory
    from megaroll.checkpoints.tokenizers import TokenizerSource
    from megaroll.engines.weights.sources import megatron_tensors

    model = transformers_model(folder, device)
    architecture = config.to_architecture(config.parse_config(model.config.to_dict()))
    tensors = megatron_tensors({name: in_memory(tensor) for name, tensor in model.state_dict().items()}, architecture)
    return Checkpoint(
        path=folder,
        format="huggingface",
        architecture=architecture,
        tensors=tensors,
        tokenizer_source=TokenizerSource(),
        end_tokens=(),
    )


def megaroll_model(folder: Path, device: str, for_training: bool = False) -> Any:
    from megaroll.base.options import Layout
    from megaroll.loading import build_model
    from megaroll.models import weights
    from megaroll.models.parallel.ranks import Ranks
    from megaroll.ops.backends import choose_device

    load = weights.load_for_training if for_training else weights.load
    return build_model(checkpoint(folder, device), Layout(), Ranks(), choose_device(device), precision(), load)


def _write_tokenizer(size: int, folder: Path) -> None:
    """Byte-level, like Llama's own, so that detokenizing costs as much."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words += [f"Ġ{index:x}" for index in range(size - len(words))]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
