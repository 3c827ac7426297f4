"""From what a user points at to an opened checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from megaroll.base.errors import CheckpointError, InvalidInputError
from megaroll.checkpoints import codec, hub
from megaroll.checkpoints.checkpoint import Checkpoint
from megaroll.checkpoints.files import naming, parsing, read_json
from megaroll.checkpoints.huggingface import reader as hf_reader
from megaroll.checkpoints.huggingface.config import SPEECH_FAMILY
from megaroll.checkpoints.megatron import reader as megatron_reader
from megaroll.checkpoints.megatron import runs, trainers
from megaroll.checkpoints.megatron.runs import is_complete, list_iterations
from megaroll.checkpoints.tokenizers import holds_tokenizer
from megaroll.checkpoints.versions import unchanged

__all__ = ["Source", "is_complete", "list_iterations", "open_checkpoint"]

Source = str | PathLike[str]

# The files that describe the weights and say where they lie.
_DESCRIPTIONS = (
    "config.json",
    "*.index.json",
    "run_config.yaml",
    ".metadata",
    "common.pt",
    "mp_rank_00*/model_optim_rng.pt",
    "context/model.yaml",
    "weights/.metadata",
)


def open_checkpoint(
    source: Source, *, iteration: int | str | None = None, config_overrides: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Open a run folder, an iteration folder, a Hugging Face folder or a hub name.

    No weights are loaded, but every file's length and every tensor's name and shape are checked,
    so all ranks fail alike on a bad checkpoint. `config_overrides` replaces settings under the
    checkpoint's own names: Megatron-LM's arguments, a YAML config's fields, or those of config.json.
    """
    wanted = None if iteration is None else runs.parse_iteration(iteration)
    if hub.is_hub_name(source):
        refuse_iteration(source, wanted)
        return hf_reader.open_huggingface(_download(str(source), config_overrides), config_overrides)
    with naming(folder := _folder(source)):
        return _open_folder(source, folder, wanted, config_overrides)


def _open_folder(
    source: Source, folder: Path, wanted: int | str | None, config_overrides: Mapping[str, Any] | None
) -> Checkpoint:
    with parsing(folder):
        is_iteration = megatron_reader.is_iteration(folder)
        is_run = (folder / runs.TRACKER).exists() or bool(runs.iteration_folders(folder))
        is_huggingface = (folder / "config.json").exists() and not is_iteration
        if (
            folder.name == "huggingface"
            and folder.with_name("dist_ckpt").is_dir()
            and not hf_reader.has_weights(folder)
        ):
            return _open_folder(source, folder.with_name("dist_ckpt"), wanted, config_overrides)
    if is_huggingface and (not is_run or (wanted is None and hf_reader.has_weights(folder))):
        refuse_iteration(source, wanted)
        return _open_model(folder, None, config_overrides)
    if is_run:
        chosen, step = runs.choose(folder, wanted)
        return _open_step(trainers.require_model(step), step, chosen, config_overrides)
    if (named := runs.iteration_of(folder)) is not None:
        checkpoint = _open_step(trainers.require_model(folder), folder, named, config_overrides)
    elif is_iteration:
        checkpoint = _open_model(folder, None, config_overrides)
    elif (folder / "checkpoints").is_dir():
        return open_checkpoint(folder / "checkpoints", iteration=wanted, config_overrides=config_overrides)
    else:
        checkpoint = _open_part_of_step(source, folder, config_overrides)
    if wanted not in (None, checkpoint.iteration):
        raise InvalidInputError(f"{source} is not iteration {wanted}; point at the run folder to choose one.")
    return checkpoint


def _open_part_of_step(source: Source, folder: Path, overrides: Mapping[str, Any] | None) -> Checkpoint:
    """A trainer's step, or a folder between it and its model, such as verl's `global_step_5/actor`."""
    if (model := trainers.find_model(folder)) is None:
        if versions := runs.versions_in(folder):
            raise CheckpointError(
                f"{source} holds a folder for each start of training; point at one, such as {versions[-1]}."
            )
        raise CheckpointError(
            f"{source} holds no checkpoint. Point at a run folder (with iter_*, global_step_*, step_* or "
            "checkpoint-* folders), at one iteration, or at a Hugging Face folder (with config.json)."
        )
    for step in (folder, *folder.absolute().parents[:2]):
        if (iteration := runs.trainer_step_of(step)) is not None:
            return _open_step(model, step, iteration, overrides)
    return trainers.with_policy_tokenizer(_open_model(model, None, overrides))


def _open_step(model: Path, step: Path, iteration: int | str, overrides: Mapping[str, Any] | None) -> Checkpoint:
    checkpoint = replace(_open_model(model, iteration, overrides), iteration=iteration, iteration_folder=step)
    return checkpoint if model == step else trainers.with_policy_tokenizer(checkpoint)


def _open_model(folder: Path, iteration: int | str | None, overrides: Mapping[str, Any] | None) -> Checkpoint:
    with unchanged(folder, _DESCRIPTIONS):
        if megatron_reader.is_iteration(folder):
            return megatron_reader.open_megatron(folder, iteration, overrides)
        return hf_reader.open_huggingface(folder, overrides)


def refuse_iteration(source: Source, iteration: int | str | None) -> None:
    if iteration is not None:
        raise InvalidInputError(f"{source} is a Hugging Face model, which has no iterations; leave iteration out.")


def _folder(source: Source) -> Path:
    if not isinstance(source, str | PathLike) or not str(source):
        raise InvalidInputError(f"The model must be a folder or a hub name, not {source!r:.60}.")
    folder = Path(source).expanduser()
    with parsing(folder):
        if folder.is_file():
            raise CheckpointError(f"{source} is a file; point at the checkpoint's folder, and unpack an archive first.")
        if not folder.is_dir():
            raise CheckpointError(f"{source} does not exist; check the path.")
    return folder if folder.name not in ("", "..") else folder.resolve()


def _download(name: str, overrides: Mapping[str, Any] | None) -> Path:
    indexes = [f"{file}.index.json" for file in hf_reader.WEIGHT_FILES]
    small_files = [*hub.CONFIG_FILES, *hub.TOKENIZER_FILES, *hub.PROCESSOR_FILES, *indexes]
    folder = hub.cached(name, small_files)
    if folder and (folder / "config.json").exists() and holds_tokenizer(folder) and hf_reader.has_weights(folder):
        return _with_codec(name, folder)
    folder = hub.download(name, small_files)
    hf_reader.read_config(folder, overrides)  # refuse a model before fetching its weights
    for weight_file in hf_reader.WEIGHT_FILES:
        files = hf_reader.shard_names(folder, weight_file) or [weight_file]
        if not all((folder / file).exists() for file in files):
            hub.download(name, files, revision=folder.name)
        if (folder / files[0]).exists():
            break
    return _with_codec(name, folder)


def _with_codec(name: str, folder: Path) -> Path:
    if read_json(folder / "config.json").get("model_type") == SPEECH_FAMILY and not (folder / codec.FILE).exists():
        hub.download(name, [codec.FILE], revision=folder.name)
    return folder
