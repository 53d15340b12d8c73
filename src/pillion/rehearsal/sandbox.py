"""Starts the user's command in a scratch folder, and kills it when its probe has halted it."""

import contextlib
import itertools
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil

from pillion.errors import PillionError
from pillion.rehearsal.plan import Plan
from pillion.store import files, lineage

_POLL_EVERY = 0.02
_DYING = 30.0
"""The longest wait for killed processes to give back their locks and devices."""
_TAIL_BYTES, _TAIL_LINES = 8000, 25


class RehearsalFailed(PillionError):
    """The user's command did not get as far as it had to."""


@dataclass
class Verdict:
    passed: bool
    headline: str
    details: list[str]


@dataclass
class Take:
    """One start of the command."""

    command: Sequence[str]
    status: int | None
    """None if it was killed as planned."""
    reports: list[list[dict[str, Any]]]
    """What each rank told. It is empty where no run was started."""
    output: list[str]
    """The last lines."""

    @property
    def opening(self) -> dict[str, Any]:
        """`folder`, `real_folder`, `resume` and `repeatable` of the run whose loop began, if one did."""
        return self.reports[0][0] if self.reports and self.reports[0] else {}

    def failure(self) -> str:
        if self.status:
            how = f"exit status {self.status}" if self.status > 0 else f"signal {-self.status}"
            problem = f"failed with {how}."
        elif not self.reports:
            problem = (
                "ended without starting a pillion.Run. Give the command that trains, and let it pass its environment "
                "on to the script."
            )
        elif not self.opening:
            problem = "started a run, and no loop of run.steps, run.epochs or run.batches had anything to do."
        else:
            problem = "ended in the middle of its run."
        shown = "".join(f"\n  | {line}" for line in self.output)
        return f"`{shlex.join(self.command)}` {problem}" + (f" Its last output:{shown}" if shown else "")

    def require_halted(self) -> None:
        if self.status is not None:
            raise RehearsalFailed(self.failure())


class Sandbox:
    def __init__(self, command: Sequence[str], scratch: Path) -> None:
        self.command, self.scratch = command, scratch
        self.variables: dict[str, str] = {}
        """To add to the command's environment."""
        self._numbers = itertools.count(1)

    def plan(self, job: Literal["drill", "replay"], runs: str, **options: Any) -> Plan:
        """Starts with the same name for `runs` go on from each other."""
        return Plan(job, str(self.scratch / runs), str(self.scratch / f"start-{next(self._numbers)}"), options)

    def play(self, plan: Plan) -> Take:
        log = Path(plan.reports, "output")
        log.parent.mkdir()
        process = self._start(plan, log)
        try:
            while (status := process.poll()) is None and not plan.all_halted():
                time.sleep(_POLL_EVERY)
        finally:
            _kill_tree(process)
        paths = itertools.takewhile(Path.exists, map(plan.report, itertools.count()))
        reports = [[json.loads(line) for line in lineage.lines(path)] for path in paths]
        return Take(self.command, None if plan.all_halted() else status, reports, _tail(log))

    def _start(self, plan: Plan, log: Path) -> subprocess.Popen[bytes]:
        # Sinks are left out by the run. This is for a script that calls Weights & Biases itself.
        environment = {**os.environ, **self.variables, **plan.environment(), "WANDB_MODE": "disabled"}
        with log.open("wb") as output:
            try:
                return subprocess.Popen(
                    self.command,
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                raise RehearsalFailed(
                    f"Could not start `{self.command[0]}`: {error.strerror}. After `--`, write the command as you "
                    "would in a shell, without quotes around it: -- python train.py --lr 0.1"
                ) from None


@contextlib.contextmanager
def sandboxed(command: Sequence[str]) -> Iterator[Sandbox]:
    """However it ends, short of SIGKILL, neither a process nor a scratch file is left."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, _leave)
                stack.callback(signal.signal, number, signal.SIG_DFL)
        with files.explained("make a scratch folder in", Path(tempfile.gettempdir())):
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="pillion-", ignore_cleanup_errors=True))
        yield Sandbox(command, Path(scratch))


def _leave(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)  # `timeout` sends it twice, and the second would cut the clean-up short
    sys.exit(128 + number)


def _kill_tree(process: subprocess.Popen[bytes]) -> None:
    """The launcher goes first, or it would restart its ranks. They may be in process groups of their own."""
    descendants = psutil.Process(process.pid).children(recursive=True) if process.returncode is None else []
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for each in descendants:
        with contextlib.suppress(psutil.Error):
            each.kill()
    process.wait()
    deadline = time.monotonic() + _DYING
    while any(map(_lingers, descendants)) and time.monotonic() < deadline:
        time.sleep(_POLL_EVERY)


def _lingers(process: psutil.Process) -> bool:
    """An orphan stays a zombie where nothing reaps it, and holds its files until its last thread is gone."""
    try:
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False


def _tail(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
        return [line for line in file.read().decode(errors="replace").splitlines() if line.strip()][-_TAIL_LINES:]
