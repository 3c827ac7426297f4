"""Opening one iteration that Megatron-LM, Megatron-Bridge or NeMo 2 saved."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, MegarollError, UnsupportedError, one_line
from megaroll.checkpoints import image_processors
from megaroll.checkpoints.checkpoint import Checkpoint, count_tokens
from megaroll.checkpoints.files import INCOMPLETE, parsing
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.checkpoints.megatron import args as megatron_args
from megaroll.checkpoints.megatron import base_model, legacy, torch_dist, vision_settings, yaml_configs
from megaroll.checkpoints.megatron import config as megatron_config
from megaroll.checkpoints.megatron import names as megatron_names
from megaroll.checkpoints.megatron import settings as megatron_settings
from megaroll.checkpoints.megatron import vision as megatron_vision
from megaroll.checkpoints.tokenizers import TokenizerSource, megatron_tokenizer

NOTES_VERSION = 1  # of the "megaroll" entry that our writer adds to the common state
_EMBEDDINGS = "embedding.word_embeddings.weight"
_SWITCHABLE = {*megatron_args.NAMES, *megatron_settings.DEFAULTS}
_WRONG_TYPE = (TypeError, ValueError, ArithmeticError, LookupError, AttributeError)  # what such a setting leads to
_TOKENIZER_NAMES = ("tokenizer_type", "tokenizer_model", "vocab_file", "merge_file", "tiktoken_pattern")


@dataclass(frozen=True, kw_only=True)
class Saved:
    """An iteration's files, read but not yet interpreted."""

    format: str
    tensors: dict[str, LazyTensor]
    settings: dict[str, Any]
    tokenizer: dict[str, Any] | None = None  # None where the settings are Megatron-LM's arguments, which cover it
    iteration: int | None = None
    notes: dict[str, Any] = field(default_factory=dict)


def is_iteration(folder: Path) -> bool:
    return torch_dist.is_torch_dist(folder) or legacy.is_legacy(folder) or _is_nemo(folder)


def read_saved(folder: Path) -> Saved:
    """Raises CheckpointError if a file is missing, short or damaged."""
    if _is_nemo(folder):
        if folder.with_name(folder.name + "-unfinished").exists():
            raise CheckpointError(f"NeMo has marked {folder} as unfinished. {INCOMPLETE}")
        settings, tokenizer = yaml_configs.read_nemo_config(folder / "context" / "model.yaml")
        tensors, _ = torch_dist.open_torch_dist(folder / "weights")
        if megatron_vision.has_tower(tensors):
            with parsing(folder / "context" / "model.yaml"):
                settings = vision_settings.from_nemo(settings)
        return Saved(format="nemo2", tensors=tensors, settings=settings, tokenizer=tokenizer)
    if not is_iteration(folder):
        raise CheckpointError(f"{folder} holds no weights. {INCOMPLETE}")
    kind = "legacy" if legacy.is_legacy(folder) and not (folder / ".metadata").exists() else "torch_dist"
    tensors, common = legacy.open_legacy(folder) if kind == "legacy" else torch_dist.open_torch_dist(folder)
    iteration = common["iteration"] if isinstance(common.get("iteration"), int) else None
    if not common.get("args") and (folder / "run_config.yaml").exists():
        settings, tokenizer = yaml_configs.read_run_config(folder / "run_config.yaml")
        kind = "torch_dist" if "transformer" in settings else "megatron_bridge"
        return Saved(format=kind, tensors=tensors, settings=settings, tokenizer=tokenizer, iteration=iteration)
    with parsing(folder):
        args, notes = common.get("args") or {}, dict(common.get("megaroll") or {})
        checks.format_version(folder, notes.get("version", NOTES_VERSION), NOTES_VERSION)
        settings = dict(getattr(args, "state", args))
    return Saved(format=kind, tensors=tensors, settings=settings, iteration=iteration, notes=notes)


def open_megatron(folder: Path, iteration: int | str | None, overrides: Mapping[str, Any] | None = None) -> Checkpoint:
    saved = read_saved(folder)
    iteration = saved.iteration if iteration is None else iteration
    base = base_model.find(folder, saved.settings, overrides or {})
    if not saved.settings and not overrides and base is None:
        raise CheckpointError(
            f"{folder} has neither training arguments nor a run_config.yaml. If it is still being written, wait; "
            "otherwise give Megatron's arguments in config_overrides."
        )
    try:
        if base is not None:
            return base_model.open_checkpoint(base, folder, saved.tensors, iteration, overrides or {})
        return _interpret(saved, folder, iteration, overrides or {})
    except MegarollError:
        raise
    except _WRONG_TYPE as error:
        where = f"config_overrides {dict(overrides)!r:.200}" if overrides else "the saved settings"
        raise CheckpointError(f"Cannot describe {folder} with {where} ({one_line(error)}); correct them.") from error


