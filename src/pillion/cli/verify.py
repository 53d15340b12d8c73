"""`pillion verify`."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

from pillion.activations import reader as captures
from pillion.cli import output
from pillion.console import plural
from pillion.errors import CorruptCheckpoint, StorageError
from pillion.history import find
from pillion.history.verify import Verification, verify, verify_checkpoint
from pillion.models import format
from pillion.store import manifest
from pillion.store.folder import RunFolder


def command(
    paths: Annotated[list[str], typer.Argument(help="Runs, folders of runs, globs, checkpoints or model files.")],
    as_json: output.AsJson = False,
) -> None:
    """Check every checksum. Changes nothing; exits with 1 if something is damaged."""
    checkpoints = [path for path in paths if os.path.isfile(os.path.join(path, manifest.NAME))]
    models = [path for path in paths if path.endswith(".safetensors") and os.path.isfile(path)]
    runs = find.runs(path for path in paths if path not in (*checkpoints, *models))
    verdicts = [*map(_run, runs), *map(_checkpoint, checkpoints), *map(_model, models)]
    if as_json:
        output.show_json([{"ok": not each.problems, **dataclasses.asdict(each)} for each in verdicts])
    else:
        output.show(line for each in verdicts for line in _lines(each))
    if any(each.problems for each in verdicts):
        raise typer.Exit(output.FAILED)


def _run(folder: RunFolder) -> Verification:
    result = verify(folder)
    result.problems += captures.damage(folder.path / "captures")
    return result


def _checkpoint(path: str) -> Verification:
    verify_checkpoint(Path(path), result := Verification(path))
    return result


def _model(path: str) -> Verification:
    try:
        with format.opened(Path(path)) as file:
            file.stored()
    except (CorruptCheckpoint, StorageError) as error:
        return Verification(path, problems=[str(error)])
    unchecked = f"{path} has no checksum of its own. If it is part of a checkpoint, give that folder."
    return Verification(path, problems=[] if file.description else [unchecked])


def _lines(result: Verification) -> Iterator[Text]:
    word = output.cell(plural(len(result.problems), "problem"), "red") if result.problems else Text("ok", "green")
    checked = f"  ({plural(result.checkpoints, 'checkpoint')}, {plural(result.journals, 'journal')})"
    counted = result.checkpoints or result.journals
    yield Text.assemble(output.cell(result.path, "bold"), "  ", word, (checked if counted else "", "dim"))
    yield from (output.cell(f"  {problem}") for problem in result.problems)
