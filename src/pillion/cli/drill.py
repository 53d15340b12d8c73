"""`pillion drill`."""

from typing import Annotated

import typer

from pillion import console
from pillion.cli.verdicts import Command, conclude
from pillion.rehearsal.drill import drill

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def command(
    command: Command,
    steps: Annotated[
        int | None,
        typer.Option(min=2, help="How far to go. By default 30 steps, and on through three epochs if they are short."),
    ] = None,
) -> None:
    """Prove that a script resumes exactly: run it in scratch folders, whole and with kills, and compare."""
    conclude(lambda: drill(command, steps, console.say))
