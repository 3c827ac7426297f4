"""Flags and rows of input as texts to speak and their voices, and results as rows."""

import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megaroll.base.errors import InvalidInputError
from megaroll.cli import image_fields
from megaroll.controllers.speech.params import VoiceReference
from megaroll.lines import read_text
from megaroll.rows import Row, field_key, iter_rows, requiring_usable

if TYPE_CHECKING:
    from megaroll.controllers.speech.request import SpeechRequest

VoiceFile = tuple[str, str]  # a path, and the transcript


@dataclass(frozen=True, slots=True)
class Line:
    place: str
    row: Any  # Echoed in the output.
    text: str
    voice: VoiceFile | None = None
    error: str | None = None
    reference: VoiceReference | None = None  # of `voice`


def open_reference(path: str, text: str) -> VoiceReference:
    """A .npy file holds codes. Any other is a recording, which is read when it is used."""
    if not path.lower().endswith(".npy"):
        return VoiceReference(text, audio=path)
    import numpy as np

    from megaroll.controllers.speech.reading import read_file

    data = read_file(path)
    try:
        return VoiceReference(text, codes=np.load(io.BytesIO(data), allow_pickle=False))
    except (ValueError, EOFError, OSError, MemoryError) as error:
        raise InvalidInputError(f"Cannot read codes from {path} ({error}); save them with numpy.save.") from None


def named_voices(pairs: list[str]) -> dict[str, VoiceReference]:
    """From NAME=FILE. A file's transcript has its name, with the suffix .txt."""
    voices = {}
    for pair in pairs:
        name, _, path = pair.partition("=")
        if not name or not Path(path).name or name in voices:
            raise InvalidInputError(f"--voice takes NAME=FILE, with a name of its own, not {pair!r:.200}.")
        transcript = Path(path).expanduser().with_suffix(".txt")
        try:
            voices[name] = open_reference(path, read_text(transcript, None).strip())
        except OSError as error:
            raise InvalidInputError(
                f"--voice {name}: cannot read {transcript} ({error.strerror}); put the recording's transcript there."
            ) from None
        except InvalidInputError as error:
            raise InvalidInputError(f"--voice {name}: {error}") from None
    return voices


def from_text(text: str, voice: VoiceFile | None) -> Line:
    if not text.strip():
        raise InvalidInputError("--text is blank; give the words to speak.")
    return Line("--text", None, text, voice, reference=voice and open_reference(*voice))


def from_file(path: Path, encoding: str | None, voice: VoiceFile | None) -> Iterator[Line]:
    """`voice` is for the rows that name none."""
    opened = functools.lru_cache(maxsize=256)(open_reference)

    def line(row: Row) -> Line:
        if row.error:
            return Line(row.place, row.value, "", error=row.error)
        record = row.value if isinstance(row.value, dict) else {"text": row.value}
        try:
            text, own = _fields(record, path.parent)
            return Line(row.place, record, text, used := own or voice, reference=used and opened(*used))
        except InvalidInputError as error:
            return Line(row.place, record, "", error=str(error))

    return requiring_usable(map(line, iter_rows(path, ["text"], encoding)), path, "texts")


def result_row(
    index: int, line: Line, result: "SpeechRequest | None" = None, audio: str | None = None
) -> dict[str, Any]:
    """A row of results.jsonl. `result` is None for a line that never reached the engine."""
    error = line.error if result is None else result.error
    return {
        "index": index,
        "sample": 0,
        "audio": audio,
        "frames": [] if result is None else result.frames,
        "logprobs": [] if result is None else result.frame_log_probs,
        "finish_reason": "error" if result is None else result.finish_reason,
        "error": error and f"{line.place}: {error}",
        "input": line.row,
    }


def _fields(record: dict[str, Any], folder: Path) -> tuple[str, VoiceFile | None]:
    cells = {field_key(name): value for name, value in record.items()}
    found = []
    for name in ("text", "reference", "reference_text"):
        if not isinstance(value := cells.get(field_key(name)), str | None):
            raise InvalidInputError(f"{name} must be a string, not {value!r:.60}.")
        found.append(value if value and value.strip() else "")
    text, reference, transcript = found
    if not text:
        raise InvalidInputError("the row has no text; give it the words to speak.")
    if bool(reference) != bool(transcript):
        raise InvalidInputError("reference and reference_text go together; give both, or neither.")
    return text, (image_fields.path_from(folder, reference), transcript) if reference else None
