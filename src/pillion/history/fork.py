"""Makes a new run from a checkpoint of another, with the history that led to it."""

import copy
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from pillion.errors import CorruptCheckpoint, NotFound, UsageError, warn
from pillion.events import End, Epoch, Event, Media, Metrics, Saved, Scores, Stats
from pillion.history import media
from pillion.history.outline import Outline
from pillion.history.reader import At, History
from pillion.state.snapshot import OWN_PART
from pillion.store import commit, files, index, journal, lineage, manifest, tables
from pillion.store.checkpoint import Pruned, SavedCheckpoint, checkpoint_name, despite_pruning
from pillion.store.folder import RunFolder
from pillion.store.info import saved_behind
from pillion.store.manifest import JournalRecord

_BESIDE_THE_JOURNAL = ("events.index", "environment.json", "git.diff", "code")
_REASON = "forked from "


def fork(source: str | os.PathLike[str], target: str | os.PathLike[str], at: At = "latest") -> SavedCheckpoint:
    """Returns the new run's resume point. The source is only read, and the new run appears whole or not at all.

    From a resume point, the same script goes on exactly. Any other checkpoint gives way to a resume point of its step.
    Failing that, a `best` or `final` one is made into one, and a `crash` one gives way to the last before it; a
    warning says so.
    """
    return despite_pruning(lambda: _fork(source, target, at))


def is_unstarted(record: dict[str, Any], segments: list[lineage.Segment]) -> bool:
    """Whether a run is a fork whose history still ends as `fork` left it."""
    last = lineage.last_event(segments[-1].path) if segments and "forked_from" in record else None
    return isinstance(last, End) and last.status == "paused" and (last.reason or "").startswith(_REASON)


def _fork(source: str | os.PathLike[str], target: str | os.PathLike[str], at: At) -> SavedCheckpoint:
    run, old, new = History(source), RunFolder(source), RunFolder(target)
    _require_free(new.path, old.path)
    there = [saved_behind(each) for each in run.checkpoints()]
    chosen = _starting_point(old, saved_behind(run.checkpoint(at)), there)
    with files.explained("fork into", new.path):
        files.make_folder(new.path.parent)
        with tempfile.TemporaryDirectory(prefix=files.TEMPORARY, dir=new.path.parent) as scratch:
            draft = RunFolder(Path(scratch, "run"))
            draft.checkpoints.mkdir(parents=True)
            for each in _wanted(old, chosen, there):
                _copy_checkpoint(each, draft.checkpoints / each.name)
            _copy_attempts(old, draft, chosen)
            point = SavedCheckpoint(draft.checkpoints / chosen.name)
            if point.kind != "resume":
                point = _as_resume_point(old, draft, point)
            _append(draft, point, _closing_events(old, point))
            commit.point_latest(point)
            draft.create(old.record()["config"], None)
            origin = {"id": run.id, "path": str(old.path), "checkpoint": chosen.name, "step": chosen.step}
            files.write_json(draft.path / "run.json", {**draft.record(), "forked_from": origin})
            _copy_media(old, draft)
            _sync_tree(draft.path)
            draft.path.rename(new.path.resolve())
        files.sync_directory(new.path.parent)
    return SavedCheckpoint(new.checkpoints / point.name)


def _require_free(target: Path, source: Path) -> None:
    if target.resolve().is_relative_to(source.resolve()):
        raise UsageError(f"{target} lies inside the run that it would be forked from. Choose a folder beside it.")
    with files.explained("fork into", target):
        if os.path.lexists(target) and not (target.is_dir() and not os.listdir(target)):
            raise UsageError(f"{target} already exists, and a fork overwrites nothing. Choose a new or empty folder.")


