"""`pillion bundle`."""

from typing import Annotated

import typer

from pillion import console
from pillion.cli.fork import meant_checkpoint
from pillion.history.reader import History
from pillion.models.bundle import bundle


def command(
    run: Annotated[str, typer.Argument(help="The run's folder. It is only read.")],
    output: Annotated[str, typer.Option("--output", "-o", help="The model file to write.")],
    at: Annotated[str, typer.Option(help="latest, best, a step, or a checkpoint's name.")] = "latest",
    part: Annotated[
        str | None, typer.Option(help="By default the average if it earned the score, else `model` or `params`.")
    ] = None,
    config_key: Annotated[str | None, typer.Option(help="The group of the run's config that is the model's.")] = None,
) -> None:
    """Make a model file from a checkpoint."""
    checkpoint, part = bundle(run, output, at=meant_checkpoint(History(run), at), part=part, config_key=config_key)
    print(console.printable(f"Wrote {output}: the part {part!r} at step {checkpoint.step} ({checkpoint.kind})."))
