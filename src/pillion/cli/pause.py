"""`pillion pause`."""

import json
import time
from typing import Annotated

import typer

from pillion import console
from pillion.cli import output
from pillion.errors import RunLocked
from pillion.history.outline import Outline
from pillion.store import files, lock
from pillion.store.folder import RunFolder

_POLL_EVERY = 0.1
_LONGEST_START = 600.0


def command(
    run: Annotated[str, typer.Argument(help="The run's folder.")],
    wait: Annotated[bool, typer.Option("--wait", help="Return only once the run has ended.")] = False,
) -> None:
    """Ask a live run to save and exit at its next boundary. Works from any host that sees the folder."""
    folder = RunFolder(run)
    deadline = time.monotonic() + _LONGEST_START
    while _is_starting(outline := Outline(folder)):
        if time.monotonic() > deadline:
            raise RunLocked(f"{folder.path} is held by a process that has not begun its attempt. Try again later.")
        time.sleep(_POLL_EVERY)
    if outline.status != "running":
        console.say(
            f"{run} is not running, so there is nothing to pause: it is {outline.status}, at step {outline.step}."
        )
        raise typer.Exit(output.FAILED)
    attempt = outline.segments[-1].start.attempt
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


def _is_starting(outline: Outline) -> bool:
    """A start verifies its checkpoint before it claims an attempt. A request then would go to the one before it."""
    folder = outline.folder
    if not outline.segments:
        return outline.status == "running"
    paths = folder.path / lock.HEARTBEAT, folder.attempt(outline.segments[-1].start.attempt) / "environment.json"
    try:
        holder, newest = (json.loads(path.read_bytes())["pid"] for path in paths)
    except (OSError, ValueError, TypeError, KeyError):
        return False
    return holder != newest and lock.is_held(folder.path)
