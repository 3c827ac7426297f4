"""The language-model families of transformers that we run. Each is one class, listed in FAMILIES."""

from megaroll.checkpoints.huggingface.families import gpt2, granite, llama, qwen
from megaroll.checkpoints.huggingface.families.family import EXPERT, Family

__all__ = ["EXPERT", "FAMILIES", "Family"]

# By model_type. A model is converted to the first that can express it.
FAMILIES: dict[str, Family] = {
    "llama": llama.Llama(),
    "mistral": llama.Mistral(),
    "qwen2": qwen.Qwen2(),
    "qwen3": qwen.Qwen3(),
    "gpt2": gpt2.GPT2(),
    "mixtral": llama.Mixtral(),
    "qwen3_moe": qwen.Qwen3Moe(),
    "granite": granite.Granite(),
    "granitemoe": granite.GraniteMoe(),
}
