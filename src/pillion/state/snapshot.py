"""Copies this rank's share of encoded state into staging memory, ready for the store to write."""

import ctypes
import mmap
import tempfile
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import xxhash

from pillion.errors import StorageError
from pillion.frameworks.base import Framework
from pillion.group import Group
from pillion.state import shares
from pillion.state.encode import LiveArray, Part
from pillion.state.health import Health, watched
from pillion.state.shares import OWN_PART as OWN_PART
from pillion.state.shares import File, Piece, Share
from pillion.store import dtypes, tensorfile
from pillion.store.commit import Contents
from pillion.store.dtypes import Bytes, Finiteness
from pillion.store.files import explained, without_collection
from pillion.store.late import LateCopies
from pillion.store.manifest import PartRecord
from pillion.store.staging import Pin, StagingMemory
from pillion.store.streams import BLOCK

_SMALL = 1 << 17  # below this many bytes, a framework's own copy spends more on the call than on the bytes

# Unlike `ctypes.memmove` it keeps the interpreter, which a busy thread would take for 5 ms at each tensor.
_memmove = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(("memmove", ctypes.PyDLL(None)))


def prepare(parts: Mapping[str, Part], staging: StagingMemory | None, group: Group) -> int:
    """Returns the bytes that this rank is expected to write."""
    share = Share(parts, group)
    if staging:
        staging.prepare(sum(each.spec.nbytes for each in share.pieces), _pin(share.pieces))
    return share.expected_size()


class Snapshot:
    """Making one is all that a save blocks the loop for. It copies all that this rank holds, and asks no other."""

    def __init__(
        self,
        parts: Mapping[str, Part],
        staging: StagingMemory,
        health: Health,
        group: Group,
        *,
        at_once: bool = False,
        use_spare: bool = False,
    ) -> None:
        """With `at_once`, even arrays that cannot change are copied now.

        With `use_spare`, those that fit into their device's spare memory are copied there, and reach the host later.
        """
        self._parts, self._health, self._is_shared = parts, health, group.size > 1
        self._abandoned = threading.Event()
        self._share = Share(parts, group)
        self._files = self._share.files()
        self._late = _copy(self._files, staging, at_once=at_once, use_spare=use_spare)
        self._let_go()

    @property
    def copied(self) -> bool:
        """False where memory was lacking: the live arrays are then read, and training has to wait for that."""
        return self._late is not None

    def spill(self, folder: Path) -> None:
        """In place of the memory that was lacking, copy into a file without a name."""
        with explained("keep a copy of the state in", folder), tempfile.TemporaryFile(dir=folder) as spill:
            spill.truncate(shares.lay_out(self._files) + 1)
            for piece in (piece for file in self._files for piece in file.pieces):
                spill.seek(piece.start)
                spill.write(piece.array.framework.bytes_of(piece.value).data)
            spill.flush()
            self._late = LateCopies(np.frombuffer(mmap.mmap(spill.fileno(), 0, access=mmap.ACCESS_READ), np.uint8))
        self._let_go()

    def contents(self, abandoned: threading.Event) -> Contents:
        """Setting the event makes the write fail soon."""
        self._abandoned = abandoned
        if self._late:  # here, and not on the writing threads, for which Python would wait as it exits
            self._late.watch_transfers(abandoned)
        if self._is_shared:
            self._share.leave_to_others(self._checksum)
            self._files = self._share.files()
        features = [feature for part in self._parts.values() for feature in part.features]
        blocks = {file.name: self._blocks(file) for file in self._files}
        return Contents(blocks, self._describe, features, sorted(self._share.peers))

    def close(self) -> None:
        if self._late:
            self._late.drop()

    def _let_go(self) -> None:
        for part in self._parts.values() if self.copied else ():
            for array in part.arrays.values():
                array.value = None  # or a framework that replaces its arrays would hold two generations

    def _blocks(self, file: File) -> Iterator[Bytes]:
        yield tensorfile.header((each.key(file.stem), each.spec.dtype, each.spec.shape) for each in file.pieces)
        for run in self._runs(file.pieces, by_dtype=False):
            yield from self._read(run)

    def _checksum(self, piece: Piece) -> str:
        """Of all its bytes. A failure to read them is left to the write, where all ranks hear of it."""
        found = xxhash.xxh3_64(str(piece.spec).encode())
        try:
            for block in self._read([piece]):
                found.update(block.data)
        except (StorageError, InterruptedError):
            return uuid.uuid4().hex
        return found.hexdigest()

    def _describe(self) -> tuple[dict[str, PartRecord], list[str]]:
        runs = [run for file in self._files for run in self._runs(file.pieces, by_dtype=True)]
        suspects: dict[LiveArray, list[Piece]] = defaultdict(list)
        for run in [run for run in runs if self._finiteness(run)]:
            for piece in run:
                suspects[piece.array].append(piece)
        nonfinite = [
            name
            for name, array in (watched(self._parts) if suspects else ())
            for piece in suspects[self._share.stored_as(array)]
            if self._health.has_turned(name, array, self._finiteness([piece]))
        ]
        with without_collection():
            return self._share.records(self._files), nonfinite

    def _finiteness(self, run: Sequence[Piece]) -> Finiteness:
        dtype = run[0].spec.dtype
        blocks = self._read(run) if dtypes.is_inexact(dtype) else ()
        return max((dtypes.finiteness(block, dtype) for block in blocks), default=Finiteness.FINITE)

    def _runs(self, pieces: Sequence[Piece], *, by_dtype: bool) -> Iterator[Sequence[Piece]]:
        """Pieces that lie side by side in the staging memory, to be handled as one."""
        first, end, dtype = 0, -1, ""
        for index, piece in enumerate(pieces):
            if index and (piece.start != end or not self.copied or (by_dtype and piece.spec.dtype != dtype)):
                yield pieces[first:index]
                first = index
            end, dtype = piece.start + piece.spec.nbytes, piece.spec.dtype
        yield pieces[first:]

    def _read(self, run: Sequence[Piece]) -> Iterator[Bytes]:
        end = run[-1].start + run[-1].spec.nbytes
        live = None if self._late else run[0].array.framework.bytes_of(run[0].value)
        for start in range(run[0].start, end, BLOCK):
            if self._abandoned.is_set():
                raise InterruptedError("the save was abandoned")
            if self._late:
                yield self._late.read(start, min(start + BLOCK, end))
            elif live is not None:
                yield live[start - run[0].start :][:BLOCK]


