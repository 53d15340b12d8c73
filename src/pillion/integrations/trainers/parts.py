"""The tracked parts that hold a trainer's own state, in named pieces."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self

from pillion.frameworks.adapter import MISSING, Adapter, Context, Planner, SavedObject, Thunk


class Piece(ABC):
    rewinds = True
    """Whether an epoch's head may depend on it, and so gets it back as it was when the epoch began."""

    @abstractmethod
    def state(self, context: Context) -> Any: ...

    @abstractmethod
    def plan(self, saved: Any, planner: Planner, name: str) -> Thunk: ...

    def holds(self) -> list[Any]:
        """The objects that it brings back, for a look at the script. It asks none of them for its state."""
        return []

    def start(self) -> None:
        """Training begins, and all that a resume restores is in place."""

    def hand_back(self, *, after_head: bool) -> None:
        """The trainer's own code goes on: with an epoch's head, or after it with the first fetch."""

    def close(self) -> None:
        """The attempt ends."""


class Values(Piece):
    """State that two functions read and load. As in the trainers' own checkpoints, an empty one is not loaded."""

    def __init__(self, read: Callable[[], Any], load: Callable[[Any], object], *, rewinds: bool = True) -> None:
        self._read, self._load, self.rewinds = read, load, rewinds
        self._owner: Any = None
        self._loaded: Any = None
        """Some objects take up what they have loaded only at their next call, and till then would save less."""

    @classmethod
    def of(cls, owner: Any) -> Self:
        """By its `state_dict`."""
        piece = cls(owner.state_dict, owner.load_state_dict)
        piece._owner = owner
        return piece

    def holds(self) -> list[Any]:
        return [self._owner]

    def state(self, context: Context) -> Any:
        return self._loaded or self._read()

    def hand_back(self, *, after_head: bool) -> None:
        self._loaded = None

    def plan(self, saved: Any, planner: Planner, name: str) -> Thunk:
        state = planner.plan_anew(saved, self._read() if saved else MISSING, name)
        refusal = planner.mismatch("did not take its saved state (the reason is above)", name)

        def restore() -> None:
            try:
                if saved:
                    self._load(state())
                    self._loaded = state() if self._owner is not None else None
            except Exception as error:
                raise refusal from error

        return restore


class TrainerPart:
    """A piece that the checkpoint lacks, such as that of a new callback, starts afresh."""

    def __init__(self, trainer: Any, pieces: dict[str, Piece]) -> None:
        self.trainer, self.pieces = trainer, pieces

    def hand_back(self, *, after_head: bool) -> None:
        for each in self.pieces.values():
            each.hand_back(after_head=after_head)

    def holds(self) -> list[Any]:
        return [held for each in self.pieces.values() for held in each.holds()]


class TrainerPartAdapter(Adapter):
    """All of its state is in the extras: it is of use only to a resume, and what a trainer's set-up does is no edit."""

    kind = "trainer"
    may_fail = True

    def accepts(self, value: Any) -> bool:
        return type(value) is TrainerPart

    def state(self, value: TrainerPart, context: Context) -> Any:
        return None

    def with_extras(self, value: TrainerPart, context: Context) -> tuple[Any, Any]:
        return None, {name: each.state(context) for name, each in value.pieces.items()}

    def epoch_start(self, value: TrainerPart, context: Context) -> Any:
        return {name: each.state(context) for name, each in value.pieces.items() if each.rewinds}

    def plan(self, saved: SavedObject, live: TrainerPart, planner: Planner) -> Thunk:
        return self._plan(saved.extras, live, planner)

    def plan_epoch_start(self, saved: SavedObject, live: TrainerPart, planner: Planner) -> Thunk:
        return self._plan(saved.state, live, planner)

    def start(self, value: TrainerPart) -> None:
        for each in value.pieces.values():
            each.start()

    def close(self, value: TrainerPart) -> None:
        for each in value.pieces.values():
            each.close()

    def _plan(self, saved: Any, live: TrainerPart, planner: Planner) -> Thunk:
        if type(saved) is not dict:
            raise planner.mismatch("has a malformed state")
        plans = [each.plan(saved[name], planner, name) for name, each in live.pieces.items() if name in saved]

        def restore() -> TrainerPart:
            for plan in plans:
                plan()
            return live

        return restore


ADAPTER = TrainerPartAdapter()