def _starting_point(folder: RunFolder, asked: SavedCheckpoint, there: list[SavedCheckpoint]) -> SavedCheckpoint:
    if asked.is_resume_point:
        return asked
    points = [each for each in there if each.is_resume_point]
    if asked.kind == "crash" or not asked.healthy:
        flaw = "may hold half an update" if asked.healthy else "holds non-finite values"
        if not (earlier := _before(folder, asked, points)):
            raise NotFound(
                f"{asked.path} {flaw}, and no resume point comes before it. To start from its weights all the same, "
                "use pillion.load_weights in a new run."
            )
        warn(f"{asked.path} {flaw}, so the fork starts from the resume point before it, at step {earlier[-1].step}.")
        return earlier[-1]
    twins = [each for each in points if (each.step, each.attempt) == (asked.step, asked.attempt)]
    return twins[-1] if twins and asked.kind == "best" else asked


def _before(folder: RunFolder, last: SavedCheckpoint, among: list[SavedCheckpoint]) -> list[SavedCheckpoint]:
    """Those that were saved on the way to `last`, as against later or in a branch that a resume abandoned."""
    attempt, serial = last.attempt, last.manifest["serial"]
    segments = lineage.leading_to(folder, lineage.start_of(folder, attempt), last.manifest["journal"]["offset"])
    ends = {segment.start.attempt: segment.end or 0 for segment in segments}
    return [
        each
        for each in among
        if each.manifest["journal"]["offset"] <= ends.get(each.attempt, -1)
        and (each.attempt, each.manifest["serial"]) < (attempt, serial)
    ]


def _wanted(folder: RunFolder, chosen: SavedCheckpoint, there: list[SavedCheckpoint]) -> list[SavedCheckpoint]:
    """With the ends of earlier phases, the best so far, and the anchors that a rollback would go back to."""
    earlier = _before(folder, chosen, there)
    labels = [each.labels["anchors"] for each in (*earlier, chosen) if "anchors" in each.labels]
    anchors = labels[-1]["steps"] if labels else ()
    claimed = [each for each in earlier if each.kind == "best" or (each.kind == "resume" and each.step in anchors)]
    return [*(each for each in there if each in claimed or each.name in chosen.manifest["needs"]), chosen]


def _copy_checkpoint(checkpoint: SavedCheckpoint, target: Path) -> None:
    target.mkdir()
    try:
        for name in (manifest.NAME, *checkpoint.manifest["files"]):
            shutil.copyfile(checkpoint.path / name, target / name)
        SavedCheckpoint(target).verify()
    except (FileNotFoundError, CorruptCheckpoint):
        if not checkpoint.path.exists():
            raise Pruned(f"The live run pruned {checkpoint.path} while it was being copied. Fork again.") from None
        SavedCheckpoint(checkpoint.path).verify()  # so that the error names the source's file
        raise


def _copy_attempts(old: RunFolder, new: RunFolder, chosen: SavedCheckpoint) -> None:
    last, offset = chosen.attempt, chosen.manifest["journal"]["offset"]
    if not lineage.start_of(old, last) or old.journal(last).stat().st_size < offset:
        raise NotFound(
            f"{old.journal(last)} lacks the history of {chosen.name}. Restore it from a copy, or start a new run from "
            "the weights with pillion.load_weights."
        )
    for attempt in (each for each in old.attempts() if each <= last and lineage.start_of(old, each)):
        new.attempt(attempt).mkdir(parents=True)
        shutil.copyfile(old.journal(attempt), new.journal(attempt))
        for path in (old.attempt(attempt) / name for name in _BESIDE_THE_JOURNAL):
            if path.is_dir() and not path.is_symlink():
                shutil.copytree(path, new.attempt(attempt) / path.name, symlinks=True)
            elif path.is_file() and not path.is_symlink():
                shutil.copyfile(path, new.attempt(attempt) / path.name)
    os.truncate(new.journal(last), offset)
    if (indexed := index.path_of(new.journal(last))).exists():
        os.truncate(indexed, index.length_up_to(indexed, offset))


def _copy_media(old: RunFolder, new: RunFolder) -> None:
    for event in Outline(new).events(Media):
        if path := media.file_of(old.path, event):
            target = new.path / path.relative_to(old.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target)


