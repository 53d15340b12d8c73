"""A save has three steps: `copy` while the loop waits, `_commit` on a thread, and `deliver` at a later boundary.

The copy goes into a staging buffer, which is reused and has been touched ahead of time. The files are written past the
page cache where Linux allows it, so that a save does not push out the dataset.

Arrays that fit into a device's spare memory are copied there by their framework's `spare.py`, which also queues the
transfer into the buffer. The save's thread waits for its end before it writes. Only the training thread can find out
that a CUDA device has failed, so `Saver.wait` looks after the transfers before it joins that thread.
"""

import contextlib
import functools
import math
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pillion import console
from pillion.errors import PillionError, RankLost, StorageError, UsageError
from pillion.events import Saved
from pillion.group import Group, gather
from pillion.plugins.view import SaveClock
from pillion.run.checkpoints.pruning import Pruner
from pillion.run.checkpoints.run_state import RunState
from pillion.run.ranks.keyvalue import HURRIED_TIMEOUT, KeyValueGroup
from pillion.run.record.notices import Notices
from pillion.run.record.writer import NoJournal
from pillion.run.stage import LoopState
from pillion.state import snapshot
from pillion.state.encode import Part
from pillion.state.health import Health
from pillion.store import commit, files
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_name
from pillion.store.journal import Journal, Mark
from pillion.store.manifest import Header, JournalRecord, Kind, check_labels
from pillion.store.staging import StagingMemory

_FIRST_RETRY, _LONGEST_RETRY = 5.0, 300.0
_HEAD_START = 0.001
"""Seconds that the save's thread leaves the GIL to the loop, which needs it to get back into its kernels."""


@dataclass
class PendingSave:
    """A checkpoint that has been copied and not yet written."""

    header: Header
    snapshot: snapshot.Snapshot
    journal_mark: Mark
    began: float
    blocked: float
    """The seconds for which the loop waited."""


