"""`pillion.open` for a mirror. What is asked for is downloaded into a temporary run folder, and read from there."""

import os
import shutil
import time
import weakref
from collections.abc import Iterator

from pillion.errors import CorruptCheckpoint, NotFound, StorageError, warn
from pillion.events import End, Event, Status
from pillion.history.outline import Outline
from pillion.history.reader import History
from pillion.store import manifest
from pillion.store.checkpoint import SavedCheckpoint
from pillion.store.info import CheckpointInfo
from pillion.store.remote import download, layout
from pillion.store.remote.storage import Storage, temporary_folder

SILENCE = 120.0
"""Seconds after its last event from which a run that has not ended counts as killed. A mirror has no lock to ask."""

_FOLLOW_EVERY = 2.0


class MirroredHistory(History):
    """Every property asks the mirror anew. The downloads go when this and its checkpoints do."""

    def __init__(self, url: str) -> None:
        cache = temporary_folder()
        try:
            self._storage = storage = Storage(url, {}, cache)
            if not storage.get(layout.RECORD, cache / layout.RECORD):
                raise NotFound(f"{storage.shown} holds no run: it has no run.json. Give the URL that Mirror was given.")
            if not layout.run_id(storage, (cache / layout.RECORD).read_bytes()):
                raise StorageError(f"{storage.shown}/run.json is damaged. Restore it from a copy.")
            super().__init__(cache)
        except BaseException:
            shutil.rmtree(cache, ignore_errors=True)
            raise
        weakref.finalize(storage, _remove, str(cache), os.getpid())
        self.path = storage.shown  # type: ignore[assignment]

    @property
    def status(self) -> Status:
        last = self._outline(newest_only=True).last_event
        if isinstance(last, End):
            return last.status
        return "running" if last and time.time() - last.time < SILENCE else "killed"

    def events(self, follow: bool = False) -> Iterator[Event]:
        self._fetch_journals()
        return super().events(follow)

    def checkpoints(self) -> list[CheckpointInfo]:
        storage = self._storage
        found, damaged = layout.checkpoints(storage, storage.sizes("checkpoints"), self._folder.checkpoints)
        for name in damaged:
            warn(f"{storage.shown}/checkpoints/{name}/{manifest.NAME} is damaged. That checkpoint is left out.")
        return [CheckpointInfo(_MirroredCheckpoint(each, storage)) for each in found]

    def _is_running(self, attempt: int) -> bool:
        time.sleep(_FOLLOW_EVERY if self.status == "running" else 0)
        return super()._is_running(attempt)

    def _outline(self, *, newest_only: bool = False) -> Outline:
        self._fetch_journals(newest_only=newest_only)
        return super()._outline()

    def _fetch_journals(self, *, newest_only: bool = False) -> None:
        storage = self._storage
        if layout.run_id(storage, storage.read(layout.RECORD) or b"") != self.id:
            raise NotFound(f"{storage.shown} no longer holds the run that was opened. Open it again.")
        sizes = storage.sizes("attempts")
        for match in filter(None, map(layout.WHOLE_JOURNAL.fullmatch, sizes)):  # a run folder that was copied as it is
            path = self._folder.journal(int(match[1]))
            if not path.exists() or path.stat().st_size != sizes[match[0]]:
                storage.get(match[0], path, sizes[match[0]])
        for attempt, pieces in sorted(layout.journals(sizes).items())[-1 if newest_only else 0 :]:
            download.fetch_journal(storage, self._folder, attempt, pieces, warn)


class _MirroredCheckpoint(SavedCheckpoint):
    """Its folder holds the manifest. Verifying a part, as every reader does first, downloads that part's files."""

    def __init__(self, listed: SavedCheckpoint, storage: Storage) -> None:
        super().__init__(listed.path, listed.manifest)
        self._storage = storage

    def __repr__(self) -> str:
        return f"<{self.kind} checkpoint at step {self.step}: {self._storage.shown}/checkpoints/{self.name}>"

    def _verify_file(self, name: str) -> None:
        try:
            download.fetch_file(self._storage, self, name, self.path / name)
        except CorruptCheckpoint:
            if manifest.NAME not in self._storage.children(f"checkpoints/{self.name}"):  # the live run has pruned it
                shutil.rmtree(self.path, ignore_errors=True)
            raise
        self._verified.add(name)


def _remove(cache: str, owner: int) -> None:
    if os.getpid() == owner:  # not when a forked child exits
        shutil.rmtree(cache, ignore_errors=True)
