"""What only rank 0 does to the folder: it holds the lock, checks the config, and writes the journal."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from pillion import console
from pillion.errors import UsageError
from pillion.events import End, Event, Position, Start
from pillion.history import fork, verify
from pillion.plugins.base import Sink
from pillion.run.options import Options
from pillion.run.record import naming, sinks
from pillion.run.record.environment import Environment
from pillion.state import config as configs
from pillion.store import commit, files, lineage
from pillion.store.journal import Journal, Mark

_PULSE_EVERY = 0.25
_POSITION_EVERY = 0.75
_BEAT_EVERY = 3.0
_CHANGES = 20

Warn = Callable[[str], None]


class NoJournal:
    """Stands in for the journal on the ranks other than 0."""

    def append(self, event: Event) -> None: ...

    def append_metrics(self, step: int, when: float, values: dict[str, Any]) -> None: ...

    def mark(self) -> Mark:
        return Mark()

    def flush(self) -> None: ...

    sync = flush


class Writer:
    """What an attempt does to its folder. This base does nothing, and serves the ranks other than 0."""

    journal: Journal | NoJournal = NoJournal()
    code = ""
    """A digest of the user's source files."""

    def claim(self) -> Any:
        """Locks the folder and checks the config. Returns what the other ranks need to know."""

    def open_attempt(self, step: int, parent: dict[str, Any] | None, warn: Warn) -> Any:
        """Begins the journal. Returns the attempt's number."""

    def start_threads(self, position: Callable[[], Position | None], pause: Callable[[], None], warn: Warn) -> None:
        """One for each sink, and the pulse: it beats for the lock, records the position, and hears `pillion pause`."""

    def announce(self, step: int | None, *, trains: bool) -> None:
        """Says, once, where the run starts. `step` is None for a new one."""

    def note_parameters(self, counts: dict[str, dict[str, int]]) -> None: ...

    def stop_pulsing(self) -> None: ...

    def close(self, last: End, *, hurry: bool) -> None: ...

    def withdraw(self) -> None:
        """Leaves no trace of an attempt that was refused before it trained."""


class FolderWriter(Writer):
    """The `Writer` of rank 0. It owns the lock, the journal, the record of the environment, and the sinks' threads."""

    def __init__(self, options: Options) -> None:
        self._options, self._folder = options, options.folder
        self._undo = contextlib.ExitStack()
        self._closing = threading.Event()
        self._pulse: threading.Thread | None = None
        self._feeders: list[sinks.SinkFeeder] = []
        self._notes: list[str] = []
        self._announced = False

    def claim(self) -> dict[str, Any]:
        existed = os.path.exists(self._folder.path)
        self._lock = self._folder.lock()
        self._undo.callback(lambda: self._lock.release())
        self._undo.callback(self._folder.unlock, remove_folder=not existed)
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
            self._notes.append(f"the old one is now {folder.move_aside()}")
            old, self._lock = self._lock, folder.lock()
            old.close()
        if not folder.holds_run():
            folder.create(options.config, options.launch)
            self._undo.callback(folder.unmake)
        record, segments = folder.record(), lineage.segments(folder)
        self._previous = segments[-1].start if segments else None
        known = self._previous.config if self._previous else record["config"]
        allowed = ("*",) if fork.is_unstarted(record, segments) else options.allow_change
        changes = configs.check(folder.path, known, options.config, allowed)
        self._notes += [f"{key}: {configs.show(old)} -> {configs.show(new)}" for key, old, new in changes[:_CHANGES]]
        self._notes += [f"and {len(changes) - _CHANGES} more"] if len(changes) > _CHANGES else []
        config_changed = bool(configs.changes(record["config"], options.config))
        return {"path": str(folder.path), "id": record["id"], "config_changed": config_changed}

    def open_attempt(self, step: int, parent: dict[str, Any] | None, warn: Warn) -> int:
        folder = self._folder
        commit.sweep(folder.checkpoints)
        folder.sweep()
        self._number = number = folder.claim_attempt()
        self._undo.callback(folder.withdraw, number)
        commit.probe(folder.checkpoints)
        self._environment = Environment(folder.attempt(number))
        path = folder.journal(number)
        self.code = code = self._environment.code
        with files.explained("write", path):
            self.journal: Journal = Journal(
                path, lambda error: warn(f"Could not write {path}: {error}. It is tried again.")
            )
            self._undo.callback(self._close_journal_quietly)
            self.journal.append(Start(step=step, attempt=number, parent=parent, config=self._options.config, code=code))
            self.journal.flush()
        for damage in itertools.islice(verify.damage_to_history(folder), 3):
            warn(f"{damage} Training goes on, since only the record of past steps is hit.")
        return number

    def start_threads(self, position: Callable[[], Position | None], pause: Callable[[], None], warn: Warn) -> None:
        given = [each for each in self._options.plugins if isinstance(each, Sink)]
        self._feeders = [sinks.SinkFeeder(each, self.journal, warn) for each in given]
        self._pulse = threading.Thread(
            target=self._keep_pulsing, args=(position, pause, warn), name="pillion-pulse", daemon=True
        )
        self._pulse.start()

    def announce(self, step: int | None, *, trains: bool) -> None:
        if self._announced:
            return
        self._announced, name = True, self._folder.shown
        changed = self._previous and self._previous.code != self.code
        notes = [*self._notes, *(["the code has changed since"] if changed else [])]
        if step is None:
            line = f"new run in {name}" + (", which had no resume point yet" if self._previous else "")
        elif trains:
            line = f"resumed {name} at step {step}"
        else:
            line = f"{name} has already finished, at step {step}"
            notes += [] if changed else ["same code"]
        console.say(line + (f" ({'; '.join(notes)})" if notes else ""))

    def note_parameters(self, counts: dict[str, dict[str, int]]) -> None:
        self._environment.update(counts)

    def _keep_pulsing(self, position: Callable[[], Position | None], pause: Callable[[], None], warn: Warn) -> None:
        request = self._folder.pause_request(self._number)
        reported, beaten, shown = 0.0, time.monotonic(), None
        while not self._closing.wait(_PULSE_EVERY):
            now = time.monotonic()
            if os.path.exists(request):
                pause()
            if now - beaten >= _BEAT_EVERY:
                beaten = now
                if self._lock.is_lost():
                    warn(f"Another start took this one for dead, and now writes {self._folder.path}. This one pauses.")
                    return pause()
                self._lock.beat()
            if now - reported >= _POSITION_EVERY and (event := position()) and (event.step, event.epoch) != shown:
                reported, shown = now, (event.step, event.epoch)
                self.journal.append(event)

    def stop_pulsing(self) -> None:
        self._closing.set()
        if self._pulse:
            self._pulse.join()

    def close(self, last: End, *, hurry: bool) -> None:
        try:
            if last.epilogue:  # a rerun's history branches off here, after what the code behind the loops has logged
                mark = self.journal.mark()
                with contextlib.suppress(OSError):
                    self.journal.flush()
                last.epilogue.update(event=mark.event, offset=mark.offset)
            self.journal.append(last)
            with files.explained("write", self._folder.journal(self._number)):
                self.journal.close()
        finally:
            sinks.close_all(self._feeders, 0 if hurry else sinks.CLOSE_PATIENCE)
            self._lock.release()

    def withdraw(self) -> None:
        sinks.close_all(self._feeders)
        self._undo.close()

    def _close_journal_quietly(self) -> None:
        with contextlib.suppress(OSError):
            self.journal.close()
