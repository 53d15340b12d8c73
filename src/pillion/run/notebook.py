"""Under IPython, a run stays open across cells, and any cell can be run again."""

import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pillion import console

_by_folder: weakref.WeakValueDictionary[Path, "Cells"] = weakref.WeakValueDictionary()


def _cell() -> int | None:
    """Changes with each cell that is run. None outside a notebook."""
    return getattr(console.notebook(), "execution_count", None)


class Cells:
    """Knows in which cells one `Run` was started and last began a loop, and calls it back after each cell."""

    def __init__(self, close: Callable[[None], None], after_cell: Callable[[BaseException | None], None]) -> None:
        self.close_run, self._after_cell = close, after_cell
        self._started_in: int | None = None
        self._looped_in: int | None = None
        self._watching: list[bool] = []

    def is_first(self) -> bool:
        """Whether this is the cell that started the run. Outside a notebook, it always is."""
        return self._started_in == _cell()

    def is_new_for_loop(self) -> bool:
        """Called as a loop begins. True if the last one began in another cell, which this may be a second run of."""
        before, self._looped_in = self._looped_in, _cell()
        return before != self._looped_in

    def watch(self, folder: Path) -> None:
        self._started_in = _cell()
        if not (shell := console.notebook()):
            return
        _by_folder[folder] = self
        self._watching = watching = [True]

        def after(result: Any) -> None:
            if watching:
                self._after_cell(getattr(result, "error_in_exec", None))
            if not watching:
                shell.events.unregister("post_run_cell", after)

        shell.events.register("post_run_cell", after)

    def stop_watching(self) -> None:
        self._watching.clear()


def close_earlier_run(folder: Path) -> None:
    """The cell that starts a run may be running again, while the `Run` of its first time still has the folder."""
    if (earlier := _by_folder.get(folder)) and not earlier.is_first():
        earlier.close_run(None)
