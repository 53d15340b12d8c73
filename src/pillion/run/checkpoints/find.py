"""Decides where an attempt starts from: the newest resume point that verifies, and its place in the journal."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pillion.errors import CorruptCheckpoint, listing
from pillion.events import End
from pillion.group import Group, on_main, together
from pillion.run.checkpoints import stages
from pillion.run.checkpoints.run_state import ResumePoint
from pillion.store import commit, lineage
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_paths
from pillion.store.folder import RunFolder


@dataclass
class ResumeSource:
    """Where an attempt starts from. All is empty for a new run."""

    latest: ResumePoint | None = None
    earlier: dict[int, ResumePoint] = field(default_factory=dict)
    """The last checkpoint of each earlier phase."""
    parent: dict[str, Any] | None = None
    """The place in an earlier journal at which this attempt's history branches off."""
    epilogue: dict[str, Any] = field(default_factory=dict)
    """What the code after the last loop did, if the script has run to its end before."""
    warnings: list[str] = field(default_factory=list)

    @property
    def step(self) -> int:
        return self.latest.checkpoint.step if self.latest else 0

    @property
    def has_finished(self) -> bool:
        """Whether the script has run to its end from `latest`."""
        return self.latest is not None and "offset" in self.epilogue

    def has_ranks(self, count: int) -> bool:
        """Whether the run was saved on this many ranks, or is new."""
        return self.latest is None or self.latest.checkpoint.manifest["world_size"] == count

    def once(self) -> set[str]:
        return {*(self.latest.own["once"] if self.latest else ()), *self.epilogue.get("once", ())}


def find(folder: RunFolder, group: Group) -> ResumeSource:
    source = ResumeSource()
    damaged, ruined = {}, []
    names = on_main(group, "list", lambda: [path.name for path in checkpoint_paths(folder.checkpoints)])
    for path in [folder.checkpoints / name for name in reversed(names)]:
        try:
            checkpoint = _read(path, group)
            if checkpoint.kind == "resume" and checkpoint.healthy:
                source.latest = ResumePoint(checkpoint, group)
                break
            ruined += [checkpoint] if checkpoint.kind == "resume" else []
        except CorruptCheckpoint as error:
            damaged[path] = error
    if damaged and source.latest is None:
        raise CorruptCheckpoint(
            f"No resume point of {folder.path} verifies. {' '.join(map(str, list(damaged.values())[:3]))} "
            'Restore the files from a copy, or start afresh with resume="fresh", which moves this run aside.'
        )
    if source.latest:
        stages.require_all_listed(source.latest, group)
    start = f"resumes from step {source.step}" if source.latest else "starts from its beginning"
    for path, damage in damaged.items():
        moved = commit.set_aside(path) if group.rank == 0 else path
        source.warnings.append(f"{damage} The checkpoint was set aside as {moved.name}, and the run {start}.")
    if ruined:
        arrays = listing(ruined[0].manifest["nonfinite"], 4)
        source.warnings.append(f"By step {ruined[0].step}, {arrays} had turned non-finite, so the run {start}.")
    elif source.latest is None and (lost := lineage.last_saved(folder)):
        source.warnings.append(f"{folder.checkpoints / lost} was saved and is gone, so the run {start}.")
    _find_earlier_phases(folder, source, names, group)
    source.parent, source.epilogue = on_main(group, "parent", lambda: _find_parent(folder, source.latest))
    return source


def _read(path: Path, group: Group) -> SavedCheckpoint:
    found: list[SavedCheckpoint] = []
    together(group, "manifest", lambda: found.append(SavedCheckpoint(path)), lambda _: None)
    return found[0]


def _find_earlier_phases(folder: RunFolder, source: ResumeSource, known: list[str], group: Group) -> None:
    for index, phase in enumerate(source.latest.cursor().phases[:-1] if source.latest else []):
        try:
            if phase.checkpoint not in known:
                raise CorruptCheckpoint(f"{folder.checkpoints / str(phase.checkpoint)} is missing.")
            source.earlier[index] = ResumePoint(_read(folder.checkpoints / str(phase.checkpoint), group), group)
        except CorruptCheckpoint as error:
            source.warnings.append(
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
