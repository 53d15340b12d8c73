"""`tf.data` pipelines. Their shuffles take a new seed for each pass, by a count that can be neither read nor set.

So the passes are counted here, and a resume makes them again: by only opening them where that is enough.
"""

import collections
import itertools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pillion import console
from pillion.data.inspect.hidden import Hidden
from pillion.frameworks.base import Slot
from pillion.frameworks.reach import package_of
from pillion.frameworks.tensorflow import internals

_OPEN_ONCE = {
    *("Batch", "Filter", "Map", "Options", "PaddedBatch", "ParallelBatch", "ParallelMap", "Prefetch", "Restructured"),
    *("Shard", "Skip", "Take", "Unbatch", "Zip"),
}
"""Stages that open their inputs as they are opened themselves, and never again."""


@dataclass
class _History:
    made: list[int | None] = field(default_factory=list)
    """The items that each pass has fetched, or None for all."""
    owed: list[int | None] = field(default_factory=list)
    """Likewise, of the passes before a resume that have yet to be made again."""

    def get(self) -> list[int | None]:
        return self.made + self.owed

    def set(self, passes: list[int | None]) -> None:
        self.owed = list(passes[len(self.made) :])


_histories: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()
"""By stage, since a script may build a new pipeline on an old one in each epoch."""


def is_pipeline_iterator(value: Any) -> bool:
    return package_of(value) == "tensorflow" and type(value).__name__ in ("OwnedIterator", "NumpyIterator")


def _is_dataset(value: Any) -> bool:
    return package_of(value) == "tensorflow" and hasattr(type(value), "as_numpy_iterator")


class Pipelines:
    """Those that the data of one pass reads from."""

    def __init__(self, objects: Mapping[str, Any]) -> None:
        self._iterators = [each for each in objects.values() if is_pipeline_iterator(each)]
        found = {
            id(dataset): (path, dataset)
            for path, each in objects.items()
            if _is_dataset(dataset := internals.dataset_of(each) if is_pipeline_iterator(each) else each)
        }
        inputs = {id(stage) for _, dataset in found.values() for stage in internals.stages(dataset)[1:]}
        self.caveat: str | None = None
        self._counted: list[tuple[str, Any, list[Any]]] = []
        """The path and the last stage of each pipeline, and those of its stages that remember passes."""
        for path, dataset in (each for key, each in found.items() if key not in inputs):
            stages = internals.stages(dataset)
            if any(internals.is_unseeded(each) or (0, 0) in internals.random_seeds(each) for each in stages):
                self.caveat = "the tf.data pipeline draws without a seed. Call tf.random.set_seed before you build it"
            if counting := [each for each in stages if internals.reshuffles(each) or internals.random_seeds(each)]:
                self._counted.append((path, dataset, counting))
                if len({len(_history(each).made) for each in counting}) > 1:
                    self.caveat = (
                        "the tf.data pipeline has random stages that have been through different numbers of passes. "
                        "Build all of it once, before the loop"
                    )

    def hidden(self) -> dict[str, Hidden]:
        last = {path: counting[-1] for path, _, counting in self._counted}
        return {
            f"{path}:passes": Hidden(Slot(_history(each).get, _history(each).set), each) for path, each in last.items()
        }

    def catch_up(self) -> None:
        """Makes the passes that are owed. An iterator that the script has opened already has used up one seed."""
        for _, dataset, counting in self._counted:
            if not (owed := _history(counting[-1]).owed):
                continue
            opened = [each for each in self._iterators if internals.dataset_of(each) is dataset]
            if reads := not _opening_is_enough(dataset):
                console.say(
                    f"reading {len(owed)} earlier passes of the tf.data pipeline again, to bring its seeds back"
                )
            for fetched in owed:
                iterator = opened[0] if opened else iter(dataset)
                collections.deque(itertools.islice(iterator, fetched if reads else 0), maxlen=0)
                for each in opened:
                    internals.restart(each)
            for stage in counting:
                _history(stage).made += owed
            _history(counting[-1]).owed = []

    def count_pass(self, fetched: int | None) -> None:
        for stage in (each for _, _, counting in self._counted for each in counting):
            _history(stage).made.append(fetched)


def _history(stage: Any) -> _History:
    return _histories.setdefault(stage, _History())


def _opening_is_enough(dataset: Any) -> bool:
    """False where reading moves a seed too: under `repeat`, or in a function that draws."""
    for stage in internals.stages(dataset):
        name = type(stage).__name__.strip("_").removesuffix("Dataset")
        feeds_on_a_shuffle = any(map(internals.reshuffles, internals.stages(stage)[1:]))
        if internals.random_seeds(stage) or (feeds_on_a_shuffle and name not in (*_OPEN_ONCE, "Shuffle")):
            return False
    return True
