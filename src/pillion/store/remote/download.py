"""Brings a run folder level with its mirror. Each step can be killed and repeated, and a resume point lands last."""

import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import xxhash

from pillion import console
from pillion.errors import CorruptCheckpoint, UsageError
from pillion.store import commit, files, lineage, manifest, streams
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_paths, readable
from pillion.store.folder import RunFolder
from pillion.store.remote import layout
from pillion.store.remote.layout import Piece
from pillion.store.remote.storage import Storage

Warn = Callable[[str], None]


def fetch_run(storage: Storage, folder: RunFolder, warn: Warn) -> None:
    record, sizes = storage.read(layout.RECORD), layout.listing(storage)
    _refuse_run_folder(storage, sizes)
    if record is None and not layout.own_names(storage, sizes):
        _probe(storage)
        return
    mirrored = layout.journals(sizes)
    _require_same_run(storage, folder, layout.run_id(storage, record or b""), mirrored)
    _settle_rivals(storage, folder, mirrored, warn)
    with files.explained("write to", folder.path):
        if record and not folder.holds_run():
            with files.replacing(folder.path / layout.RECORD) as temporary:
                files.write_durably(temporary, record)
        for attempt, pieces in mirrored.items():
            fetch_journal(storage, folder, attempt, pieces, warn)
        for name in filter(layout.ATTACHMENT.fullmatch, sizes):
            path = folder.path / name
            if not os.path.lexists(path) and path.resolve().is_relative_to(folder.path.resolve()):
                storage.get(name, path, sizes[name])
        _fetch_checkpoints(storage, folder, sizes, warn)


def move_aside(storage: Storage) -> str | None:
    """Move what pillion wrote into a subfolder, and return that. The record goes last, so a repeat finishes the job."""
    record, sizes = storage.read(layout.RECORD), layout.listing(storage)
    _refuse_run_folder(storage, sizes)
    names = layout.own_names(storage, sizes) + ([] if record is None else [layout.RECORD])
    if not names:
        _probe(storage)
        return None
    label = layout.run_id(storage, record or b"") or xxhash.xxh3_64_hexdigest(record or " ".join(names).encode())
    target = f"old-{label}"
    for name in names:
        storage.move(name, f"{target}/{name}", sizes.get(name, 0))
    return f"{storage.shown}/{target}"


def fetch_journal(storage: Storage, folder: RunFolder, attempt: int, pieces: Sequence[Piece], warn: Warn) -> None:
    """Append what the folder lacks. Offsets must hold, so a lost stretch becomes a damaged line of its length."""
    path = folder.journal(attempt)
    with files.explained("write", path):
        files.make_folder(path.parent)
        size = path.stat().st_size if path.exists() else 0
        waiting = list(pieces)
        while waiting:
            if (piece := waiting.pop(0)).end <= size:
                continue
            length = piece.end - piece.start
            if (data := storage.read(piece.name, length)) is None:  # a live run has merged it into a larger one
                listed = layout.journals(storage.sizes(f"attempts/{attempt:04d}/events")).get(attempt, [])
                waiting = [each for each in listed if each != piece]
                continue
            if xxhash.xxh3_64_hexdigest(data) != piece.checksum:
                warn(f"{storage.shown}/{piece.name} is damaged: its checksum is wrong. Some events are lost.")
                data = data[:length].ljust(length, b"\n")
            with path.open("ab") as file:
                if piece.start > size:
                    warn(f"{storage.shown} lacks bytes {size} to {piece.start} of the journal of attempt {attempt}.")
                    file.truncate(piece.start - 1)
                    file.write(b"\n")
                file.write(data[max(size - piece.start, 0) :])
                file.flush()
                files.sync(file.fileno())
            if not size:
                files.sync_directory(path.parent)
            size = piece.end


def fetch_file(storage: Storage, checkpoint: SavedCheckpoint, name: str, path: Path) -> None:
    """One file of a checkpoint, verified. One that an earlier try left whole is kept."""
    key, expected = f"checkpoints/{checkpoint.name}/{name}", checkpoint.manifest["files"][name]

    if not is_whole(path, expected):
        if not storage.get(key, path, expected["size"]):
            raise CorruptCheckpoint(f"{storage.shown}/{key} is missing.")
        if not is_whole(path, expected):
            raise CorruptCheckpoint(f"{storage.shown}/{key} is damaged: its checksum is wrong.")


def is_whole(path: Path, expected: manifest.FileRecord) -> bool:
    with files.explained("read", path):
        return path.is_file() and streams.checksum(path) == expected["checksum"]


def can_go_on_alone(folder: RunFolder) -> bool:
    """Whether the folder has a resume point, and no half-done download has brought word of a later one."""
    saved = readable(folder.checkpoints)
    if not any(each.is_resume_point for each in saved):
        return False
    last = lineage.last_saved(folder)
    return last is None or layout.order(last) <= layout.order(saved[-1].name)


def _refuse_run_folder(storage: Storage, sizes: dict[str, int]) -> None:
    if any(map(layout.WHOLE_JOURNAL.fullmatch, sizes)):
        raise UsageError(f"{storage.shown} is a run's own folder, not a mirror. Give the mirror a place of its own.")


def _probe(storage: Storage) -> None:
    """A bucket that does not exist reads like an empty one."""
    storage.write(name := f"{files.TEMPORARY}probe", b"")
    storage.delete(name)