def _as_resume_point(old: RunFolder, new: RunFolder, saved: SavedCheckpoint) -> SavedCheckpoint:
    """The same arrays, with the counters moved on to the boundary that came next."""
    content = copy.deepcopy(saved.manifest)
    if tables.FEATURE in content["features"]:  # the counters lie in files that are shared with the original
        content["parts"] = copy.deepcopy(saved.all_parts)
        content["features"].remove(tables.FEATURE)
    own = content["parts"][OWN_PART]
    states = [version["structure"]["value"] for version in (own, *own.get("ranks", {}).values())]
    if not states[0]["cursor"]["value"]["phases"]:
        raise UsageError(
            f"{old.checkpoints / saved.name} was saved before the first loop, so there is nothing to go on from. To "
            "start from its weights, use pillion.load_weights in a new run."
        )
    lost = [_move_to_boundary(state["cursor"]["value"], saved.step, state["pass"] is not None) for state in states]
    cursor = states[0]["cursor"]["value"]
    events = _rest_of_step(old, saved)
    if cursor["epoch"] > saved.epoch:
        events.append(Epoch(step=saved.step, time=content["time"], epoch=cursor["epoch"]))
    content["journal"] = _append(new, saved, events)
    content["kind"], content["labels"], content["serial"] = "resume", {}, content["serial"] + 1
    content["epoch"], content["batch"] = cursor["epoch"], cursor["batch"]
    path = saved.path.with_name(checkpoint_name(saved.step, content["attempt"], content["serial"]))
    if saved.kind == "best":
        _copy_checkpoint(saved, path)
    else:
        saved.path.rename(path)
    (path / manifest.NAME).write_bytes(manifest.seal(content))
    warn(
        f"Step {saved.step} of {old.path} has a {saved.kind} checkpoint and no resume point. The fork has its state, "
        f"but skips {lost[0]}, so it may not go on exactly as that run did."
    )
    return SavedCheckpoint(path)


def _move_to_boundary(cursor: dict[str, Any], step: int, has_position: bool) -> str:
    """Returns what is skipped on the way."""
    in_pass = cursor["in_pass"]
    cursor["batch"] += in_pass and step > cursor["step"]
    cursor["step"] = step
    if not cursor["in_epoch"] or (in_pass and has_position):
        return "whatever that step did after the save"
    cursor["epoch"] += bool(in_pass or cursor["passes"])  # a head runs again
    cursor.update(batch=0, passes=0, in_epoch=False, in_pass=False)
    return "the rest of that epoch, with its tail" if in_pass else "whatever that epoch did after the save"


def _rest_of_step(folder: RunFolder, saved: SavedCheckpoint) -> list[Event]:
    """A best checkpoint is saved before its step's metrics, and the score that earned it, reach the journal."""
    if saved.kind != "best":
        return []
    events: list[Event] = []
    for event in lineage.read(folder.journal(saved.attempt), saved.manifest["journal"]["offset"]):
        if isinstance(event, Metrics) and not isinstance(event, Stats):
            if event.step > saved.step:
                break
            events.append(event)
            if isinstance(event, Scores):
                return events
    return [*events, Scores(step=saved.step, time=saved.manifest["time"], values=saved.metrics)]


def _closing_events(source: RunFolder, point: SavedCheckpoint) -> list[Event]:
    """As if the run had paused there, and at that time, so that its goodput is right."""
    step, time = point.step, point.manifest["time"]
    size = sum(file["size"] for file in point.manifest["files"].values())
    return [
        Saved(step=step, time=time, checkpoint=point.name, kind="resume", size=size, blocked=0.0, seconds=0.0),
        End(step=step, time=time, status="paused", reason=f"{_REASON}{source.path} at step {step}"),
    ]


def _append(folder: RunFolder, at: SavedCheckpoint, events: list[Event]) -> JournalRecord:
    with folder.journal(at.attempt).open("ab") as file:
        file.writelines(map(journal.encode, events))
        return JournalRecord(event=at.manifest["journal"]["event"] + len(events), offset=file.tell())


def _sync_tree(root: Path) -> None:
    for path in (root, *root.rglob("*")):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                files.sync(file.fileno())
        elif not path.is_symlink():
            files.sync_directory(path)
