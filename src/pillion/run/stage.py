"""What the script is doing right now."""

import enum
from dataclasses import dataclass

from pillion.events import Position
from pillion.run.cursor import Budget, Cursor


class Stage(enum.Enum):
    """The states of `Loop`. `docs/architecture.md` has the moves between them."""

    SET_UP = "outside the loops: before, between or after them"
    CATCHING_UP = "after a resume, in code whose effects the checkpoint already holds"
    BETWEEN_STEPS = "inside a loop and outside a step: at a boundary, or in an epoch's head or tail"
    IN_STEP = "in the body of the innermost loop"
    LEFT_EARLY = "out of a loop, by `break` or by an exception; only what the script does next tells which"
    CLOSED = "past the end of the attempt"


SET_UP, CATCHING_UP, BETWEEN_STEPS, IN_STEP, LEFT_EARLY, CLOSED = Stage  # `Stage.X` is too slow for every step


@dataclass(slots=True)
class LoopState:
    """What `Loop` knows beyond the cursor, none of which is saved. Only `Loop` writes to it."""

    cursor: Cursor
    stage: Stage
    budget: Budget | None = None
    """The budget of the outermost loop, while one is open."""
    previous: tuple[int, int] = (0, 0)
    """The step and the epoch at the last boundary."""
    steps_in_pass: int | None = None
    last_pass: tuple[int, int] = (0, 0)
    """How many passes have ended in this attempt, and at which step the last one did."""
    has_trained: bool = False

    @property
    def stamp(self) -> int:
        """The step in progress, counted from 1; between steps, the last one."""
        return self.cursor.step + (self.stage is IN_STEP)

    @property
    def is_training(self) -> bool:
        """Whether a loop is open and taking new steps, so that a boundary will come."""
        return self.budget is not None and self.stage is not CATCHING_UP

    def position(self) -> Position | None:
        """Safe from any thread."""
        budget = self.budget
        return None if budget is None or self.stage is CATCHING_UP else self.position_in(budget)

    def position_in(self, budget: Budget) -> Position:
        cursor = self.cursor
        step, epoch, batch, batches = cursor.step, cursor.epoch, cursor.batch, self.steps_in_pass
        return Position(step=step, epoch=epoch, batch=batch, batches=batches, steps=budget.steps, epochs=budget.epochs)