@dataclass
class Saver:
    """Owns the staging memory and the one save in flight. After a save that fails, it says when to try again."""

    run_state: RunState
    state: LoopState
    pruner: Pruner
    journal: Journal | NoJournal
    notices: Notices
    group: Group
    attempt: int
    staging: StagingMemory
    resumed_from: SavedCheckpoint | None
    labels: Callable[[Kind], dict[str, Any]]
    on_saved: Callable[[SavedCheckpoint], None]
    wake: Callable[[], None]

    def __post_init__(self) -> None:
        self.last = self.resumed_from.name if self.resumed_from else None
        """The checkpoint that the last loop ended with, or that this attempt began with."""
        self.last_resume = self.last
        """Like `last`, but never the final checkpoint after a `break`."""
        self.serial = 0
        """Saves begun in this attempt."""
        self.health, self.clock = Health(self.resumed_from, self.group.rank), SaveClock(time.monotonic(), 0.0)
        self.may_use_spare = False
        """Whether the loop has run for long enough to show how much of a device's memory it leaves."""
        self.retry_at, self._backoff = math.inf, 0.0
        self._abandoned = threading.Event()
        self._thread: threading.Thread | None = None
        self._undelivered: deque[tuple[Kind, SavedCheckpoint | Exception]] = deque()

    def prepare(self, parts: Mapping[str, Part]) -> int:
        """Gets the staging memory ready. Returns the bytes that this rank is expected to write."""
        in_use = self._thread is not None and self._thread.is_alive()
        return snapshot.prepare(parts, None if in_use else self.staging, self.group)

    def save(self, kind: Kind, labels: Mapping[str, Any] | None = None) -> None:
        """Returns as soon as the state is copied."""
        self._write(self.copy(kind, labels, use_spare=self.may_use_spare))
        if kind == "resume":
            self.retry_at = math.inf

    def copy(
        self,
        kind: Kind,
        labels: Mapping[str, Any] | None = None,
        *,
        is_tentative: bool = False,
        use_spare: bool = False,
        step: int | None = None,
    ) -> PendingSave:
        """Waits for the save in flight, whose memory this one reuses. A tentative one may never be written."""
        cursor, step = self.state.cursor, self.state.stamp if step is None else step
        labels = _checked({**(labels or {}), **self.labels(kind)})
        self.wait()
        began, self.serial = time.monotonic(), self.serial + 1
        header = Header(
            kind=kind,
            step=step,
            epoch=cursor.epoch,
            batch=cursor.batch,
            attempt=self.attempt,
            serial=self.serial,
            time=time.time(),
            metrics=self.run_state.scores_at(step),
            labels=labels,
            needs=[phase.checkpoint for phase in cursor.phases if phase.checkpoint],
        )
        with files.without_collection():
            parts = self.run_state.encode(kind)
            copied = snapshot.Snapshot(
                parts, self.staging, self.health, self.group, at_once=is_tentative, use_spare=use_spare
            )
        if is_tentative and not copied.copied:  # the script goes on before this one is written
            copied.spill(self.pruner.root)
        blocked = time.monotonic() - began
        self.clock = SaveClock(began + blocked, max(blocked, self.clock.cost))
        return PendingSave(header, copied, self.journal.mark(), began, blocked)

    def make_durable(self, save: PendingSave) -> None:
        """Writes it and waits. For the last save of a loop or a pause, which has no later one to make up for it."""
        self._write(save)
        if error := self._take_failure():
            self.deliver()
            if isinstance(error, RankLost):
                raise error
            raise StorageError(f"{_explain(error)} The earlier checkpoints are intact.") from error
        self.last, self.retry_at = checkpoint_name(save.header["step"], self.attempt, save.header["serial"]), math.inf
        if save.header["kind"] == "resume":
            self.last_resume = self.last

    def save_crash(self) -> None:
        """Best effort: the error that ended the run is the one that the user needs to see."""
        group, step = self.group, self.state.stamp
        with contextlib.suppress(Exception):
            if isinstance(group, KeyValueGroup):  # it takes all ranks, and the error may have hit only this one
                with group.limited(HURRIED_TIMEOUT):
                    self.serial = max(gather(group, "crash", self.serial))
                    step = group.broadcast("crash", step)
            self._write(self.copy("crash", step=step))
            if error := self._take_failure():
                console.say(f"no crash checkpoint: {_explain(error)}")

    def has_bad_save(self) -> bool:
        """Whether one that is not yet delivered has failed, or has found ruined weights."""
        return any(isinstance(outcome, Exception) or not outcome.healthy for _, outcome in list(self._undelivered))

    def deliver(self, *, to_plugins: bool = True, bad_ones: bool = True) -> None:
        """Tells the plugins and the user of the saves that have ended since the last call.

        Without `bad_ones` it holds off while one has failed or is unhealthy, since all ranks must hear that together.
        """
        while self._undelivered and (bad_ones or not self.has_bad_save()):
            kind, outcome = self._undelivered.popleft()
            if isinstance(outcome, Exception):
                if not self._backoff or kind != "resume":
                    lost = " This best checkpoint is lost." * (kind == "best")
                    self.notices.warn(
                        f"{_explain(outcome)}{lost} The earlier checkpoints are intact, and saving is tried again."
                    )
                self._backoff = min(2 * self._backoff, _LONGEST_RETRY) or _FIRST_RETRY
                self.retry_at = time.monotonic() + self._backoff
                continue
            self._backoff = 0.0
            if to_plugins:
                self.on_saved(outcome)
            if kind != "crash" and not outcome.healthy:
                self.notices.warn_once(
                    "Some weights or moments have turned non-finite. Checkpoints with them are never resumed from."
                )

    def wait(self) -> None:
        if self._thread:
            self.staging.finish_transfers()
            self._thread.join()
            self._thread = None

    def checkpoints(self) -> list[SavedCheckpoint]:
        self.wait()
        return self.pruner.checkpoints()

    def newest_resume_step(self) -> int | None:
        return next((each.step for each in self.checkpoints()[::-1] if each.kind == "resume" and each.healthy), None)

    def close(self, *, abandon: bool) -> None:
        if abandon:
            self._abandoned.set()
        self.wait()
        self.staging.release()

    def _take_failure(self) -> Exception | None:
        """Waits for the save in flight. If it fails, the caller deals with that in place of `deliver`."""
        self.wait()
        if self._undelivered and isinstance(outcome := self._undelivered[-1][1], Exception):
            self._undelivered.pop()
            return outcome
        return None

    def _write(self, save: PendingSave) -> None:
        thread = threading.Thread(target=self._commit, args=(save,), name="pillion-save", daemon=True)
        try:
            thread.start()
            self._thread = thread
        except RuntimeError:  # no thread is to be had
            self.staging.finish_transfers()
            self._commit(save)
        if not save.snapshot.copied:
            self.wait()

    def _commit(self, save: PendingSave) -> None:
        """On the save's thread, like the two methods below."""
        began = time.monotonic()
        time.sleep(_HEAD_START)
        outcome: SavedCheckpoint | Exception
        try:
            contents = save.snapshot.contents(self._abandoned)
            sync, record = functools.partial(self._sync_journal, save), functools.partial(self._record, save)
            outcome = commit.commit(self.pruner.root, save.header, contents, self.group, sync, record)
            if self.group.rank:
                self.pruner.add(outcome)
        except Exception as error:
            outcome = error
            _drop_tracebacks(error)
        save.snapshot.close()
        # This thread competes with training for the processor and the disk; count a tenth of its time.
        waited = (time.monotonic() - began) * (0.1 if save.snapshot.copied else 1)
        self.clock = SaveClock(self.clock.at, save.blocked + waited)
        if not self._abandoned.is_set():
            self._undelivered.append((save.header["kind"], outcome))
            self.wake()

    def _sync_journal(self, save: PendingSave) -> JournalRecord:
        self.journal.sync()
        return JournalRecord(event=save.journal_mark.event, offset=save.journal_mark.offset)

    def _record(self, save: PendingSave, saved: SavedCheckpoint) -> None:
        """On rank 0, before the others hear that the checkpoint is durable."""
        size = sum(file["size"] for file in saved.outline["files"].values())
        times = {"blocked": round(save.blocked, 4), "seconds": round(time.monotonic() - save.began, 4)}
        self.journal.append(Saved(step=saved.step, checkpoint=saved.name, kind=saved.kind, size=size, **times))
        self.pruner.add(saved)
        self.pruner.prune()


def _checked(labels: dict[str, Any]) -> dict[str, Any]:
    try:
        check_labels(labels)
    except ValueError as error:
        raise UsageError(
            f"A plugin's labels for a checkpoint cannot be saved: {error}. Give a few plain JSON values, and leave "
            "the names best, anchors and scored to the built-in plugins."
        ) from None
    return labels


def _explain(error: Exception) -> str:
    return str(error) if isinstance(error, PillionError) else f"Could not write a checkpoint: {error!r}."


def _drop_tracebacks(error: BaseException | None) -> None:
    """Their frames hold views of the staging memory, which could then be neither grown nor freed."""
    while error:
        if not isinstance(error, PillionError | OSError):
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
        error.__traceback__ = None
        error = error.__cause__ or error.__context__
