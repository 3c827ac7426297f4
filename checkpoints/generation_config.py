"""Carrying a generation_config.json into a saved copy of a model. megaroll itself uses only its end tokens."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megaroll.checkpoints.files import read_json
from megaroll.checkpoints.tokenizers import named_tokens


def read(folder: Path | None, tokenizer: Any) -> dict[str, Any]:
    """That of the checkpoint in `folder`, or else the one beside the tokenizer's files."""
    folders = [folder, getattr(tokenizer, "name_or_path", None)]
    paths = [Path(each, "generation_config.json") for each in folders if each]
    return next((read_json(path) for path in paths if path.is_file()), {})


def for_end_tokens(settings: Mapping[str, Any], end_tokens: Sequence[int]) -> dict[str, Any]:
    """Without its eos_token_id, if an override or the checkpoint has changed the end tokens."""
    is_current = set(named_tokens(settings.get("eos_token_id"))) == set(end_tokens)
    return {name: value for name, value in settings.items() if is_current or name != "eos_token_id"}
