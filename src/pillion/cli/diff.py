"""`pillion diff`."""

import dataclasses
import re
from typing import Annotated, Any

import typer

from pillion.cli import output
from pillion.models.diff import diff

Side = Annotated[str, typer.Argument(help="A run, a checkpoint, a safetensors file or a config file.")]


def command(
    a: Side,
    b: Side,
    part: Annotated[str | None, typer.Option(help="Compare only this part of a checkpoint.")] = None,
    at: Annotated[str, typer.Option(help="For runs: latest, best or a step.")] = "latest",
    as_json: output.AsJson = False,
) -> None:
    """Show what differs, by dtype, shape and bits. Exits with 1 if anything does."""
    meant: Any = int(at) if re.fullmatch(r"[0-9]{1,18}", at) else at
    found = diff(a, b, part=part, at=meant)
    if as_json:
        output.show_json([dataclasses.asdict(each) for each in found])
    else:
        output.show(map(output.cell, found.lines()))
    if found:
        raise typer.Exit(output.FAILED)