def _interpret(saved: Saved, folder: Path, iteration: int | str | None, overrides: Mapping[str, Any]) -> Checkpoint:
    config, tokenizer_settings = _settings(saved, overrides)
    for name, value in config.items():
        if name in _SWITCHABLE and isinstance(value, str) and value.lower() in ("true", "false"):
            raise CheckpointError(f"{name} is the text {value!r}; write it without quotes.")
    megatron_settings.refuse_unsupported(config)
    yaml_configs.refuse_custom_code(config)
    yaml_configs.refuse_class_defaults(config)
    tensors = megatron_names.normalize(saved.tensors, config.get("num_moe_experts") or 0)
    if _EMBEDDINGS not in tensors:
        example = min(tensors, default="none")
        raise UnsupportedError(f"{folder} is not a whole GPT model: it has no {_EMBEDDINGS} (first tensor: {example}).")
    vision = image_settings = None
    if megatron_vision.has_tower(tensors):
        config, is_nemo = vision_settings.language_config(config, tensors), saved.format == "nemo2"
        vision, tensors = megatron_vision.read(config, tensors, is_nemo)
        image_settings = image_processors.read_settings(folder) or vision_settings.image_settings(
            config, vision, is_nemo
        )
    source = megatron_tokenizer(tokenizer_settings, folder / "context" if saved.format == "nemo2" else folder)
    if saved.format == "nemo2":
        source = replace(source, places=(folder / "context" / "nemo_tokenizer", *source.places[1:]))
    rows = tensors[_EMBEDDINGS].shape[0]
    vocab_size, end_tokens = _vocabulary(saved, config, source, "vocab_size" in overrides)
    end_tokens = list(dict.fromkeys([*yaml_configs.end_tokens(config), *end_tokens]))
    architecture = megatron_config.to_architecture(config, rows, min(vocab_size or rows, rows))
    return Checkpoint(
        path=folder,
        format=saved.format,
        iteration=iteration,
        architecture=replace(architecture, vision=vision),
        tensors=tensors,
        tokenizer_source=source,
        end_tokens=tuple(token for token in end_tokens if token is not None and 0 <= token < rows),
        saved_layout=megatron_settings.saved_layout(config),
        knows_vocab_size=vocab_size is not None,
        image_settings=image_settings,
    )


def _settings(saved: Saved, overrides: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's config fields, and the tokenizer's settings."""
    names = {*saved.settings, *_TOKENIZER_NAMES}
    if megatron_vision.has_tower(saved.tensors):
        names |= vision_settings.NAMES
    if saved.tokenizer is None:
        checks.known_names("config override", overrides, sorted(names | megatron_args.NAMES))
        args = megatron_args.override(saved.settings, overrides)
        fields = {name: value for name, value in saved.notes.get("config", {}).items() if name not in overrides}
        return megatron_args.to_config(args) | fields, args
    names |= {*saved.tokenizer, *megatron_settings.DEFAULTS}
    checks.known_names("config override", overrides, sorted(names))
    return {**saved.settings, **overrides}, {**saved.tokenizer, **overrides}


def _vocabulary(
    saved: Saved, config: Mapping[str, Any], source: TokenizerSource, overridden: bool
) -> tuple[int | None, list[int | None]]:
    """The number of real tokens, if anything tells it, and the end tokens."""
    stated = config.get("vocab_size")
    if saved.notes:
        return stated, list(saved.notes["end_tokens"])
    if source.null:
        return source.null.vocab_size, [source.null.eod]
    with suppress(MegarollError):  # `load_tokenizer` reports it
        tokenizer = source.load()
        # Under Megatron-LM's own config the stated size may be the padded one.
        padded = stated == (saved.tokenizer or {}).get("padded_vocab_size") and "transformer" in config
        size = stated if overridden else max(count_tokens(tokenizer), 0 if padded else stated or 0)
        return size, [tokenizer.eos_token_id]
    return stated, []


def _is_nemo(folder: Path) -> bool:
    return (folder / "context" / "model.yaml").exists() or (
        (folder / "weights").is_dir() and torch_dist.is_torch_dist(folder / "weights")
    )
