"""A user's own function that scores an output."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import math
import numbers
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from megaroll.base.errors import InvalidInputError, one_line
from megaroll.rows import cell

_VERL_NAME = "compute_score"


class Scorer:
    """`given` is a function, or FILE.py:NAME or MODULE:NAME. It has verl's keywords, or takes (output, answer)."""

    def __init__(self, given: str | Path | Callable[..., Any]) -> None:
        self._function = given if callable(given) else _imported(str(given))
        parameters = inspect.signature(self._function).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        self._verl_keywords = None
        if "solution_str" in parameters:
            names = ("data_source", "solution_str", "ground_truth", "extra_info")
            self._verl_keywords = [name for name in names if takes_any or name in parameters]
        self.identity = _identity(self._function)

    def __call__(self, whole: str, content: str, answer: Any, row: Any) -> tuple[dict[str, float], str | None]:
        """The scores by name, with `score` first, and any `pred`. As in verl, `solution_str` has the reasoning too."""
        try:
            if self._verl_keywords is None:
                found = self._function(content, answer)
            else:
                values = {"solution_str": whole, "ground_truth": answer, "data_source": cell(row, "data_source")}
                values["extra_info"] = cell(row, "extra_info") or {}
                found = self._function(**{name: values[name] for name in self._verl_keywords})
        except Exception as error:
            raise InvalidInputError(f"the scorer failed with {error!r:.300}; correct it, or the row.") from error
        given = dict(found) if isinstance(found, Mapping) else {"score": found}
        prediction = given.pop("pred", None)
        given = {name: value.item() if getattr(value, "shape", None) == () else value for name, value in given.items()}
        scores = {str(name): float(value) for name, value in given.items() if isinstance(value, numbers.Real)}
        if "score" not in scores or not all(map(math.isfinite, scores.values())):
            raise InvalidInputError(
                f"the scorer must return a finite number, or a dict with `score`, not {found!r:.80}."
            )
        return {"score": scores["score"]} | scores, None if prediction is None else str(prediction)


def _imported(name: str) -> Callable[..., Any]:
    where, colon, function = name.rpartition(":")
    if not colon or not function.isidentifier():
        where, function = name, _VERL_NAME
    try:
        if where.endswith(".py"):
            spec = importlib.util.spec_from_file_location(f"_scorer_{Path(where).stem}", Path(where).expanduser())
            assert spec is not None and spec.loader is not None
            module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        else:
            module = importlib.import_module(where)
    except Exception as error:
        raise InvalidInputError(f"Cannot load the scorer {where} ({one_line(error)}); give FILE.py:FUNCTION.") from None
    if not callable(found := getattr(module, function, None)):
        raise InvalidInputError(f"{where} has no function {function}; name yours, as in {where}:FUNCTION.")
    return found


def _identity(function: Callable[..., Any]) -> str:
    """Its name and a digest of its source, so that scores of an edited scorer are not mixed with earlier ones."""
    if isinstance(function, functools.partial):
        bound = re.sub(r" at 0x[0-9a-f]+", "", repr((function.args, function.keywords)))
        return f"{_identity(function.func)} {hashlib.sha256(bound.encode()).hexdigest()[:16]}"
    name = getattr(function, "__qualname__", type(function).__qualname__)
    try:
        source = inspect.getsource(inspect.getmodule(function) or function)
        if getattr(function, "__module__", None) == "__main__":  # a training script changes for other reasons
            source = inspect.getsource(function)
    except (OSError, TypeError):
        return name
    return f"{name} {hashlib.sha256(source.encode()).hexdigest()[:16]}"
