"""lm-eval's tasks, groups and tags, found and checked before any weights load."""

import contextlib
import difflib
import functools
import io
import logging
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from megaroll.base import logs
from megaroll.base.errors import InvalidInputError, MegarollError, UnsupportedError, one_line
from megaroll.controllers.tokenizer import Tokenizer
from megaroll.evaluation import lm_eval_images, lm_eval_results
from megaroll.evaluation.lm_eval_model import LMEvalModel, render_chat, sampling_params
from megaroll.evaluation.model import Model
from megaroll.evaluation.tasks import Outcome, digest
from megaroll.rows import read_rows

# isort: split
# After our back end, which explains what to do if lm-eval is missing.
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager

_BOOTSTRAP_ITERATIONS = 1000  # lm-eval's 100,000 would take longer than many a task
_LOCAL_FORMATS = ("json", "csv", "parquet")
_TEMPLATES = ("doc_to_text", "doc_to_target", "doc_to_choice")


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    limit: int | None = None
    num_fewshot: int | None = None
    chat: bool = False
    system_prompt: str | None = None
    generation_kwargs: Mapping[str, Any] = field(default_factory=dict)
    seed: int = 1234
    add_bos_token: bool | None = None
    chat_template_kwarg: Mapping[str, Any] | None = None
    think_end_token: str | int | None = None


def find_tasks(
    names: list[str], include_paths: list[Path], options: TaskOptions, allow_unsafe_code: bool
) -> list["LMEvalTask"]:
    """A name may also be a pattern, or the path of a YAML file."""
    for folder in include_paths:
        if not folder.is_dir():
            raise InvalidInputError(f"--include-path {folder} is not a folder; check the path.")
    manager = TaskManager(include_path=list(include_paths), include_defaults=False)
    if not all(_is_self_contained(manager, name) for name in names):  # indexing lm-eval's own takes seconds
        manager = TaskManager(include_path=list(include_paths))
    matched = [match for name in names for match in _matches(manager, name, include_paths)]
    return [LMEvalTask(manager, name, options, allow_unsafe_code) for name in dict.fromkeys(matched)]


class LMEvalTask:
    def __init__(self, manager: Any, name: str, options: TaskOptions, allow_unsafe_code: bool) -> None:
        self._options = options
        self.needs_tokenizer = True
        _seed_as_lm_eval_does()
        try:
            # `datasets` logs a file that it cannot read, and then raises. We report it once, with its line.
            with _without_bars(), logs.silenced("datasets.packaged_modules", below=logging.CRITICAL):
                self._loaded = manager.load([name])
        except Exception as error:
            raise InvalidInputError(f"Cannot load the task {name}: {_load_failure(manager, name, error)}") from None
        self._tasks: dict[str, Any] = self._loaded["tasks"]
        self.parts = [*self._loaded["groups"], *self._tasks]
        self.name = name if name in manager.task_index else self.parts[0]
        rows = []
        for task in self._tasks.values():
            with _blaming(f"The task {task.task_name}"):
                self._configure(task, allow_unsafe_code)
                rows.append(digest(_checked_rows(task, options.limit)))
        groups = [group.to_dict() for group in self._loaded["groups"].values()]
        definition = repr([groups, [task.dump_config() for task in self._tasks.values()]])
        self.settings = {
            "kind": "lm-eval",
            **asdict(options),
            "definition": digest([re.sub(r" at 0x[0-9a-f]+", "", definition)]),
            "data": digest(rows),
        }

    def prepare(self, tokenizer: Any, vocab_size: int) -> None:
        """Build the requests once, before any weights load, so that every checkpoint gets the same ones."""
        options = self._options
        render = functools.partial(render_chat, Tokenizer(tokenizer), **options.chat_template_kwarg or {})
        _seed_as_lm_eval_does()
        for task in self._tasks.values():
            task.set_fewshot_seed(options.seed)
            with _blaming(f"The task {task.task_name}"), _without_bars():
                type(task).build_all_requests(
                    task,
                    limit=options.limit,
                    system_instruction=options.system_prompt,
                    apply_chat_template=options.chat,
                    fewshot_as_multiturn=True,
                    chat_template=render if options.chat else None,
                )
            task.build_all_requests = functools.partial(_forget_responses, task)

    def run(self, model: Model) -> Outcome:
        _seed_as_lm_eval_does()
        options = self._options
        backend = LMEvalModel(
            model, seed=options.seed, add_bos_token=options.add_bos_token, think_end_token=options.think_end_token
        )
        if any(getattr(task, "MULTIMODAL", False) for task in self._tasks.values()) and not hasattr(
            backend, "MULTIMODAL"
        ):
            raise InvalidInputError(f"The task {self.name} has images, but this is a text model; choose another task.")
        results = evaluate(
            lm=backend,
            task_dict=self._loaded,
            limit=self._options.limit,
            bootstrap_iters=_BOOTSTRAP_ITERATIONS,
            confirm_run_unsafe_code=True,
        )
        return lm_eval_results.outcome(results, self._tasks, self._loaded["groups"])

    def _configure(self, task: Any, allow_unsafe_code: bool) -> None:
        options = self._options
        if getattr(task, "UNSAFE_CODE", False) and not allow_unsafe_code:
            raise InvalidInputError("it runs the code that the model writes; pass --allow-unsafe-code if it may.")
        if task.get_config("doc_to_audio"):
            raise UnsupportedError("it has audio, and the lm-eval back end takes only text and images.")
        shots = task.get_config("num_fewshot")
        if shots != 0:  # as in lm-eval, a task that asks for no examples gets none
            task.set_config("num_fewshot", (shots or 0) if options.num_fewshot is None else options.num_fewshot)
        if task.get_config("output_type") == "generate_until":
            task.set_config("generation_kwargs", dict(options.generation_kwargs), update=True)
            sampling_params(task.config.generation_kwargs)


