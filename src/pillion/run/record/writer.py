"""What only rank 0 does to the folder: it holds the lock, checks the config, and writes the journal."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pillion.errors import UsageError
from pillion.events import Event, Position, Start
from pillion.history import verify
from pillion.plugins.base import Sink
from pillion.run.record import naming, sinks
from pillion.run.record.environment import Environment
from pillion.state import config as configs
from pillion.store import commit, files, lineage
from pillion.store.journal import Journal

if TYPE_CHECKING:
    from pillion.run.attempt import Options

_PULSE_EVERY = 0.25
_POSITION_EVERY = 0.75
_BEAT_EVERY = 3.0


class Ownership:
    def __init__(self, options: "Options") -> None:
        self._options, self._folder = options, options.folder
        self._undo = contextlib.ExitStack()
        self._closing = threading.Event()
        self._pulse: threading.Thread | None = None
        self._feeders: list[sinks.SinkFeeder] = []
        existed = os.path.exists(self._folder.path)
        self._lock = self._folder.lock()
        self._undo.callback(self._folder.unlock, remove_folder=not existed)
        self.notes: list[str] = []
        """For the line that announces the start."""

    def claim(self) -> dict[str, Any]:
        """Returns what the other ranks need to know."""
        folder, options = self._folder, self._options
        # A job that its launcher restarts goes on with the run that it began, whatever it was first told.
        restarted = naming.is_restart() or naming.is_own(folder, options.launch)
        for plugin in options.plugins:
            plugin.on_folder(folder.path, options.resume == "fresh" and not restarted)
        own = naming.is_own(folder, options.launch)
        if folder.holds_run() and options.resume == "never" and not own:
            raise UsageError(
                f'{folder.path} already holds a run, and resume="never". Use another folder, resume="auto" to '
                'continue that run, or resume="fresh" to move it aside.'
            )
        if folder.holds_run() and options.resume == "fresh" and not own:
            self.notes.append(f"the old one is now {folder.move_aside()}")
            old, self._lock = self._lock, folder.lock()
            old.close()
        if not folder.holds_run():
            folder.create(options.config, options.launch)
            self._undo.callback(folder.unmake)
        record, segments = folder.record(), lineage.segments(folder)
        self.previous = segments[-1].start if segments else None
        known = self.previous.config if self.previous else record["config"]
        changes = configs.check(folder.path, known, options.config, options.allow_change)
        self.notes += [f"{key}: {configs.show(old)} -> {configs.show(new)}" for key, old, new in changes[:4]]
        config_changed = bool(configs.changes(record["config"], options.config))
        return {"path": str(folder.path), "id": record["id"], "config_changed": config_changed}

    def open_attempt(self, step: int, parent: dict[str, Any] | None, warn: Callable[[str], None]) -> int:
        folder = self._folder
        commit.sweep(folder.checkpoints)
        folder.sweep()
        self._number = number = folder.claim_attempt()
        self._undo.callback(folder.withdraw, number)
        self.environment = Environment(folder.attempt(number))
        path, code = folder.journal(number), self.environment.code
        with files.explained("write", path):
            self.journal = Journal(path, lambda error: warn(f"Could not write {path}: {error}. It is tried again."))
            self._undo.callback(self._close_journal_quietly)
            self.journal.append(Start(step=step, attempt=number, parent=parent, config=self._options.config, code=code))
            self.journal.flush()
        for damage in itertools.islice(verify.damage_to_history(folder), 3):
            warn(f"{damage} Training goes on, since only the record of past steps is hit.")
        return number

    def begin(
        self, position: Callable[[], Position | None], pause: Callable[[], None], warn: Callable[[str], None]
    ) -> None:
        given = [each for each in self._options.plugins if isinstance(each, Sink)]
        self._feeders = [sinks.SinkFeeder(each, self.journal, warn) for each in given]
        self._pulse = threading.Thread(
            target=self._keep_pulsing, args=(position, pause), name="pillion-pulse", daemon=True
        )
        self._pulse.start()

    def _keep_pulsing(self, position: Callable[[], Position | None], pause: Callable[[], None]) -> None:
        request = self._folder.pause_request(self._number)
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
            with files.explained("write", self._folder.journal(self._number)):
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
