"""Finding and reading checkpoints."""

import contextlib
import functools
import math
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from pillion.errors import CorruptCheckpoint, NotFound, StorageError, did_you_mean, listing
from pillion.group import Group, together
from pillion.store import dtypes, files, manifest, receipts, streams, tables, tensorfile
from pillion.store.manifest import ArrayRecord, Kind, Manifest, PartRecord
from pillion.store.threads import Threads

T = TypeVar("T")

_NAME = re.compile(r"step-[0-9]{8,}-([0-9]{4,9})-([0-9]{4,12})")
_RANK = re.compile(r"\.rank([0-9]{1,9})\.")


def checkpoint_name(step: int, attempt: int, serial: int) -> str:
    return f"step-{step:08d}-{attempt:04d}-{serial:04d}"


def checkpoint_paths(root: Path) -> list[Path]:
    return [root / name for name in checkpoint_names(root)]


def checkpoint_names(root: Path) -> list[str]:
    """Committed checkpoints, oldest first. Attempt and serial order them: a run can go back to an earlier step."""
    with files.explained("list", root):
        names = os.listdir(root) if stat.S_ISDIR(files.mode_of(root)) else []
    found = [(int(match[1]), int(match[2]), name) for name in names if (match := _NAME.fullmatch(name))]
    return [name for _, _, name in sorted(found)]


def readable(root: Path, warn: Callable[[str], None] = lambda _: None) -> list["SavedCheckpoint"]:
    """Those whose manifests verify, oldest first."""
    found: dict[Path, SavedCheckpoint | None] = {}
    while unseen := [path for path in checkpoint_paths(root) if path not in found]:
        for path in unseen:
            found[path] = None
            try:
                with noticing_pruning(path):
                    found[path] = SavedCheckpoint(path)
            except CorruptCheckpoint as error:
                warn(f"{error} That checkpoint is left out.")
            except Pruned:
                pass
        if unseen[-1].exists():  # else a newer one has taken its place
            break
    return [each for each in found.values() if each]


class Pruned(NotFound):
    """A checkpoint was removed while it was being read, as a live run removes its older ones."""


@contextlib.contextmanager
def noticing_pruning(path: Path) -> Iterator[None]:
    try:
        yield
    except (CorruptCheckpoint, StorageError, OSError):
        if os.path.exists(path):
            raise
        raise Pruned(f"{path} is gone: its run has pruned it. Read a newer checkpoint, or have more kept.") from None


def despite_pruning(read: Callable[[], T]) -> T:
    """Calls `read` again for as long as it finds another checkpoint than the one that it has just lost."""
    lost = set()
    while True:
        try:
            return read()
        except Pruned as error:
            if str(error) in lost:
                raise
            lost.add(str(error))


def outline_of(content: Manifest) -> Manifest:
    """The manifest with its parts left empty."""
    return {**content, "parts": {name: PartRecord(structure=None, arrays={}) for name in content["parts"]}}


def _read(path: Path) -> Manifest:
    if not os.path.lexists(path.parent.parent / "run.json"):  # one that stands alone may be links into a download cache
        return manifest.read(path)
    files.refuse_links(path, [manifest.NAME])
    content = manifest.read(path)
    files.refuse_links(path, content["files"])
    return content