def _pin(pieces: Sequence[Piece]) -> Pin | None:
    elsewhere = _by_framework([each for each in pieces if not each.address])
    pins = (framework.pin([each.value for each in own]) for framework, own in elsewhere.items())
    return next(filter(None, pins), None)


def _by_framework(pieces: Sequence[Piece]) -> dict[Framework, list[Piece]]:
    found: dict[Framework, list[Piece]] = defaultdict(list)
    for each in pieces:
        found[each.array.framework].append(each)
    return found


def _copy(files: Sequence[File], staging: StagingMemory, *, at_once: bool, use_spare: bool) -> LateCopies | None:
    pieces = [piece for file in files for piece in file.pieces]
    if (room := staging.reserve(shares.lay_out(files), _pin(pieces))) is None:
        return None
    memory, late = room
    base, others = memory.ctypes.data, []
    for piece in pieces:
        if piece.address and piece.spec.nbytes < _SMALL:
            _memmove(base + piece.start, piece.address, piece.spec.nbytes)
            piece.value = None
        else:
            others.append(piece)
    may_be_late = staging.may_copy_late and not at_once
    spared = _fit_in_spare(others) if may_be_late and use_spare else {}
    direct = [each for each in others if each.spec.nbytes and each.start not in spared]
    held = _hold(direct) if may_be_late else {}
    _copy_now([each for each in direct if each.start not in held], memory)
    for start in sorted(held):
        late.add(held[start], start)
    for framework, own in _by_framework(list(spared.values())).items():  # last, or the others would wait for these
        try:
            values, starts = [each.value for each in own], [each.start for each in own]
            late.transfers += framework.copy_through_spare(values, starts, memory)
        except MemoryError:
            _copy_now(own, memory)
    for piece in others:
        piece.value = None
    return late


def _fit_in_spare(pieces: Sequence[Piece]) -> dict[int, Piece]:
    """By their places."""
    found: dict[int, Piece] = {}
    for framework, own in _by_framework([each for each in pieces if each.spec.nbytes and not each.address]).items():
        found.update((own[index].start, own[index]) for index in framework.fit_in_spare([each.value for each in own]))
    return found


def _hold(pieces: Sequence[Piece]) -> dict[int, Bytes]:
    """By their places, the bytes that cannot change before they have been copied."""
    held: dict[int, Bytes] = {}
    for framework, own in _by_framework([each for each in pieces if each.spec.nbytes >= _SMALL]).items():
        if views := framework.hold([each.value for each in own]):
            held.update(zip((each.start for each in own), views, strict=True))
    return held


def _copy_now(pieces: Sequence[Piece], memory: Bytes) -> None:
    for framework, own in _by_framework(pieces).items():
        places = [memory[each.start : each.start + each.spec.nbytes] for each in own]
        framework.copy_out([each.value for each in own], places)
