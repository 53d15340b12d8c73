"""One start of a run, as far as its folder goes: the lock, the config check, the journal and its sinks."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from pillion.errors import NotFound, UsageError
from pillion.events import Event, Position, Start
from pillion.plugins.base import Plugin, Sink
from pillion.run import naming, origin, sinks
from pillion.run.environment import Environment
from pillion.state import config as configs
from pillion.store import commit, files, lineage
from pillion.store.folder import RunFolder
from pillion.store.journal import Journal

ResumeMode = Literal["auto", "must", "never", "fresh"]

_PULSE_EVERY = 0.25
_POSITION_EVERY = 0.75
_BEAT_EVERY = 3.0


def resume_mode(resume: str) -> ResumeMode:
    """PILLION_RESUME decides where the script leaves the choice open."""
    source = "resume"
    if resume == "auto" and os.environ.get("PILLION_RESUME"):
        source, resume = "PILLION_RESUME", os.environ["PILLION_RESUME"].strip().lower()
    if resume not in get_args(ResumeMode):
        raise UsageError(f'{source} must be "auto", "must", "never" or "fresh", not {resume!r}.')
    return resume  # type: ignore[return-value]


@dataclass
class Options:
    folder: RunFolder
    config: dict[str, Any]
    plugins: Sequence[Plugin]
    resume: ResumeMode
    allow_change: tuple[str, ...]
    launch: str | None


class Attempt:
    """Made whole or not at all: whatever refuses a start leaves the folder as it was."""

    def __init__(self, options: Options, warn: Callable[[str], None]) -> None:
        self.folder = folder = options.folder
        self.moved_to: Path | None = None
        self.changes: list[configs.Change] = []
        self._undo = contextlib.ExitStack()
        self._closing = threading.Event()
        self._pulse: threading.Thread | None = None
        existed = folder.path.exists()
        self._lock = folder.lock()
        try:
            self._claim(options, existed)
            self.origin = origin.find(folder)
            if options.resume == "must" and self.origin.latest is None:
                raise _nothing_to_resume(folder)
            commit.sweep(folder.checkpoints)
            self.number = folder.claim_attempt()
            self._undo.callback(folder.withdraw, self.number)
            self.environment = Environment(folder.attempt(self.number))
            self._open_journal(options.config, warn)
        except BaseException:
            self._undo.close()
            self._lock.release()
            raise
        self._feeders: list[sinks.SinkFeeder] = []

    def _claim(self, options: Options, existed: bool) -> None:
        folder = self.folder
        if not folder.holds_run():
            self._undo.callback(folder.unlock, remove_folder=not existed)
        for plugin in options.plugins:
            plugin.on_folder(folder.path, options.resume == "fresh" and not naming.is_restart())
        # A job that its launcher restarts goes on with the run that it began, whatever it was first told.
        own = folder.holds_run() and naming.is_restart() and (options.launch or "") == folder.record().get("launch")
        if folder.holds_run() and options.resume == "never" and not own:
            raise UsageError(
                f'{folder.path} already holds a run, and resume="never". Use another folder, resume="auto" to '
                'continue that run, or resume="fresh" to move it aside.'
            )
        if folder.holds_run() and options.resume == "fresh" and not own:
            self.moved_to = folder.move_aside()
            old, self._lock = self._lock, folder.lock()
            old.close()
        if not folder.holds_run():
            folder.create(options.config, options.launch)
            self._undo.callback(folder.unmake)
        record, segments = folder.record(), lineage.segments(folder)
        self.id: str = record["id"]
        self.previous = segments[-1].start if segments else None
        self.config_changed = bool(configs.changes(record["config"], options.config))
        known = self.previous.config if self.previous else record["config"]
        self.changes = configs.check(folder.path, known, options.config, options.allow_change)

    def _open_journal(self, config: dict[str, Any], warn: Callable[[str], None]) -> None:
        path = self.folder.journal(self.number)
        step = self.origin.latest.checkpoint.step if self.origin.latest else 0
        start = Start(
            step=step, attempt=self.number, parent=self.origin.parent, config=config, code=self.environment.code
        )
        with files.explained("write", path):
            self.journal = Journal(path, lambda error: warn(f"Could not write {path}: {error}. It is tried again."))
            self._undo.callback(self._close_journal_quietly)
            self.journal.append(start)
            self.journal.flush()

    def begin(
        self,
        plugins: Sequence[Plugin],
        position: Callable[[], Position | None],
        pause: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        path = self.folder.journal(self.number)
        self._feeders = [sinks.SinkFeeder(each, path, warn) for each in plugins if isinstance(each, Sink)]
        self._pulse = threading.Thread(
            target=self._keep_pulsing, args=(position, pause), name="pillion-pulse", daemon=True
        )
        self._pulse.start()

    def _keep_pulsing(self, position: Callable[[], Position | None], pause: Callable[[], None]) -> None:
        request = self.folder.pause_request(self.number)
        reported, beaten, shown = 0.0, time.monotonic(), None
        while not self._closing.wait(_PULSE_EVERY):
            now = time.monotonic()
            if os.path.exists(request):
                pause()
            if now - beaten >= _BEAT_EVERY:
                beaten = now
                self._lock.beat()
            if now - reported >= _POSITION_EVERY and (event := position()) and (event.step, event.epoch) != shown:
                reported, shown = now, (event.step, event.epoch)
                self.journal.append(event)

    def stop_pulsing(self) -> None:
        self._closing.set()
        if self._pulse:
            self._pulse.join()

    def close(self, last: Event, *, hurry: bool) -> None:
        try:
            self.journal.append(last)
            with files.explained("write", self.folder.journal(self.number)):
                self.journal.close()
        finally:
            sinks.close_all(self._feeders, 0 if hurry else sinks.CLOSE_PATIENCE)
            self._lock.release()

    def withdraw(self) -> None:
        """Leave no trace of an attempt that was refused before it trained."""
        sinks.close_all(self._feeders)
        self._undo.close()
        self._lock.release()

    def _close_journal_quietly(self) -> None:
        with contextlib.suppress(OSError):
            self.journal.close()


def _nothing_to_resume(folder: RunFolder) -> NotFound:
    return NotFound(f'{folder.path} has no resume point, and resume="must". Check the path, or use resume="auto".')
