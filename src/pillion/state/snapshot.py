"""Copies encoded state into staging memory, ready for the store to write."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from pillion.frameworks.base import Framework
from pillion.state import survey
from pillion.state.encode import LiveArray, Part
from pillion.store import dtypes
from pillion.store.commit import Contents
from pillion.store.dtypes import Bytes
from pillion.store.manifest import ArrayRecord, Chunk
from pillion.store.staging import Pin, Staging
from pillion.store.tensorfile import Tensor

OWN_PART = "_pillion"
"""pillion's own state, whose file also takes every array that only an exact resume needs."""


@dataclass
class Snapshot:
    copied: bool
    """False where memory was lacking: it then reads the live arrays, and must be written before training goes on."""
    contents: Callable[[threading.Event], Contents]
    """Lays the arrays out in files and looks for non-finite ones. Setting the event makes the write fail soon."""


def prepare(parts: Mapping[str, Part], staging: Staging) -> None:
    arrays = [array for part in parts.values() for array in part.arrays.values()]
    staging.prepare([array.spec.nbytes for array in _distinct(arrays)[0]], _pin(arrays))


def take(parts: Mapping[str, Part], staging: Staging, health: survey.Health, rank: int) -> Snapshot:
    arrays = [array for part in parts.values() for array in part.arrays.values()]
    distinct, first = _distinct(arrays)
    targets = staging.slices([array.spec.nbytes for array in distinct], _pin(distinct))
    if targets is None:
        data = {id(array): functools.partial(survey.content, array) for array in distinct}
    else:
        _copy(distinct, targets)
        data = {id(array): functools.partial(_same, target) for array, target in zip(distinct, targets, strict=True)}
        for array in arrays:
            array.value = None  # or a framework that replaces its arrays would hold two generations

    def contents(abandoned: threading.Event) -> Contents:
        def fetch(source: int) -> Bytes:
            if abandoned.is_set():
                raise InterruptedError("the save was abandoned")
            return data[source]()

        found = Contents(rank)
        chunks: dict[int, Chunk] = {}
        for name, part in parts.items():
            records = {}
            for key, array in part.arrays.items():
                if (source := id(first[id(array)])) not in chunks:
                    chunks[source] = _place(name, key, array, functools.partial(fetch, source), found)
                records[key] = _record(array, chunks[source])
            found.parts[name] = {"structure": part.structure, "arrays": records}
        found.nonfinite = [
            name
            for name, array, limit in health.limits(parts)
            if dtypes.finiteness(fetch(id(first[id(array)])), array.spec.dtype) > limit
        ]
        return found

    return Snapshot(targets is not None, contents)


def _distinct(arrays: list[LiveArray]) -> tuple[list[LiveArray], dict[int, LiveArray]]:
    """Tied arrays are stored once. Returns those to store, and for each array the one that stands for it."""
    seen: dict[Hashable, LiveArray] = {}
    first = {id(array): seen.setdefault(array.framework.identity(array.value), array) for array in arrays}
    return list(seen.values()), first


def _by_framework(arrays: list[LiveArray]) -> dict[Framework, list[int]]:
    indices = defaultdict(list)
    for index, array in enumerate(arrays):
        indices[array.framework].append(index)
    return indices


def _pin(arrays: list[LiveArray]) -> Pin | None:
    pins = (each.pin([arrays[index].value for index in indices]) for each, indices in _by_framework(arrays).items())
    return next(filter(None, pins), None)


def _copy(arrays: list[LiveArray], targets: list[Bytes]) -> None:
    for framework, indices in _by_framework(arrays).items():
        framework.copy_out([arrays[index].value for index in indices], [targets[index] for index in indices])


def _same(target: Bytes) -> Bytes:
    return target


def _place(part: str, key: str, array: LiveArray, data: Callable[[], Bytes], contents: Contents) -> Chunk:
    if array.aside or part == OWN_PART:
        part, key = OWN_PART, f"{part}.{key}"
    file = contents.add(part, Tensor(key, array.spec.dtype, array.spec.shape, data))
    return Chunk(offset=[0] * len(array.spec.shape), shape=list(array.spec.shape), file=file, key=key)


def _record(array: LiveArray, chunk: Chunk) -> ArrayRecord:
    spec = array.spec
    record = ArrayRecord(
        dtype=spec.dtype, shape=list(spec.shape), framework=array.framework.name, layout="replicated", chunks=[chunk]
    )
    if spec.traits:
        record["traits"] = spec.traits
    return record
