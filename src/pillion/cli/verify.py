"""`pillion verify`."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from pillion.cli import output
from pillion.console import plural
from pillion.history import find
from pillion.history.verify import Verdict, verify, verify_checkpoint
from pillion.store import manifest


def command(
    paths: Annotated[list[str], typer.Argument(help="Runs, folders of runs, globs or single checkpoints.")],
    as_json: output.AsJson = False,
) -> None:
    """Check the checksums of checkpoints and journals. Changes nothing; exits with 1 if something is damaged."""
    single = [path for path in paths if os.path.isfile(os.path.join(path, manifest.NAME))]
    verdicts = [verify(folder) for folder in find.runs(path for path in paths if path not in single)]
    for path in single:
        verdicts.append(Verdict(path))
        verify_checkpoint(Path(path), verdicts[-1], in_run=False)
    if as_json:
        output.show_json([{"ok": not each.problems, **dataclasses.asdict(each)} for each in verdicts])
    else:
        output.show(line for each in verdicts for line in _lines(each))
    if any(each.problems for each in verdicts):
        raise typer.Exit(output.FAILED)


def _lines(verdict: Verdict) -> Iterator[Text]:
    result = output.cell(plural(len(verdict.problems), "problem"), "red") if verdict.problems else Text("ok", "green")
    checked = f"{plural(verdict.checkpoints, 'checkpoint')}, {plural(verdict.journals, 'journal')}"
    rest = f"; {plural(verdict.unchecked, 'byte')} of journal without a checksum" if verdict.unchecked else ""
    yield Text.assemble(output.cell(verdict.path, "bold"), "  ", result, (f"  ({checked}{rest})", "dim"))
    yield from (output.cell(f"  {problem}") for problem in verdict.problems)
