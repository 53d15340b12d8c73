"""How the commands that run the user's script show their outcome."""

from collections.abc import Callable
from typing import Annotated, NoReturn

import typer

from pillion import console
from pillion.rehearsal.sandbox import RehearsalFailed, Verdict

Command = Annotated[list[str], typer.Argument(metavar="-- COMMAND", help="What you would type to train.")]


def conclude(rehearse: Callable[[], Verdict]) -> NoReturn:
    """A script that fails is a check that failed, and not bad usage of pillion."""
    try:
        verdict = rehearse()
    except RehearsalFailed as error:
        for line in f"pillion: {error}".splitlines():
            typer.echo(console.printable(line), err=True)
        raise typer.Exit(1) from None
    for line in [verdict.headline, *(f"  {each}" for each in verdict.details)]:
        typer.echo(console.printable(line))
    raise typer.Exit(0 if verdict.passed else 1)
