"""Numbers that tell whether tracked state has changed. They read the values, so no way of writing escapes them."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import pydantic_core
import xxhash

from pillion.frameworks.adapter import dotted
from pillion.frameworks.base import Framework
from pillion.state.encode import LiveArray, Part
from pillion.store.dtypes import Bytes
from pillion.store.threads import CORES, Threads

T = TypeVar("T")

_SAMPLE = 1024


def of_arrays(arrays: Iterable[LiveArray], *, sampled: bool = False) -> list[int]:
    """With `sampled`, of about a thousand elements of each, so a change can go unseen."""
    if sampled:
        samples = [[array.framework.sample(piece, _SAMPLE) for piece in array.pieces()] for array in arrays]
        return [xxhash.xxh3_64_intdigest(b"".join(x() if callable(x) else x for x in each)) for each in samples]
    return look_at(arrays, lambda framework, piece: framework.checksums(piece), _digest)


def by_path(name: str, part: Part) -> dict[str, int]:
    """One for each array, and under the part's name one for all its plain values."""
    arrays = {dotted(array.path): array for array in part.arrays.values() if "_extras" not in array.path}
    found = dict(zip(arrays, of_arrays(arrays.values()), strict=True))
    return {**found, name: of_plain_values(part) ^ found.get(name, 0)}


def of_plain_values(part: Part) -> int:
    return of_structure(without_extras(part.structure))


def of_structure(structure: Any) -> int:
    """By its text, since 1 == 1.0 == True."""
    return xxhash.xxh3_64_intdigest(pydantic_core.to_json(structure))


def signature(part: Part) -> str:
    """Equal for parts with the same names, shapes and dtypes."""
    return xxhash.xxh3_64_hexdigest(
        ascii([(key, str(array.spec)) for key, array in part.main_arrays().items()]).encode()
    )


def look_at(
    arrays: Iterable[LiveArray], reduce: Callable[[Framework, Any], Any], judge: Callable[[LiveArray, list[Bytes]], T]
) -> list[T]:
    """`reduce` shrinks this rank's pieces of each array on their device. Threads then `judge` the bytes that are left.

    Only the calling thread speaks to the framework, since a device's current stream belongs to it.
    """
    reduced = {array: [reduce(array.framework, piece) for piece in array.pieces()] for array in arrays}
    largest_first = sorted(reduced, key=lambda array: -array.spec.nbytes)
    fetched = ((array, [array.framework.bytes_of(piece) for piece in reduced[array]]) for array in largest_first)
    with Threads(CORES) as threads:
        results = threads.map(lambda pair: judge(*pair), fetched, lambda pair: pair[0].spec.nbytes)
        found = dict(zip(largest_first, results, strict=True))
    return [found[array] for array in reduced]


def _digest(array: LiveArray, contents: list[Bytes]) -> int:
    found = xxhash.xxh3_64()
    for data in contents:
        found.update(data.data)
    return found.intdigest()


def without_extras(node: object) -> object:
    if isinstance(node, dict):
        return {
            key: without_extras(value) for key, value in node.items() if key != "extras" or node.get("is") != "object"
        }
    return [without_extras(item) for item in node] if isinstance(node, list) else node
