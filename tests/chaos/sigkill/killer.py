"""Kills an attempt from outside at a random moment, and tells what it was doing then.

A prune takes a tiny share of a run's time, so some kills are aimed. The attempt rings a bell as it enters the activity
and goes on, and the kill follows after a random share of the time that the activity takes.
"""

import contextlib
import dataclasses
import faulthandler
import functools
import multiprocessing
import multiprocessing.connection
import os
import pkgutil
import signal
import time

import numpy as np
import psutil

from tests import ranks
from tests.chaos.sigkill import loops

ACTIVITIES = {
    "prune": ["pillion.store.commit.remove"],
    "download": ["pillion.store.remote.download.fetch_file"],
    "restore": [
        "pillion.run.checkpoints.find.find",
        "pillion.state.tracked.Tracked.restore",
        "pillion.run.checkpoints.resume.Resume.seek",
    ],
    "start-up": ["pillion.run.run.Run.start"],
    "rollback": ["pillion.run.checkpoints.rollback.go_back"],
    "save: copy": ["pillion.run.checkpoints.saver.Saver.copy"],
    "shut-down": ["pillion.run.attempt.Attempt.close"],
    "save: write": ["pillion.store.commit.commit"],
    "upload": ["pillion.store.remote.upload.Upload.advance"],
    "elsewhere": ["tests.chaos.sigkill.loops.train"],
}
"""The functions that make up each. Several can be under way at once, and a kill counts for the first of them."""

LINGERING = 120
"""Seconds after which a process that has outlived its attempt is a stray."""
_PATIENCE = 300


@dataclasses.dataclass
class Aim:
    activity: str
    """If it does not come, the kill is aimed at the shut-down."""
    entry: int
    """How many times the activity is let through first."""
    delay: float
    """In units of the time that the activity takes."""
    rank: int
    scope: str
    """What is killed: the "process", its "group" with the loader's workers, or the "machine" with the trackers too."""


class Board:
    """A shared file, where each rank notes which activities it is inside and how long they take."""

    def __init__(self, path, size):
        self._path = path
        np.zeros((size, len(ACTIVITIES)), [("depth", int), ("seconds", float)]).tofile(path)

    def rows(self, rank):
        rows = np.memmap(self._path, [("depth", int), ("seconds", float)], "r+").reshape(-1, len(ACTIVITIES))
        return dict(zip(ACTIVITIES, rows[rank], strict=True))


def attempt(job, home, board, aim=None):
    """Returns each rank's outcome, and where the kill landed: None if the attempt was over before it."""
    bell, rope = multiprocessing.Pipe(duplex=False)
    with bell, rope:
        children = ranks.launch(_watched, job, home, board, aim, rope, size=job.ranks)
        processes = [child.process for child in children]
        is_dead = aim is not None and _kill(processes[aim.rank], home, board.rows(aim.rank), aim, bell)
        if is_dead:
            for process in processes:  # as torchrun does
                process.terminate()
            groups = {process.pid for process in processes}
            _wait_until_gone(home, lambda each: os.getpgid(each.pid) in groups)
        outcomes = [child.wait() for child in children]
    if not is_dead:
        return outcomes, None
    return outcomes, next((name for name, row in board.rows(aim.rank).items() if row["depth"]), "elsewhere")


@contextlib.contextmanager
def leaving_no_process(home):
    try:
        yield
        _wait_until_gone(home, lambda each: True)
    finally:
        _kill_all(home)


def _kill(victim, home, rows, aim, bell):
    if multiprocessing.connection.wait([bell, victim.sentinel], _PATIENCE) != [bell]:
        return False
    time.sleep(aim.delay * rows[bell.recv()]["seconds"])
    with contextlib.suppress(ProcessLookupError):
        if victim.is_alive():
            (os.kill if aim.scope == "process" else os.killpg)(victim.pid, signal.SIGKILL)
    victim.join()
    if victim.exitcode == -signal.SIGKILL and aim.scope == "machine":
        _kill_all(home)
    return victim.exitcode == -signal.SIGKILL


def _watched(rank, job, home, board, aim, rope):
    faulthandler.register(signal.SIGURG, os.open(home / "stacks", os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    entries = 0

    def watch(activity, row, function):
        @functools.wraps(function)
        def watched(*args, **kwargs):
            nonlocal entries
            row["depth"] += 1
            if aim and aim.rank == rank and activity in (aim.activity, "shut-down"):
                if entries == aim.entry or activity == "shut-down":
                    rope.send(activity)
                entries += 1
            began = time.monotonic()
            try:
                return function(*args, **kwargs)
            finally:
                row["depth"] -= 1
                row["seconds"] = time.monotonic() - began

        return watched

    for activity, row in board.rows(rank).items():
        row["depth"] = 0
        for place, _, name in (each.rpartition(".") for each in ACTIVITIES[activity]):
            owner = pkgutil.resolve_name(place)
            setattr(owner, name, watch(activity, row, getattr(owner, name)))
    return loops.train(job, home)


def _processes_in(home):
    """Attempts work in `home`, and so does all that they start, in whichever session."""
    return [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(home)]


def _kill_all(home):
    while processes := _processes_in(home):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.01)


def _wait_until_gone(home, matters):
    deadline = time.monotonic() + LINGERING
    while True:
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if not (strays := [each for each in _processes_in(home) if matters(each)]):
                return
            assert time.monotonic() < deadline, f"stray processes:\n{_describe(strays, home / 'stacks')}"
        time.sleep(0.05)


def _describe(strays, stacks):
    """A hang that takes a thousand kills to come about has to tell where it is."""
    for each in strays:
        with stacks.open("a") as file:
            print(f"\n{each.pid}, a child of {each.ppid()}: {' '.join(each.cmdline())[:120]}", file=file)
        each.send_signal(signal.SIGURG)
        time.sleep(0.2)
    return stacks.read_text()
