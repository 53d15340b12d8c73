"""All that a plugin sees of a run."""

from collections.abc import KeysView, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from pillion.events import Event, Position
from pillion.store.info import CheckpointInfo


class SaveClock(NamedTuple):
    """When the run last saved."""

    at: float
    """`time.monotonic()` of the last save of any kind, or of the start."""
    cost: float
    """The seconds that it took from training."""


class Numbers(Protocol):
    """Metrics by name. Reading one that is still on a device waits for it."""

    def __contains__(self, name: object) -> bool: ...

    def __getitem__(self, name: str) -> float: ...

    def keys(self) -> KeysView[str]:
        """The names."""

    def ready(self, name: str) -> bool:
        """Whether it can be read without a wait."""


class Check(Protocol):
    """One call of `run.check`. Each figure is computed once, however many plugins ask for it."""

    @property
    def loss(self) -> float | None:
        """None if the script gave none."""

    @property
    def subject(self) -> str:
        """Tells apart the sets of gradients that a script checks, such as those of two optimizers."""

    @property
    def missing(self) -> list[str]:
        """Parameters that should have a gradient and have none."""

    def norm(self, order: float = 2) -> float | None:
        """The norm of all gradients, without the loss scale. None when there are none."""

    def norms(self, order: float = 2) -> dict[str, float]:
        """The same for each gradient."""

    def gradients(self) -> dict[str, Any]:
        """The framework's own arrays, by path."""


class RunView(Protocol):
    """The run as a hook sees it. Members with a name that `Run` has too mean the same."""

    path: Path
    id: str
    config: dict[str, Any]
    """As plain values."""
    is_main: bool
    resumed: bool
    plugins: Sequence[Any]
    """All of the run's plugins, the defaults included."""
    recovers: bool
    """Whether a plugin may answer a divergence with a rollback. Its step must then not depend on timing."""

    @property
    def step(self) -> int: ...

    @property
    def epoch(self) -> int: ...

    @property
    def batch(self) -> int: ...

    @property
    def stamp(self) -> int:
        """The step in progress, counted from 1; between steps, the last one."""

    @property
    def phase(self) -> int:
        """Outermost loops that have begun."""

    @property
    def ending(self) -> bool:
        """Whether the outermost loop has reached its budget, or has been told to end."""

    @property
    def skipped(self) -> bool:
        """Whether `run.check` failed in the last step. It is the same on all ranks."""

    @property
    def previous(self) -> tuple[int, int]:
        """The step and the epoch at the boundary before this one."""

    @property
    def last_save(self) -> SaveClock:
        """For plugins that go by the time since then."""

    @property
    def position(self) -> Position | None:
        """The counters with the loop's budget and the length of the pass. None outside a loop."""

    @property
    def tracked(self) -> Mapping[str, Any]:
        """What the script tracks, as it is now."""

    def assign(self, part: str, value: Any) -> None:
        """Put another value on the script's namespace, as `s.params = value` would."""

    def restore_early(self, parts: Mapping[str, Any]) -> None:
        """Restore the plugin's own `tracked_parts` now, where they were saved. Otherwise the first loop does."""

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

    def undisturbed(self) -> AbstractContextManager[None]:
        """After the block, global and tracked generators and train/eval modes are as they were before it."""

    def record(self, event: Event) -> None:
        """Append to the journal. Safe from any thread."""

    def warn(self, message: str) -> None:
        """Safe from any thread."""

    def agree(self, name: str, proposal: Any) -> Any:
        """For what may strike one rank alone, such as a timer. To be called at every boundary, on every rank.

        A true proposal comes back on all ranks at one later boundary, as plain JSON data. With one rank, at once.
        """

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, as plain JSON data. It waits for them, so it is for a boundary that all agree on."""

    def save(self) -> None:
        """Ask for a resume point at the boundary."""

    def save_best(self, labels: Mapping[str, Any]) -> None:
        """Copy the state into a `best` checkpoint at once. It is written in the background."""

    def roll_back(self, to: CheckpointInfo, reason: str) -> None:
        """In `on_boundary`: put weights, moments and plugins' parts back, and let all else go on."""

    def stop(self, reason: str) -> None:
        """Ask for an early stop: the loops end normally, and a larger budget does not continue them."""

    def pause(self) -> None: ...

    def diverge(self, reason: str, *, since: int | None = None, final: bool = False) -> None:
        """Raise `Diverged`, unless a plugin recovers and `final` lets it. `since` is the first bad step."""

    def checkpoints(self) -> Sequence[CheckpointInfo]:
        """Oldest first. Waits for the save in flight."""

    def nonfinite(self) -> list[str]:
        """The weights, buffers and moments that have turned NaN or infinite. Reads them all."""

    def loss_scale(self) -> float | None:
        """Not None while a loss scaler is tracked."""

    def updates(self, *, of: str | None = None) -> dict[str, int]:
        """Real updates by each tracked PyTorch optimizer, or by those that train the part `of`.

        Only the differences between two readings mean something.
        """
