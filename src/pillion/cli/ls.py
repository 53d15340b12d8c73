"""`pillion ls`."""

from collections import Counter
from typing import Annotated, Any

import typer
from rich.text import Text

from pillion import console
from pillion.cli import output
from pillion.history import find, goodput, table
from pillion.history.interest import Interest, ranked
from pillion.history.outline import Outline

_HEADER = ("run", "status", "step", "attempts", "time", "goodput", "updated")
_MOST_METRICS = 4

Listed = tuple[dict[str, Any], dict[str, float]]


def command(
    paths: Annotated[list[str] | None, typer.Argument(help="Runs, folders of runs or globs. By default, here.")] = None,
    as_json: output.AsJson = False,
) -> None:
    """List runs, with their status, step and latest numbers."""
    folders = find.runs(paths or ["."])
    if as_json:
        output.show_json(table.aligned(rows := table.each_readable(folders, table.row)))
        count = len(rows)
    else:
        output.show(_lines(listed := table.each_readable(folders, _read)))
        count = len(listed)
    if count < len(folders):
        raise typer.Exit(output.FAILED)


def _read(outline: Outline) -> Listed:
    """With the loss, or else the first metric, and then the scores."""
    names, last = ranked(outline), outline.last_values()
    chosen = [name for name, interest in names.items() if interest in (Interest.LOSS, Interest.LOGGED)][:1]
    chosen += [name for name, interest in names.items() if interest == Interest.SCORE]
    return table.facts(outline, goodput.attempts(outline)), {name: last[name][1] for name in chosen if name in last}


def _lines(listed: list[Listed]) -> list[Text]:
    common = Counter(name for _, values in listed for name in values)
    names = [name for name, _ in common.most_common(_MOST_METRICS)]
    rows: list[list[Text | str]] = [
        [
            output.cell(facts["path"], "bold"),
            output.status(facts["status"]),
            f"{facts['step']:,}",
            str(facts["attempts"]),
            console.duration(facts["seconds"]),
            output.percent(facts["goodput"]),
            output.ago(facts["updated"]),
            *(console.number(values.get(name)) for name in names),
        ]
        for facts, values in listed
    ]
    return output.grid(rows, range(2, len(_HEADER) + len(names)), [*_HEADER, *names])
