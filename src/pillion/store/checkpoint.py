"""Finding and reading checkpoints."""

import functools
import os
import re
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from pillion.errors import CorruptCheckpoint, NotFound, did_you_mean, listing
from pillion.group import Group, together
from pillion.store import dtypes, files, manifest, streams, tensorfile
from pillion.store.manifest import ArrayRecord, Kind, Manifest, PartRecord
from pillion.store.threads import Threads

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
    found = []
    for path in checkpoint_paths(root):
        try:
            found.append(SavedCheckpoint(path))
        except CorruptCheckpoint as error:
            if path.exists():  # else the live run has just pruned it
                warn(f"{error} That checkpoint is left out.")
    return found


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

    def part(self, name: str, rank: int = 0) -> PartRecord:
        if name not in self.manifest["parts"]:
            raise NotFound(
                f"{self.path} has no part {name!r}. Its parts are: {listing(self.parts, 30)}."
                + did_you_mean(str(name), self.parts)
            )
        record = self.manifest["parts"][name]
        own = record.get("ranks", {}).get(str(rank))
        return PartRecord(structure=own["structure"], arrays=record["arrays"] | own["arrays"]) if own else record

    def files_of(self, part: str) -> set[str]:
        return {chunk["file"] for array in self.part(part)["arrays"].values() for chunk in array["chunks"]}

    def verify(self, part: str | None = None) -> None:
        """Compare the files of one part, or all files, with their checksums."""
        self._verify_files(set(self.manifest["files"]) if part is None else self.files_of(part))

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
        self._folder = checkpoint.path
        self._rank = rank
        self._files: dict[str, tensorfile.TensorFile] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            file.close()

    def read_into(self, array: ArrayRecord, out: NDArray[Any], offset: tuple[int, ...] | None = None) -> None:
        """Fill `out` with the region of its shape that starts at `offset`. Reads only the chunks that overlap it."""
        origin = list(offset or [0] * out.ndim)
        chunks = array["chunks"]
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
