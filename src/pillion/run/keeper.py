"""Holds a run's current attempt, and begins another when a notebook runs a cell again."""

import importlib
import sys
import weakref
from collections.abc import Callable
from pathlib import Path

from pillion.errors import UsageError
from pillion.group import Group, on_main
from pillion.run import notebook
from pillion.run.attempt import Options
from pillion.run.cursor import Budget
from pillion.run.lifecycle import Lifecycle
from pillion.run.loop.iterators import Loops
from pillion.run.ranks.keyvalue import find_group
from pillion.state.tracked import Tracked
from pillion.store.folder import RunFolder

rehearsal = importlib.import_module("pillion.rehearsal")
_in_notebook: weakref.WeakValueDictionary[Path, "Keeper"] = weakref.WeakValueDictionary()


class Keeper:
    def __init__(self, options: Options) -> None:
        self.options: Options = rehearsal.adjust(options)
        self._rehearsing = self.options is not options
        self.is_open = False
        self._life: Lifecycle | None = None
        self._tracked = Tracked()
        self._group: Group | None = None
        self.cell: int | None = None
        self._loop_cell: int | None = None
        self._stop_watching: Callable[[], None] = lambda: None

    def relocate(self, choose: Callable[[Options], Path]) -> None:
        if not self._rehearsing:
            group = find_group()
            self._group = group if group.size > 1 else None  # the script may yet join other processes
            self.options.folder = RunFolder(on_main(group, "folder", lambda: str(choose(self.options))))

    def start(self) -> None:
        if self.is_open and self.cell == notebook.cell():
            raise UsageError(f"{self.options.folder.path} is already started. Call start() once, or use `with`.")
        if (earlier := _in_notebook.get(self.options.folder.path)) and earlier.cell != notebook.cell():
            earlier.close(None)  # the cell that starts the run is being run again
        self._tracked = Tracked()
        self._begin()
        self.is_open, self.cell = True, notebook.cell()
        if notebook.shell():
            _in_notebook[self.options.folder.path] = self
            self._stop_watching = notebook.after_each_cell(self._after_cell)

    def close(self, error: BaseException | None) -> None:
        if self.is_open:
            self.is_open = False
            self._stop_watching()
            self.last().close(error)

    def last(self) -> Lifecycle:
        if self._life is None:
            raise UsageError("This run has not started. Write `with pillion.Run(...) as run:`, or call run.start().")
        return self._life

    def for_logging(self) -> Lifecycle:
        life = self._life or self.last()
        if life.session.closed or life.phases.departure:
            if sys.exception() is not None and self.is_open:
                return life  # in a `finally` or an `except`: the error on its way out must not be displaced
            life = self.reopened()
            life.phases.settle()
        return life

    def reopened(self) -> Lifecycle:
        """A pause or an error ends the attempt. If the script or the notebook goes on, that is a new one."""
        if self.last().session.closed:
            if not self.is_open:
                raise UsageError(f"{self.options.folder.path} is closed. Use the run inside its `with` block.")
            self._restart()
        return self.last()

    def loops(self, budget: Budget) -> Loops:
        life = self.reopened()
        if self._loop_cell != notebook.cell() and not life.phases.active and not life.phases.can_follow(budget):
            life.close(None)
            life = self.reopened()
        self._loop_cell = notebook.cell()
        return life.loops

    def _begin(self) -> None:
        self.options.group, self._group = self._group or find_group(), None
        self._life = Lifecycle(self.options, self._tracked)
        self.options.resume = "auto"
        if self._rehearsing:
            rehearsal.attach_probe(self._life.session)
        self._life.start()

    def _restart(self) -> None:
        before = self.last()
        if before.session.cursor.step and before.phases.saver.checkpointer.newest_resume_step() is None:
            raise UsageError(
                f"{self.options.folder.path} has no resume point, and what is tracked has already been trained. "
                "Build it again, and start a new Run on the same folder."
            )
        self._begin()
        self._tracked.watch(self._tracked.encode())
        self.last().session.settings = before.session.settings

    def _after_cell(self, error: BaseException | None) -> None:
        life = self.last()
        if not life.session.closed:
            if error is not None and (life.phases.departure or life.phases.active):
                life.close(error)
            else:
                life.phases.settle()
            life.signals.uninstall()
