"""`pillion replay`."""

from pathlib import Path
from typing import Annotated

import typer

from pillion import console
from pillion.cli.verdicts import Command, conclude


def command(
    run: Annotated[Path, typer.Argument(help="The run's folder. It is only read.")],
    command: Command,
    step: Annotated[int, typer.Option(min=1, help="The step, counted from 1 as in the metrics.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A new folder for the captures. By default replay-RUN-STEP.")
    ] = None,
) -> None:
    """Run one step again in a scratch fork, keep its batch, activations and gradients, and find the first NaN."""
    from pillion.rehearsal.replay import replay

    conclude(lambda: replay(run, step, command, output, console.say))
