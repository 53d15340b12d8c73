"""`pillion report`."""

from pathlib import Path
from typing import Annotated

import typer
from rich import filesize

from pillion import console
from pillion.cli import output
from pillion.history import find, table
from pillion.report import page
from pillion.store import files


def command(
    runs: Annotated[list[str], typer.Argument(help="Runs, folders of runs or globs.")],
    path: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path("report.html"),
) -> None:
    """Write one HTML file, which works offline, with the curves and the history of some runs."""
    folders, path = find.runs(runs), files.local(path)
    if outlines := table.each_readable(folders, lambda outline: outline):
        page.write(outlines, path)
        console.say(f"wrote {path} ({console.plural(len(outlines), 'run')}, {filesize.decimal(path.stat().st_size)})")
    if len(outlines) < len(folders):
        raise typer.Exit(output.FAILED)
