"""`megaroll inspect`."""

import json
import platform
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from megaroll import __version__
from megaroll.base.errors import InvalidInputError
from megaroll.cli import console, launch
from megaroll.cli.flags import ConfigOverride, Iteration, parse_iteration, parse_pairs


def inspect(
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="A checkpoint. Default: this installation.")
    ] = None,
    iteration: Iteration = None,
    config_override: ConfigOverride = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Describe a checkpoint without reading its weights, or this installation."""
    number = parse_iteration(iteration)
    overrides = parse_pairs("--config-override", config_override)
    if source is None and (number is not None or overrides):
        raise InvalidInputError(f"{'--config-override' if overrides else '--iteration'} needs a SOURCE.")
    if launch.rank() != 0:
        return
    with console.results_stream() as stream:
        if source is None:
            facts = _installation()
        else:
            from megaroll.checkpoints.describe import describe

            facts = describe(source, iteration=number, config_overrides=overrides)
        print(json.dumps(facts, indent=2) if as_json else console.printable("\n".join(_lines(facts))), file=stream)


def _installation() -> dict[str, Any]:
    import torch

    from megaroll.ops.native import instruction_set

    return {
        "megaroll": __version__,
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("torch", "megatron-core", "transformers")},
        "platform": f"{platform.system()} {platform.machine()}",
        "kernels": instruction_set(),
        "threads": torch.get_num_threads(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
    }


def _lines(facts: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    for name, value in facts.items():
        label = indent + name.replace("_", " ")
        if name == "unknown_settings" and value:  # spelled as the checkpoint spells them
            yield label
            yield from (f"{indent}  {setting:<30} {text}" for setting, text in value.items())
        elif name == "warnings" and value:
            yield label
            yield from (f"{indent}  {warning}" for warning in value)
        elif isinstance(value, Mapping) and value:
            yield label
            yield from _lines(value, indent + "  ")
        else:
            yield f"{label:<32} {_text(name, value)}"


def _text(name: str, value: Any) -> str:
    if value is None or value in ([], {}):
        return "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list) and len(value) > 3 and value == list(range(1, len(value) + 1)):
        return f"1 to {len(value)}"
    if isinstance(value, list | tuple):
        return ", ".join(map(str, value))
    if isinstance(value, int) and name.endswith("bytes"):
        return f"{value:,} ({decimal(value)})"
    return f"{value:,}" if isinstance(value, int) and name.endswith("parameters") else str(value)