def _require_same_run(
    storage: Storage, folder: RunFolder, theirs: str | None, mirrored: dict[int, list[Piece]]
) -> None:
    ours = folder.record()["id"] if folder.holds_run() else None
    if theirs is None:
        if not any(layout.began(folder, attempt) == pieces[0].began for attempt, pieces in mirrored.items()):
            raise CorruptCheckpoint(
                f"{storage.shown}/{layout.RECORD} is missing or damaged. Restore it from a copy, use another URL, "
                'or start afresh with resume="fresh", which moves that run aside.'
            )
    elif ours not in (None, theirs):
        raise UsageError(
            f"{storage.shown} mirrors another run ({theirs}) than the one in {folder.path} ({ours}). Give each run a "
            "URL of its own. To go on with the mirror's run, start in an empty folder."
        )


def _settle_rivals(storage: Storage, folder: RunFolder, mirrored: dict[int, list[Piece]], warn: Warn) -> None:
    """Two machines have gone on from the same place. A branch that saved nothing gives way."""
    if (first := layout.first_rival(folder, mirrored)) is None:
        return
    if any(layout.order(path.name)[0] >= first for path in checkpoint_paths(folder.checkpoints)):
        raise UsageError(
            f"{folder.path} and its mirror {storage.shown} have gone different ways since attempt {first}. To go on "
            "from the mirror, move the folder away. To go on from the folder, give the mirror another URL."
        )
    with files.explained("write to", folder.path):
        for attempt in (each for each in reversed(folder.attempts()) if each >= first):
            path = folder.attempt(attempt)
            aside = path.rename(path.with_name(f"unmirrored-{path.name}-{layout.began(folder, attempt)}"))
            warn(f"Attempt {attempt} saved nothing, and {storage.shown} has gone on without it. It is now {aside}.")


def _fetch_checkpoints(storage: Storage, folder: RunFolder, sizes: dict[str, int], warn: Warn) -> None:
    """The newest resume point that verifies, unless the folder has as new a one, and what goes with it."""
    mirrored, unreadable = layout.checkpoints(storage, sizes, storage.scratch / "manifests")
    faults = {name: f"{storage.shown}/checkpoints/{name}/{manifest.NAME} is damaged." for name in unreadable}
    local = readable(folder.checkpoints)
    own = next((each for each in reversed(local) if each.is_resume_point and _verifies(each)), None)
    point, drafts = own, {}

    def draft(checkpoint: SavedCheckpoint) -> bool:
        try:
            drafts[checkpoint.name] = _draft(storage, folder, checkpoint)
        except CorruptCheckpoint as error:
            faults[checkpoint.name] = str(error)
        return checkpoint.name in drafts

    def is_newer(name: str, than: SavedCheckpoint | None) -> bool:
        return than is None or layout.order(name) > layout.order(than.name)

    for each in reversed(mirrored):
        if each.is_resume_point and is_newer(each.name, own):
            console.say(f"fetching step {each.step} from {storage.shown}")
            if draft(each):
                point = each
                break
    if faults and point is None:
        raise CorruptCheckpoint(
            f"No resume point of {storage.shown} verifies. {' '.join(list(faults.values())[:3])} Restore the files "
            'from a copy, or start afresh with resume="fresh", which moves this run aside.'
        )
    faults = {name: fault for name, fault in faults.items() if is_newer(name, point)}
    for each in _hooks(storage, point, mirrored):
        if not (each.name in drafts or each.name in faults or (folder.checkpoints / each.name).exists()):
            draft(each)
    for fault in faults.values():
        warn(f"{fault} The run goes on without that checkpoint" + (f", from step {point.step}." if point else "."))
    for name in sorted(drafts, key=lambda name: (point is not None and name == point.name, layout.order(name))):
        if (target := folder.checkpoints / name).exists():
            warn(f"{target} is damaged. It was set aside as {commit.set_aside(target).name}, and fetched again.")
        drafts[name].rename(target)
        files.sync_directory(folder.checkpoints)


def _hooks(storage: Storage, point: SavedCheckpoint | None, mirrored: list[SavedCheckpoint]) -> list[SavedCheckpoint]:
    """What the resume and its plugins read. Older resume points and crashes stay in the mirror."""
    names = {each.name for each in mirrored if each.kind in ("best", "final")}
    if point:
        names.update(point.manifest["needs"])
    if point in mirrored:
        pins = layout.read_names(storage, f"checkpoints/{point.name}/{layout.PINS}")
        names.update([each.name for each in mirrored if each.labels] if pins is None else pins)
    return [each for each in mirrored if each.name in names]


def _draft(storage: Storage, folder: RunFolder, checkpoint: SavedCheckpoint) -> Path:
    path = folder.checkpoints / (files.TEMPORARY + checkpoint.name)
    files.refuse_links(path.parent, [path.name])
    files.make_folder(path)
    try:
        for name in checkpoint.manifest["files"]:
            fetch_file(storage, checkpoint, name, path / name)
    except CorruptCheckpoint:
        shutil.rmtree(path, ignore_errors=True)
        raise
    files.write_durably(path / manifest.NAME, (checkpoint.path / manifest.NAME).read_bytes())
    files.sync_directory(path)
    return path


def _verifies(checkpoint: SavedCheckpoint) -> bool:
    try:
        checkpoint.verify()
    except CorruptCheckpoint:
        return False
    return True
