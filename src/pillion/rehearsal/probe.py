"""The plugin that reports from inside a rehearsed script, and holds the script still to be killed."""

import contextlib
import dataclasses
import json
import os
import signal
import sys
import time
from typing import Any, ClassVar

from pillion.frameworks import repeatable
from pillion.plugins.base import Plugin
from pillion.plugins.view import RunView
from pillion.rehearsal.plan import Plan
from pillion.run.loop.plugin_view import PluginView
from pillion.run.options import Options

_PATIENCE = 60.0
"""Seconds that a halted script waits for the command's SIGKILL, which cannot reach a rank on another host."""


class Probe(Plugin):
    """Of several runs in one script, the first whose loop begins is the one that is watched."""

    order: ClassVar[int] = 1000  # last, to see what the others have done

    def __init__(self, plan: Plan, real: Options) -> None:
        self._plan, self._real = plan, real
        self.watching = False

    def on_start(self, run: RunView) -> None:
        assert isinstance(run, PluginView)
        self.inside = run.internals
        self._plan.report(self.inside.group.rank).touch()

    def on_loop(self, run: RunView) -> None:
        if not self.watching and Plan.from_environment().job:
            self.watching = True
            os.environ.update(dataclasses.replace(self._plan, job=None).environment())
            folders = {"folder": str(run.path), "real_folder": str(self._real.folder.path)}
            self.tell(**folders, resume=self._real.resume, repeatable=repeatable.is_on())

    def tell(self, **facts: Any) -> None:
        with self._plan.report(self.inside.group.rank).open("a") as file:
            file.write(json.dumps(facts) + "\n")

    def halt(self, run: RunView) -> None:
        """Never returns. No exception would do: `finally` blocks and the rest of a shell script must not run."""
        run.checkpoints()
        self.inside.journal.flush()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):
                stream.flush()
        self._plan.halted(self.inside.group.rank, self.inside.group.size).touch()
        try:
            time.sleep(_PATIENCE)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)


def script_error() -> BaseException | None:
    """Inside `on_close`: the error that the script is ending with."""
    error = sys.exception() or getattr(sys, "last_value", None)
    return None if isinstance(error, SystemExit) and error.code in (None, 0) else error
