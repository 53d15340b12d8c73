"""What all trackers share: the plugin that the run holds, and the connection that its sender holds."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import re
import shlex
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol

import pydantic_core
import xxhash
from pydantic import Field

from pillion.errors import PillionError, UsageError
from pillion.events import End, Event, Status
from pillion.plugins.base import Sink
from pillion.plugins.sinks.backlog import Sent
from pillion.plugins.view import RunView
from pillion.state import masking
from pillion.store import lineage
from pillion.store.folder import RunFolder

if TYPE_CHECKING:
    from pillion.history.reader import History

Timeout = Annotated[float, Field(ge=0, le=1e6)]

STALL_SECONDS = 15.0
"""A call that has neither returned nor computed for this long counts as hanging."""


class TrackerError(PillionError):
    """A tracker is down, hangs or refuses what it is sent."""


class Listener(Protocol):
    """How a connection reaches the run. Safe from any thread."""

    def problem(self, message: str) -> None: ...

    def pause(self) -> None: ...


class Connection(ABC):
    """One run in one tracker. It is made in the sender's process, where it may block, print and draw random numbers."""

    sent: Sent
    """How much of the journal the tracker holds. It is kept with the tracker's data, so it cannot outlive them."""
    where: str
    """For people: where the run can be found."""
    can_forget: ClassVar[bool] = False

    def forget(self, step: int) -> None:
        """Drop every point from this step on. Called before the first `send`."""

    @abstractmethod
    def send(self, events: Sequence[Event], sent: Sent) -> None:
        """Deliver these metrics and media, and then store `sent`."""

    def check(self) -> None:
        """For a client that delivers in the background: raise if it has given up. Called after every round."""

    @abstractmethod
    def close(self, status: Status) -> None: ...


class Tracker(Sink):
    """A sink whose client library runs in a process of its own, which reads the journal.

    On a thread, a client would take the interpreter's lock from training, and MLflow's would change the numbers: it
    draws from Python's global generator.
    """

    package: ClassVar[str]
    timeout: float

    def connect(self, run: "History", listener: Listener) -> Connection:
        raise NotImplementedError

    def require_package(self) -> None:
        spec = importlib.util.find_spec(self.package)
        if spec is None or spec.origin is None:  # a folder of logs by that name is found too
            raise UsageError(f'{type(self).__name__} needs its client library: pip install "pillion[{self.name}]".')

    def options(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return pydantic_core.to_jsonable_python({field.name: getattr(self, field.name) for field in fields})

    def log_file(self, run: Path) -> Path:
        """Takes what the client library prints. Whoever is sending holds a lock on it."""
        destination = {name: value for name, value in self.options().items() if isinstance(value, str)}
        digest = xxhash.xxh32_hexdigest(json.dumps(destination).encode())
        return run / "trackers" / f"{self.name}-{digest}.log"

    def on_start(self, run: RunView) -> None:
        self.require_package()
        self._run, self._folder, self._cwd = run, RunFolder(run.path), os.getcwd()
        self._attempt = self._folder.attempts()[-1]
        self._process: subprocess.Popen[bytes] | None = None
        self._trains = False

    def on_loop(self, run: RunView) -> None:
        self._trains = True  # an attempt that is refused before this leaves no trace, in the tracker either

    def supervise(self) -> None:
        """Called often on the sink's thread, in place of `write`. Raises what went wrong since the last call."""
        if self._process is None and self._trains:
            self._launch()
        self._listen()

    def flush(self) -> None:
        last = lineage.last_event(self._folder.journal(self._attempt))
        if self._process is None and isinstance(last, End):
            self._launch()
        if process := self._process:
            try:
                process.wait(self.timeout)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
                self._listen(f"it had not caught up after timeout={self.timeout:g} seconds")
            self._listen()

    def extra_time(self) -> float:
        return self.timeout

    def _launch(self) -> None:
        log = self.log_file(self._folder.path)
        log.parent.mkdir(exist_ok=True)
        job = {
            "tracker": self.name,
            "options": self.options(),
            "run": str(self._folder.path),
            "id": self._run.id,
            "attempt": self._attempt,
            "parent": os.getpid(),
            "stall": STALL_SECONDS,
        }
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pillion.plugins.sinks.sender"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=output,
                cwd=self._cwd,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "PILLION_JOB": json.dumps(job)},
                start_new_session=True,  # so that it outlives a kill, and tells the tracker of it
            )
        assert self._process.stdout
        os.set_blocking(self._process.stdout.fileno(), False)

    def _listen(self, on_death: str | None = None) -> None:
        if (process := self._process) is None or process.stdout is None or process.stdout.closed:
            return
        code = process.poll()  # before reading, or its last words could be missed
        messages = [json.loads(line) for line in (process.stdout.read() or b"").splitlines()]
        problems = [message["problem"] for message in messages if "problem" in message]
        if any("pause" in message for message in messages):
            self._run.pause()
        if code is not None:
            process.stdout.close()
        if code:
            self._process = None  # so that another is started
            problems.append(on_death or f"its process ended with status {code}")
        if problems:
            command = f"pillion sync {shlex.quote(str(self._folder.path))} --to {self.name}"
            raise TrackerError(
                f"failed: {problems[0]} (more in {self.log_file(self._folder.path)}). Training does not wait for it. "
                f"It catches up when it can, or afterwards with `{command}`"
            )


def describe(error: BaseException) -> str:
    return masking.mask_text(f"{type(error).__name__}: {error}")[:500].rstrip(". \n")


def safe_name(name: str, longest: int = 250) -> str:
    """A relative path of plain characters. Any other name gets a hash, so that two never become one.

    >>> safe_name("val/recall_5"), safe_name("recall@5")
    ('val/recall_5', 'recall_5-5c9e3628')
    """
    parts = [re.sub(r"^\.+|[^\w.\- :]", "_", part) or "_" for part in name.split("/")]
    if (safe := "/".join(parts)) == name and len(name.encode()) <= longest:
        return name
    return f"{safe.encode()[: longest - 9].decode(errors='ignore')}-{xxhash.xxh32_hexdigest(name.encode())}"
