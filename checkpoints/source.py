"""From what a user points at to an opened checkpoint."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from megaroll.base.errors import CheckpointError
from megaroll.checkpoints import hub, huggingface
from megaroll.checkpoints.checkpoint import Checkpoint

Source = str | PathLike[str]


def open_checkpoint(
    source: Source, *, iteration: int | str | None = None, config_overrides: Mapping[str, Any] | None = None
) -> Checkpoint:
    folder = _download(str(source), config_overrides) if hub.is_hub_name(source) else Path(source).expanduser()
    if not folder.is_dir():
        raise CheckpointError(f"{source} is not a folder.")
    return huggingface.open_huggingface(folder, config_overrides)


def _download(name: str, overrides: Mapping[str, Any] | None) -> Path:
    indexes = [f"{file}.index.json" for file in huggingface.WEIGHT_FILES]
    folder = hub.download(name, [*hub.CONFIG_FILES, *hub.TOKENIZER_FILES, *indexes])
    huggingface.read_config(folder, overrides)  # refuse a model before fetching its weights
    for weight_file in huggingface.WEIGHT_FILES:
        files = huggingface.shard_names(folder, weight_file) or [weight_file]
        if not all((folder / file).exists() for file in files):
            hub.download(name, files, revision=folder.name)
        if (folder / files[0]).exists():
            break
    return folder
