"""`megaroll convert`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from megaroll.base.errors import LayoutError
from megaroll.cli import console, launch
from megaroll.cli.flags import ConfigOverride, Iteration, Source, Tokenizer, parse_iteration, parse_pairs


def convert(
    source: Source,
    dest: Annotated[Path, typer.Argument(metavar="DEST", help="The folder to create.")],
    to: Annotated[Literal["hf", "megatron"], typer.Option(help="Hugging Face, or Megatron's torch_dist.")],
    iteration: Iteration = None,
    tokenizer: Tokenizer = None,
    config_override: ConfigOverride = None,
) -> None:
    """Convert a checkpoint, and check it by reading it back."""
    number = parse_iteration(iteration)
    overrides = parse_pairs("--config-override", config_override)
    if launch.world_size() > 1:
        raise LayoutError("convert runs as one process; start it without torchrun.")
    with console.stderr.status("Converting"):
        from megaroll.checkpoints.convert import convert as write_converted

        write_converted(source, dest, to=to, iteration=number, tokenizer=tokenizer, config_overrides=overrides)
    console.stderr.print(f"Wrote {dest}, and read it back.")
