"""Checks every byte of a run that has a checksum, and that its parts fit together. Moves and writes nothing."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pillion.errors import CorruptCheckpoint, StorageError
from pillion.events import Media, Saved
from pillion.history import columns, media
from pillion.history.outline import Outline
from pillion.store import files, index, lineage
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_paths
from pillion.store.folder import RunFolder

_MOST_LINES = 10


@dataclass
class Verdict:
    path: str
    checkpoints: int = 0
    journals: int = 0
    unchecked: int = 0
    """Bytes of journal that parse, but have no checksum: the last moments of a live or a killed attempt."""
    problems: list[str] = field(default_factory=list)


def verify(folder: RunFolder) -> Verdict:
    verdict = Verdict(folder.shown)
    try:
        outline = Outline(folder)
        verdict.problems += outline.gaps()
        for journal in map(folder.journal, folder.attempts()):
            if journal.exists():
                verdict.journals += 1
                verdict.problems += _journal(journal, verdict)
            elif index.path_of(journal).exists():
                verdict.problems.append(f"{journal} is missing.")
        # The rest reads the journals, and would only say again what is wrong with them.
        verdict.problems += () if verdict.problems else _named_files(outline)
    except StorageError as error:
        verdict.problems.append(str(error))
    for path in checkpoint_paths(folder.checkpoints):
        verify_checkpoint(path, verdict, in_run=True)
    return verdict


def verify_checkpoint(path: Path, verdict: Verdict, *, in_run: bool) -> None:
    try:
        checkpoint = SavedCheckpoint(path)
        checkpoint.verify()
    except (CorruptCheckpoint, StorageError) as error:
        if not path.exists():  # the live run has just pruned it
            return
        verdict.problems.append(str(error))
    else:
        needs = checkpoint.manifest["needs"] if in_run and checkpoint.kind == "resume" else []
        there = {each.name for each in checkpoint_paths(path.parent)} if needs else set()
        verdict.problems += (
            f"{path.parent}/{name} is missing. It ended an earlier phase, and {path.name} needs it."
            for name in needs
            if name not in there
        )
    verdict.checkpoints += 1


def _journal(path: Path, verdict: Verdict) -> Iterator[str]:
    covered = 0
    if (indexed := index.path_of(path)).exists():
        with files.explained("read", indexed), indexed.open("rb") as file:
            blocks, sound = [], True
            try:
                for block in index.blocks(file):
                    blocks.append(block)
                    sound = sound and block.is_sound(file)
            except index.Damaged:
                sound = False
        if not sound:
            yield f"{indexed} is damaged. No event is lost, since readers turn to the journal; it can be deleted."
        size = os.path.getsize(path)
        if blocks and blocks[-1].end > size:
            yield f"{path} is cut short: it has {size} bytes, and had {blocks[-1].end}."
        whole = [block for block in blocks if block.end <= size]
        yield from columns.changed(path, whole)
        covered = whole[-1].end if whole else 0
    damaged, offset = 0, covered
    for line in lineage.lines(path, covered):
        if lineage.parse(line) is None and not lineage.is_newer(line) and (damaged := damaged + 1) <= _MOST_LINES:
            yield f"{path} has a damaged line at byte {offset}."
        offset += len(line)
    if damaged > _MOST_LINES:
        yield f"{path} has {damaged - _MOST_LINES} more damaged lines."
    verdict.unchecked += offset - covered


def _named_files(outline: Outline) -> Iterator[str]:
    folder = outline.folder
    for event in outline.events(Media):
        if "path" in event.data and not media.file_of(folder.path, event):
            yield (
                f"{folder.path} lacks {event.data['path']!r} under media/, which was logged as {event.name!r} at "
                f"step {event.step}."
            )
    saves = [event for event in outline.events(Saved) if event.kind == "resume"]
    if saves and not checkpoint_paths(folder.checkpoints):
        yield f"{folder.checkpoints} is empty, though {saves[-1].checkpoint} was saved."
