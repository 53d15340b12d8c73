"""What the commands print. A user's text passes through `cell` or `csv_text`, and never as markup."""

import csv
import io
import json
import os
import signal
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from pillion import console

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
FAILED = 1

_STATUS_STYLES = {"running": "cyan", "finished": "green", "paused": "yellow"}
_GAP = "  "


def terminal() -> Console:
    # Rich alone would still send bold and dim under NO_COLOR.
    return Console(color_system=None if os.environ.get("NO_COLOR") else "auto", highlight=False)


def write(text: str) -> None:
    try:
        sys.stdout.write(text)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain
        raise typer.Exit(128 + signal.SIGPIPE) from None


def show(lines: Iterable[Text]) -> None:
    screen = terminal()
    with screen.capture() as captured:
        screen.print(Text("\n").join(lines), soft_wrap=True)
    write(captured.get())


def show_json(value: Any) -> None:
    """NaN and the infinities become strings, as in the journal."""
    write(json.dumps(json.loads(json.dumps(value), parse_constant=str), indent=2) + "\n")


def show_csv(rows: Sequence[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([map(csv_text, rows[0]), *(map(csv_text, row.values()) for row in rows)] if rows else [])
    write(text.getvalue())


def csv_text(value: Any) -> str:
    """A spreadsheet would run text that begins like a formula, unless a quote comes first."""
    if value is None or isinstance(value, int | float):
        return "" if value is None else str(value)
    text = console.printable(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def cell(value: object, style: str = "", most: int | None = None) -> Text:
    text = Text(console.printable(value), style)
    if most:
        text.truncate(most, overflow="ellipsis")
    return text


def grid(rows: Sequence[Sequence[Text | str]], right: Iterable[int] = (), header: Sequence[str] = ()) -> list[Text]:
    """Aligned columns, one line a row however narrow the terminal is, so that `grep` and `awk` work on them."""
    cells = [[each if isinstance(each, Text) else cell(each) for each in row] for row in rows]
    cells[:0] = [[cell(name, "dim", 60) for name in header]] if header else []
    widths, right = [max(each.cell_len for each in column) for column in zip(*cells, strict=True)], set(right)
    lines = []
    for row in cells:
        line = Text()
        for number, (each, width) in enumerate(zip(row, widths, strict=True)):
            padding = " " * (width - each.cell_len)
            line.append(Text.assemble(padding, each, _GAP) if number in right else Text.assemble(each, padding, _GAP))
        line.rstrip()
        lines.append(line)
    return lines


def status(name: str) -> Text:
    return cell(name, _STATUS_STYLES.get(name, "red"))


def setting(value: Any) -> Text:
    return cell(value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False), most=60)


def percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def ago(moment: float | None) -> str:
    if moment is None:
        return "-"
    seconds = max(time.time() - moment, 0)
    return f"{seconds / 86400:.0f} days ago" if seconds > 2 * 86400 else f"{console.duration(seconds)} ago"
