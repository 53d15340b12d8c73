"""Brings a mirror level with its run folder. Whenever it is cut short, every checkpoint with a manifest is whole."""

import contextlib
import dataclasses
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import xxhash

from pillion.errors import PillionError
from pillion.events import End
from pillion.store import files, lineage, manifest, retention
from pillion.store.checkpoint import SavedCheckpoint, readable
from pillion.store.folder import RunFolder
from pillion.store.remote import download, layout
from pillion.store.remote.layout import Piece
from pillion.store.remote.storage import Storage, is_safe
from pillion.store.retention import Retention

_QUICK = 10.0
"""Where a checkpoint takes more seconds than this, a resume point that a newer one has overtaken is not sent."""


class Displaced(PillionError):
    """The mirror has become someone else's, and nothing more may be written to it."""


class Upload:
    def __init__(
        self,
        storage: Storage,
        folder: RunFolder,
        policy: Callable[[Sequence[SavedCheckpoint]], Retention],
        warn: Callable[[str], None],
    ) -> None:
        self._storage, self._folder, self._policy, self._warn = storage, folder, policy, warn
        self._attempt, self._id = folder.attempts()[-1], folder.record()["id"]
        self._sizes: dict[str, int] = {}
        self._is_surveyed = False
        """Whether `_sizes` and `mirrored` are known to be true. A request that failed may have taken effect."""
        self.mirrored: list[SavedCheckpoint] = []
        self._settled: set[str] = set()
        """Checkpoints that are not to be sent (again): pruned from the mirror, or damaged in the folder."""
        self._took = 0.0

    def advance(self) -> bool:
        """Send the journal, the newest resume point and one other checkpoint. Returns whether more is waiting."""
        try:
            self._require_ours()
            if not self._is_surveyed:
                self._survey()
            ended = [each for each in self._folder.attempts() if _has_ended(self._folder.journal(each))]
            self._send_journals()
            batch, more = self._plan()
            self._clear_debris(batch)
            with self._holding(batch) as held:
                self._send_attachments()  # a resume from these checkpoints would not log their media again
                for checkpoint in held:
                    self._send_checkpoint(checkpoint)
            self._prune()
            if len(held) == len(batch):
                self._send_journals(ended)
        except BaseException:
            self._is_surveyed = False
            raise
        return more or len(held) < len(batch)

    def _require_ours(self) -> None:
        """A preempted machine can live on for a while after its successor has started."""
        storage, own = self._storage, self._attempt
        theirs = layout.run_id(storage, storage.read(layout.RECORD) or b"")
        if theirs not in (None, self._id):
            raise Displaced(f"{storage.shown} now holds another run ({theirs}).")
        later = any(name.isdecimal() and int(name) > own for name in storage.children("attempts"))
        if later or layout.first_rival(self._folder, layout.journals(storage.sizes(f"attempts/{own:04d}/events"))):
            raise Displaced(f"Another machine has gone on with the run in {storage.shown}.")
        if theirs is None:
            self._is_surveyed = False

    def _survey(self) -> None:
        storage = self._storage
        self._sizes = sizes = layout.listing(storage)
        if layout.first_rival(self._folder, layout.journals(sizes)):
            raise Displaced(f"Another machine has gone on with the run in {storage.shown}.")
        if layout.run_id(storage, storage.read(layout.RECORD) or b"") is None:
            storage.put(self._folder.path / layout.RECORD, layout.RECORD)
        for name in list(filter(layout.is_half_sent, sizes)):
            self._delete(name)
        found, _ = layout.checkpoints(storage, sizes, storage.scratch / "manifests")
        self.mirrored = [
            each
            for each in found
            if all(sizes.get(_key(each.name, name)) == file["size"] for name, file in each.manifest["files"].items())
        ]
        self._is_surveyed = True

    def _send_journals(self, ended: Sequence[int] = ()) -> None:
        """An `end` event vouches for the last checkpoint, so it waits for it. Those of `ended` may go."""
        mirrored = layout.journals(self._sizes)
        for attempt in (each for each in self._folder.attempts() if each <= self._attempt):
            if began := layout.began(self._folder, attempt):
                self._send_journal(attempt, began, mirrored.get(attempt, []), whole=attempt in ended)

    def _send_journal(self, attempt: int, began: int, pieces: list[Piece], *, whole: bool) -> None:
        """A new piece swallows the small ones before it, so that pieces are few and a byte is sent a few times."""
        path, chain, sent = self._folder.journal(attempt), list[Piece](), 0
        for piece in pieces:
            if piece.start <= sent < piece.end and self._sizes[piece.name] == piece.end - piece.start:
                chain.append(piece)
                sent = piece.end
        with files.explained("read", path), path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            if sent < size and not whole and _has_ended(path, size):
                last = max(size - layout.PIECE_BYTES, 0)
                size = last + os.pread(file.fileno(), size - 1 - last, last).rfind(b"\n") + 1
            while sent < size:
                start, end = sent, min(size, sent + layout.PIECE_BYTES)
                while chain and end - chain[-1].start <= min(3 * (end - start), layout.PIECE_BYTES):
                    start = chain.pop().start
                data = os.pread(file.fileno(), end - start, start)
                chain.append(Piece(attempt, began, start, end, xxhash.xxh3_64_hexdigest(data)))
                self._write(chain[-1].name, data)
                sent = end
        for piece in set(pieces) - set(chain):
            if piece.end <= sent:
                self._delete(piece.name)

    def _send_attachments(self) -> None:
        root = self._folder.path
        for top in ("attempts", "media"):
            # `environment.json` vouches for the code and the diff, so it follows them.
            for place, _, names in os.walk(root / top, topdown=False):
                for path in (Path(place, name) for name in sorted(names, key="environment.json".__eq__)):
                    name = path.relative_to(root).as_posix()
                    if layout.ATTACHMENT.fullmatch(name) and is_safe(name) and not path.is_symlink():
                        with contextlib.suppress(FileNotFoundError):
                            if self._sizes.get(name) != path.stat().st_size:
                                self._sizes[name] = self._storage.put(path, name)

    def _plan(self) -> tuple[list[SavedCheckpoint], bool]:
        """The newest resume point comes after all that a resume from it reads, and ahead of the rest."""
        done = self._settled | {each.name for each in self.mirrored}
        unsent = [each for each in readable(self._folder.checkpoints) if each.name not in done]
        known = _in_order([*self.mirrored, *unsent])
        policy = self._policy(known)

        def kept(rule: Retention) -> list[SavedCheckpoint]:
            doomed = retention.expendable(known, rule)
            return [each for each in unsent if each not in doomed]

        urgent = [each for each in kept(dataclasses.replace(policy, keep=1, keep_every=None)) if each.kind != "crash"]
        others = kept(policy if self._took < _QUICK else dataclasses.replace(policy, keep=1))
        others = [each for each in reversed(others) if each not in urgent]
        return urgent + others[:1], len(others) > 1

    @contextlib.contextmanager
    def _holding(self, batch: list[SavedCheckpoint]) -> Iterator[list[SavedCheckpoint]]:
        """Hard links keep the files while the run prunes them, however slow the upload is."""
        root, held = self._storage.scratch / "held", []
        try:
            for checkpoint in batch:
                with files.explained("write to", root):
                    (copy := root / checkpoint.name).mkdir(parents=True)
                    for name in (manifest.NAME, *checkpoint.manifest["files"]):
                        with contextlib.suppress(FileNotFoundError):
                            _link(checkpoint.path / name, copy / name)
                if checkpoint.path.exists():
                    held.append(SavedCheckpoint(copy, checkpoint.manifest))
            yield held
        finally:
            shutil.rmtree(root, ignore_errors=True)

    def _send_checkpoint(self, checkpoint: SavedCheckpoint) -> None:
        began, name, records = time.monotonic(), checkpoint.name, checkpoint.manifest["files"]
        # Not `verify`, whose threads cannot start if the run is being closed by the interpreter's exit.
        if not all(download.is_whole(checkpoint.path / file, record) for file, record in records.items()):
            self._settled.add(name)
            self._warn(f"{self._folder.checkpoints / name} is damaged, so it is not sent to {self._storage.shown}.")
            return
        self._open(checkpoint)
        for file, record in records.items():
            if self._sizes.get(key := _key(name, file)) != record["size"]:
                self._sizes[key] = self._storage.put(checkpoint.path / file, key)
        if checkpoint.is_resume_point:
            earlier = [each for each in self.mirrored if layout.order(each.name) < layout.order(name)]
            pinned = self._policy([*earlier, checkpoint]).pinned
            self._write(_key(name, layout.PINS), layout.note(pinned))
        self._require_ours()
        self._send_journals()  # the checkpoint's history goes first
        key = _key(name, manifest.NAME)
        self._sizes[key] = self._storage.put(checkpoint.path / manifest.NAME, key)
        self.mirrored = _in_order([*self.mirrored, checkpoint])
        self._delete(_key(name, layout.PENDING))
        self._took = time.monotonic() - began

    def _prune(self) -> None:
        """By the run's own rule, but among the mirror's checkpoints: one goes only when its successor has arrived."""
        for checkpoint in retention.expendable(self.mirrored, self._policy(self.mirrored)):
            self._open(checkpoint)
            self.mirrored = [each for each in self.mirrored if each is not checkpoint]
            self._settled.add(checkpoint.name)
            self._remove(checkpoint.name, list(checkpoint.manifest["files"]))

    def _open(self, checkpoint: SavedCheckpoint) -> None:
        """Before its files change, note which are ours, and take the manifest away."""
        self._write(_key(checkpoint.name, layout.PENDING), layout.note(checkpoint.manifest["files"]))
        self._delete(_key(checkpoint.name, manifest.NAME))

    def _clear_debris(self, batch: list[SavedCheckpoint]) -> None:
        for match in filter(None, map(layout.CHECKPOINT.fullmatch, list(self._sizes))):
            is_note = match[3].removeprefix(files.TEMPORARY) == layout.PENDING
            if is_note and all(each.name != match[1] for each in batch):
                if _key(match[1], manifest.NAME) in self._sizes:
                    self._delete(match[0])
                else:
                    self._remove(match[1], layout.read_names(self._storage, _key(match[1], layout.PENDING)) or [])

    def _remove(self, checkpoint: str, names: list[str]) -> None:
        for name in (*names, layout.PINS, manifest.NAME, layout.PENDING):
            self._delete(_key(checkpoint, files.TEMPORARY + name))
            self._delete(_key(checkpoint, name))

    def _write(self, name: str, data: bytes) -> None:
        self._storage.write(name, data)
        self._sizes[name] = len(data)

    def _delete(self, name: str) -> None:
        if name in self._sizes:
            self._storage.delete(name)
            del self._sizes[name]


def _key(checkpoint: str, name: str) -> str:
    return f"checkpoints/{checkpoint}/{name}"


def _in_order(checkpoints: list[SavedCheckpoint]) -> list[SavedCheckpoint]:
    return sorted(checkpoints, key=lambda each: layout.order(each.name))


def _has_ended(journal: Path, size: int | None = None) -> bool:
    return isinstance(lineage.last_event(journal, size), End)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has hard links
        shutil.copyfile(source, target)
