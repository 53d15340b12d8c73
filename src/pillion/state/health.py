"""Which tracked arrays have turned NaN or infinite."""

from collections.abc import Iterable, Iterator, Mapping

from pillion.frameworks.base import dotted
from pillion.state import digests
from pillion.state.encode import LiveArray, Part
from pillion.store import dtypes
from pillion.store.dtypes import Bytes, Finiteness


def finiteness(arrays: Iterable[LiveArray]) -> list[Finiteness]:
    def worst(array: LiveArray, contents: list[Bytes]) -> Finiteness:
        return max((dtypes.finiteness(data, array.spec.dtype) for data in contents), default=Finiteness.FINITE)

    return digests.look_at(arrays, lambda framework, piece: framework.extremes(piece), worst)


class Health:
    """Which weights, buffers and moments have *turned* non-finite. A mask that began as -inf is healthy."""

    def __init__(self) -> None:
        self._initial: dict[str, Finiteness] = {}

    def note_initial(self, parts: Mapping[str, Part]) -> None:
        new = {name: array for name, array in watched(parts) if name not in self._initial}
        self._initial.update(zip(new, finiteness(new.values()), strict=True))

    def limits(self, parts: Mapping[str, Part]) -> Iterator[tuple[str, LiveArray, Finiteness]]:
        """Each array to look at, with the worst that it may hold."""
        # What appears later: optimizer state must be finite, a new buffer may be a mask, a history is not watched.
        later = {"moments": Finiteness.FINITE, "weights": Finiteness.INFINITE, None: Finiteness.NAN}
        for name, array in watched(parts):
            if (limit := self._initial.get(name, later[array.role])) < Finiteness.NAN:
                yield name, array, limit

    def turned(self, parts: Mapping[str, Part]) -> list[str]:
        limits = list(self.limits(parts))
        found = finiteness(array for _, array, _ in limits)
        return [name for (name, _, limit), each in zip(limits, found, strict=True) if each > limit]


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
