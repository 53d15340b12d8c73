"""Ends a run whose score no longer improves."""

import math
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, NonNegativeInt, PositiveInt

from pillion import console
from pillion.errors import UsageError
from pillion.plugins.base import plugin
from pillion.plugins.view import RunView
from pillion.plugins.watcher import Mode, Name, Watcher


@plugin("early_stopping")
class EarlyStopping(Watcher):
    """Stop at the `patience`-th score in a row that is no better than the best.

    With optax, `min_lr` needs `optax.inject_hyperparams`.

    >>> plugin = EarlyStopping(metric="val/loss", mode="min", patience=5, min_delta=1e-3)
    """

    metric: Name
    mode: Mode
    patience: PositiveInt
    min_delta: Annotated[FiniteFloat, Field(ge=0)] = 0.0
    """A score is better only by more than this."""
    min_lr: Annotated[FiniteFloat, Field(gt=0)] | None = None
    """Also stop at a score by which every learning rate has fallen below this. A warm-up has not fallen."""
    start_after: NonNegativeInt = 0
    """Scores do not count until so many steps are complete."""

    def on_start(self, run: RunView) -> None:
        super().on_start(run)
        self._best: float | None = None
        self._waited = 0
        self._peak_rate: float | None = None

    def on_loop(self, run: RunView) -> None:
        if self.min_lr and self._peak_rate is None:
            self._peak_rate = _largest_rate(run)

    def on_value(self, run: RunView, value: float) -> None:
        if run.step < self.start_after:
            return
        sign = 1 if self.mode == "max" else -1
        if math.isfinite(value) and (self._best is None or sign * value > sign * self._best + self.min_delta):
            self._best, self._waited = value, 0
        else:
            self._waited += 1
        if self._waited >= self.patience:
            best = "" if self._best is None else f" on {self._best:g}"
            run.stop(f"{self.metric} has not improved{best} for {console.plural(self._waited, 'score')}")
        elif self.min_lr and self._peak_rate is not None:
            rate = _largest_rate(run)
            if rate < min(self.min_lr, self._peak_rate):
                run.stop(f"the learning rate has fallen to {rate:g}, below min_lr={self.min_lr:g}")
            self._peak_rate = max(self._peak_rate, rate)

    def on_rollback(self, run: RunView, state: dict[str, Any]) -> None:
        """The weights that earned the later scores are gone."""
        self._load_scores(state)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"best": self._best, "waited": self._waited, "peak_rate": self._peak_rate}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._load_scores(state)
        self._peak_rate = state["peak_rate"]

    def _load_scores(self, state: dict[str, Any]) -> None:
        self._best, self._waited = (state["best"], state["waited"]) if self.knows(state) else (None, 0)


def _largest_rate(run: RunView) -> float:
    rates = [rate for path, rate in run.settings().items() if path.endswith((".lr", ".learning_rate"))]
    if not (rates := [float(rate) for rate in rates if rate is not None]):
        raise UsageError(
            "EarlyStopping(min_lr=...) finds no learning rate. Track the optimizer; with optax, build it with "
            "optax.inject_hyperparams, which puts the rate into its state."
        )
    return max(rates)
