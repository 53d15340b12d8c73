"""Decides where an attempt starts from: the newest resume point that verifies, and its place in the journal."""

from dataclasses import dataclass, field
from typing import Any

from pillion.errors import CorruptCheckpoint, listing
from pillion.events import End, Saved
from pillion.run.cursor import Cursor
from pillion.state import restore
from pillion.state.decode import decode_part
from pillion.state.snapshot import OWN_PART
from pillion.store import commit, lineage
from pillion.store.checkpoint import ArrayReader, SavedCheckpoint, checkpoint_paths
from pillion.store.folder import RunFolder


class ResumePoint:
    """A verified checkpoint, with pillion's own state read from it."""

    def __init__(self, checkpoint: SavedCheckpoint, rank: int) -> None:
        checkpoint.verify()
        self.checkpoint = checkpoint
        with ArrayReader(checkpoint, rank) as reader:
            saved = decode_part(checkpoint.part(OWN_PART, rank), reader)
            self.own: dict[str, Any] = restore.build({key: each for key, each in saved.items() if key not in _LIVE})

    def cursor(self) -> Cursor:
        return Cursor.from_dict(self.own["cursor"])


_LIVE = ("plugins", "pass")
"""These can hold the user's own types, so they are read only when their live counterparts exist."""


@dataclass
class Origin:
    latest: ResumePoint | None = None
    earlier: dict[int, ResumePoint] = field(default_factory=dict)
    """The last checkpoint of each earlier phase."""
    epilogue: dict[str, Any] = field(default_factory=dict)
    parent: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)


def find(folder: RunFolder, rank: int = 0) -> Origin:
    origin = Origin()
    damaged, ruined = {}, []
    for path in reversed(checkpoint_paths(folder.checkpoints)):
        try:
            checkpoint = SavedCheckpoint(path)
            if checkpoint.kind == "resume" and checkpoint.healthy:
                origin.latest = ResumePoint(checkpoint, rank)
                break
            ruined += [checkpoint] if checkpoint.kind == "resume" else []
        except CorruptCheckpoint as error:
            damaged[path] = error
    if damaged and origin.latest is None:
        raise CorruptCheckpoint(
            f"No resume point of {folder.path} verifies. {' '.join(map(str, list(damaged.values())[:3]))} "
            'Restore the files from a copy, or start afresh with resume="fresh", which moves this run aside.'
        )
    start = f"resumes from step {origin.latest.checkpoint.step}" if origin.latest else "starts from its beginning"
    for path, damage in damaged.items():
        moved = commit.set_aside(path) if rank == 0 else path
        origin.warnings.append(f"{damage} The checkpoint was set aside as {moved.name}, and the run {start}.")
    if ruined:
        names = listing(ruined[0].manifest["nonfinite"], 4)
        origin.warnings.append(f"By step {ruined[0].step}, {names} had turned non-finite, so the run {start}.")
    elif origin.latest is None and (lost := _last_saved(folder)):
        origin.warnings.append(f"{folder.checkpoints / lost} was saved and is gone, so the run {start}.")
    _find_earlier_phases(folder, origin, rank)
    _find_parent(folder, origin)
    return origin


def _last_saved(folder: RunFolder) -> str | None:
    for segment in lineage.segments(folder)[-1:]:
        saves = (event for event in lineage.read_backwards(segment.path) if isinstance(event, Saved))
        inherited = (segment.start.parent or {}).get("checkpoint")
        return next((event.checkpoint for event in saves if event.kind == "resume"), inherited)
    return None


def _find_earlier_phases(folder: RunFolder, origin: Origin, rank: int) -> None:
    known = {path.name: path for path in checkpoint_paths(folder.checkpoints)}
    for index, phase in enumerate(origin.latest.cursor().phases[:-1] if origin.latest else []):
        try:
            if phase.checkpoint not in known:
                raise CorruptCheckpoint(f"{folder.checkpoints / str(phase.checkpoint)} is missing.")
            origin.earlier[index] = ResumePoint(SavedCheckpoint(known[phase.checkpoint]), rank)
        except CorruptCheckpoint as error:
            origin.warnings.append(
                f"{error} It ended {phase.budget}, so the code after that loop sees other state than it first did. "
                "The resume is exact unless that code keeps something which is not tracked."
            )


def _find_parent(folder: RunFolder, origin: Origin) -> None:
    """The checkpoint's place in the journal or, if the script ran to its end from there, that end."""
    manifest = origin.latest.checkpoint.manifest if origin.latest else None
    name = origin.latest.checkpoint.name if origin.latest else None
    if manifest:
        origin.parent = {"checkpoint": name, "attempt": manifest["attempt"], **manifest["journal"]}
    for attempt in reversed(folder.attempts()):
        if manifest and attempt < manifest["attempt"]:
            break
        last = next(lineage.read_backwards(folder.journal(attempt)), None)
        if isinstance(last, End) and last.epilogue:
            origin.epilogue = {"once": last.epilogue.get("once", [])}
            if "offset" in last.epilogue and last.epilogue.get("checkpoint") == name:
                origin.epilogue = last.epilogue
                place = {key: last.epilogue[key] for key in ("event", "offset")}
                origin.parent = {"checkpoint": name, "attempt": attempt, **place}
            break
