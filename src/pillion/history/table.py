"""`pillion.table`: one flat row for each run."""

import json
import math
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeVar

from pillion.errors import NotFound, StorageError, UsageError, warn
from pillion.events import Scores
from pillion.history import find, goodput
from pillion.history.outline import Outline
from pillion.store.folder import RunFolder

T = TypeVar("T")
Mode = Literal["min", "max"]

_PREFIXES = ("config.", "min.", "max.", "last.")


def table(*runs: find.Pattern | Iterable[find.Pattern]) -> list[dict[str, Any]]:
    """One row for each run, all with the same keys, as `pandas.DataFrame` takes them.

    Give runs, folders with runs below them, or globs. A row has `path`, `id`, `status`, `step`, `attempts`, `started`,
    `updated`, `seconds` and `goodput`; `config.<key>`; each metric's last value under its own name; and `min.<name>`
    and `max.<name>` for each score.

    - `started` and `updated` are the Unix times of the first and the last event, and `seconds` is the wall time of all
      attempts.
    - The config is flattened with dots, and a score's extremes leave out NaN. What a run lacks is `None`.
    - A metric that could be taken for another column, such as `step`, becomes `last.step`.

    It also takes lists, and searches a folder four levels down. A glob that matches nothing gives an empty list, and a
    plain path without a run raises. Among several runs, one that cannot be read is left out with a warning.
    """
    patterns = [each for given in runs for each in _patterns(given)]
    # A glob that matches nothing yet is an empty table. A path that was spelled out must be there.
    meant = [each for each in patterns if not find.is_glob(each) or find.matching(each)]
    return aligned(each_readable(find.runs(meant), row))


def _patterns(given: object) -> list[find.Pattern]:
    if isinstance(given, str | os.PathLike):
        return [given]
    if not isinstance(given, Iterable):
        raise UsageError(f'pillion.table takes paths or globs, such as "runs/*", not {given!r}.')
    return [each for item in given for each in _patterns(item)]


def each_readable(folders: list[RunFolder], read: Callable[[Outline], T]) -> list[T]:
    """One damaged run does not hide the others."""
    found = []
    for folder in folders:
        try:
            found.append(read(Outline(folder)))
        except (NotFound, StorageError) as error:
            if len(folders) == 1:
                raise
            warn(f"{error} That run is left out.")
    return found


def facts(outline: Outline, attempts: list[goodput.Attempt]) -> dict[str, Any]:
    return {
        "path": outline.folder.shown,
        "id": outline.record["id"],
        "status": outline.status,
        "step": outline.step,
        "attempts": len(attempts),
        "started": attempts[0].began if attempts else None,
        "updated": outline.last_event.time if outline.last_event else None,
        "seconds": round(goodput.seconds(attempts), 4),
        "goodput": goodput.goodput(attempts),
    }


def row(outline: Outline) -> dict[str, Any]:
    cells = facts(outline, goodput.attempts(outline))
    taken = set(cells)
    cells.update((f"config.{key}", value) for key, value in flattened(outline.config).items())
    last = outline.last_values()
    for name, kind in outline.names().items():
        if name in last:
            cells[f"last.{name}" if name in taken or name.startswith(_PREFIXES) else name] = last[name][1]
        if kind == Scores.type:
            cells[f"min.{name}"] = extreme(outline, name, "min")[1]
            cells[f"max.{name}"] = extreme(outline, name, "max")[1]
    return cells


def extreme(outline: Outline, name: str, mode: Mode) -> tuple[int | None, float]:
    """The step and the value. NaN never ranks, and of equals the earliest wins."""
    steps, values = outline.series(name)
    ranked = [value for value in values if value == value]
    if not ranked:
        return None, math.nan
    best = min(ranked) if mode == "min" else max(ranked)
    return int(steps[values.index(best)]), best


def aligned(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    keys = dict.fromkeys(key for each in rows for key in each)
    return [keys | each for each in rows]


def flattened(config: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Under the dotted keys that `allow_change` takes. A key that has a dot of its own is quoted where it collides."""
    flat: dict[str, Any] = {}
    branches = tuple(f"{key}." for key, value in config.items() if isinstance(value, dict))
    for key, value in config.items():
        name = prefix + (json.dumps(key) if key.startswith(branches) else key)
        flat.update(flattened(value, f"{name}.") if isinstance(value, dict) and value else {name: value})
    return flat


def differing(configs: list[dict[str, Any]]) -> list[str]:
    """The keys of flat configs that do not have one value in all of them."""

    def same(key: str, one: dict[str, Any], other: dict[str, Any]) -> bool:
        first, second = one.get(key, ...), other.get(key, ...)
        return first == second and isinstance(first, bool) == isinstance(second, bool)

    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if not all(same(key, configs[0], other) for other in configs[1:])]
