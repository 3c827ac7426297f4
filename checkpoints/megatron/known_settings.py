"""Each config field and training argument is read, refused or harmless. Any other is unknown, and is reported."""

from collections.abc import Mapping
from typing import Literal

from megaroll.checkpoints import unknown_settings
from megaroll.checkpoints.megatron import (
    args,
    harmless_settings,
    model_classes,
    settings,
    trainer_args,
    vision_settings,
)

_REFUSED = {*settings.REFUSED, *vision_settings.REFUSED}
_READ = {
    *settings.DEFAULTS,
    *args.NAMES,
    *trainer_args.NAMES,
    *model_classes.NAMES,
    *vision_settings.NAMES,
    *vision_settings.OTHER_ARGS,
}


def kind_of(name: str, trainer: str | None = None) -> Literal["read", "refused", "harmless"] | None:
    if name in _REFUSED:
        return "refused"
    if name in _READ:
        return "read"
    return "harmless" if harmless_settings.is_harmless(name, trainer) else None


def find_unknown(saved: Mapping[str, object]) -> dict[str, str]:
    """The unknown settings that are set, as `Checkpoint.unknown_settings` holds them."""
    trainer = trainer_args.trainer_of(saved)
    return unknown_settings.find(saved, {name for name in saved if kind_of(str(name), trainer)})
