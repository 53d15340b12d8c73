"""Whether the data of a resumed run is the data of the interrupted one, as far as its outside shows."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any

from pillion.frameworks.adapter import SavedArray
from pillion.store.forms import Either

OUTLINE = {
    "kind": str,
    **dict.fromkeys(("size", "subset"), Either(None, str)),
    "workers": Either(Integral, SavedArray),
    **dict.fromkeys(("workers_matter", "is_open"), bool),
    "steady": Either(None, bool),
}
"""The saved form of an `Outline`."""


@dataclass
class Outline:
    kind: str
    size: str | None
    subset: str | None
    """A fingerprint of the indices of its `Subset`s."""
    workers: int
    workers_matter: bool = False
    """Whether another number of workers would give other items."""
    steady: bool | None = None
    """Whether the size and the subset are the same in every epoch. It takes two to see."""
    is_open: bool = True
    """Whether its pass is under way, so that a resume would land inside it."""

    def change_from(self, before: "Outline") -> str | None:
        if self.size and before.size and self.size != before.size:
            return f"the length of the data has changed, from {before.size} to {self.size}."
        if self.subset and before.subset and self.subset != before.subset:
            return (
                "the data is another subset than before the interruption, or is in another order. Seed the split, as "
                "pillion.split does, and track an index array that is shuffled in place."
            )
        return None

    def has_samples_of(self, before: "Outline") -> bool:
        """Perhaps in batches of another size."""
        return str(self.size).split()[0] == str(before.size).split()[0] and self.subset == before.subset

    def change_of_workers(self, before: "Outline") -> str | None:
        if self.workers == before.workers:
            return None
        return (
            f"the loader had num_workers={before.workers} and now has {self.workers}, and its items depend on the "
            "worker that loads them. For the same items, put num_workers back."
        )


class Continuity:
    """A resume between two passes has no item to compare. So each pass leaves its outline, and any doubts about it."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self.memory: dict[tuple[int, int], list[Any]] = {}
        """What each pass of an epoch has left for the next epoch's to look at. It lasts for one attempt."""
        self._outlines: dict[tuple[int, int], Outline] = {}
        """By the phase, and the number of the pass within its epoch."""
        self._inherited: set[tuple[int, int]] = set()
        self._doubts: list[str] = []
        self._resumed_between_passes = self._reported = False

    def follow(self, key: tuple[int, int], outline: Outline, *, inside: bool) -> Outline | None:
        """Note a pass. Returns the outline of the last one in its place, if that was before the interruption."""
        before, self._outlines[key] = self._outlines.get(key), outline
        inherited = key in self._inherited
        self._inherited.discard(key)
        if before and inside:
            outline.steady = before.steady
        elif before:
            outline.steady = before.steady is not False and not outline.change_from(before)
        if inherited and not inside:
            self._resumed_between_passes = True
        return before if inherited else None

    def doubt(self, reason: str) -> None:
        """Data that no resume can bring back, which matters only once there is one."""
        if reason not in self._doubts:
            self._doubts.append(reason)
            if self._resumed_between_passes:
                self.mistake(reason)

    def first_doubt(self) -> str | None:
        return next(iter(self._doubts), None)

    def mistake(self, reason: str) -> None:
        """One report is enough for an attempt."""
        if not self._reported:
            self._reported = True
            self._report(reason)

    def kinds(self) -> set[tuple[int, str]]:
        """The types of data whose age a resume has to know, since only one pass over them has been seen."""
        return {
            (phase, each.kind)
            for (phase, _), each in self._outlines.items()
            if each.steady is None and each.size and not each.is_open
        }

    def state_dict(self) -> dict[str, Any]:
        return {"outlines": {key: asdict(each) for key, each in self._outlines.items()}, "doubts": self._doubts}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._outlines = {key: Outline(**each) for key, each in saved["outlines"].items()}
        self._inherited, self._doubts = set(self._outlines), list(saved["doubts"])
