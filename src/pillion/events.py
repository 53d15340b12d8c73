"""The typed events of a run's journal. `docs/format.md` shows them as they are written."""

from dataclasses import dataclass, field
from time import time as now
from typing import Any, ClassVar, Literal

__all__ = [
    "Audit",
    "Changed",
    "End",
    "Epoch",
    "Event",
    "Media",
    "Metrics",
    "Notice",
    "Position",
    "RolledBack",
    "Saved",
    "Scores",
    "Skip",
    "Start",
    "Stats",
]

Status = Literal["running", "paused", "finished", "diverged", "failed", "killed"]


@dataclass(slots=True, kw_only=True)
class Event:
    """A line of the journal. Tell events apart by `type`: `Scores` and `Stats` are subclasses of `Metrics`."""

    type: ClassVar[str]
    step: int
    time: float = field(default_factory=now)


@dataclass(slots=True, kw_only=True)
class Start(Event):
    """The first event of an attempt."""

    type = "start"
    attempt: int
    parent: dict[str, Any] | None
    """Where this attempt branches off: `checkpoint`, `attempt`, and the journal's `event` count and byte `offset`."""
    config: dict[str, Any]
    code: str
    """A digest of the user's source files."""


@dataclass(slots=True, kw_only=True)
class Position(Event):
    """Where the loops stand, written at most once a second."""

    type = "position"
    epoch: int
    batch: int
    batches: int | None = None
    """Steps in the current pass over the data, where that is known."""
    steps: int | None = None
    epochs: int | None = None
    """The budget of the current loop."""


@dataclass(slots=True, kw_only=True)
class Metrics(Event):
    """Numbers from `run.log`."""

    type = "metrics"
    values: dict[str, float]


@dataclass(slots=True, kw_only=True)
class Scores(Metrics):
    """Numbers from `run.score`."""

    type = "scores"


@dataclass(slots=True, kw_only=True)
class Stats(Metrics):
    """Measurements of time and hardware, which no second run reproduces."""

    type = "stats"


@dataclass(slots=True, kw_only=True)
class Media(Event):
    """A logged value that is not a number."""

    type = "media"
    name: str
    kind: str
    data: dict[str, Any]


@dataclass(slots=True, kw_only=True)
class Epoch(Event):
    """An epoch has ended, its tail included."""

    type = "epoch"
    epoch: int
    """Epochs completed."""


@dataclass(slots=True, kw_only=True)
class Skip(Event):
    """`run.check` returned False."""

    type = "skip"
    reason: str


@dataclass(slots=True, kw_only=True)
class RolledBack(Event):
    """The weights went back to an earlier step, and the data and the step count went on."""

    type = "rollback"
    to_step: int
    reason: str


@dataclass(slots=True, kw_only=True)
class Changed(Event):
    """A resume took new settings from the script, under `prefer_script`. They hold from the next step on."""

    type = "changed"
    settings: dict[str, tuple[Any, Any]]
    """The old and the new value of each, by a path such as `optimizer.lr`."""


@dataclass(slots=True, kw_only=True)
class Saved(Event):
    """A checkpoint is durable."""

    type = "saved"
    checkpoint: str
    kind: str
    size: int
    blocked: float
    seconds: float


ONLY_ROUNDING = "the resumed steps differ by as little as rounding"
"""Begins the message of an `Audit` that is neither exact nor a failure."""


@dataclass(slots=True, kw_only=True)
class Audit(Event):
    """How the steps that a resume computed again compare with their first values."""

    type = "audit"
    exact: bool
    steps: int
    message: str


@dataclass(slots=True, kw_only=True)
class Notice(Event):
    """A warning that the run gave."""

    type = "notice"
    message: str


@dataclass(slots=True, kw_only=True)
class End(Event):
    """The last event of an attempt that was not killed."""

    type = "end"
    status: Status
    reason: str | None = None
    epilogue: dict[str, Any] | None = None
    """What the code after the last loop did, so that a rerun does not do it twice: `checkpoint`, `once`, `logged`."""


_KINDS = (Start, Position, Metrics, Scores, Stats, Media, Epoch, Skip, RolledBack, Changed, Saved, Audit, Notice, End)
EVENT_TYPES: dict[str, type[Event]] = {kind.type: kind for kind in _KINDS}
