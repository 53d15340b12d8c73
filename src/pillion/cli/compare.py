"""`pillion compare`."""

import math
from typing import Annotated, Any

import typer
from rich.text import Text

from pillion import console
from pillion.cli import output
from pillion.errors import NotFound, UsageError, did_you_mean, listing, warn
from pillion.history import find, table
from pillion.history.changes import timelines
from pillion.history.details import score_modes
from pillion.history.interest import Interest, ranked
from pillion.history.outline import Outline
from pillion.history.table import Mode
from pillion.store.checkpoint import readable

Column = tuple[str, Mode | None]
"""A metric, and which of its values to show. None is the last."""

_MOST_LOGGED, _MOST_VALUES = 4, 3


def command(
    runs: Annotated[list[str], typer.Argument(help="Runs, folders of runs or globs.")],
    lowest: Annotated[list[str] | None, typer.Option("--min", help="Show this metric's lowest value.")] = None,
    highest: Annotated[list[str] | None, typer.Option("--max", help="Show this metric's highest value.")] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: output.AsJson = False,
) -> None:
    """Put the config keys that differ beside each run's best scores."""
    if as_csv and as_json:
        raise UsageError("--csv and --json exclude each other. Give one of them.")
    folders = find.runs(runs)
    outlines = table.each_readable(folders, lambda outline: outline)
    asked: list[Column] = [*((name, "min") for name in lowest or ()), *((name, "max") for name in highest or ())]
    columns = _known(asked, outlines) or _scores(outlines)
    configs = [table.flattened(each.config) for each in outlines]
    keys, values = table.differing(configs), [_values(each, columns) for each in outlines]
    held = [timelines(each) for each in outlines]
    if as_csv or as_json:
        rows: list[dict[str, Any]] = [
            {"path": outline.folder.shown, "status": outline.status, "step": outline.step}
            | {f"config.{key}": config.get(key) for key in keys}
            | {f"{mode or 'last'}.{name}": value for (name, mode), value in zip(columns, own, strict=True)}
            | {f"changes.{of}.{key}": lines.get((of, key)) for each in held for of, key in each}
            for outline, config, own, lines in zip(outlines, configs, values, held, strict=True)
        ]
        (output.show_csv if as_csv else output.show_json)(rows)
    else:
        shown = list(dict.fromkeys([*(("config", key) for key in keys), *(key for each in held for key in each)]))
        winners = [_winner([own[at] for own in values], mode) for at, (_, mode) in enumerate(columns)]
        cells = [
            [output.cell(outline.folder.shown, "bold"), output.status(outline.status), Text(f"{outline.step:,}")]
            + [_setting(lines.get((of, key)), config if of == "config" else {}, key) for of, key in shown]
            + [
                output.cell(console.number(value), "bold green" if value is not None and value == winner else "")
                for value, winner in zip(own, winners, strict=True)
            ]
            for outline, config, own, lines in zip(outlines, configs, values, held, strict=True)
        ]
        header = ["run", "status", "step", *(key for _, key in shown)]
        header += [f"{mode or 'last'} {name}" for name, mode in columns]
        output.show(output.grid(cells, [2, *range(3 + len(shown), len(header))], header))
    if len(outlines) < len(folders):
        raise typer.Exit(output.FAILED)


def _setting(timeline: list[tuple[int, Any]] | None, config: dict[str, Any], key: str) -> Text:
    if timeline is None:
        return output.setting(config[key]) if key in config else Text("-")
    values = [output.setting(value) + (f" from step {step:,}" if step else "") for step, value in timeline]
    return Text(", ").join(values if len(values) <= _MOST_VALUES else [Text("…"), *values[1 - _MOST_VALUES :]])


def _known(asked: list[Column], outlines: list[Outline]) -> list[Column]:
    names = dict.fromkeys(name for each in outlines for name in each.names())
    for name in (name for name, _ in asked if name not in names):
        raise NotFound(f"No run has a metric {name!r}. They have: {listing(names, 20)}." + did_you_mean(name, names))
    return list(dict.fromkeys(asked))


def _scores(outlines: list[Outline]) -> list[Column]:
    """Or, where no run has any, the last of what they logged."""
    modes = (score_modes(each, readable(each.folder.checkpoints, warn)) for each in outlines)
    found: list[Column] = [column for each in modes for column in each.items()]
    directed = {name for name, mode in found if mode}
    logged = dict.fromkeys(
        name for each in outlines for name, interest in ranked(each).items() if interest <= Interest.LOGGED
    )
    scores = [(name, mode) for name, mode in dict.fromkeys(found) if mode or name not in directed]
    return scores or [(name, None) for name in list(logged)[:_MOST_LOGGED]]


def _values(outline: Outline, columns: list[Column]) -> list[float | None]:
    last = outline.last_values()
    return [
        None if name not in last else table.extreme(outline, name, mode)[1] if mode else last[name][1]
        for name, mode in columns
    ]


def _winner(values: list[float | None], mode: Mode | None) -> float | None:
    real = [value for value in values if value is not None and not math.isnan(value)]
    return None if mode is None or len(real) < 2 else min(real) if mode == "min" else max(real)
