"""Which tracked arrays have turned NaN or infinite."""

from collections.abc import Iterable, Mapping

import numpy as np

from pillion.frameworks.adapter import dotted
from pillion.state import digests
from pillion.state.encode import LiveArray, Part
from pillion.store import dtypes
from pillion.store.checkpoint import ArrayReader, SavedCheckpoint
from pillion.store.dtypes import Bytes, Finiteness
from pillion.store.manifest import ArrayRecord

_IF_IT_APPEARS_LATER = {"moments": Finiteness.FINITE, "weights": Finiteness.INFINITE, None: Finiteness.NAN}
"""The worst that an array may hold, by its role: a new buffer may be a mask, and a history is not watched."""


def finiteness(arrays: Iterable[LiveArray]) -> list[Finiteness]:
    def worst(array: LiveArray, contents: list[Bytes]) -> Finiteness:
        return max((dtypes.finiteness(data, array.spec.dtype) for data in contents), default=Finiteness.FINITE)

    return digests.look_at(arrays, lambda framework, piece: framework.extremes(piece), worst)


class Health:
    """Which weights, buffers and moments have *turned* non-finite. A mask that began as -inf is healthy."""

    def __init__(self, resumed_from: SavedCheckpoint | None, rank: int) -> None:
        self._source, self._rank = resumed_from, rank
        self._arrays = (
            {name: resumed_from.part(name, rank)["arrays"] for name in resumed_from.parts} if resumed_from else {}
        )
        self._initial: dict[str, Finiteness] = {}

    def note_initial(self, parts: Mapping[str, Part]) -> None:
        """What a resume has restored is not looked at now, since its checkpoint can tell if the need arises."""
        new = {name: array for name, array in watched(parts) if name not in self._initial and not self._saved(array)}
        self._initial.update(zip(new, finiteness(new.values()), strict=True))

    def has_turned(self, name: str, array: LiveArray, now: Finiteness) -> bool:
        if now and name not in self._initial and (record := self._saved(array)):
            self._initial[name] = self._read(record)
        return now > self._initial.get(name, _IF_IT_APPEARS_LATER[array.role])

    def turned(self, parts: Mapping[str, Part]) -> list[str]:
        arrays = watched(parts)
        found = zip(arrays, finiteness(array for _, array in arrays), strict=True)
        return [name for (name, array), now in found if self.has_turned(name, array, now)]

    def _saved(self, array: LiveArray) -> ArrayRecord | None:
        return self._arrays.get(array.path[0], {}).get(array.key)

    def _read(self, record: ArrayRecord) -> Finiteness:
        assert self._source
        if not self._source.path.exists():  # pruned after a later save, which would have asked if it had to
            return Finiteness.FINITE
        with ArrayReader(self._source, self._rank) as reader:
            reader.read_into(record, values := np.empty(record["shape"], dtypes.numpy_dtype(record["dtype"])))
        return dtypes.finiteness(dtypes.as_bytes(values), record["dtype"])


def watched(parts: Mapping[str, Part]) -> list[tuple[str, LiveArray]]:
    """Modules say which arrays are weights. Without them, a framework's arrays are, or else NumPy's."""
    floats = [
        array
        for name, part in parts.items()
        if not name.startswith("_")
        for array in part.arrays.values()
        if not array.aside and dtypes.is_inexact(array.spec.dtype)
    ]
    chosen = [array for array in floats if array.role == "weights"]
    if not chosen:
        chosen = [array for array in floats if not array.role]
        chosen = [array for array in chosen if array.framework.name != "numpy"] or chosen
        chosen = _without_totals(chosen, [array for array in floats if array.role == "moments"])
    chosen += [array for array in floats if array.role == "moments" and array.spec.shape]
    return [(dotted(array.path), array) for array in chosen]


def _without_totals(arrays: list[LiveArray], moments: list[LiveArray]) -> list[LiveArray]:
    """A NaN ruins nothing in a running total or a best score: a lone number, or a bare array beside a larger tree.

    What an optimizer keeps a moment for is a weight all the same.
    """
    in_trees = sum(array.spec.nbytes for array in arrays if len(array.path) > 1)
    shapes = {array.spec.shape for array in moments if array.spec.shape}
    numbers = {array.path[-1] for array in moments if not array.spec.shape}

    def is_weight(array: LiveArray) -> bool:
        if not array.spec.shape:
            return array.path[-1] in numbers
        has_moment = array.spec.shape in shapes and len(array.spec.shape) > 1  # many vectors are as long as a bias
        return len(array.path) > 1 or array.spec.nbytes >= in_trees or has_moment

    return [array for array in arrays if is_weight(array)] if any(array.spec.shape for array in arrays) else arrays