class SavedCheckpoint:
    """A checkpoint on disk, whose manifest has been verified."""

    def __init__(self, path: Path, content: Manifest | None = None) -> None:
        self.path = path
        self.name = path.name
        self.manifest = content or _read(path)
        self.outline = outline_of(self.manifest)
        self.step: int = self.manifest["step"]
        self.epoch: int = self.manifest["epoch"]
        self.attempt: int = self.manifest["attempt"]
        self.kind: Kind = self.manifest["kind"]
        self.metrics: dict[str, float] = self.manifest["metrics"]
        """The scores given at this very step."""
        self.labels: dict[str, Any] = self.manifest["labels"]
        self.healthy = not self.manifest["nonfinite"]
        self.is_resume_point = self.kind == "resume" and self.healthy
        self._verified: set[str] = set()
        self._views: dict[int, dict[str, PartRecord]] = {}

    @classmethod
    def from_outline(cls, path: Path, outline: Manifest) -> "SavedCheckpoint":
        """Small enough to keep one for each checkpoint of a long run. It reads its manifest when that is needed."""
        found = cls(path, outline)
        del found.manifest
        return found

    @functools.cached_property
    def manifest(self) -> Manifest:
        return _read(self.path)

    def __repr__(self) -> str:
        return f"<{self.kind} checkpoint at step {self.step}: {self.path}>"

    @property
    def parts(self) -> list[str]:
        return [name for name in self.outline["parts"] if not name.startswith("_")]

    def part(self, name: str, rank: int | None = None) -> PartRecord:
        """As that rank had it, perhaps with only the chunks that it held. With no rank: rank 0's, with all chunks."""
        if name not in self.manifest["parts"]:
            raise NotFound(
                f"{self.path} has no part {name!r}. Its parts are: {listing(self.parts, 30)}."
                + did_you_mean(str(name), self.parts)
            )
        if rank is not None and tables.FEATURE in self.manifest["features"] and name in self._view(rank):
            return self._view(rank)[name]
        return self._whole_part(name, rank or 0)

    @functools.cached_property
    def all_parts(self) -> dict[str, PartRecord]:
        """With what every rank had."""
        if tables.FEATURE not in self.manifest["features"]:
            return self.manifest["parts"]
        with files.without_collection():
            found = self._merged({rank: self._table(rank)["parts"] for rank in range(self.manifest["world_size"])})
        if found.keys() != self.manifest["parts"].keys():
            raise CorruptCheckpoint(f"{self.path} is damaged: its tables and its manifest name other parts.")
        return found

    def with_all_chunks(self, array: ArrayRecord, rank: int) -> ArrayRecord:
        """For an array that `part` has given to that rank."""
        for name, part in self._views.get(rank, {}).items():
            for key in (key for key, each in part["arrays"].items() if each is array):
                return self._whole_part(name, rank)["arrays"][key]
        return array

    def of_single_ranks(self, name: str) -> list[str]:
        """The keys of a part's arrays that were not the same on all ranks."""
        part = self.all_parts[name]
        own = (key for version in part.get("ranks", {}).values() for key in version["arrays"])
        copies = (key for key, each in part["arrays"].items() if each["layout"] == "per_rank")
        return list(dict.fromkeys([*copies, *own]))

    def files_of(self, part: str, rank: int | None = None) -> set[str]:
        return {chunk["file"] for array in self.part(part, rank)["arrays"].values() for chunk in array["chunks"]}

    def _whole_part(self, name: str, rank: int) -> PartRecord:
        record = self.all_parts[name]
        own = record.get("ranks", {}).get(str(rank))
        return PartRecord(structure=own["structure"], arrays=record["arrays"] | own["arrays"]) if own else record

    def _view(self, rank: int) -> dict[str, PartRecord]:
        """From that rank's table and its peers' alone. A rank that the checkpoint does not know gets rank 0's."""
        if rank not in self._views:
            with files.without_collection():
                own = self._table(number := rank if rank < self.manifest["world_size"] else 0)
                peers = {peer: self._table(peer)["parts"] for peer in own["peers"] if peer != number}
                merged = self._merged({number: own["parts"], **peers}, whole=False)
            for name in own["parts"]:
                for key, array in merged[name]["arrays"].items():
                    if not array["chunks"]:  # this rank is outside the array's mesh
                        array["chunks"] = self._whole_part(name, number)["arrays"][key]["chunks"]
            self._views[rank] = {name: merged[name] for name in own["parts"]}
        return self._views[rank]

    def _table(self, rank: int) -> tables.Table:
        if (name := tables.file_name(rank)) not in self.manifest["files"]:
            raise CorruptCheckpoint(f"{self.path} is damaged: its manifest lacks {name}.")
        if name not in self._verified:
            self._verify_file(name)
        return tables.read(self.path / name)

    def _merged(self, by_rank: dict[int, dict[str, PartRecord]], *, whole: bool = True) -> dict[str, PartRecord]:
        try:
            manifest.check_parts(merged := receipts.merge(by_rank), self.manifest["files"], whole=whole)
        except (ValueError, TypeError) as error:
            raise CorruptCheckpoint(f"{self.path} has a damaged table: {error}.") from None
        return merged

    def verify(self, part: str | None = None) -> None:
        """Compare the files of one part, or all files, with their checksums."""
        self._verify_files(set(self.manifest["files"]) if part is None else self.files_of(part))

    def verify_share(self, rank: int) -> None:
        """The files that this rank reads."""
        self._verify_files({file for part in self.manifest["parts"] for file in self.files_of(part, rank)})

    def verify_together(self, group: Group) -> None:
        """Each rank checks a share of the files: where it can, those that it wrote and is about to read."""
        writers = {name: int(match[1]) if (match := _RANK.search(name)) else 0 for name in self.manifest["files"]}
        own = {name for name, writer in writers.items() if writer % group.size == group.rank}
        together(group, "verify", lambda: self._verify_files(own), lambda _: None)
        self._verified.update(writers)

    def _verify_files(self, names: set[str]) -> None:
        with Threads(4) as threads:
            for wait in [threads.start(self._verify_file, name) for name in sorted(names - self._verified)]:
                wait()

    def _verify_file(self, name: str) -> None:
        path, expected = self.path / name, self.manifest["files"][name]
        with files.explained("read", path):
            try:
                size = path.stat().st_size
            except FileNotFoundError:
                raise CorruptCheckpoint(f"{path} is missing.") from None
            if size != expected["size"]:
                raise CorruptCheckpoint(f"{path} is damaged: it has {size} bytes, not {expected['size']}.")
            if streams.checksum(path) != expected["checksum"]:
                raise CorruptCheckpoint(f"{path} is damaged: its checksum is wrong.")
        self._verified.add(name)


