"""What the integration of a trainer calls, and the means by which it gets into the trainer's loop."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, Protocol

from pillion.frameworks.versions import needed_to
from pillion.state.tracked import Tracked


class Place(Protocol):
    epoch: int
    batch: int
    """The updates that this epoch has made."""
    in_epoch: bool


class Driver(Protocol):
    """The run, as a trainer drives it: `track`, `begin`; `begin_epoch`, `fetch` and `end_step` in turn; `end`."""

    tracked: Tracked
    run_id: str
    ranks: int
    resumed: bool
    is_over: bool
    """Whether the run wants no further step, since it has finished before or a plugin has ended it."""

    @property
    def cursor(self) -> Place:
        """Where the run stands. In a resume that is known from the start, and is the epoch's start during its head."""

    @property
    def in_step(self) -> bool: ...

    def track(self, **things: Any) -> None: ...

    def begin(self, *, steps: int | None, epochs: int | None) -> None: ...

    def begin_epoch(self) -> bool:
        """Ends the last one, and passes a boundary. False if the run is over."""

    def fetch(self, fetch: Callable[[], Any], updates: int | None) -> Any:
        """For each batch. The first of an update passes a boundary, and raises StopIteration if the run is over.

        `updates` is the length of the epoch.
        """

    def check(self, loss: Any, optimizer: Any, grad_norm: Any = None) -> bool: ...

    def updates(self) -> int:
        """Of all tracked optimizers together."""

    def end_step(self) -> None: ...

    def log(self, metrics: Mapping[str, Any]) -> None: ...

    def score(self, metrics: Mapping[str, Any]) -> None: ...

    def end(self, *, is_cut_short: bool) -> None:
        """`is_cut_short`: the last epoch has data left."""


class Patches(contextlib.ExitStack[None]):
    """Changes attributes until the block ends."""

    def put(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` gets the method that it stands for as its first argument."""
        self.put(owner, name, functools.partial(wrapper, getattr(owner, name)))


def require(library: ModuleType, root: Any, names: str) -> None:
    """Checks that `root` has each of these dotted names. In `method(a,b)`, it also has to take those arguments."""
    with needed_to(library, "drive the trainer"):
        for entry in names.split():
            path, _, arguments = entry.removesuffix(")").partition("(")
            found = operator.attrgetter(path)(root)
            if arguments and not inspect.signature(found).parameters.keys() >= set(arguments.split(",")):
                raise AttributeError(f"{path} does not take {arguments}")
