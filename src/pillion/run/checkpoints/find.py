"""Decides where an attempt starts from: the newest resume point that verifies, and its place in the journal."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pillion.errors import CorruptCheckpoint, listing
from pillion.events import End
from pillion.group import Group, on_main, together
from pillion.run.checkpoints import run_state
from pillion.run.cursor import Cursor
from pillion.state import restore
from pillion.state.decode import decode_part
from pillion.state.snapshot import OWN_PART
from pillion.store import commit, lineage
from pillion.store.checkpoint import ArrayReader, SavedCheckpoint, checkpoint_paths
from pillion.store.folder import RunFolder
from pillion.store.forms import Malformed


class ResumePoint:
    """A verified checkpoint, with pillion's own state read from it."""

    def __init__(self, checkpoint: SavedCheckpoint, group: Group) -> None:
        checkpoint.verify_together(group)
        self.checkpoint, rank = checkpoint, group.rank
        with ArrayReader(checkpoint, rank) as reader:
            try:
                saved = decode_part(checkpoint.part(OWN_PART, rank), reader)
                run_state.check(saved, OWN_PART)
            except Malformed as error:
                raise CorruptCheckpoint(f"{checkpoint.path} is malformed: {error}.") from None
            self.own: dict[str, Any] = restore.build({key: each for key, each in saved.items() if key not in _LIVE})
        if rank >= checkpoint.manifest["world_size"]:  # a new rank would otherwise draw the same numbers as rank 0
            self.own["generators"] = {}

    def cursor(self) -> Cursor:
        return Cursor.from_dict(self.own["cursor"])


_LIVE = ("plugins", "pass")
"""These can hold the user's own types, so they are read only when their live counterparts exist."""


@dataclass
class ResumeSource:
    latest: ResumePoint | None = None
    earlier: dict[int, ResumePoint] = field(default_factory=dict)
    """The last checkpoint of each earlier phase."""
    epilogue: dict[str, Any] = field(default_factory=dict)
    parent: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)


def find(folder: RunFolder, group: Group) -> ResumeSource:
    origin = ResumeSource()
    damaged, ruined = {}, []
    names = on_main(group, "list", lambda: [path.name for path in checkpoint_paths(folder.checkpoints)])
    for path in [folder.checkpoints / name for name in reversed(names)]:
        try:
            checkpoint = _read(path, group)
            if checkpoint.kind == "resume" and checkpoint.healthy:
                origin.latest = ResumePoint(checkpoint, group)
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
        moved = commit.set_aside(path) if group.rank == 0 else path
        origin.warnings.append(f"{damage} The checkpoint was set aside as {moved.name}, and the run {start}.")
    if ruined:
        arrays = listing(ruined[0].manifest["nonfinite"], 4)
        origin.warnings.append(f"By step {ruined[0].step}, {arrays} had turned non-finite, so the run {start}.")
    elif origin.latest is None and (lost := lineage.last_saved(folder)):
        origin.warnings.append(f"{folder.checkpoints / lost} was saved and is gone, so the run {start}.")
    if origin.latest and (before := origin.latest.checkpoint.manifest["world_size"]) != group.size:
        origin.warnings.append(
            f"The run was saved on {before} ranks and resumes on {group.size}. The weights and moments are the same, "
            "but the data order and the random numbers are not exact from here on."
        )
    _find_earlier_phases(folder, origin, names, group)
    origin.parent, origin.epilogue = on_main(group, "parent", lambda: _find_parent(folder, origin.latest))
    return origin


def _read(path: Path, group: Group) -> SavedCheckpoint:
    found: list[SavedCheckpoint] = []
    together(group, "manifest", lambda: found.append(SavedCheckpoint(path)), lambda _: None)
    return found[0]


def _find_earlier_phases(folder: RunFolder, origin: ResumeSource, known: list[str], group: Group) -> None:
    for index, phase in enumerate(origin.latest.cursor().phases[:-1] if origin.latest else []):
        try:
            if phase.checkpoint not in known:
                raise CorruptCheckpoint(f"{folder.checkpoints / str(phase.checkpoint)} is missing.")
            origin.earlier[index] = ResumePoint(_read(folder.checkpoints / str(phase.checkpoint), group), group)
        except CorruptCheckpoint as error:
            origin.warnings.append(
                f"{error} It ended {phase.budget}, so the code after that loop sees other state than it first did. "
                "The resume is exact unless that code keeps something which is not tracked."
            )


def _find_parent(folder: RunFolder, latest: ResumePoint | None) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """The checkpoint's place in the journal or, if the script ran to its end from there, that end and its epilogue."""
    manifest, name = (latest.checkpoint.manifest, latest.checkpoint.name) if latest else (None, None)
    parent = {"checkpoint": name, "attempt": manifest["attempt"], **manifest["journal"]} if manifest else None
    for attempt in reversed(folder.attempts()):
        if manifest and attempt < manifest["attempt"]:
            break
        last = next(lineage.read_backwards(folder.journal(attempt)), None)
        if isinstance(last, End) and (epilogue := last.epilogue):
            if "offset" not in epilogue or epilogue.get("checkpoint") != name:
                return parent, {"once": epilogue.get("once", [])}
            return {
                "checkpoint": name,
                "attempt": attempt,
                "event": epilogue["event"],
                "offset": epilogue["offset"],
            }, epilogue
    return parent, {}
