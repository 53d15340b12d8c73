"""What the EMA plugin needs from a framework's `averaging.py`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple


class Recipe(NamedTuple):
    decay: float
    every: int
    warmup: bool
    offload: bool
    of: str = "model"
    """The name under which the model is tracked."""


class MovingAverage(ABC):
    """Its state has the keys of the model's own. `counts` are the real updates so far, as in `FrameworkHooks`."""

    updates: int
    """Real updates of the model that it has seen."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    @abstractmethod
    def reset(self, model: Any) -> None:
        """Start from the model's present weights."""

    @abstractmethod
    def begin(self, model: Any, counts: Mapping[str, Any]) -> None:
        """Count updates from here: those of these optimizers or, if there is none, any change of the parameters."""

    def is_behind(self, optimizer: str, counts: Mapping[str, Any]) -> bool:
        return False

    @abstractmethod
    def follow(self, model: Any, counts: Mapping[str, Any]) -> None:
        """Take in the update since the last call, if there was one."""

    @abstractmethod
    def applied(self, model: Any) -> AbstractContextManager[Any]:
        """Yields the model with the average for its weights: the same object, where that can change."""

    @abstractmethod
    def state_dict(self) -> Any: ...

    @abstractmethod
    def load_state_dict(self, state: Any) -> None: ...
