"""`pillion.open`."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pillion.errors import CorruptCheckpoint, NotFound, PillionError, UsageError, did_you_mean, listing, warn
from pillion.events import End, Epoch, Event, Metrics, Position, Saved, Start, Status
from pillion.frameworks import registry
from pillion.state import restore
from pillion.state.decode import decode_part
from pillion.store import lineage, lock
from pillion.store.checkpoint import ArrayReader, SavedCheckpoint, checkpoint_paths
from pillion.store.folder import RunFolder

At = Literal["latest", "best"] | int | SavedCheckpoint

_POLL_EVERY = 0.2


class Series(NamedTuple):
    steps: NDArray[np.int64]
    values: NDArray[np.float64]


def open(path: str | os.PathLike[str]) -> "History":
    """Read a run, live or ended. Nothing is written, and no framework is needed."""
    return History(path)


class History:
    """Every property reads the folder anew, so that a live run shows as it is now."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(path)
        self._record = self._folder.record()
        self.path: Path = self._folder.path
        self.id: str = self._record["id"]

    def __repr__(self) -> str:
        return f"<run {self.path}: {self.status} at step {self.step}>"

    @property
    def status(self) -> Status:
        held = lock.is_held(self.path)  # before the journal, or a run that ends in between would look killed
        last = self._last_event()
        if isinstance(last, End):
            return last.status
        return "running" if held else "killed"

    @property
    def step(self) -> int:
        """Steps completed, as far as the journal has got."""
        step = 0
        for segment in lineage.segments(self._folder)[-1:]:
            for event in lineage.read_backwards(segment.path):
                if isinstance(event, Saved) and event.kind == "resume":  # written late, by another thread
                    step = max(step, event.step)
                elif isinstance(event, Start | Position | Metrics | Epoch | End):
                    return max(step, event.step)
        return step

    @property
    def config(self) -> dict[str, Any]:
        """That of the newest attempt."""
        segments = lineage.segments(self._folder)
        config: dict[str, Any] = segments[-1].start.config if segments else self._record["config"]
        return config

    def metric(self, name: str) -> Series:
        """A metric's whole history, across resumes: no step twice, none missing."""
        steps, values, names = [], [], set[str]()
        for event in self.events():
            if isinstance(event, Metrics):
                if name in event.values:
                    steps.append(event.step)
                    values.append(event.values[name])
                elif not steps:
                    names.update(event.values)
        if not steps:
            raise NotFound(
                f"{self.path} has no metric {name!r}. It has: {listing(sorted(names), 20)}." + did_you_mean(name, names)
            )
        return Series(np.array(steps, np.int64), np.array(values, np.float64))

    def events(self, follow: bool = False) -> Iterator[Event]:
        """The journal, oldest first. With `follow`, goes on until the attempt that is running ends."""
        for segment in lineage.segments(self._folder):
            tail = lineage.Tail(segment.path)
            while follow and segment.end is None and self._is_running(segment.start.attempt):
                yield from tail.new_events()
                time.sleep(_POLL_EVERY)
            yield from tail.new_events(segment.end)

    def checkpoints(self) -> list[SavedCheckpoint]:
        """Oldest first."""
        found = []
        for path in checkpoint_paths(self._folder.checkpoints):
            try:
                found.append(SavedCheckpoint(path))
            except CorruptCheckpoint as error:
                if path.exists():  # else the live run has just pruned it
                    warn(f"{error} That checkpoint is left out.")
        return found

    def checkpoint(self, at: At = "latest") -> SavedCheckpoint:
        """The checkpoint that `load` would read."""
        if isinstance(at, SavedCheckpoint):
            return at
        found = self.checkpoints()
        if at == "latest":
            chosen = [each for each in found if each.kind in ("resume", "final") and each.healthy]
        elif at == "best":
            chosen = _best([each for each in found if each.kind == "best"])
        elif isinstance(at, int | np.integer) and not isinstance(at, bool):
            chosen = sorted((each for each in found if each.step == at), key=lambda each: each.kind != "crash")
        else:
            raise UsageError(f'at must be "latest", "best" or a step, not {at!r}.')
        if not chosen:
            there = listing((f"{each.kind} at step {each.step}" for each in found), 12)
            hint = " A best checkpoint needs the KeepBest plugin." if at == "best" else ""
            raise NotFound(f"{self.path} has no checkpoint for at={at!r}. It has: {there}.{hint}")
        return chosen[-1]

    def load(self, part: str, at: At = "latest", *, framework: str | None = None) -> Any:
        """One tracked part, verified. A module or an optimizer comes as its state, a dataclass as a dict."""
        if framework is not None and not registry.installed(framework):
            raise UsageError(f"framework must be one of {listing(registry.NAMES)} and installed, not {framework!r}.")
        while True:
            checkpoint = self.checkpoint(at)
            try:
                checkpoint.verify(part)
                with ArrayReader(checkpoint) as reader:
                    return restore.build(decode_part(checkpoint.part(part), reader), framework)
            except PillionError:
                if checkpoint.path.exists() or checkpoint is at:  # else the live run has just pruned it
                    raise

    def _last_event(self) -> Event | None:
        segments = lineage.segments(self._folder)
        return next(lineage.read_backwards(segments[-1].path), None) if segments else None

    def _is_running(self, attempt: int) -> bool:
        return self._folder.attempts()[-1:] == [attempt] and self.status == "running"


def _best(checkpoints: list[SavedCheckpoint]) -> list[SavedCheckpoint]:
    """Worst first, by the metric that the run's first `KeepBest` watches. Of equals, the earliest wins."""
    claims = [(claim, each) for each in checkpoints for claim in each.labels.get("best", ())]
    first = min((claim["order"] for claim, _ in claims), default=0)
    scored = [
        (claim["score"] * (1 if claim["mode"] == "max" else -1), each)
        for claim, each in claims
        if claim["order"] == first
    ]
    return [each for _, each in sorted(scored, key=lambda pair: pair[0], reverse=True)[::-1]]
