"""Opening one iteration that Megatron-LM, Megatron-Bridge or NeMo 2 saved."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, MegarollError, UnsupportedError, one_line
from megaroll.checkpoints import architectures, image_processors
from megaroll.checkpoints.checkpoint import Checkpoint
from megaroll.checkpoints.files import INCOMPLETE, parsing
from megaroll.checkpoints.lazy import LazyTensor
from megaroll.checkpoints.megatron import args as megatron_args
from megaroll.checkpoints.megatron import (
    base_model,
    custom_layers,
    hybrids,
    known_settings,
    legacy,
    model_classes,
    native_vision,
    slime_qwen,
    torch_dist,
    trainer_args,
    vision_settings,
    vocabulary,
    yaml_configs,
)
from megaroll.checkpoints.megatron import config as megatron_config
from megaroll.checkpoints.megatron import mtp as megatron_mtp
from megaroll.checkpoints.megatron import names as megatron_names
from megaroll.checkpoints.megatron import settings as megatron_settings
from megaroll.checkpoints.megatron import vision as megatron_vision
from megaroll.checkpoints.megatron.vocabulary import Vocabulary
from megaroll.checkpoints.tokenizers import megatron_tokenizer
from megaroll.models.architecture import MULTIPLIERS, Architecture, NativeVision, Vision

NOTES_VERSION = 3  # of the "megaroll" entry that our writer adds to the common state
_EMBEDDINGS = "embedding.word_embeddings.weight"
_POSITIONS = "embedding.position_embeddings.weight"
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
                settings = known_settings.unknown_in_neva(settings) | vision_settings.from_nemo(settings)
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
    customized = custom_layers.read(slime_qwen.as_native_args(_with_overrides(saved, overrides)), overrides)
    given = customized.settings
    vision: Vision | NativeVision | None = architectures.from_plain(saved.notes.get("architecture", {}).get("vision"))
    if model_type := native_vision.model_type_of(given):
        vision, given = native_vision.of_settings(model_type, given), native_vision.language_settings(given)
    unknown = known_settings.find_unknown(given)
    config, warnings = _config(saved, given, overrides, is_fork=bool(unknown))
    tensors = megatron_names.normalize(saved.tensors, config.get("num_moe_experts") or 0)
    if _EMBEDDINGS not in tensors:
        example = min(tensors, default="none")
        raise UnsupportedError(f"{folder} is not a whole GPT model: it has no {_EMBEDDINGS} (first tensor: {example}).")
    if hybrids.is_hybrid(config) or any(name.endswith("decoder.final_norm.weight") for name in saved.tensors):
        config = config if "architecture" in saved.notes else hybrids.with_stored_pattern(config, tensors)
    if config.get("enable_gpt_oss"):  # ModelOpt turns YaRN on, but builds the embedding that the arguments name
        config["add_position_table"] = _POSITIONS in tensors
    image_settings = None
    if vision is None and megatron_vision.has_tower(tensors):
        config, is_nemo = vision_settings.language_config(config, tensors), saved.format == "nemo2"
        vision, tensors = megatron_vision.read(config, tensors, is_nemo)
        image_settings = image_processors.read_settings(folder) or vision_settings.image_settings(
            config, vision, is_nemo
        )
    rows = tensors[_EMBEDDINGS].shape[0]
    vocab = _vocabulary(saved, folder, config, overrides, rows)
    if isinstance(vision, NativeVision):
        tensors = native_vision.with_our_names(tensors, vision, config["hidden_size"])
        image_settings, more_warnings = native_vision.image_settings(folder, vocab.source, vision)
        warnings += more_warnings
    end_tokens = dict.fromkeys([*yaml_configs.end_tokens(config), *vocab.end_tokens])
    architecture = megatron_config.to_architecture(config, rows, min(vocab.size or rows, rows))
    architecture = customized.apply(architecture)
    multipliers = saved.notes.get("multipliers", {})
    architecture = replace(architecture, **{name: multipliers[name] for name in MULTIPLIERS if name in multipliers})
    unsaid = saved.notes.get("architecture", {})
    if unsaid and overrides:
        _refuse_lost_overrides(saved, architecture, unsaid)
    architecture = architectures.with_fields(
        architecture, {name: architectures.from_plain(unsaid[name]) for name in unsaid}
    )
    return Checkpoint(
        path=folder,
        format=saved.format,
        iteration=iteration,
        architecture=replace(architecture, vision=vision),
        tensors=slime_qwen.as_native_tensors(tensors, architecture, folder),
        find_mtp=lambda: megatron_mtp.normalize(saved.tensors, config.get("num_moe_experts") or 0),
        tokenizer_source=vocab.source,
        end_tokens=tuple(token for token in end_tokens if token is not None and 0 <= token < rows),
        saved_layout=megatron_settings.saved_layout(config),
        knows_vocab_size=vocab.is_final,
        image_settings=image_settings,
        unknown_settings=unknown,
        warnings=(*customized.warnings, *warnings, *vocab.warnings),
        length_warning=None if architecture.learned_positions else _length_warning(saved, given, config, overrides),
    )


def _refuse_lost_overrides(saved: Saved, overridden: Architecture, unsaid: Mapping[str, Any]) -> None:
    """The notes replace whole fields, and would undo an override of one."""
    config, _ = _config(saved, saved.settings, {}, is_fork=False)
    as_saved = megatron_config.to_architecture(config, overridden.padded_vocab_size, overridden.vocab_size)
    if lost := [name for name in unsaid if name in architectures.changes(as_saved, overridden)]:
        raise UnsupportedError(
            f"This checkpoint's {lost[0]} is stored outside Megatron's arguments, so config_overrides cannot change "
            "it; convert the checkpoint to Hugging Face's format first."
        )


def _with_overrides(saved: Saved, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """The saved settings under their own names, with the overrides in place."""
    names = {*saved.settings, *_TOKENIZER_NAMES}
    if megatron_vision.has_tower(saved.tensors):
        names |= vision_settings.NAMES
    if saved.tokenizer is None:
        checks.known_names("config override", overrides, sorted(names | megatron_args.names()))
        given = megatron_args.override(saved.settings, overrides)
    else:
        names |= {*megatron_settings.defaults(), "transformer_layer_spec"}
        checks.known_names("config override", overrides, sorted({*names, *saved.tokenizer}))
        given = saved.settings | {name: value for name, value in overrides.items() if name in names}
    switchable = {*megatron_args.names(), *megatron_settings.defaults()}
    for name, value in given.items():
        if name in switchable and isinstance(value, str) and value.lower() in ("true", "false"):
            raise CheckpointError(f"{name} is the text {value!r}; write it without quotes.")
    return given


def _config(
    saved: Saved, given: Mapping[str, Any], overrides: Mapping[str, Any], is_fork: bool
) -> tuple[dict[str, Any], list[str]]:
    """The config fields of the model that was trained, and warnings for the user."""
    megatron_settings.refuse_unsupported(given)
    if saved.tokenizer is not None:
        return model_classes.completed_config(given, overrides), []
    if not saved.notes:
        return trainer_args.corrected_config(given, overrides, is_fork, megatron_vision.has_tower(saved.tensors))
    # Our own writer means each argument as it stands, and adds the fields that no argument can set.
    fields = {name: value for name, value in saved.notes.get("config", {}).items() if name not in overrides}
    return megatron_args.to_config(given) | fields, []


def _vocabulary(
    saved: Saved, folder: Path, config: Mapping[str, Any], overrides: Mapping[str, Any], rows: int
) -> Vocabulary:
    settings = config if saved.tokenizer is None else {**saved.tokenizer, **overrides}
    source = megatron_tokenizer(settings, folder / "context" if saved.format == "nemo2" else folder)
    if saved.format == "nemo2":
        source = replace(source, places=(folder / "context" / "nemo_tokenizer", *source.places[1:]))
    stated, is_overridden = config.get("vocab_size"), "vocab_size" in overrides
    if saved.notes:
        return Vocabulary(source=source, size=stated, end_tokens=saved.notes["end_tokens"], is_final=stated is not None)
    # Megatron-LM's own run_config.yaml gives the model the padded size.
    is_padded = "transformer" in config and stated == settings.get("padded_vocab_size")
    model_size = None if saved.tokenizer is None or is_padded else stated
    if not is_overridden and vocabulary.is_placeholder(source, config, rows, model_size):
        imported = megatron_tokenizer(yaml_configs.imported_tokenizer(config), folder)
        return vocabulary.without_placeholder(settings["vocab_size"], imported, model_size)
    return vocabulary.of_tokenizer(source, stated, is_overridden, is_padded)


def _length_warning(
    saved: Saved, given: Mapping[str, Any], config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> str | None:
    if saved.tokenizer is None:
        name, is_doubtful = "max_position_embeddings", not saved.notes and trainer_args.has_placeholder_length(given)
    else:
        name, is_doubtful = "seq_length", model_classes.has_training_length(config)
    if not is_doubtful or name in overrides:
        return None
    return (
        f"The checkpoint's {name} of {config['seq_length']:,} may be a placeholder or the training length, and not "
        "the model's limit. Longer prompts are refused and evaluation truncates longer texts, unless you set "
        f"max_length (--max-length) or pass {megatron_settings.override_flags({name: 'LIMIT'})}."
    )


def _is_nemo(folder: Path) -> bool:
    return (folder / "context" / "model.yaml").exists() or (
        (folder / "weights").is_dir() and torch_dist.is_torch_dist(folder / "weights")
    )
