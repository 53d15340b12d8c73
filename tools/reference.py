"""Rewrites `docs/api.md` and the synopsis in `docs/cli.md` from the code."""

import re
from pathlib import Path

from tools import surface
from tools.surface import Entry

DOCS = Path(__file__).parents[1] / "docs"
BEGIN, END = "<!-- make docs writes from here -->", "<!-- to here -->"
WIDTH = 80

SECTIONS = {
    "The run": "Run attrs trainable resumable deterministic",
    "Logged values": "Sum Mean Text Histogram Image Video File",
    "Plugins": """Checkpoint KeepBest Mirror FiniteCheck ForgottenState SkipSpikes jax.guard Rollback EarlyStopping
        StopIf TimeLimit Evaluate Average EMA Progress Throughput SystemStats Norms Histograms MetricsTable Watchdog
        Capture TensorBoard Wandb MLflow Notify load_plugins""",
    "Writing a plugin": "plugin Plugin Sink RunView Check Numbers SaveClock Schedule Retention",
    "Reading runs": "open History Series CheckpointInfo table",
    "Capturing": "capture scope capturing open_captures Captures Values",
    "Models": """save_model load_model register model_info load_weights Loaded diff Diff Difference summary Summary
        split export""",
}


def api() -> str:
    entries = surface.entries()
    del entries["Every"]  # an annotation, which has no docstring: the manual shows it with `Schedule`
    blocks = ["# API reference", "These are the [public](compatibility.md) names. `make docs` writes this page."]
    for title, names in SECTIONS.items():
        blocks += [f"## {title}", *(_described(entries.pop(name)) for name in names.split())]

    events = [entries.pop(name) for name in list(entries) if name.startswith("events.")]
    rows = [(f"`{each.name}`", _value_of(each, "type"), each.doc) for each in events]
    blocks += ["## Events", "Their fields are those of the [journal's lines](format.md#the-journal)."]
    blocks.append(_table(("Class", "`type`", ""), rows))

    if unplaced := [name for name, each in entries.items() if not _is_error(each.thing)]:
        raise SystemExit(f"Give these a place in SECTIONS of {__file__}: {', '.join(unplaced)}")
    rows = [(f"`{each.name}`", ", ".join(f"`{base}`" for base in each.bases), each.doc) for each in entries.values()]
    return "\n\n".join([*blocks, "## Errors", _table(("Class", "Bases", ""), rows)]) + "\n"


def synopsis() -> str:
    rows = []
    for name, command in surface.commands().items():
        if name:
            rows.append((f"**`{surface.usage(name, command)}`**", command.help))
            for option in surface.options(command):
                remark = surface.remark(option)
                remark = "" if remark in option.help.lower() else f" {remark[0].upper()}{remark[1:]}."
                rows.append((f"&emsp;`{surface.spelling(option)}`", option.help + remark))
    return _table(("Command and options", ""), rows)


def _described(entry: Entry) -> str:
    blocks = [f"### {entry.name}"]
    if entry.form:
        blocks.append(f"```py\n{_folded(f'pillion.{entry.name}', entry.form)}\n```")
    blocks.append(re.sub(r"\n\n>>> .*", "", entry.doc, flags=re.DOTALL))
    members = [each for each in entry.members if not each.form.startswith(" = ")]
    if rows := [(f"`{each.name}{each.form}`", each.doc) for each in members if each.doc or not entry.takes(each)]:
        blocks.append(_table(("Option" if entry.takes(members[0]) else "Member", ""), rows))
    return "\n\n".join(blocks)


def _is_error(thing: object) -> bool:
    return isinstance(thing, type) and issubclass(thing, BaseException)


def _value_of(entry: Entry, member: str) -> str:
    (form,) = (each.form for each in entry.members if each.name == member)
    return f"`{form.removeprefix(' = ')}`" if form else ""


def _folded(name: str, signature: str) -> str:
    if len(name + signature) <= WIDTH:
        return name + signature
    lines = [""]
    for parameter in re.split(r"(?<=,) (?![^(]*\))", signature[1:-1]):
        if len(lines[-1]) + len(parameter) > WIDTH - 4:
            lines.append("")
        lines[-1] += f" {parameter}"
    return "\n".join([f"{name}(", *(f"   {line}" for line in lines), ")"])


def _table(head: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(" ".join(cell.split()) for cell in row) + " |" for row in [head, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


def _update(page: Path, text: str) -> None:
    if not page.exists() or page.read_text() != text:
        page.write_text(text)
        print(f"Rewrote {page}.")


if __name__ == "__main__":
    _update(DOCS / "api.md", api())
    before, _, after = re.split(f"{BEGIN}(.*){END}", (DOCS / "cli.md").read_text(), flags=re.DOTALL)
    _update(DOCS / "cli.md", f"{before}{BEGIN}\n\n{synopsis()}\n\n{END}{after}")
