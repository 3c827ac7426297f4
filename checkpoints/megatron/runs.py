"""A training run's folder: its iterations, which of them are complete, and which is the newest."""

import json
import logging
import re
from functools import lru_cache
from os import PathLike
from pathlib import Path

from megaroll.base.errors import CheckpointError, InvalidInputError, UnsupportedError
from megaroll.checkpoints.files import INCOMPLETE, parsing, read_settings_file
from megaroll.checkpoints.megatron import trainers
from megaroll.checkpoints.pickles import load_archive_at
from megaroll.checkpoints.versions import PinnedFile, pin

logger = logging.getLogger(__name__)

Iteration = int | str  # a step, or "release"
TRACKER = "latest_checkpointed_iteration.txt"
_NAME = re.compile(r"iter_(\d+)|.*\bstep=(\d+)\b.*")  # the second is NeMo's
# verl's, NeMo RL's, slime's and ms-swift's. Of a LoRA run's two folders for a step, the merged one sorts last and wins.
_TRAINER_NAME = re.compile(r"(?:global_step_|step_|weight_v|checkpoint-)([0-9]{1,18})(?:-merged)?")
_NEMO_DEFAULT_NAME = re.compile(r".*\bconsumed_samples=([0-9]{1,18})\b.*")


def list_iterations(run_folder: str | PathLike[str]) -> list[Iteration]:
    """All iterations in a run, complete or not: "release" first, then the oldest to the newest."""
    return list(iteration_folders(Path(run_folder).expanduser()))


def is_complete(run_folder: str | PathLike[str], iteration: Iteration) -> bool:
    """Whether all files of an iteration have been written. Reads no weights."""
    run = Path(run_folder).expanduser()
    iteration = parse_iteration(iteration)
    folder = iteration_folders(run).get(iteration)
    try:
        if folder is None or (folder.name.startswith("global_step_") and not _verl_has_finished(folder, iteration)):
            return False
        trainers.check_files(trainers.require_model(folder))
        return True
    except CheckpointError:
        return False
    except UnsupportedError:
        return True  # waiting would not help, and opening it tells why


def iteration_folders(run: Path) -> dict[Iteration, Path]:
    """The folder of each iteration, the oldest first. `trainers.find_model` finds the model in one."""
    with parsing(run):
        children = sorted(child for child in run.iterdir() if child.is_dir()) if run.is_dir() else []
        found = {iteration: child for child in children if (iteration := iteration_of(child)) is not None}
        # Beside Megatron's own iterations, folders with the other trainers' names are exports.
        if not found and not (run / "checkpoints" in children and iteration_folders(run / "checkpoints")):
            found = {step: child for child in children if (step := trainer_step_of(child)) is not None}
    return dict(sorted(found.items(), key=lambda item: item[0] if isinstance(item[0], int) else -1))


def versions_in(folder: Path) -> list[Path]:
    """The dated run folders that ms-swift and NeMo make below the folder that they are given."""
    return sorted([*folder.glob("v[0-9]*-[0-9]*-[0-9]*"), *folder.glob("20[0-9][0-9]-[0-9][0-9]-[0-9][0-9]_*")])


def iteration_of(folder: Path) -> Iteration | None:
    """What the name of a folder says, if Megatron-LM, Megatron-Bridge or NeMo gave it."""
    if found := _NAME.fullmatch(folder.name):
        return int(found[1] or found[2])
    return "release" if folder.name == "release" else None


def trainer_step_of(folder: Path) -> int | None:
    """The step of a folder that another trainer named, or NeMo's default logger."""
    if found := _TRAINER_NAME.fullmatch(folder.name):
        return None if trainers.verl_has_pruned(folder) else int(found[1])
    if found := _NEMO_DEFAULT_NAME.fullmatch(folder.name):
        common = folder / "weights" / "common.pt"
        is_saved = common.is_file() and not folder.with_name(f"{folder.name}-unfinished").exists()
        return _saved_global_step(pin(common), int(found[1])) if is_saved else None
    return None


def folder_name(iteration: Iteration) -> str:
    return "release" if iteration == "release" else f"iter_{iteration:07d}"


def parse_iteration(value: object) -> Iteration:
    text = str(value).strip().lower()
    if text == "release":
        return text
    if not re.fullmatch(r"(iter_)?[0-9]{1,18}", text):
        raise InvalidInputError(f"iteration must be a step number or 'release', not {value!r:.60}.")
    return int(text.removeprefix("iter_"))


def choose(run: Path, iteration: Iteration | None) -> tuple[Iteration, Path]:
    """The iteration asked for, else the one that training last marked as finished, else the newest complete one."""
    folders = iteration_folders(run)
    chosen = iteration if iteration is not None else _read_tracker(run)
    if chosen is None and folders:  # if none is complete, opening the newest tells what it lacks
        chosen = next((each for each in reversed(folders) if is_complete(run, each)), list(folders)[-1])
    if chosen is None:
        raise CheckpointError(f"{run} has no iterations yet. {INCOMPLETE}")
    if chosen not in folders:
        asker = "" if iteration is not None else f", which its {TRACKER} names"
        present = ", ".join(map(str, list(folders)[-20:])) or "none"
        raise CheckpointError(f"{run} has no iteration {chosen}{asker}; choose among those it has: {present}.")
    if iteration is None and chosen != (newest := list(folders)[-1]):
        logger.warning("Using iteration %s of %s, since training has not marked %s as finished.", chosen, run, newest)
    return chosen, folders[chosen]


@lru_cache(maxsize=4096)  # a watched run is listed every few seconds
def _saved_global_step(common: PinnedFile, default: int) -> int | None:
    try:
        with parsing(common.path):
            return int(load_archive_at(common, 0, common.size).get("global_step", default))
    except CheckpointError as error:
        logger.warning("The step of %s is unknown, so it is left out: %s", common.path.parents[1], error)
        return None


def _verl_has_finished(folder: Path, step: Iteration) -> bool:
    """Its weights can be whole before its config and tokenizer are."""
    marked = _read_tracker(folder.parent)
    return trainers.verl_has_finished(folder) or (isinstance(marked, int) and marked >= int(step))


def _read_tracker(run: Path) -> Iteration | None:
    path = run / TRACKER
    if not path.exists():
        return None
    with parsing(path):
        data = read_settings_file(path)
        text = data.decode(json.detect_encoding(data)).strip()
    try:
        return parse_iteration(text) if text else None  # it is empty for a moment while training rewrites it
    except InvalidInputError:
        raise CheckpointError(f"{path} holds {text!r:.40}, not an iteration; correct it or name one.") from None
