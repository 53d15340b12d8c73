"""Saves checkpoints in the background, one at a time, and prunes the old ones."""

import contextlib
import functools
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pillion.errors import PillionError, StorageError
from pillion.events import Saved
from pillion.group import Group
from pillion.plugins.view import SaveClock
from pillion.run.attempt import Unrecorded
from pillion.run.cursor import Cursor
from pillion.state import snapshot
from pillion.state.encode import Part
from pillion.state.health import Health
from pillion.state.tracked import Tracked
from pillion.store import commit, files, retention
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_name, checkpoint_names
from pillion.store.journal import Journal, Mark
from pillion.store.manifest import Header, JournalRecord, Kind
from pillion.store.staging import StagingMemory

_HEAD_START = 0.001
"""For the loop, which needs the interpreter to get back into the framework's kernels, where it no longer does."""


@dataclass
class PendingSave:
    """A checkpoint that has been copied and not yet written."""

    header: Header
    snapshot: snapshot.Snapshot
    mark: Mark
    began: float
    blocked: float

    @property
    def name(self) -> str:
        return checkpoint_name(self.header["step"], self.header["attempt"], self.header["serial"])


class Checkpointer:
    def __init__(
        self,
        root: Path,
        attempt: int,
        journal: Journal | Unrecorded,
        group: Group,
        context: Tracked,
        policy: Callable[[Sequence[SavedCheckpoint]], retention.Retention],
        on_done: Callable[[PendingSave, SavedCheckpoint | Exception], None],
        warn: Callable[[str], None],
    ) -> None:
        self._root, self._attempt, self._journal, self._group = root, attempt, journal, group
        self._context, self._policy, self._on_done = context, policy, on_done
        self._warn, self._cannot_prune = warn, False
        self.health = Health()
        self.clock = SaveClock(time.monotonic(), 0.0)
        self.serial = 0
        self._staging = StagingMemory()
        self._abandoned = threading.Event()
        self._writer: threading.Thread | None = None
        self._outcome: SavedCheckpoint | Exception | None = None
        self._known: dict[str, SavedCheckpoint] = {}

    def prepare(self, parts: Mapping[str, Part]) -> int:
        """Returns the bytes that this rank is expected to write."""
        in_use = self._writer is not None and self._writer.is_alive()
        return snapshot.prepare(parts, None if in_use else self._staging, self._group)

    def stage(
        self,
        kind: Kind,
        cursor: Cursor,
        step: int,
        parts: Callable[[], Mapping[str, Part]],
        metrics: dict[str, float],
        labels: dict[str, Any],
        *,
        alone: bool = False,
    ) -> PendingSave:
        """Waits for the save in flight, whose memory this one reuses."""
        self.wait()
        began = time.monotonic()
        self.serial += 1
        header = Header(
            kind=kind,
            step=step,
            epoch=cursor.epoch,
            batch=cursor.batch,
            attempt=self._attempt,
            serial=self.serial,
            time=time.time(),
            metrics=metrics,
            labels=labels,
            needs=[phase.checkpoint for phase in cursor.phases if phase.checkpoint],
        )
        with files.without_collection():
            taken = snapshot.Snapshot(parts(), self._staging, self.health, self._group, alone=alone)
        if alone and not taken.copied:
            taken.spill(self._root)
        self.clock = SaveClock(time.monotonic(), max(time.monotonic() - began, self.clock.cost))
        return PendingSave(header, taken, self._journal.mark(), began, time.monotonic() - began)

    def write(self, staged: PendingSave) -> None:
        self._outcome = None
        writer = threading.Thread(target=self._write, args=(staged,), name="pillion-save", daemon=True)
        try:
            writer.start()
            self._writer = writer
        except RuntimeError:  # no thread is to be had
            self._write(staged)
        if not staged.snapshot.copied:
            self.wait()

    def wait(self) -> SavedCheckpoint | Exception | None:
        """How the last save went."""
        if self._writer:
            self._writer.join()
            self._writer = None
        return self._outcome

    def checkpoints(self) -> list[SavedCheckpoint]:
        self.wait()
        return self._list()

    def newest_resume_step(self) -> int | None:
        return next((each.step for each in self.checkpoints()[::-1] if each.kind == "resume" and each.healthy), None)

    def tidy(self, *, keep_resume_points: bool = False) -> None:
        """Point `latest` at the newest checkpoint, and prune. For rank 0."""
        failure = None
        try:
            checkpoints = self._list()
            for each in [each for each in checkpoints if each.kind in ("resume", "final") and each.healthy][-1:]:
                commit.point_latest(each)
            for each in retention.expendable(checkpoints, self._policy(checkpoints)):
                if not (keep_resume_points and each.kind == "resume"):
                    with files.explained("remove", each.path):
                        commit.remove(each)
        except StorageError as error:
            failure = error
        if failure and not self._cannot_prune:
            self._warn(f"{failure} Old checkpoints stay, and pruning is tried again after the next save.")
        self._cannot_prune = failure is not None

    def close(self, *, abandon: bool) -> None:
        if abandon:
            self._abandoned.set()
        self.wait()
        self._staging.release()

    def _write(self, staged: PendingSave) -> None:
        began = time.monotonic()
        time.sleep(_HEAD_START)
        try:
            self._outcome = self._commit(staged)
        except Exception as error:
            self._outcome = error
            _drop_tracebacks(error)
        staged.snapshot.close()
        # The writer competes with training for the processor and the disk; count a tenth of its time.
        waited = (time.monotonic() - began) * (0.1 if staged.snapshot.copied else 1)
        self.clock = SaveClock(self.clock.at, staged.blocked + waited)
        if not self._abandoned.is_set():
            self._on_done(staged, self._outcome)

    def _commit(self, staged: PendingSave) -> SavedCheckpoint:
        contents = staged.snapshot.contents(self._abandoned)
        sync, tidy = functools.partial(self._sync, staged.mark), functools.partial(self._record, staged)
        saved = commit.commit(self._root, staged.header, contents, self._group, sync, tidy)
        self._known[saved.name] = saved
        return saved

    def _sync(self, mark: Mark) -> JournalRecord:
        self._journal.sync()
        return JournalRecord(event=mark.event, offset=mark.offset)

    def _record(self, staged: PendingSave, saved: SavedCheckpoint) -> None:
        self._known[saved.name] = saved
        size = sum(file["size"] for file in saved.outline["files"].values())
        blocked = staged.blocked
        times = {"blocked": round(blocked, 4), "seconds": round(time.monotonic() - staged.began, 4)}
        self._journal.append(Saved(step=saved.step, checkpoint=saved.name, kind=saved.kind, size=size, **times))
        self.tidy()

    def _list(self) -> list[SavedCheckpoint]:
        names = checkpoint_names(self._root)
        for name in set(names) - self._known.keys():
            with contextlib.suppress(PillionError):  # what cannot be read is not ours to judge
                found = SavedCheckpoint(self._root / name)
                self._known[name] = SavedCheckpoint.from_outline(found.path, found.outline)
        self._known = {name: self._known[name] for name in names if name in self._known}
        return list(self._known.values())


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold views of the staging memory, which could then be neither grown nor freed."""
    while error:
        if not isinstance(error, PillionError | OSError):
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