class ArrayReader:
    """Reads arrays, or regions of them, out of a checkpoint's chunks."""

    def __init__(self, checkpoint: SavedCheckpoint, rank: int = 0) -> None:
        self._checkpoint, self._folder = checkpoint, checkpoint.path
        self._rank = rank
        self._files: dict[str, tensorfile.TensorFile] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            file.close()

    def hold(self, part: str) -> None:
        """Verifies the part's files and opens them, after which a live run may prune them."""
        with noticing_pruning(self._folder):
            self._checkpoint.verify(part)
            for name in self._checkpoint.files_of(part):
                self._file(name)

    def read_into(self, array: ArrayRecord, out: NDArray[Any], offset: tuple[int, ...] | None = None) -> None:
        """Fill `out` with the region of its shape that starts at `offset`. Reads only the chunks that overlap it."""
        origin = list(offset or [0] * out.ndim)
        chunks = array["chunks"]
        if array["layout"] == "sharded" and _overlap(chunks, origin, out.shape) < out.size:  # it is sharded anew
            chunks = self._checkpoint.with_all_chunks(array, self._rank)["chunks"]
        if array["layout"] == "per_rank":
            chunks = [chunk for chunk in chunks if chunk.get("rank") == self._rank] or chunks[:1]
        for chunk in chunks:
            if chunk["offset"] == origin and tuple(chunk["shape"]) == out.shape and out.flags.c_contiguous:
                self._file(chunk["file"]).read_into(chunk["key"], dtypes.as_bytes(out))
                continue
            source, target = [], []
            for start, length, want, wanted in zip(chunk["offset"], chunk["shape"], origin, out.shape, strict=True):
                low, high = max(start, want), min(start + length, want + wanted)
                source.append(slice(low - start, high - start))
                target.append(slice(low - want, high - want))
            if all(span.start < span.stop for span in source):
                whole = np.empty(chunk["shape"], out.dtype)
                self._file(chunk["file"]).read_into(chunk["key"], dtypes.as_bytes(whole))
                out[tuple(target)] = whole[tuple(source)]

    def _file(self, name: str) -> tensorfile.TensorFile:
        if name not in self._files:
            with files.explained("read", self._folder / name):
                self._files[name] = tensorfile.TensorFile(self._folder / name)
        return self._files[name]


def _overlap(chunks: Iterable[manifest.Chunk], origin: list[int], shape: tuple[int, ...]) -> int:
    """The elements of a region that lie in these chunks."""
    return sum(
        math.prod(
            max(min(start + length, want + wanted) - max(start, want), 0)
            for start, length, want, wanted in zip(chunk["offset"], chunk["shape"], origin, shape, strict=True)
        )
        for chunk in chunks
    )
