"""Evaluates on a schedule, without a trace in the training."""

import contextlib
import math
import numbers
import sys
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from pillion.errors import UsageError
from pillion.frameworks import registry
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.ema import EMA
from pillion.plugins.keep_best import KeepBest
from pillion.plugins.schedule import Every, Schedule
from pillion.plugins.view import RunView
from pillion.store import limits


@plugin("evaluate")
class Evaluate(Plugin):
    """Call `fn()` and score what it returns, if anything. Generators and train/eval modes are left as they were.

    It is called at a boundary, and its scores go under `prefix`. `fn` sets eval mode and turns off gradients itself. An
    interval in minutes falls on other steps in another run, and so does whatever acts on its scores.

    If `fn` swaps PyTorch weights in and out, as a schedule-free optimizer's `eval()` and `train()` do, a best
    checkpoint holds those that the model ran with. Where that cannot be told, a warning says so.

    >>> plugin = Evaluate(fn=lambda: {"loss": [0.5, 0.3]}, every=["1 epoch", "10 min"])
    """

    fn: Callable[[], Any]
    """Returns a number or a dict, which may be nested. An array or a list of per-example values counts as its mean."""
    every: Every
    prefix: str = "val"

    def on_start(self, run: RunView) -> None:
        self._schedule = Schedule(self.every)
        self._last: int | None = None
        self._has_warned = False

    def on_boundary(self, run: RunView) -> None:
        if self._schedule.due(run) and run.step != self._last:  # an epoch's last step and its end can both be due
            self._last = run.step if run.batch else None
            swaps = _swap_watch(run)
            with run.undisturbed(), swaps.watching() if swaps else contextlib.nullcontext():
                result = self.fn()
            self._schedule.restart()  # or an evaluation that outlasts its interval would leave no time to train
            if result is not None:
                with swaps.saving_scored() if swaps else contextlib.nullcontext():
                    run.score(self._named(_means(result, 0)))
                if swaps and swaps.doubt:
                    self._warn(run, swaps.doubt)

    def state_dict(self) -> dict[str, Any]:
        return {"last": self._last}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._last = state["last"]

    def _warn(self, run: RunView, doubt: str) -> None:
        """Only of an evaluation that a KeepBest may rank."""
        ranked = (each.metric for each in run.plugins if isinstance(each, KeepBest))
        if not self._has_warned and any(metric.startswith(self.prefix.rstrip("/")) for metric in ranked):
            self._has_warned = True
            run.warn(
                f"Evaluate's function {doubt}, so a best checkpoint may not hold the weights that earned its score. "
                "Have the function call run.score itself while those weights are in the model, and return nothing."
            )

    def _named(self, result: Any) -> Mapping[str, Any]:
        if prefix := self.prefix.rstrip("/"):
            return {prefix: result}
        if not isinstance(result, Mapping):
            raise UsageError("Evaluate has no prefix, so its function has to return a dict of named results.")
        return result


def _swap_watch(run: RunView) -> Any:
    """None unless a score may have PyTorch weights saved. An `EMA` says by itself when the score is its average's."""
    if sys.modules.get("torch") is None or not any(isinstance(each, KeepBest) for each in run.plugins):
        return None
    tracked, averages = cast(Any, run).internals.tracked, [each for each in run.plugins if isinstance(each, EMA)]
    return registry.extension("torch", "swaps").SwapWatch(
        tracked.hooks_of("torch"),
        [value for _, value in tracked.objects.values()],
        lambda: any(each.checkpoint_labels(run, "best") for each in averages),
    )


def _means(result: Any, depth: int) -> Any:
    if isinstance(result, tuple) and hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping) and depth <= limits.DEPTH:  # `score` refuses what is deeper
        return {name: _means(item, depth + 1) for name, item in result.items() if item is not None}
    if isinstance(result, list) or registry.of_array(result):
        batches = [_values(each) for each in (result if isinstance(result, list) else [result])]
        count = sum(each.size for each in batches)
        with np.errstate(all="ignore"):
            return float(sum(each.sum() for each in batches)) / count if count else math.nan
    return result


def _values(batch: Any) -> NDArray[np.float64]:
    if framework := registry.of_array(batch):
        return framework.to_numpy(batch).astype(np.float64)
    if isinstance(batch, numbers.Real):
        return np.array(batch, np.float64)
    raise UsageError(f"Evaluate's function returned a list with a {type(batch).__name__}. List numbers or arrays.")
