"""`pillion watch`."""

import itertools
import time
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.live import Live
from rich.text import Text

from pillion import console, globs
from pillion.cli import curves, output
from pillion.errors import NotFound, listing
from pillion.events import Position
from pillion.history.interest import Interest, ranked
from pillion.history.outline import Outline
from pillion.store.folder import RunFolder

_CHART_WIDTH, _LOWEST_CHART, _HIGHEST_CHART = 50, 7, 16
_RATE_OVER = 10
_MOST_IN_A_LINE = 8


def command(
    run: Annotated[str, typer.Argument(help="The run's folder.")],
    metric: Annotated[list[str] | None, typer.Option("--metric", "-m", help="A name or a glob. Repeatable.")] = None,
    every: Annotated[float, typer.Option(min=0.05, max=3600, help="Seconds between two looks.")] = 1.0,
) -> None:
    """Follow a run until it ends: curves on a terminal, a line for each change in a pipe."""
    folder, patterns, screen = RunFolder(run), metric or [], output.terminal()
    folder.record()
    if screen.is_terminal and not screen.is_dumb_terminal:
        with Live(console=screen, auto_refresh=False) as live:
            for outline in _looks(folder, every):
                live.update(_frame(outline, patterns, *screen.size), refresh=True)
    else:
        shown = None
        for outline in _looks(folder, every):
            if (outline.status, outline.step) != shown:
                shown = outline.status, outline.step
                output.show([_line(outline, patterns)])
    if patterns and not _chosen(outline, patterns):
        raise NotFound(f"{folder.path} has no metric like {listing(patterns)}. It has: {listing(outline.names(), 20)}.")
    if outline.status not in ("finished", "paused"):
        raise typer.Exit(output.FAILED)


def _looks(folder: RunFolder, every: float) -> Iterator[Outline]:
    while True:
        began = time.monotonic()
        yield (outline := Outline(folder))
        if outline.status != "running":
            return
        time.sleep(max(every, 4 * (time.monotonic() - began)))  # watching takes at most a fifth of a core


def _chosen(outline: Outline, patterns: list[str]) -> list[str]:
    names = ranked(outline)
    if patterns:
        matches = (name for each in patterns for name in names if globs.matches(name, each))
        return list(dict.fromkeys(matches))
    return [name for name, interest in names.items() if interest < Interest.MEASURED]


def _state(outline: Outline) -> Text:
    state = Text.assemble(output.status(outline.status), f"  step {outline.step:,}")
    positions = outline.events(Position, last=_RATE_OVER)
    positions = [each for each in positions if each.time >= outline.segments[-1].start.time]
    if positions and outline.status == "running":
        first, now = positions[0], positions[-1]
        left = now.steps - now.step if now.steps else None
        state.append(f" of {now.steps:,}" if now.steps else "")
        if now.epochs:
            state.append(f"  epoch {min(now.epoch + 1, now.epochs)} of {now.epochs}")
            left = left or (now.batches and (now.epochs - now.epoch) * now.batches - now.batch)
        if now.step > first.step and now.time > first.time:
            rate = (now.step - first.step) / (now.time - first.time)
            state.append(f"  {console.number(rate)} steps/s", "dim")
            state.append(f"  {console.duration(left / rate)} left" if left and left > 0 else "", "dim")
    return state


def _line(outline: Outline, patterns: list[str]) -> Text:
    last = outline.last_values()
    names = [name for name in _chosen(outline, patterns) if name in last][: None if patterns else _MOST_IN_A_LINE]
    return _state(outline) + output.cell("".join(f"  {name} {console.number(last[name][1])}" for name in names))


def _frame(outline: Outline, patterns: list[str], width: int, height: int) -> Text:
    names, room = _chosen(outline, patterns), height - 3
    across = max(min(width // _CHART_WIDTH, len(names)), 1)
    down = max(min(room // (_LOWEST_CHART + 1), -(-len(names) // across)), 1)
    size = width // across - 2, min(room // down - 1, _HIGHEST_CHART)
    series = {name: outline.series(name) for name in names[: across * down]}
    charts = [curves.chart(name, steps, values, *size) for name, (steps, values) in series.items() if steps]
    lines = [Text.assemble(output.cell(outline.folder.shown, "bold"), "  ", _state(outline))]
    for start in range(0, len(charts), across):
        beside = itertools.zip_longest(*charts[start : start + across], fillvalue=Text())
        lines += [Text(), *output.grid(list(beside))]
    if len(names) > len(series):
        lines.append(output.cell(f"not shown (choose with --metric): {listing(names[len(series) :])}", "dim"))
    elif not charts:
        lines.append(output.cell("no metric to draw yet", "dim"))
    frame = Text("\n").join(lines)
    frame.no_wrap, frame.overflow = True, "crop"
    return frame
