"""Where a run stands: counters, phases and budgets. Pure, so that it is tested without a model or a disk."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from numbers import Integral
from typing import Any, ClassVar, Literal, Self

from pillion.store.forms import Either

Ending = Literal["finish", "stop"]

_LIMIT = Either(None, Integral)
_BUDGET = {"loop": Either("steps", "epochs", "batches"), "steps": _LIMIT, "epochs": _LIMIT}


@dataclass(frozen=True, slots=True)
class Budget:
    """The kind of an outermost loop and its limits, which are totals for the run. None is no limit."""

    loop: Literal["steps", "epochs", "batches"]
    steps: int | None = None
    epochs: int | None = None

    def is_reached(self, step: int, epoch: int) -> bool:
        return (self.steps is not None and step >= self.steps) or (self.epochs is not None and epoch >= self.epochs)

    def exceeds(self, other: "Budget") -> bool:
        return any(_limit(mine) > _limit(theirs) for mine, theirs in self._pairs(other))

    def follows(self, earlier: Iterable["Budget"]) -> bool:
        """Whether it can be a later phase: above each earlier loop, in each unit that both of them limit."""
        pairs = (pair for each in earlier for pair in self._pairs(each))
        return all(mine > theirs for mine, theirs in pairs if mine is not None and theirs is not None)

    def _pairs(self, other: "Budget") -> tuple[tuple[int | None, int | None], ...]:
        return (self.steps, other.steps), (self.epochs, other.epochs)

    def __str__(self) -> str:
        if self.loop != "batches":
            return f"run.{self.loop}({self.steps if self.loop == 'steps' else self.epochs})"
        limits = "".join(
            f", {unit}={n}" for unit, n in (("epochs", self.epochs), ("steps", self.steps)) if n is not None
        )
        return f"run.batches(...{limits})"


def _limit(count: int | None) -> float:
    return math.inf if count is None else count


@dataclass(slots=True)
class Phase:
    """One of the outermost loops that a run has been through."""

    budget: Budget
    checkpoint: str | None = None
    """The name of its last checkpoint, once another phase follows."""


@dataclass(slots=True)
class Cursor:
    """The counters of a run, as a checkpoint holds them. `step` and `epoch` count what has been completed."""

    FORM: ClassVar[dict[str, Any]] = {
        **dict.fromkeys(("step", "epoch", "batch", "passes"), int),
        **dict.fromkeys(("in_epoch", "in_pass"), bool),
        "ending": Either(None, "finish", "stop"),
        "phases": [{"budget": _BUDGET, "checkpoint": Either(None, str)}],
    }

    step: int = 0
    epoch: int = 0
    batch: int = 0
    passes: int = 0
    """Passes over data that this epoch has completed."""
    in_epoch: bool = False
    in_pass: bool = False
    ending: Ending | None = None
    """Set when the loop is to end before its budget. A plugin's stop also cancels later phases."""
    phases: list[Phase] = field(default_factory=list)

    @property
    def budget(self) -> Budget:
        """The budget of the last phase."""
        return self.phases[-1].budget

    def is_spent(self, budget: Budget) -> bool:
        """Whether the loop is over. One that was told to end still finishes the code of an epoch that has begun."""
        if self.ending and not (self.in_epoch and budget.loop == "epochs"):
            return True
        return budget.is_reached(self.step, self.epoch)

    def end_pass(self) -> None:
        self.passes += 1
        self.in_pass = False

    def end_epoch(self) -> None:
        self.epoch += 1
        self.leave_epoch()

    def leave_epoch(self) -> None:
        self.batch = self.passes = 0
        self.in_epoch = self.in_pass = False

    def match(self, budget: Budget, first: int) -> int | None:
        """The phase, from `first` on, that a loop repeats. None if its budget has changed."""
        return next((index for index in range(first, len(self.phases)) if self.phases[index].budget == budget), None)

    def take_up(self, budget: Budget) -> None:
        """A loop continues the last phase, perhaps with another budget."""
        before = self.phases[-1].budget
        if self.ending == "finish" and not (self.in_epoch and before.loop == "epochs") and budget.exceeds(before):
            self.ending = None
        if budget.loop != before.loop:
            self.leave_epoch()
        self.phases[-1].budget = budget

    def begin_phase(self, budget: Budget, last_checkpoint: str | None) -> None:
        if self.phases:
            self.phases[-1].checkpoint = last_checkpoint
        if self.batch:  # a pass was cut short; the next one must not repeat its epoch's order
            self.epoch += 1
        self.leave_epoch()
        self.ending = None
        self.phases.append(Phase(budget))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load(self, saved: dict[str, Any]) -> Self:
        phases = [Phase(Budget(**phase["budget"]), phase["checkpoint"]) for phase in saved["phases"]]
        for name, value in {**saved, "phases": phases}.items():
            setattr(self, name, value)
        return self
