"""`pillion fork`."""

import re
from typing import Annotated

import typer

from pillion.cli import output
from pillion.errors import UsageError, listing
from pillion.history.fork import fork
from pillion.history.reader import At, History


def command(
    run: Annotated[str, typer.Argument(help="The run to start from. It is only read.")],
    new: Annotated[str, typer.Argument(help="A new or empty folder.")],
    at: Annotated[str, typer.Option(help="latest, best, a step, or a checkpoint's name.")] = "latest",
) -> None:
    """Make a new run from a checkpoint, with the history up to it."""
    point = fork(run, new, meant_checkpoint(History(run), at))
    advice = "Point the same script at it to go on. Its first start may have any config."
    output.show([output.cell(f"Forked {run} at step {point.step} into {new}."), output.cell(advice, "dim")])


def meant_checkpoint(history: History, at: str) -> At:
    if at in ("latest", "best"):
        return "latest" if at == "latest" else "best"
    if re.fullmatch(r"[0-9][0-9_,]{0,20}", at):
        return int(re.sub("[_,]", "", at))
    named = {each.name: each for each in history.checkpoints()}
    if (name := at.rstrip("/").rpartition("/")[2]) not in named:
        raise UsageError(
            f"--at must be latest, best, a step or the name of a checkpoint, not {at!r}. "
            f"{history.path} has: {listing(named, 12)}."
        )
    return named[name]
