"""Fetching from the Hugging Face hub only the files that we read."""

import re
from collections.abc import Sequence
from pathlib import Path

from megaroll.base.errors import CheckpointError, one_line

CONFIG_FILES = ("config.json", "generation_config.json")
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tiktoken.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def is_hub_name(source: object) -> bool:
    """Whether `source` can only mean a model on the hub. A mistyped `runs/exp` does not, if `runs` exists."""
    if not isinstance(source, str) or not _NAME.fullmatch(source) or Path(source).exists():
        return False
    return "/" not in source or not Path(source).parent.exists() or _is_cached(source)


def cached(name: str, files: Sequence[str]) -> Path | None:
    """The snapshot folder from an earlier download, found without the network. It may lack some of `files`."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(files), local_files_only=True))
    except Exception:  # `download` reports what is wrong
        return None


def download(name: str, files: Sequence[str], revision: str | None = None) -> Path:
    """The snapshot folder of a model, with those of `files` that it has. Its name is the revision."""
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=list(files), revision=revision))
    except errors.GatedRepoError as error:
        raise CheckpointError(f"{name} is gated; accept its terms on the hub and run `hf auth login`.") from error
    except errors.RepositoryNotFoundError as error:
        raise CheckpointError(
            f"{name} is neither a folder nor a model on the Hugging Face hub; check the name, or run `hf auth login`."
        ) from error
    except Exception as error:  # the hub's client has errors of its own, of its HTTP library and of the disk
        raise CheckpointError(
            f"{name} is not a folder, and fetching it from the Hugging Face hub failed ({one_line(error)}); "
            "check the name and the connection."
        ) from error


def _is_cached(name: str) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(name, "config.json"), str)
