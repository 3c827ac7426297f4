"""The language-model families of transformers that we run. Each is one class, listed in FAMILIES."""

from megaroll.checkpoints.huggingface.families import (
    deepseek,
    gemma,
    glm,
    gpt2,
    gpt_oss,
    granite,
    llama,
    nemotron,
    qwen,
    qwen_hybrid,
    wide_norms,
)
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
    "qwen2_moe": qwen.Qwen2Moe(),
    "gpt_oss": gpt_oss.GptOss(),
    "glm4": glm.Glm4(),
    "glm4_moe": glm.Glm4Moe(),
    "gemma2": gemma.Gemma2(),
    "gemma3_text": gemma.Gemma3(),
    "olmoe": wide_norms.Olmoe(),
    "minimax_m2": wide_norms.MiniMaxM2(),
    "qwen3_5_text": qwen_hybrid.Qwen35(),
    "qwen3_next": qwen_hybrid.Qwen3Next(),
    "qwen3_5_moe_text": qwen_hybrid.Qwen35Moe(),
    "nemotron_h": nemotron.NemotronH(),
    "deepseek_v3": deepseek.DeepSeekV3(),
    "deepseek_v2": deepseek.DeepSeekV2(),
    "kimi_k2": deepseek.KimiK2(),
    "glm4_moe_lite": deepseek.Glm4MoeLite(),
}
