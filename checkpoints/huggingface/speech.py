"""The layout of Fish S2-Pro: its config as an Architecture, and its tensors under Megatron's names."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.checkpoints.checkpoint import check_tensors
from megaroll.checkpoints.huggingface.names import rules_for
from megaroll.checkpoints.huggingface.rules import Rule
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.models.architecture import Architecture, Rope, Speech
from megaroll.models.shapes import tensor_shapes

_SLOW, _FAST = "text_config", "audio_decoder_config"
SLOW_PREFIX, _FAST_PREFIX = "text_model.model.", "audio_decoder."
_LAYER = {
    "input_layernorm": ["attention_norm"],
    "self_attention.linear_qkv": ["attention.wqkv"],
    "self_attention.q_layernorm": ["attention.q_norm"],
    "self_attention.k_layernorm": ["attention.k_norm"],
    "self_attention.linear_proj": ["attention.wo"],
    "pre_mlp_layernorm": ["ffn_norm"],
    "mlp.linear_fc1": ["feed_forward.w1", "feed_forward.w3"],
    "mlp.linear_fc2": ["feed_forward.w2"],
}
_MODULES = {
    "embedding.word_embeddings": ["embeddings"],
    "decoder.final_layernorm": ["norm"],
    "output_layer": ["output"],
    **{f"decoder.layers.{{}}.{ours}": [f"layers.{{}}.{name}" for name in names] for ours, names in _LAYER.items()},
}
_BUFFERS = re.compile(r"\.(freqs_cis|causal_mask)$")


def overridden(settings: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """An override of a section is a dict of the settings that change in it."""
    checks.known_names("config override", overrides, sorted(settings))
    sections = {name: settings[name] | overrides[name] for name in (_SLOW, _FAST) if name in overrides}
    return {**settings, **overrides, **sections}


def to_architecture(settings: Mapping[str, Any]) -> Architecture:
    slow, fast = _transformer(settings, _SLOW, tied=True), _transformer(settings, _FAST, tied=False)
    if fast.hidden_size != slow.hidden_size:
        raise UnsupportedError(f"A dim in {_FAST} that differs from that in {_SLOW} is not supported.")
    first, last, end = (
        checks.integer(name, _setting(settings, name), 0, slow.vocab_size - 1)
        for name in ("semantic_start_token_id", "semantic_end_token_id", "eos_token_id")
    )
    if last + 1 - first != fast.vocab_size or first <= end <= last:
        raise CheckpointError(
            f"The semantic ids {first} to {last} must be one for each of the {fast.vocab_size} codes of {_FAST}, "
            "and leave out eos_token_id; correct the model's settings."
        )
    count = checks.integer("num_codebooks", _setting(settings[_FAST], "num_codebooks"), 2, 256)
    speech = Speech(fast=replace(fast, max_positions=count), num_codebooks=count, first_token=first, end_token=end)
    return replace(slow, speech=speech)


def megatron_tensors(
    stored: Mapping[str, LazyTensor], architecture: Architecture, where: Path | str
) -> dict[str, LazyTensor]:
    """Raises unless `stored` are exactly the tensors of `architecture`."""
    stored, rules = without_buffers(stored), _name_table(architecture)
    check_tensors(stored, {name: shape for rule in rules for name, shape in rule.source_shapes.items()}, where)
    return {rule.name: rule.join(stored) for rule in rules}


def without_buffers(stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """RoPE's table and the causal mask are constants, which some files hold."""
    return {name: tensor for name, tensor in stored.items() if not _BUFFERS.search(name)}


def _name_table(architecture: Architecture) -> list[Rule]:
    assert architecture.speech is not None
    name = "codebook_embeddings.weight"
    shape = tensor_shapes(architecture)[name]
    rules = [Rule(name, shape, (_FAST_PREFIX + name,), shape[:1], 1, False)]
    parts = (
        ("", SLOW_PREFIX, replace(architecture, speech=None)),
        (_FAST_PREFIX, _FAST_PREFIX, architecture.speech.fast),
    )
    for ours, theirs, part in parts:
        rules += [
            replace(rule, name=ours + rule.name, sources=tuple(theirs + source for source in rule.sources))
            for rule in rules_for(tensor_shapes(part), _MODULES, part, False)
        ]
    return rules


def _transformer(settings: Mapping[str, Any], name: str, tied: bool) -> Architecture:
    section = _setting(settings, name)
    if bool(section.get("tie_word_embeddings", tied)) != tied:
        raise UnsupportedError(f"tie_word_embeddings={section['tie_word_embeddings']!r} in {name} is not supported.")
    return Architecture(
        num_layers=_setting(section, "n_layer"),
        hidden_size=_setting(section, "dim"),
        ffn_hidden_size=_setting(section, "intermediate_size"),
        num_attention_heads=_setting(section, "n_head"),
        num_query_groups=_setting(section, "n_local_heads"),
        kv_channels=_setting(section, "head_dim"),
        vocab_size=_setting(section, "vocab_size"),
        padded_vocab_size=section["vocab_size"],
        max_positions=_setting(section, "max_seq_len"),
        tied_embeddings=tied,
        layernorm_epsilon=_setting(section, "norm_eps"),
        qk_layernorm=bool(section.get("attention_qk_norm")),
        rope=Rope(base=_setting(section, "rope_base"), interleaved=True, bfloat16=True),
    )


def _setting(section: Mapping[str, Any], name: str) -> Any:
    if section.get(name) is None:
        raise CheckpointError(f"The model's config.json lacks {name}; copy it again, or add that setting.")
    return section[name]
