"""A run in its folder, as `pillion.open` shows it."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pillion.errors import NotFound, UsageError, did_you_mean, listing, warn
from pillion.events import Event, Status
from pillion.frameworks import registry
from pillion.history.outline import Outline
from pillion.state import per_rank, restore
from pillion.state.decode import decode_part
from pillion.store import lineage
from pillion.store.checkpoint import ArrayReader, despite_pruning, readable
from pillion.store.folder import RunFolder
from pillion.store.info import CheckpointInfo, saved_behind

At = Literal["latest", "best"] | int | CheckpointInfo

_POLL_EVERY = 0.2


class Series(NamedTuple):
    """A metric's values, and the steps that they were stamped with."""

    steps: NDArray[np.int64]
    values: NDArray[np.float64]


class History:
    """What `open` returns. Every property reads the folder anew, so that a live run shows as it is now."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = RunFolder(path)
        self.path: Path = self._folder.path
        self.id: str = self._folder.record()["id"]

    def __repr__(self) -> str:
        return f"<run {self.path}: {self.status} at step {self.step}>"

    @property
    def status(self) -> Status:
        """`killed` means that the journal has no end, and that no one holds the lock."""
        return self._outline(newest_only=True).status

    @property
    def step(self) -> int:
        """Steps completed, as far as the journal has got."""
        return self._outline(newest_only=True).step

    @property
    def config(self) -> dict[str, Any]:
        """That of the newest attempt."""
        return self._outline(newest_only=True).config

    def metric(self, name: str) -> Series:
        """A metric's whole history, across resumes: no step twice, none missing."""
        outline = self._outline()
        steps, values = outline.series(name)
        if not steps:
            names = sorted(outline.names())
            raise NotFound(
                f"{self.path} has no metric {name!r}. It has: {listing(names, 20)}." + did_you_mean(str(name), names)
            )
        return Series(np.asarray(steps).astype(np.int64), np.asarray(values))

    def events(self, follow: bool = False) -> Iterator[Event]:
        """The journal, oldest first. With `follow`, goes on until the attempt that is running ends."""
        outline = Outline(self._folder)
        for gap in outline.gaps():
            warn(gap)
        for segment in outline.segments:
            tail = lineage.Tail(segment.path)
            while follow and segment.end is None and self._is_running(segment.start.attempt):
                yield from tail.new_events()
                time.sleep(_POLL_EVERY)
            yield from tail.new_events(segment.end)

    def checkpoints(self) -> list[CheckpointInfo]:
        """Oldest first."""
        return [CheckpointInfo(each) for each in readable(self._folder.checkpoints, warn)]

    def checkpoint(self, at: At = "latest") -> CheckpointInfo:
        """The checkpoint that `load` would read."""
        if isinstance(at, CheckpointInfo):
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
        """One tracked part, verified. A module or an optimizer comes as its state, a dataclass as a dict.

        `at` is "latest", "best", a step or a checkpoint. Arrays come in the framework that saved them, or as
        `framework="numpy"` asks.
        """
        if framework is not None and not registry.installed(framework):
            raise UsageError(f"framework must be one of {listing(registry.NAMES)} and installed, not {framework!r}.")

        def read() -> Any:
            checkpoint = saved_behind(self.checkpoint(at))
            with ArrayReader(checkpoint) as reader:
                reader.hold(part)
                per_rank.warn_reader(checkpoint, part)
                return restore.build(decode_part(checkpoint.part(part), reader), framework)

        return despite_pruning(read)

    def _outline(self, *, newest_only: bool = False) -> Outline:
        """`newest_only` is for a question that the last attempt's journal answers, so that a mirror fetches less."""
        return Outline(self._folder)

    def _is_running(self, attempt: int) -> bool:
        return self._folder.attempts()[-1:] == [attempt] and self.status == "running"


def _best(checkpoints: list[CheckpointInfo]) -> list[CheckpointInfo]:
    """Worst first, by the metric that the run's first `KeepBest` watches. Of equals, the earliest wins."""
    claims = [(claim, each) for each in checkpoints for claim in each.labels.get("best", ())]
    first = min((claim["order"] for claim, _ in claims), default=0)
    scored = [
        (claim["score"] * (1 if claim["mode"] == "max" else -1), each)
        for claim, each in claims
        if claim["order"] == first
    ]
    return [each for _, each in sorted(scored, key=lambda pair: pair[0], reverse=True)[::-1]]
