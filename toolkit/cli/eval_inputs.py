"""The files that `megaroll eval` takes, as tasks. A bad row is refused, since leaving it out would change a figure."""

import json
import logging
from pathlib import Path
from typing import Any

from megaroll.base.errors import InvalidInputError
from megaroll.cli import image_fields, prompts, row_settings
from megaroll.controllers import pictures
from megaroll.evaluation.answers import Question
from megaroll.evaluation.loss import IndexedLossTask, TextLossTask
from megaroll.evaluation.tasks import Task
from megaroll.lines import read_text
from megaroll.rows import Row, cell, parse_json, read_rows

logger = logging.getLogger(__name__)

MAX_TEXT_CHARACTERS = 2**26  # a .txt file is tokenized in one piece

_ANSWER_FIELDS = ("answer", "answers", "target", "reward_model.ground_truth")
_INDEXED = (".bin", ".idx")


def loss_task(path: Path, *, field: str, encoding: str | None, limit: int | None) -> Task:
    is_prefix = not path.is_file() and any(Path(f"{path}{suffix}").exists() for suffix in _INDEXED)
    if is_prefix or path.suffix in _INDEXED:
        prefix = path if is_prefix else path.with_suffix("")
        return IndexedLossTask(prefix.name, prefix, limit)
    if path.suffix.lower() == ".txt":
        documents = {str(path): _whole_text(path, encoding, limit)}
    else:
        rows = read_rows(path, (field,), encoding)[:limit]
        documents = {f"{path}, {row.place}": _text(path, row, field) for row in rows}
    if not any(text.strip() for text in documents.values()):
        raise InvalidInputError(f"{path} holds no text.")
    return TextLossTask(path.stem, documents)


def questions(
    path: Path,
    *,
    prompt_field: str | None,
    answer_field: str | None,
    encoding: str | None,
    limit: int | None,
    chat: bool,
    system_prompt: str | None,
    has_scorer: bool = False,
) -> list[Question]:
    try:
        rows = list(prompts.from_file(path, chat=chat, field=prompt_field, encoding=encoding))
    except InvalidInputError as error:
        try:
            rows = list(prompts.from_file(path, chat=chat, field=prompt_field or "question", encoding=encoding))
        except InvalidInputError:
            raise error from None
    if unused := {name: None for row in rows[:limit] for name in row_settings.names_in(row.row)}:
        logger.warning("%s: evaluation does not apply the rows' %s; use its flags.", path, ", ".join(unused))
    found = []
    readable = set[str]()
    for row in rows[:limit]:
        place = f"{path}, {row.place}"
        if row.value is None:
            raise InvalidInputError(f"{place}: {row.error}")
        fields = (answer_field,) if answer_field else _ANSWER_FIELDS
        given = cell(row.row, *fields)
        if has_scorer and (given is not None or not answer_field):  # it may take any value, or need none
            answers = [given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)]
        else:
            answers = _answers(place, row.row, fields)
        prompt = row.value
        inputs = {}
        images = [image_fields.existing(image, place) for image in (*row.images, *image_fields.named_in(prompt))]
        for image in images:
            if image not in readable:
                _check_image(place, image)
                readable.add(image)
        if images:
            inputs["images"] = list(row.images)
            if isinstance(prompt, str) and "<image>" not in prompt:
                prompt = "<image>\n" * len(row.images) + prompt
        prompt = prompts.with_system_prompt(prompt, system_prompt)
        found.append(
            Question(
                place=place,
                prompt=prompt,
                answers=answers,
                inputs=inputs,
                files=tuple(map(image_fields.digest, images)),
                given=given,
                row=row.row if has_scorer else None,
            )
        )
    return found


def _check_image(place: str, image: str) -> None:
    try:
        pictures.read(image).rgb()
    except InvalidInputError as error:
        raise InvalidInputError(f"{place}: cannot use the image{pictures.label(image)}: {error}") from None


def _whole_text(path: Path, encoding: str | None, limit: int | None) -> str:
    try:
        text = read_text(path, encoding)
        text = text if limit is None else "\n".join(text.split("\n", limit)[:limit])
        if len(text) > MAX_TEXT_CHARACTERS:
            raise InvalidInputError(f"it has over {MAX_TEXT_CHARACTERS:,} characters; pass --limit, or use JSON lines.")
        text.encode()
    except InvalidInputError as error:
        raise InvalidInputError(f"Cannot read {path}: {error}") from None
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, error.start) + 1
        raise InvalidInputError(f"{path}, line {line}: not valid UTF-8; save it so, or name its --encoding.") from None
    return text


def _text(path: Path, row: Row, field: str) -> str:
    if row.error:
        raise InvalidInputError(f"{path}, {row.place}: {row.error}")
    text = cell(row.value, field) if isinstance(row.value, dict) else row.value
    if not isinstance(text, str):
        raise InvalidInputError(f"{path}, {row.place}: the row has no text in {field}; add it, or pass --text-field.")
    return text


def _answers(place: str, row: dict[str, Any], fields: tuple[str, ...]) -> list[str]:
    given = cell(row, *fields)
    if isinstance(given, str) and given.lstrip().startswith("[") and given is cell(row, "answers"):  # a CSV cell
        if (parsed := parse_json(place, given)).error:
            raise InvalidInputError(f'{place}: answers must be a JSON list such as ["a", "b"], not {given!r:.60}.')
        given = parsed.value
    answers = given if isinstance(given, list) else [given]
    if not answers or not all(isinstance(answer, str | int | float) and str(answer).strip() for answer in answers):
        raise InvalidInputError(
            f"{place}: the row has no text or number in {fields[0]}; add it, or pass --answer-field."
        )
    return list(map(str, answers))
