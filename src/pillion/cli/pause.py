"""`pillion pause`."""

import time
from typing import Annotated

import typer

from pillion import console
from pillion.cli import output
from pillion.history.outline import Outline
from pillion.store import files
from pillion.store.folder import RunFolder

_POLL_EVERY = 0.1


def command(
    run: Annotated[str, typer.Argument(help="The run's folder.")],
    wait: Annotated[bool, typer.Option("--wait", help="Return only once the run has ended.")] = False,
) -> None:
    """Ask a live run to save and exit at its next boundary. Works from any host that sees the folder."""
    folder = RunFolder(run)
    while (outline := Outline(folder)).status == "running" and not folder.attempts():
        time.sleep(_POLL_EVERY)  # it is only just starting
    if outline.status != "running":
        console.say(
            f"{run} is not running, so there is nothing to pause: it is {outline.status}, at step {outline.step}."
        )
        raise typer.Exit(output.FAILED)
    attempt = folder.attempts()[-1]
    with files.explained("write", request := folder.pause_request(attempt)):
        request.touch()
    if not wait:
        output.show([output.cell(f"Asked {run} to pause. It saves and exits when its current step ends.")])
        return
    while (outline := Outline(folder)).status == "running" and folder.attempts()[-1:] == [attempt]:
        time.sleep(_POLL_EVERY)
    output.show([output.cell(f"{run} is {outline.status}, at step {outline.step}.")])
    if outline.status not in ("paused", "finished"):
        raise typer.Exit(output.FAILED)