def _forget_responses(task: Any, **_: Any) -> None:
    for instance in task.instances:
        instance.resps = []
        instance.filtered_resps = {}


def _seed_as_lm_eval_does() -> None:
    """Some tasks shuffle their rows or choices with the global generators."""
    random.seed(0)
    np.random.seed(1234)


def _without_bars() -> contextlib.AbstractContextManager[Any]:
    return contextlib.redirect_stderr(io.StringIO())


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Report any exception as an error in `what`: a task is a user's templates and code, which can raise anything."""
    try:
        yield
    except MegarollError as error:
        raise type(error)(f"{what}: {error}") from None
    except Exception as error:
        raise InvalidInputError(f"{what}: {one_line(error)}; correct the task or its data.") from None


def _is_self_contained(manager: Any, name: Any) -> bool:
    if not isinstance(name, str) or (entry := manager.task_index.get(name)) is None:
        return False
    children = entry.cfg.get("task", []) if name in manager.all_groups else []
    return isinstance(children, list) and all(_is_self_contained(manager, child) for child in children)


def _matches(manager: Any, name: str, include_paths: list[Path]) -> list[str]:
    if name in manager.task_index or (name.endswith(".yaml") and Path(name).is_file()):
        return [name]
    if matched := manager.match_tasks([name]):
        return list(matched)
    for file in (file for folder in include_paths for file in sorted(folder.rglob("*.yaml"))):
        try:
            yaml.compose(file.read_bytes(), yaml.SafeLoader)
        except yaml.YAMLError as error:  # lm-eval passes over such a file in silence
            raise InvalidInputError(
                f"Unknown task {name!r}, and {file} is not valid YAML ({one_line(error)})."
            ) from None
    near = difflib.get_close_matches(name, manager.all_tasks, n=1)
    hint = f"did you mean {near[0]!r}?" if near else "`lm-eval ls tasks` lists lm-eval's; --include-path adds yours."
    raise InvalidInputError(f"Unknown task {name!r}; {hint}")


def _load_failure(manager: Any, name: str, error: BaseException) -> str:
    config = getattr(manager.task_index.get(name), "cfg", None) or {}
    if config.get("dataset_path") == "json":
        for file in _files((config.get("dataset_kwargs") or {}).get("data_files")):
            with contextlib.suppress(InvalidInputError):
                if bad := next((row for row in read_rows(Path(file), ()) if row.error), None):
                    return f"{file}, {bad.place}: {bad.error}"
    while error.__cause__ is not None:
        error = error.__cause__
    data_set = f"its data set {config['dataset_path']}" if "dataset_path" in config else "its data sets"
    return f"{one_line(error)}. Check its definition, and that {data_set} can be reached from here."


def _files(given: Any) -> list[str]:
    if isinstance(given, dict | list):
        return [file for item in (given.values() if isinstance(given, dict) else given) for file in _files(item)]
    return [given] if isinstance(given, str) else []


def _checked_rows(task: Any, limit: int | None) -> Iterator[Any]:
    """All the rows that a task's requests are made of."""
    is_local = task.config.dataset_path in _LOCAL_FORMATS and task.config.process_docs is None
    templates = [template for name in _TEMPLATES if isinstance(template := getattr(task.config, name), str)]
    for index, row in task.doc_iterator(limit=limit):
        with _blaming(f"row {index + 1}"):
            # A field that one row lacks is read as None, which a template would spell out.
            for name in (name for name, value in row.items() if value is None and is_local):
                if any(_always_shows(template, name) for template in templates):
                    raise InvalidInputError(f"it has no {name}; add it, or remove the row.")
            task.doc_to_text(row)
            target = task.doc_to_target(row)
            if is_local and task.OUTPUT_TYPE == "multiple_choice":
                _check_choices(task.doc_to_choice(row), None if task.multiple_input else target)
            images = lm_eval_images.checked_digests(task.doc_to_image(row)) if task.config.doc_to_image else None
        yield row if images is None else [lm_eval_images.without_images(row), images]
    if task.config.num_fewshot:
        yield from map(lm_eval_images.without_images, task.fewshot_docs() or ())


def _always_shows(template: str, name: str) -> bool:
    plain = re.search(rf"{{{{\s*{re.escape(name)}\s*}}}}", template)
    return template == name or (plain is not None and "{%" not in template)


def _check_choices(choices: Any, target: Any) -> None:
    if not choices or not all(isinstance(choice, str) and choice for choice in choices):
        raise InvalidInputError(f"its choices must be texts, not {choices!r:.80}; correct it.")
    if isinstance(target, int | str) and target not in (*range(len(choices)), *choices):
        raise InvalidInputError(f"its answer {target!r:.60} is none of its {len(choices)} choices; correct it.")
