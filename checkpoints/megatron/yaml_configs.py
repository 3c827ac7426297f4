"""The YAML configs of Megatron-Bridge and NeMo 2 as flat settings. The classes that they name are never imported."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from megaroll.base.errors import UnsupportedError
from megaroll.checkpoints.files import parsing, read_settings_file
from megaroll.checkpoints.tokenizers import named_tokens

MAX_DEPTH, MAX_VALUES = 100, 1_000_000


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Reads a value with a Python tag as the plain data under it."""


def _untagged(loader: Any, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return loader.construct_sequence(node)
    return loader.construct_mapping(node) if isinstance(node, yaml.MappingNode) else node.value or tag


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _untagged)


def read_run_config(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's and the tokenizer's settings in a `run_config.yaml`."""
    with parsing(path):
        content = load(path)
        if content.get("peft"):
            raise UnsupportedError(f"{path.parent} holds only an adapter (peft); give it to a LoRARequest.")
        suffix = "_config" if "model_config" in content else ""  # in Bridge's forerunner, which NeMo RL 0.3 used
        model = content[f"model{suffix}"]
        tokenizer = dict(content.get(f"tokenizer{suffix}") or {})
        settings = flatten((model.get("transformer") or {}) | model)
        kind = tokenizer.get("tokenizer_type")
        if not kind or (kind == "HuggingFaceTokenizer" and not tokenizer.get("tokenizer_model")):  # as after an import
            tokenizer |= imported_tokenizer(settings)
        dataset = content.get("dataset") or {}
        if length := dataset.get("seq_length") or dataset.get("sequence_length"):
            settings["dataset_seq_length"] = length
        return settings, tokenizer


def imported_tokenizer(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings for the tokenizer of the Hugging Face model that Bridge imported, if it did."""
    name = settings.get("hf_model_id") or (settings.get("extra_checkpoint_metadata") or {}).get("hf_model_id")
    return {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": name} if name else {}


def read_nemo_config(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """The same from NeMo's `context/model.yaml`, with the tokenizer's under Megatron's names."""
    with parsing(path):
        content = load(path)
        given = {name: _artifact(value) for name, value in (content.get("tokenizer") or {}).items()}
        places = [given.get(name) for name in ("pretrained_model_name", "model_path", "tokenizer_model", "vocab_file")]
        tokenizer = {
            "tokenizer_type": "HuggingFaceTokenizer" if places[0] else None,
            "tokenizer_model": next(filter(None, places), None),
            "merge_file": given.get("merges_file"),
            "chat_template": given.get("chat_template"),
        }
        # Unlike Megatron's own, NeMo's base class ties the embeddings.
        return {"share_embeddings_and_output_weights": True} | flatten(content["config"]), tokenizer


def _artifact(value: Any) -> Any:
    """NeMo wraps a name that is no local file, such as a hub name, in a DirOrStringArtifact."""
    return value.get("attr") if isinstance(value, dict) else value


def end_tokens(settings: Mapping[str, Any]) -> list[int]:
    """Those of the Hugging Face generation config that a model keeps when it is imported."""
    generation = settings.get("generation_config")
    found = generation.get("config_dict", generation).get("eos_token_id") if isinstance(generation, dict) else None
    return named_tokens(found)


def load(path: Path) -> Any:
    data = read_settings_file(path)
    _check_size(data)
    return yaml.load(data, _Loader)


def _check_size(data: bytes) -> None:
    """libyaml overflows the stack on deep nesting, and aliases of aliases can spell out more than memory holds."""
    total, sizes, unclosed = 0, dict[str | None, int](), list[tuple[str | None, int]]()
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = unclosed.pop()
            sizes[anchor] = total - start
        if isinstance(event, yaml.NodeEvent):
            total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(unclosed) > MAX_DEPTH or total > MAX_VALUES:
            raise ValueError(f"it is nested over {MAX_DEPTH} deep, or has over {MAX_VALUES:,} values")


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    settings = dict(config)
    if function := settings.get("activation_func"):
        tanh = isinstance(function, dict) and function.get("approximate") == "tanh"
        settings["activation_func"] = "gelu_tanh" if tanh else short_name(function)
    return settings


def short_name(value: Any) -> str | None:
    target = value.get("_target_") if isinstance(value, dict) else value
    return None if target is None else str(target).rpartition(".")[2]
