"""What an adapter implements, and what it is given: saved arrays and objects, and the planner of a restore."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from pillion.errors import StateMismatch
from pillion.store import dtypes

Thunk = Callable[[], Any]
"""The second half of a restore: it cannot be refused any more, and returns the restored value."""

Path = tuple[Any, ...]
Role = Literal["weights", "moments"]

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "nothing"})()
"""Stands for the live counterpart of a saved value that has none."""


def dotted(path: Path) -> str:
    try:
        return ".".join(path)
    except TypeError:
        return ".".join(map(str, path))


@dataclass(slots=True)
class ArraySpec:
    """Never changed, so that arrays which are alike can share one."""

    dtype: str
    shape: tuple[int, ...]
    traits: dict[str, Any]
    nbytes: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.nbytes = math.prod(self.shape) * dtypes.numpy_dtype(self.dtype).itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(slots=True)
class SavedArray:
    """An array that has not been read yet. Tied arrays compare equal."""

    spec: ArraySpec
    framework: str
    identity: Hashable
    read_into: Callable[..., None] = field(compare=False)
    """Takes a NumPy array to fill and, for a region of the saved array, that region's offset."""

    def read(self) -> NDArray[Any]:
        out = np.empty(self.spec.shape, dtypes.numpy_dtype(self.spec.dtype))
        self.read_into(out)
        return out


@dataclass(slots=True)
class SavedObject:
    kind: str
    type: str
    state: Any
    extras: Any


class Context(Protocol):
    """What adapters see of the run whose state is saved or restored."""

    def hooks_of(self, framework: str) -> Any: ...

    def began_bare(self, path: Path) -> bool:
        """Whether the container there held no other one when the script tracked it."""


class Planner(Protocol):
    """Checks saved values against live ones, changing nothing. `keys` extend the path that errors name."""

    @property
    def context(self) -> Context: ...

    @property
    def in_set_up(self) -> bool:
        """Whether the script may still be building its objects: the restore comes from `track`."""

    @property
    def lenient(self) -> bool:
        """Whether the script builds this part as it first did, so that a difference arose in training."""

    @property
    def anew(self) -> bool:
        """Whether the live value is only a pattern, and must be left as it is."""

    def plan(self, saved: Any, live: Any, *keys: Any) -> Thunk:
        """Restore in place where the live value allows it."""

    def plan_anew(self, saved: Any, live: Any, *keys: Any) -> Thunk:
        """Build new containers and arrays of any shape. The live value only lends its devices and functions."""

    def plan_loosely(self, saved: Any, live: Any, *keys: Any) -> Thunk:
        """Like `plan`, for state that comes into being during training: nothing about it has to match."""

    def examples(self, saved: SavedObject) -> list[Any]:
        """Tracked objects of the same type, as a pattern for one that has no live counterpart."""

    def mismatch(self, problem: str, *keys: Any) -> StateMismatch: ...


class Adapter(ABC):
    """Turns one kind of object into plain containers and arrays, and back."""

    kind: ClassVar[str]
    """Stored in checkpoints. Its first dotted word is the framework."""
    role: ClassVar[Role | None] = None
    """Set where a non-finite array means that training is ruined."""
    in_place: ClassVar[bool] = True
    """Whether the object has an identity, so that only the script can build it."""
    may_fail: ClassVar[bool] = False
    """Whether restoring runs the user's own code, which can refuse after the plan was accepted."""
    unsettles: ClassVar[tuple[str, ...]] = ()
    """Kinds of object that building or tracking one of these changes."""

    @abstractmethod
    def accepts(self, value: Any) -> bool: ...

    @abstractmethod
    def state(self, value: Any, context: Context) -> Any:
        """What a reader of the checkpoint gets."""

    def with_extras(self, value: Any, context: Context) -> tuple[Any, Any]:
        """`state`, and what an exact resume needs beyond it, which is kept out of the part's own file."""
        return self.state(value, context), None

    def epoch_start(self, value: Any, context: Context) -> Any:
        """The cheap share of `state` that an epoch's head may depend on, or MISSING."""
        return self.state(value, context)

    def settings(self, value: Any) -> dict[str, Any]:
        """Hyperparameters that the script chose and a restore overwrites."""
        return {}

    def inputs(self, value: Any) -> dict[str, Any]:
        """The numbers that go into a function which it holds. No checkpoint has that, so they show a change to it.

        A key has `function.` before an argument's name, or `function.reads.` before that of a variable of the script.
        """
        return {}

    def role_of(self, value: Any) -> Role | None:
        return self.role

    def counts(self, value: Any) -> dict[str, int]:
        """A model's total and trainable parameters."""
        return {}

    @abstractmethod
    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk: ...

    def plan_epoch_start(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        return self.plan(saved, live, planner)

    def start(self, value: Any) -> None:
        """A loop is about to take its first step, and all that a resume restores is in place."""

    def close(self, value: Any) -> None:
        """The attempt that tracks it ends."""
