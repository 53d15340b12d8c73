"""All that a plugin sees of a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, Protocol

from pillion.events import Event, Position
from pillion.store.checkpoint import SavedCheckpoint


class SaveClock(NamedTuple):
    at: float
    """`time.monotonic()` of the last save of any kind, or of the start."""
    cost: float
    """The seconds that it took from training."""


class Numbers(Protocol):
    """Metrics by name. Reading one that is still on a device waits for it."""

    def __contains__(self, name: object) -> bool: ...

    def __getitem__(self, name: str) -> float: ...

    def keys(self) -> Any: ...

    def ready(self, name: str) -> bool: ...


class Check(Protocol):
    """One call of `run.check`. Each figure is computed once, however many plugins ask for it."""

    @property
    def loss(self) -> float | None: ...

    @property
    def missing(self) -> list[str]:
        """Parameters that should have a gradient and have none."""

    def norm(self, order: float = 2) -> float | None:
        """The norm of all gradients, without the loss scale. None when there are none."""

    def norms(self, order: float = 2) -> dict[str, float]:
        """The same for each gradient."""

    def gradients(self) -> dict[str, Any]: ...


class RunView(Protocol):
    path: Path
    id: str
    config: dict[str, Any]
    is_main: bool
    resumed: bool

    @property
    def step(self) -> int: ...

    @property
    def epoch(self) -> int: ...

    @property
    def batch(self) -> int: ...

    @property
    def previous(self) -> tuple[int, int]:
        """The step and the epoch at the boundary before this one."""

    @property
    def last_save(self) -> SaveClock: ...

    @property
    def position(self) -> Position | None:
        """The counters with the loop's budget and the length of the pass. None outside a loop."""

    @property
    def tracked(self) -> Mapping[str, Any]:
        """What the script tracks, as it is now."""

    def arrays(self, part: str) -> dict[str, Any]:
        """A tracked part's live arrays, under the names that they have in a checkpoint."""

    def weights(self) -> dict[str, Any]:
        """The live floating-point arrays of the tracked models by path, without optimizer state."""

    def settings(self) -> dict[str, Any]:
        """The hyperparameters of the tracked optimizers and schedulers by path, such as `optimizer.lr`."""

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Like `run.log`: for values that a second run would reproduce."""

    def measure(self, metrics: Mapping[str, float]) -> None:
        """For times and hardware figures, which the audit and the drill leave out. Safe from any thread."""

    def score(self, metrics: Mapping[str, Any]) -> None: ...

    def record(self, event: Event) -> None:
        """Append to the journal. Safe from any thread."""

    def warn(self, message: str) -> None:
        """Safe from any thread."""

    def save(self) -> None:
        """Ask for a resume point at the boundary."""

    def stop(self, reason: str) -> None:
        """Ask for an early stop: the loops end normally, and a larger budget does not continue them."""

    def pause(self) -> None: ...

    def diverge(self, reason: str) -> NoReturn: ...

    def checkpoints(self) -> Sequence[SavedCheckpoint]:
        """Oldest first. Waits for the save in flight."""

    def nonfinite(self) -> list[str]:
        """The weights, buffers and moments that have turned NaN or infinite. Reads them all."""

    def loss_scale(self) -> float | None:
        """Not None while a loss scaler is tracked."""

    def updates(self) -> dict[str, int]:
        """Real updates by each tracked optimizer. Only the differences between two readings mean something."""
