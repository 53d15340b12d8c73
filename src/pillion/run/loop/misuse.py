"""Loops that cannot work as they are written, and what to write instead."""

from collections.abc import Sequence

from pillion.errors import UsageError
from pillion.run.cursor import Budget, Cursor

EMPTY_PASS = "run.batches got no item: the data is empty, or an iterator that an earlier epoch used up."


def logged_without_loop(name: str) -> str:
    return (
        f"{name} is logged many times outside any pillion loop, so its values become one averaged point, and there is "
        "no resume point. Count the steps with `for step in run.steps(n)` or run.batches. If the mean is what you "
        "want, log pillion.Mean(value)."
    )


def require_nestable(inner: Budget, outer: Budget, *, in_pass: bool) -> None:
    if (inner.loop, outer.loop) == ("batches", "epochs"):
        if in_pass:
            raise UsageError("run.batches cannot be nested in another run.batches. Iterate the inner data directly.")
        return
    hint = "For a fixed number of steps in each epoch, use run.batches(range(n)). " if outer.loop == "epochs" else ""
    if inner.loop == "batches":
        hint = "To stop after a number of steps, use run.batches(data, steps=n) alone. "
    raise UsageError(
        f"{inner} cannot run inside {outer}. {hint}If that loop was meant to be over, end it with run.finish()."
    )


def require_larger(budget: Budget, earlier: Sequence[Budget], *, after_break: bool) -> None:
    if not budget.follows(earlier):
        retry = " To retry after an error, catch it inside the step, or outside the `with` block."
        raise UsageError(_not_a_phase(budget, f"comes after {earlier[-1]}") + retry * after_break)


def require_ahead(budget: Budget, cursor: Cursor, earlier: Sequence[Budget]) -> None:
    if earlier and (budget.steps or budget.epochs) and budget.is_reached(cursor.step, cursor.epoch):
        raise UsageError(_not_a_phase(budget, f"begins at step {cursor.step} and epoch {cursor.epoch}"))


def require_items(cursor: Cursor) -> None:
    if not cursor.batch:
        raise UsageError(
            f"The data gave no item in epoch {cursor.epoch}: it is empty, or an iterator that is used up. For more "
            "than one pass, give run.batches something that can be iterated again."
        )


def _not_a_phase(budget: Budget, where: str) -> str:
    return (
        f"{budget} {where}, so it cannot be a new phase: budgets are totals for the run. For several passes, write "
        "`for epoch in run.epochs(n):` around run.batches, not a plain range. For a second phase, give a larger total."
    )
