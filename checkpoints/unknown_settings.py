"""Settings of a checkpoint that its reader has never heard of. They may change the model, so they are reported."""

import logging
import reprlib
from collections.abc import Container, Mapping

logger = logging.getLogger(__name__)


def find(settings: Mapping[str, object], known: Container[str]) -> dict[str, str]:
    """The settings outside `known` that are set, each with its value as a short text."""
    unknown = {str(name): value for name, value in settings.items() if name not in known and is_set(value)}
    return {name: reprlib.repr(unknown[name]) for name in sorted(unknown)}


def is_set(value: object) -> bool:
    """None, False, zero and empty values are how a config leaves a feature off."""
    if isinstance(value, int | float | str | list | tuple | set | Mapping):
        return bool(value)
    return value is not None


def warn(unknown: Mapping[str, str]) -> None:
    """One warning that names all the settings that `find` gave."""
    if unknown:
        logger.warning(
            "megaroll does not know these settings, and runs the model without them: %s. If one changes the forward "
            "pass, the outputs are not the trainer's. To silence a harmless one, set it to None in config_overrides.",
            ", ".join(f"{name}={value}" for name, value in unknown.items()),
        )
