"""Looks at the values of tracked state: has it changed, and has it turned non-finite?"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

import pydantic_core
import xxhash

from pillion.frameworks.base import dotted
from pillion.state.encode import LiveArray, Part
from pillion.store import dtypes
from pillion.store.dtypes import Bytes, Finiteness
from pillion.store.threads import CORES, Threads

T = TypeVar("T")


def content(array: LiveArray) -> Bytes:
    return dtypes.as_bytes(array.framework.to_numpy(array.value))


def digest(array: LiveArray) -> int:
    return _digest(array, _local_contents(array))


def finiteness(array: LiveArray) -> Finiteness:
    return _finiteness(array, _local_contents(array))


def digest_each(arrays: Iterable[LiveArray]) -> list[int]:
    return _side_by_side(_digest, arrays)


def _local_contents(array: LiveArray) -> list[Bytes]:
    """The bytes of the array, or of this rank's shards of it."""
    shards = array.framework.shards(array.value)
    values = [array.value] if shards is None else [shard.array for shard in shards]
    return [dtypes.as_bytes(array.framework.to_numpy(value)) for value in values]


def _digest(array: LiveArray, contents: list[Bytes]) -> int:
    found = xxhash.xxh3_64()
    for data in contents:
        found.update(data.data)
    return found.intdigest()


def _finiteness(array: LiveArray, contents: list[Bytes]) -> Finiteness:
    return max((dtypes.finiteness(data, array.spec.dtype) for data in contents), default=Finiteness.FINITE)


def _side_by_side(look: Callable[[LiveArray, list[Bytes]], T], arrays: Iterable[LiveArray]) -> list[T]:
    """Only the calling thread speaks to the framework, since a device's current stream belongs to it."""
    arrays = list(arrays)
    largest_first = sorted(arrays, key=lambda array: -array.spec.nbytes)
    fetched = ((array, _local_contents(array)) for array in largest_first)
    with Threads(CORES) as threads:
        results = threads.map(lambda pair: look(*pair), fetched, lambda pair: pair[0].spec.nbytes)
        found = dict(zip(largest_first, results, strict=True))
    return [found[array] for array in arrays]


def digests(name: str, part: Part) -> dict[str, int]:
    """One for each array by its path, and under the part's name one for all its plain values."""
    arrays = {dotted(array.path): array for array in part.arrays.values() if "_extras" not in array.path}
    found = dict(zip(arrays, digest_each(arrays.values()), strict=True))
    plain = xxhash.xxh3_64_intdigest(pydantic_core.to_json(without_extras(part.structure)))
    return {**found, name: plain ^ found.get(name, 0)}


def without_extras(node: object) -> object:
    if isinstance(node, dict):
        return {
            key: without_extras(value) for key, value in node.items() if key != "extras" or node.get("is") != "object"
        }
    return [without_extras(item) for item in node] if isinstance(node, list) else node


def signature(part: Part) -> str:
    """Equal for parts with the same names, shapes and dtypes."""
    return xxhash.xxh3_64_hexdigest(
        ascii([(key, str(array.spec)) for key, array in part.main_arrays().items()]).encode()
    )


class Health:
    """Which weights, buffers and moments have *turned* non-finite. A mask that began as -inf is healthy."""

    def __init__(self) -> None:
        self._initial: dict[str, Finiteness] = {}

    def note_initial(self, parts: Mapping[str, Part]) -> None:
        new = {name: array for name, array in watched(parts) if name not in self._initial}
        self._initial.update(zip(new, _side_by_side(_finiteness, new.values()), strict=True))

    def limits(self, parts: Mapping[str, Part]) -> Iterator[tuple[str, LiveArray, Finiteness]]:
        """Each array to look at, with the worst that it may hold."""
        # What appears later: optimizer state must be finite, a new buffer may be a mask, a history is not watched.
        later = {"moments": Finiteness.FINITE, "weights": Finiteness.INFINITE, None: Finiteness.NAN}
        for name, array in watched(parts):
            if (limit := self._initial.get(name, later[array.role])) < Finiteness.NAN:
                yield name, array, limit

    def turned(self, parts: Mapping[str, Part]) -> list[str]:
        limits = list(self.limits(parts))
        found = _side_by_side(_finiteness, (array for _, array, _ in limits))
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
