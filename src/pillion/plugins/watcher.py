"""The base of plugins that act on one metric, which notices when that metric never comes."""

import difflib
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from pillion.errors import UsageError, did_you_mean, listing
from pillion.plugins.base import Plugin
from pillion.plugins.view import Numbers, RunView

Name = Annotated[str, Field(min_length=1)]
Mode = Annotated[
    Literal["min", "max"], BeforeValidator(lambda mode: mode.strip().lower() if isinstance(mode, str) else mode)
]

_ALIKE = 0.85
_ROUNDS_TO_WARN = 20


class Watcher(Plugin):
    """Scores can come at different intervals, so only a name that looks like a slip is an error at once."""

    metric: str
    takes_logged: ClassVar[bool] = False

    def on_value(self, run: RunView, value: float) -> None:
        """The metric has a new value."""

    def on_start(self, run: RunView) -> None:
        self._found = self._scored = self._warned = self._ended = False
        self._others: set[str] = set()
        self._judged: set[str] = set()
        self._rounds: set[int] = set()

    def on_score(self, run: RunView, scores: Mapping[str, float]) -> None:
        if self.metric in scores:
            self._found = self._scored = True
            self.on_value(run, scores[self.metric])
        elif not self._found and not self._warned:
            self._others.update(scores)
            self._rounds.add(run.stamp)

    def on_metrics(self, run: RunView, metrics: Numbers) -> None:
        scored, self._scored = self._scored, False
        if self.metric in metrics and not scored:
            if self.takes_logged:
                self._found = True
                self.on_value(run, metrics[self.metric])
            elif not self._found:
                raise UsageError(
                    f"{self._watches()}, which the script gives to run.log. It acts on evaluation results only: "
                    "give that metric to run.score."
                )
        elif self.takes_logged and not self._found:
            self._others.update(metrics.keys())

    def on_boundary(self, run: RunView) -> None:
        if self._found:
            return
        self._ended = run.ending
        if new := self._others - self._judged:
            self._judged |= new
            watched = {each.metric for each in run.plugins if isinstance(each, Watcher)}
            if slips := [name for name in sorted(new - watched) if _is_slip(self.metric, name)]:
                raise UsageError(
                    f"{self._absent()} Did you mean {slips[0]!r}? If {self.metric!r} does come later, "
                    "give the two names that are less alike."
                )
        if len(self._rounds) >= _ROUNDS_TO_WARN:
            self._warn(run)

    def on_close(self, run: RunView) -> None:
        if self._ended and not self._found:
            self._warn(run)

    def state_dict(self) -> dict[str, Any]:
        return {"found": self.metric if self._found else None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Subclasses keep their own state only if `knows(state)`: the script may now watch another metric."""
        self._found = self.knows(state)

    def knows(self, state: dict[str, Any]) -> bool:
        return state.get("found") == self.metric

    def _warn(self, run: RunView) -> None:
        if not self._warned:
            self._warned = True
            run.warn(self._absent() + did_you_mean(self.metric, self._others))

    def _watches(self) -> str:
        return f"{type(self).__name__} watches {self.metric!r}"

    def _absent(self) -> str:
        given = "logged or scored" if self.takes_logged else "scored"
        return f"{self._watches()}, which has not been {given}. The names seen: {listing(sorted(self._others), 20)}."


def _is_slip(wanted: str, seen: str) -> bool:
    """`val_los`, `val_loss` or `loss` for `val/loss`; but `top5` is not a slip for `top1`."""
    if seen.endswith(f"/{wanted}"):
        return True
    if re.findall(r"\d+", wanted) != re.findall(r"\d+", seen):
        return False
    first, second = (re.sub(r"[\W_]", "", name.lower()) for name in (wanted, seen))
    return difflib.SequenceMatcher(None, first, second).ratio() >= _ALIKE
