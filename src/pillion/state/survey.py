"""Looks at the values of tracked state: has it changed, and has it turned non-finite?"""

from collections.abc import Iterator, Mapping

import pydantic_core
import xxhash

from pillion.frameworks.base import dotted
from pillion.state.encode import LiveArray, Part
from pillion.store import dtypes
from pillion.store.dtypes import Bytes, Finiteness


def content(array: LiveArray) -> Bytes:
    return dtypes.as_bytes(array.framework.to_numpy(array.value))


def _local_contents(array: LiveArray) -> Iterator[Bytes]:
    """The bytes of the array, or of this rank's shards of it."""
    shards = array.framework.shards(array.value)
    for value in [array.value] if shards is None else [shard.array for shard in shards]:
        yield dtypes.as_bytes(array.framework.to_numpy(value))


def digest(array: LiveArray) -> int:
    found = xxhash.xxh3_64()
    for data in _local_contents(array):
        found.update(data.data)
    return found.intdigest()


def finiteness(array: LiveArray) -> Finiteness:
    return max(
        (dtypes.finiteness(data, array.spec.dtype) for data in _local_contents(array)), default=Finiteness.FINITE
    )


def digests(name: str, part: Part) -> dict[str, int]:
    """One for each array by its path, and under the part's name one for all its plain values."""
    found = {dotted(array.path): digest(array) for array in part.arrays.values() if "_extras" not in array.path}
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
        for name, array in watched(parts):
            if name not in self._initial:
                self._initial[name] = finiteness(array)

    def limits(self, parts: Mapping[str, Part]) -> Iterator[tuple[str, LiveArray, Finiteness]]:
        """Each array to look at, with the worst that it may hold."""
        # What appears later: optimizer state must be finite, a new buffer may be a mask, a history is not watched.
        later = {"moments": Finiteness.FINITE, "weights": Finiteness.INFINITE, None: Finiteness.NAN}
        for name, array in watched(parts):
            if (limit := self._initial.get(name, later[array.role])) < Finiteness.NAN:
                yield name, array, limit

    def turned(self, parts: Mapping[str, Part]) -> list[str]:
        limits = self.limits(parts)
        return [name for name, array, limit in limits if finiteness(array) > limit]


def watched(parts: Mapping[str, Part]) -> list[tuple[str, LiveArray]]:
    """Modules say which arrays are weights. Without them, a framework's arrays are, or else NumPy's.

    Lone numbers beside real arrays are running totals and last losses, where a NaN ruins nothing.
    """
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
        chosen = [array for array in chosen if array.spec.shape] or chosen
    chosen += [array for array in floats if array.role == "moments" and array.spec.shape]
    return [(dotted(array.path), array) for array in chosen]
