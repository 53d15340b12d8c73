"""A metric that is the mean of others."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from pillion import globs
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.view import Numbers, RunView
from pillion.plugins.watcher import Name


@plugin("average")
class Average(Plugin):
    """Score or log the mean of the metrics that match `of`, at each step that has them all. One NaN makes it NaN.

    `of` is a glob or a list of them. The mean waits for every matching name that has been seen so far.

    >>> plugin = Average(into="val/mean_loss", of="val/*/loss")
    """

    order: ClassVar[int] = 10  # the others hear of the parts first

    into: Name
    of: Annotated[
        list[Name] | Name, BeforeValidator(lambda of: [of] if isinstance(of, str) else of), Field(min_length=1)
    ]

    def on_start(self, run: RunView) -> None:
        self._parts: set[str] = set()
        """Every name that has matched so far. A mean over fewer would not be comparable."""
        self._scores: dict[str, float] = {}
        self._scored: set[str] = set()
        self._given = False

    def on_score(self, run: RunView, scores: Mapping[str, float]) -> None:
        if not (names := self._matching(scores)):
            return
        new = not self._parts.issuperset(names)
        if new and self._given:
            run.warn(f"Average gave {self.into} before {names[0]} was scored. Score its parts in one call.")
        self._parts.update(names)
        self._scored.update(names)
        self._scores.update((name, scores[name]) for name in names)
        # The first time, a lone match of a glob may be followed by others. The boundary tells.
        if not (new and len(names) == 1 and any(map(_is_glob, self.of)) and run.position):
            self._score(run)

    def on_metrics(self, run: RunView, metrics: Numbers) -> None:
        if names := [name for name in self._matching(metrics.keys()) if name not in self._scored]:
            self._parts.update(names)
            if self._is_whole(names):
                run.log({self.into: sum(metrics[name] for name in names) / len(names)})
        self._scored.clear()

    def on_boundary(self, run: RunView) -> None:
        if self._scores:
            self._score(run)
        self._scores, self._given = {}, False

    def state_dict(self) -> dict[str, Any]:
        return {"parts": sorted(self._parts)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._parts = set(self._matching(state["parts"]))

    def _score(self, run: RunView) -> None:
        if self._is_whole(self._scores):
            scores, self._scores, self._given = self._scores, {}, True
            run.score({self.into: sum(scores[name] for name in sorted(scores)) / len(scores)})

    def _is_whole(self, names: Iterable[str]) -> bool:
        return self._parts == set(names) and all(any(globs.matches(name, each) for name in names) for each in self.of)

    def _matching(self, names: Iterable[str]) -> list[str]:
        return sorted(name for name in names if name != self.into and globs.matches(name, self.of))


def _is_glob(pattern: str) -> bool:
    return any(character in pattern for character in "*?[")
