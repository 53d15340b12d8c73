"""`pillion show`."""

from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich import filesize
from rich.text import Text

from pillion import console
from pillion.cli import curves, output
from pillion.cli.output import cell
from pillion.console import number
from pillion.history import table
from pillion.history.details import details
from pillion.history.outline import Outline
from pillion.store.folder import RunFolder

_MOST = 16


def command(
    run: Annotated[str, typer.Argument(help="The run's folder.")],
    everything: Annotated[bool, typer.Option("--all", help="Cut no list short.")] = False,
    as_json: output.AsJson = False,
) -> None:
    """Show one run: its metrics, attempts, audits, checkpoints and config."""
    outline = Outline(RunFolder(run))
    found = details(outline)
    if as_json:
        output.show_json(found)
        return
    most = None if everything else _MOST
    config = table.flattened(found["config"])
    lines = list(headline(found))
    for title, section, total in (
        ("metrics", _metrics(outline, found["metrics"], most), len(found["metrics"])),
        ("attempts", _attempts(found["history"][-(most or 0) :]), len(found["history"])),
        ("events", (events := _events(found))[-(most or 0) :], len(events)),
        ("checkpoints", _checkpoints(found["checkpoints"][-(most or 0) :]), len(found["checkpoints"])),
        ("config", output.grid([[key, output.setting(config[key])] for key in list(config)[:most]]), len(config)),
        ("changes", _changes(found["changes"][-(most or 0) :]), len(found["changes"])),
    ):
        if total:
            more = f" ({most} of {total}; --all shows the rest)" if most and total > most else ""
            lines += [Text(), Text.assemble((title, "bold"), (more, "dim")), *(Text("  ") + each for each in section)]
    output.show(lines)


def headline(found: dict[str, Any]) -> Iterator[Text]:
    position = found["position"] or {}
    where = f" at step {found['step']:,}" + (f" of {position['steps']:,}" if position.get("steps") else "")
    if position.get("epochs") and found["status"] != "finished":
        where += f", in epoch {min(position['epoch'] + 1, position['epochs'])} of {position['epochs']}"
    reason = cell(f" ({found['reason']})", most=300) if found["reason"] else ""
    yield Text.assemble(cell(found["path"], "bold"), "  ", output.status(found["status"]), where, reason)
    spent = {part: console.duration(seconds) for part, seconds in found["time"].items()}
    yield cell(
        f"id {found['id']}, updated {output.ago(found['updated'])}, {console.duration(found['seconds'])} in "
        f"{console.plural(found['attempts'], 'attempt')}",
        "dim",
    )
    shares = " ({kept} kept, {lost} lost, {saving} saving, {other} outside loops)".format(**spent)
    yield Text.assemble(f"goodput {output.percent(found['goodput'])}", (shares, "dim"))


def _metrics(outline: Outline, metrics: list[dict[str, Any]], most: int | None) -> list[Text]:
    rows: list[list[Text | str]] = []
    counts = outline.counts()
    for each in metrics[:most]:
        best, note = each["best"], ""
        if best and best["step"] is not None:
            note = f"{best['mode']} {number(best['value'])} at step {best['step']:,}"
        stretches = (values for _, values in outline.stretches(each["name"]))
        trend = cell(curves.sparkline(stretches, counts[each["name"]]), "cyan")
        rows.append([cell(each["name"], most=60), number(each["value"]), f"{each['step']:,}", trend, note])
    return output.grid(rows, (1, 2), ("name", "last", "step", "trend", "best"))


def _attempts(attempts: list[dict[str, Any]]) -> list[Text]:
    rows: list[list[Text | str]] = [
        [
            str(each["number"]),
            output.status(each["status"]),
            f"{each['first_step']:,} to {each['last_step']:,}",
            console.duration(each["ended"] - each["began"]),
            console.duration(each["lost"]) if each["lost"] else "-",
            cell(each["reason"] or "", most=80),
        ]
        for each in attempts
    ]
    return output.grid(rows, (0, 3, 4), ("#", "status", "steps", "time", "lost", ""))


def _events(found: dict[str, Any]) -> list[Text]:
    events = [
        (each, cell("audit", "green" if each["exact"] else "dim" if each["only_rounding"] else "red"), each["message"])
        for each in found["audits"]
    ]
    events += [(each, cell("warning", "yellow"), each["message"]) for each in found["notices"]]
    events += [
        (each, cell("rollback", "yellow"), f"to step {each['to_step']:,}: {each['reason']}")
        for each in found["rollbacks"]
    ]
    events += [
        (each, cell("skip", "yellow"), f"{each['reason']} ({found['skips']['count']:,} skipped in all)")
        for each in found["skips"]["last"][-1:]
    ]
    events.sort(key=lambda event: event[0]["time"])
    return output.grid([[f"step {each['step']:,}", kind, text] for each, kind, text in events])


def _changes(changes: list[dict[str, Any]]) -> list[Text]:
    rows: list[list[Text | str]] = [
        [
            f"from step {each['step']:,}",
            cell(each["of"], "dim"),
            cell(each["key"], most=60),
            Text(" -> ").join(map(output.setting, (each["before"], each["after"]))),
        ]
        for each in changes
    ]
    return output.grid(rows)


def _checkpoints(checkpoints: list[dict[str, Any]]) -> list[Text]:
    rows: list[list[Text | str]] = [
        [
            each["name"],
            each["kind"] if each["healthy"] else cell(f"{each['kind']}, non-finite", "red"),
            filesize.decimal(each["size"]),
            cell("  ".join(f"{name} {number(value)}" for name, value in each["metrics"].items()), most=80),
        ]
        for each in checkpoints
    ]
    return output.grid(rows, (2,))
