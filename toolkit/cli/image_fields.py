"""The images that a row of an input file names. Relative paths start at the file's folder."""

import contextlib
import hashlib
import os
import re
from pathlib import Path
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.rows import field_key, parse_json

FIELDS = ("image", "images", "image_path", "image_url")
_URL = re.compile(r"data:|\w+://", re.IGNORECASE)
_PART_KEYS = ("image", "image_url", "video", "video_url", "url", "path")


def of_row(record: dict[str, Any], folder: Path) -> tuple[str, ...]:
    wanted = set(map(field_key, FIELDS))
    images = list[str]()
    for name, cell in record.items():
        if field_key(name) not in wanted or cell is None:
            continue
        if isinstance(cell, str) and cell.lstrip().startswith("[") and cell.rstrip().endswith("]"):  # a CSV cell
            cell = parse_json(name, cell).value
        for item in cell if isinstance(cell, list) else [cell]:
            item = item.get("path") or item.get("url") if isinstance(item, dict) else item
            if not isinstance(item, str):
                raise InvalidInputError(f"{name} must be a path or a JSON list of paths, not {cell!r:.60}.")
            images += [path_from(folder, item)] if item.strip() else []
    return tuple(images)


def located(prompt: Any, folder: Path) -> Any:
    """The prompt, with the paths in its messages' image parts made usable from here."""

    def moved(part: Any) -> Any:
        if not isinstance(part, dict):
            return part
        return part | {key: source(value) for key, value in part.items() if key in _PART_KEYS}

    def source(value: Any) -> Any:
        if isinstance(value, list):  # the frames of a video
            return list(map(source, value))
        return path_from(folder, value) if isinstance(value, str) else moved(value)

    if not isinstance(prompt, list):
        return prompt
    return [each | {"content": list(map(moved, _parts(each)))} if _parts(each) else each for each in prompt]


def named_in(prompt: Any) -> list[str]:
    """The paths and URLs in its messages' image parts."""
    parts = [part for message in prompt for part in _parts(message)] if isinstance(prompt, list) else []
    values = [part.get(key) for part in parts if isinstance(part, dict) for key in _PART_KEYS]
    values = [value.get("url") if isinstance(value, dict) else value for value in values]
    values = [each for value in values for each in (value if isinstance(value, list) else [value])]
    return [value for value in values if isinstance(value, str)]


def digest(image: str) -> str:
    """A hash of the file's bytes. Empty for a URL, and for a file that the engine will report as unreadable."""
    with contextlib.suppress(OSError, ValueError), open(image, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return ""


def existing(image: str, place: str) -> str:
    """Check that the image exists, where a missing file should stop the command before the model loads."""
    if not _URL.match(image) and not os.path.isfile(os.path.expanduser(image)):
        raise InvalidInputError(f"{place}: there is no image file {image:.200}; check the path.")
    return image


def _parts(message: Any) -> list[Any]:
    return message["content"] if isinstance(message, dict) and isinstance(message.get("content"), list) else []


def path_from(folder: Path, name: str) -> str:
    if _URL.match(name := name.strip()):
        return name
    spellings = (os.path.expanduser(name), name.replace("\\", "/"))  # the second is from Windows
    places = [os.path.abspath(os.path.join(start, each)) for start in (folder, "") for each in spellings]
    return next(filter(os.path.isfile, places), places[0])
