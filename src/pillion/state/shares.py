"""This rank's share of a checkpoint: which pieces of which arrays it writes, and into which files."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

from pillion.frameworks.adapter import ArraySpec
from pillion.group import Group
from pillion.state import replicas
from pillion.state.encode import LiveArray, Part
from pillion.store import tensorfile
from pillion.store.manifest import ArrayRecord, Chunk, Layout, PartRecord
from pillion.store.streams import PAGE

OWN_PART = "_pillion"
"""pillion's own state, whose file also takes every array that only an exact resume needs."""

FILE_BYTES = 2 << 30
FILE_TENSORS = 100_000  # keeps a header far below the limit of safetensors


@dataclass(slots=True)
class Piece:
    """An array, or one shard of it."""

    array: LiveArray
    value: object
    spec: ArraySpec
    address: int
    """Of its bytes, if they lie in host memory as they will in the file. Otherwise 0."""
    offset: tuple[int, ...] | None = None
    start: int = 0
    """Its place in the staging memory, where each file's pieces lie as they will on disk."""

    def key(self, stem: str) -> str:
        key = f"{self.array.path[0]}.{self.array.key}" if stem == OWN_PART else self.array.key
        if self.offset is None or self.spec.shape == self.array.spec.shape:
            return key
        return f"{key}@{','.join(map(str, self.offset))}"  # so that no other tool takes a shard for the whole


@dataclass(slots=True)
class File:
    name: str
    stem: str
    pieces: list[Piece]


class Share:
    """Tied arrays are stored once, and of the arrays that all ranks have alike, each rank writes some."""

    def __init__(self, parts: Mapping[str, Part], group: Group) -> None:
        self._parts, self._group = parts, group
        self.pieces: list[Piece] = []
        self._first_of: dict[LiveArray, LiveArray] = {}
        self._layouts: dict[LiveArray, Layout] = {}
        self._checksums: dict[int, str] = {}
        self.peers: set[int] = set()
        """The ranks that write what this one holds too."""
        seen: dict[Hashable, LiveArray] = {}
        for part in parts.values():
            for array in part.arrays.values():
                framework, value, spec = array.framework, array.value, array.spec
                address = framework.address(value, spec)
                first = seen.setdefault(address or (framework.identity(value),), array)
                if first is not array and address and first.spec != spec:  # such as a matrix and its first row
                    first = seen.setdefault((address, spec.dtype, spec.shape), array)
                if first is not array:
                    self._first_of[array] = first
                elif address or (shards := framework.shards(value, turn := _turn(array))) is None:
                    self.pieces.append(Piece(array, value, spec, address))
                else:
                    self._layouts[array] = "sharded"
                    self.peers.update(framework.writers(value, turn))
                    for offset, shard in shards:
                        spec = framework.describe(shard)
                        self.pieces.append(Piece(array, shard, spec, framework.address(shard, spec), offset))

    def expected_size(self) -> int:
        """To write. Takes what is not sharded for replicated."""
        writers = min(self._group.size, replicas.MOST_WRITERS)
        return sum(each.spec.nbytes // (writers if each.offset is None else 1) for each in self.pieces)

    def leave_to_others(self, checksum: Callable[[Piece], str]) -> None:
        """Agree with the other ranks on who writes what. All of them call it."""
        self._checksums = {id(each): checksum(each) for each in self.pieces if "mesh" in each.array.spec.traits}
        unsharded = [each for each in self.pieces if each.offset is None]
        whole, marks = [each.array for each in unsharded], {_name(each.array): checksum(each) for each in unsharded}
        writers = replicas.choose_writers(self._group, marks, [array.spec.nbytes for array in whole])
        self.peers.update(rank for rank in writers if rank is not None)
        self._layouts.update((array, "per_rank") for array, rank in zip(whole, writers, strict=True) if rank is None)
        theirs = {array for array, rank in zip(whole, writers, strict=True) if rank not in (None, self._group.rank)}
        self.pieces = [each for each in self.pieces if each.array not in theirs] if theirs else self.pieces

    def files(self) -> list[File]:
        by_stem: dict[str, dict[str, list[Piece]]] = defaultdict(lambda: defaultdict(list))
        for piece in self.pieces:
            by_stem[OWN_PART if piece.array.aside else piece.array.path[0]][piece.spec.dtype].append(piece)
        found: list[File] = []
        for stem, by_dtype in by_stem.items():
            size = 0
            for dtype in sorted(by_dtype, key=tensorfile.place):
                for piece in by_dtype[dtype]:
                    size += piece.spec.nbytes
                    begun = found and found[-1].stem == stem
                    if not begun or size > FILE_BYTES or len(found[-1].pieces) >= FILE_TENSORS:
                        size = piece.spec.nbytes
                        found.append(File(self._file_name(stem, found), stem, []))
                    found[-1].pieces.append(piece)
        return found

    def records(self, files: Sequence[File]) -> dict[str, PartRecord]:
        """What the manifest says of each part, with only the chunks that this rank writes."""
        chunks: dict[LiveArray, list[Chunk]] = defaultdict(list)
        for file in files:
            for piece in file.pieces:
                shape = piece.spec.shape
                offset = [0] * len(shape) if piece.offset is None else list(piece.offset)
                chunk: Chunk = {"offset": offset, "shape": list(shape), "file": file.name, "key": piece.key(file.stem)}
                if self._layouts.get(piece.array) == "per_rank":
                    chunk["rank"] = self._group.rank
                if id(piece) in self._checksums:
                    chunk["checksum"] = self._checksums[id(piece)]
                chunks[piece.array].append(chunk)

        def record(array: LiveArray) -> ArrayRecord:
            spec, first = array.spec, self._first_of.get(array, array)
            found: ArrayRecord = {
                "dtype": spec.dtype,
                "shape": list(spec.shape),
                "framework": array.framework.name,
                "layout": self._layouts.get(first, "replicated"),
                "chunks": chunks[first],
            }
            if spec.traits:
                found["traits"] = spec.traits
            return found

        return {
            name: {"structure": part.structure, "arrays": {key: record(array) for key, array in part.arrays.items()}}
            for name, part in self._parts.items()
        }

    def stored_as(self, array: LiveArray) -> LiveArray:
        return self._first_of.get(array, array)

    def _file_name(self, stem: str, earlier: Sequence[File]) -> str:
        stem += f".rank{self._group.rank}" if self._group.rank else ""
        taken = {file.name.casefold() for file in earlier}  # parts `G` and `g` share a name on macOS
        name, number = stem + tensorfile.SUFFIX, 1
        while name.casefold() in taken:
            number += 1
            name = f"{stem}.{number}{tensorfile.SUFFIX}"
        return name


def lay_out(files: Sequence[File]) -> int:
    """Give each piece its place in the staging memory. Returns the room that they take."""
    end = 0
    for file in files:
        end += -end % PAGE
        for piece in file.pieces:
            piece.start = end
            end += piece.spec.nbytes
    return end


def _name(array: LiveArray) -> str:
    return f"{array.path[0]}/{array.key}"


def _turn(array: LiveArray) -> int:
    """By its name alone, since the ranks that hold it may differ in what else they hold."""
    return zlib.crc32(_name(array).encode()) % replicas.MOST_WRITERS
