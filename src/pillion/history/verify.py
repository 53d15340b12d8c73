"""Checks every byte of a run that has a checksum, and that its parts fit together. Moves and writes nothing."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from pillion.errors import CorruptCheckpoint, StorageError
from pillion.events import Media, Saved
from pillion.history import columns, media
from pillion.history.outline import Outline
from pillion.store import files, index, lineage, streams
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_paths
from pillion.store.folder import RunFolder

_MOST_LINES = 10


@dataclass
class Verification:
    path: str
    checkpoints: int = 0
    journals: int = 0
    problems: list[str] = field(default_factory=list)


def verify(folder: RunFolder) -> Verification:
    result, is_readable = Verification(folder.shown), True
    try:
        outline = Outline(folder)
        result.problems += outline.gaps()
        for journal in map(folder.journal, folder.attempts()):
            result.journals += journal.exists()
            result.problems += _journal(journal)
        # This reads the journals, and would only say again what is wrong with them.
        result.problems += () if result.problems else _named_files(outline)
        for attempt in map(folder.attempt, folder.attempts()):
            result.problems += _environment(attempt)
        result.problems += _named_by_content(folder)
    except StorageError as error:
        result.problems.append(str(error))
        is_readable = False
    for path in checkpoint_paths(folder.checkpoints):
        verify_checkpoint(path, result, folder if is_readable else None)
    return result


def damage_to_history(folder: RunFolder) -> Iterator[str]:
    """Only what the run builds on: not the steps that a resume has abandoned."""
    outline = Outline(folder)
    yield from outline.gaps()
    for segment in outline.segments:
        yield from (f"{each} Restore the file from a copy." for each in columns.damage(segment.path, segment.end))


def verify_checkpoint(path: Path, result: Verification, run: RunFolder | None = None) -> None:
    try:
        checkpoint = SavedCheckpoint(path)
        checkpoint.verify()
        result.problems += _lacking(run, checkpoint) if run else ()
    except (CorruptCheckpoint, StorageError) as error:
        if not path.exists():  # the live run has just pruned it
            return
        result.problems.append(str(error))
    result.checkpoints += 1


def _lacking(run: RunFolder, checkpoint: SavedCheckpoint) -> Iterator[str]:
    """What a resume from this checkpoint needs of the run around it."""
    if checkpoint.kind != "resume":
        return
    there = {each.name for each in checkpoint_paths(run.checkpoints)}
    for name in (name for name in checkpoint.manifest["needs"] if name not in there):
        yield f"{run.checkpoints}/{name} is missing. It ended an earlier phase, and {checkpoint.name} needs it."
    journal, end = run.journal(checkpoint.attempt), checkpoint.manifest["journal"]["offset"]
    if journal.exists() and not lineage.reaches(journal, end):
        yield f"{journal} is cut short: the history of {checkpoint.name} goes up to byte {end}."


def _journal(path: Path) -> Iterator[str]:
    indexed = index.path_of(path)
    if not path.exists():
        yield from [f"{path} is missing."] if indexed.exists() else ()
        return
    if indexed.exists() and not _is_sound(indexed):
        yield f"{indexed} is damaged. No event is lost, since readers turn to the journal; it can be deleted."
    damage = columns.damage(path)
    yield from itertools.islice(damage, _MOST_LINES)
    if more := sum(1 for _ in damage):
        yield f"{path} is damaged in {more} more places."


def _is_sound(indexed: Path) -> bool:
    with files.explained("read", indexed), indexed.open("rb") as file:
        try:
            return all(block.is_sound(file) for block in index.blocks(file))
        except index.Damaged:
            return False


def _environment(attempt: Path) -> Iterator[str]:
    """The record, and the copies whose checksums it has."""
    if not (path := files.inside(attempt, "environment.json")):
        return
    record = files.read_json(path) or {}
    try:
        expected = {f"code/{name}": checksum for name, checksum in record["code"]["files"].items()}
        expected["git.diff"] = (record["git"] or {}).get("diff_checksum")
    except (KeyError, TypeError, AttributeError):
        yield f"{path} is damaged. No resume needs it."
        return
    for name, checksum in expected.items():
        if checksum and not ((copy := files.inside(attempt, name)) and streams.checksum(copy) == checksum):
            yield f"{attempt}/{name} is missing or damaged. No resume needs it."


def _named_by_content(folder: RunFolder) -> Iterator[str]:
    """Media, and the pieces of journal in a mirror."""
    for path in sorted([*folder.path.glob("media/[!.]*"), *folder.path.glob("attempts/*/events/[!.]*")]):
        if files.inside(folder.path, str(path)) and not streams.matches_its_name(path):
            yield f"{path} is damaged: its checksum is wrong."


def _named_files(outline: Outline) -> Iterator[str]:
    folder = outline.folder
    for event in outline.events(Media):
        if "path" in event.data and not media.place_of(folder.path, event):
            yield (
                f"{folder.path} lacks {event.data['path']!r} under media/, which was logged as {event.name!r} at "
                f"step {event.step}."
            )
    saves = [event for event in outline.events(Saved) if event.kind == "resume"]
    if saves and not checkpoint_paths(folder.checkpoints):
        yield f"{folder.checkpoints} is empty, though {saves[-1].checkpoint} was saved."
