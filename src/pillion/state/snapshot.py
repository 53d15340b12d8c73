"""Copies this rank's share of encoded state into staging memory, ready for the store to write."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from pillion.frameworks.base import Framework, Shard
from pillion.group import Group
from pillion.state import replicas, survey
from pillion.state.encode import LiveArray, Part
from pillion.store import dtypes
from pillion.store.commit import Contents
from pillion.store.dtypes import Bytes
from pillion.store.manifest import ArrayRecord, Chunk, Layout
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


@dataclass(slots=True)
class _Piece:
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    nbytes: int
    source: object
    """The live array, and after the copy its place in the staging memory."""


@dataclass(slots=True)
class _Stored:
    """An array as it is stored: once, whatever names it has."""

    part: str
    key: str
    array: LiveArray
    layout: Layout
    pieces: list[_Piece]
    chunks: list[Chunk] = field(default_factory=list)


def prepare(parts: Mapping[str, Part], staging: Staging, ranks: int) -> int:
    """Returns the bytes that this rank is expected to write, taking what is not sharded for replicated."""
    stored = _distinct(parts)[0]
    sizes = [piece.nbytes // (1 if each.layout == "sharded" else ranks) for each in stored for piece in each.pieces]
    staging.prepare(sizes, _pin(stored))
    return sum(sizes)


def take(
    parts: Mapping[str, Part], staging: Staging, health: survey.Health, group: Group, *, alone: bool = False
) -> Snapshot:
    """With `alone`, the other ranks are not waited for now. This rank then has to copy all that it holds."""
    stored, stored_as = _distinct(parts)
    whole = [each for each in stored if each.layout != "sharded"] if group.size > 1 else []
    marks = {f"{each.part}/{each.key}": replicas.mark(each.array) for each in whole}

    def share_out() -> None:
        writers = replicas.choose_writers(group, marks, [each.array.spec.nbytes for each in whole])
        for each, writer in zip(whole, writers, strict=True):
            each.layout = "per_rank" if writer is None else "replicated"
            each.pieces = each.pieces if writer in (None, group.rank) else []

    if not alone:
        share_out()
    copied = _copy(stored, staging)
    for part in parts.values() if copied else ():
        for array in part.arrays.values():
            array.value = None  # or a framework that replaces its arrays would hold two generations

    def contents(abandoned: threading.Event) -> Contents:
        def fetch(framework: Framework, piece: _Piece) -> Bytes:
            if abandoned.is_set():
                raise InterruptedError("the save was abandoned")
            return piece.source if copied else dtypes.as_bytes(framework.to_numpy(piece.source))  # type: ignore[return-value]

        if alone:
            share_out()
        found = Contents(group.rank)
        for each in stored:
            each.chunks = [
                _place(each, piece, functools.partial(fetch, each.array.framework, piece), found)
                for piece in each.pieces
            ]
        for name, part in parts.items():
            records = {key: _record(array, stored_as[id(array)]) for key, array in part.arrays.items()}
            found.parts[name] = {"structure": part.structure, "arrays": records}
        found.nonfinite = lambda: [
            name
            for name, array, limit in health.limits(parts)
            for piece in stored_as[id(array)].pieces
            if dtypes.finiteness(fetch(array.framework, piece), array.spec.dtype) > limit
        ]
        return found

    return Snapshot(copied, contents)


def _distinct(parts: Mapping[str, Part]) -> tuple[list[_Stored], dict[int, _Stored]]:
    """Tied arrays are stored once. Returns what is stored, and the same by the id of each array that it stands for."""
    seen: dict[Hashable, _Stored] = {}
    stored_as = {}
    for name, part in parts.items():
        for key, array in part.arrays.items():
            if (identity := array.framework.identity(array.value)) not in seen:
                shards = array.framework.shards(array.value, turn=len(seen))
                pieces = [_piece(array, shard) for shard in ([None] if shards is None else shards)]
                seen[identity] = _Stored(name, key, array, "replicated" if shards is None else "sharded", pieces)
            stored_as[id(array)] = seen[identity]
    return list(seen.values()), stored_as


def _piece(array: LiveArray, shard: Shard | None) -> _Piece:
    spec = array.framework.describe(shard.array) if shard else array.spec
    return _Piece(
        shard.offset if shard else (0,) * len(spec.shape),
        spec.shape,
        spec.nbytes,
        (shard.array if shard else array.value),
    )


def _by_framework(stored: list[_Stored]) -> dict[Framework, list[_Piece]]:
    pieces: dict[Framework, list[_Piece]] = defaultdict(list)
    for each in stored:
        pieces[each.array.framework] += each.pieces
    return pieces


def _pin(stored: list[_Stored]) -> Pin | None:
    pins = (framework.pin([each.source for each in pieces]) for framework, pieces in _by_framework(stored).items())
    return next(filter(None, pins), None)


def _copy(stored: list[_Stored], staging: Staging) -> bool:
    by_framework = _by_framework(stored)
    targets = staging.slices([piece.nbytes for pieces in by_framework.values() for piece in pieces], _pin(stored))
    if targets is None:
        return False
    for framework, pieces in by_framework.items():
        own, targets = targets[: len(pieces)], targets[len(pieces) :]
        framework.copy_out([piece.source for piece in pieces], own)
        for piece, target in zip(pieces, own, strict=True):
            piece.source = target
    return True


def _place(stored: _Stored, piece: _Piece, data: Callable[[], Bytes], contents: Contents) -> Chunk:
    part, key = stored.part, stored.key
    if stored.array.aside or part == OWN_PART:
        part, key = OWN_PART, f"{part}.{key}"
    if piece.shape != stored.array.spec.shape:  # so that no other tool takes a shard for the whole
        key += "@" + ",".join(map(str, piece.offset))
    file = contents.add(part, Tensor(key, stored.array.spec.dtype, piece.shape, data))
    chunk = Chunk(offset=list(piece.offset), shape=list(piece.shape), file=file, key=key)
    if stored.layout == "per_rank":
        chunk["rank"] = contents.rank
    return chunk


def _record(array: LiveArray, stored: _Stored) -> ArrayRecord:
    spec, name = array.spec, array.framework.name
    record = ArrayRecord(
        dtype=spec.dtype, shape=list(spec.shape), framework=name, layout=stored.layout, chunks=stored.chunks
    )
    if spec.traits:
        record["traits"] = spec.traits
    return record
