"""Finding and loading tokenizers. No code that comes with one is run."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from megaroll.base.errors import CheckpointError
from megaroll.checkpoints.files import one_line


@dataclass(frozen=True, kw_only=True)
class TokenizerSource:
    folder: Path

    def load(self) -> Any:
        if not any((self.folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise CheckpointError(f"{self.folder} has no tokenizer; name one with --tokenizer.")
        return load_tokenizer(self.folder)


def load_tokenizer(name_or_path: str | PathLike[str]) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=False)
    except Exception as error:
        raise CheckpointError(f"Cannot load the tokenizer {name_or_path} ({one_line(error)}).") from error
