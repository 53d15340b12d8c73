"""`open_captures`."""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, overload

import numpy as np
import xxhash
from numpy.typing import NDArray

from pillion.activations.recorder import FILE_NAME, FORMAT, STEP_FOLDER
from pillion.errors import NotFound, StorageError, UsageError, did_you_mean, listing, warn
from pillion.frameworks import registry
from pillion.frameworks.adapter import ArraySpec, SavedArray
from pillion.state import restore
from pillion.state.decode import decode
from pillion.store import dtypes, files, forms, limits, seal
from pillion.store.folder import RunFolder


def open_captures(path: str | os.PathLike[str], *, framework: str | None = None) -> "Captures":
    """Map each captured name to its values in call order. `path` is the folder given to `capturing`, or a run.

    Arrays are read when asked for, and come in the framework that made them, or as `framework="numpy"` asks.
    Where their framework is not installed, they come as NumPy arrays.
    """
    if framework is not None and not registry.installed(framework):
        raise UsageError(f"framework must be one of {listing(registry.NAMES)} and installed, not {framework!r}.")
    folder = RunFolder(path)
    root = folder.path / "captures" if folder.holds_run() else folder.path
    if not root.is_dir():
        raise NotFound(
            f"{folder.path} holds no captures. Give the folder that was passed to pillion.capturing, "
            "or that of a run with the Capture plugin."
        )
    with files.explained("read", root):
        records = [record for file in _numbered(root, FILE_NAME) for record in _scan(file, warn)[1]]
        for step in _numbered(root, STEP_FOLDER):
            scanned = [_scan(file, warn) for file in _files_of(step)]
            newest = max((attempt for attempt, _ in scanned), default=0)  # a resume computes some steps again
            records += [record for attempt, found in scanned if attempt == newest for record in found]
    return Captures(root, records, framework)


def damage(root: Path) -> Iterator[str]:
    """A sentence for each capture file that is not as it was written."""
    with files.explained("read", root):
        groups = [_numbered(root, FILE_NAME), *map(_files_of, _numbered(root, STEP_FOLDER))] if root.is_dir() else []
        for file in itertools.chain(*groups):
            found: list[str] = []
            try:
                for record in _scan(file, found.append)[1]:
                    record.verify()
            except StorageError as error:
                found.append(str(error))
            yield from found


@dataclass(frozen=True, slots=True)
class _Record:
    name: str
    step: int | None
    path: Path
    structure: Any
    arrays: dict[str, tuple[ArraySpec, str, int, str]]
    """Spec, framework, offset in the file and checksum."""

    def load(self, framework: str | None) -> Any:
        def array(key: str) -> SavedArray:
            spec, maker, offset, checksum = self.arrays[key]
            return SavedArray(spec, maker, key, functools.partial(self._read_into, offset, checksum))

        return restore.build(decode(self.structure, array), framework)

    def verify(self) -> None:
        for spec, _, offset, checksum in self.arrays.values():
            self._read_into(offset, checksum, np.empty(spec.nbytes, np.uint8))

    def _read_into(self, offset: int, checksum: str, out: NDArray[Any], region: None = None) -> None:
        """Always whole: a capture is never read into a sharded array."""
        data = dtypes.as_bytes(out).data
        with files.explained("read", self.path), self.path.open("rb") as file:
            file.seek(offset)
            file.readinto(data)
        if xxhash.xxh3_64_hexdigest(data) != checksum:
            raise StorageError(f"{self.path} is damaged: the checksum of {self.name!r} is wrong. Capture it again.")


class Values(Sequence[Any]):
    """What was captured under one name, in call order."""

    def __init__(self, records: list[_Record], framework: str | None) -> None:
        self._records, self._framework = records, framework

    @property
    def steps(self) -> list[int | None]:
        """The step of each value. None outside the `Capture` plugin."""
        return [record.step for record in self._records]

    def __len__(self) -> int:
        return len(self._records)

    @overload
    def __getitem__(self, index: int) -> Any: ...

    @overload
    def __getitem__(self, index: slice) -> "Values": ...

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Values(self._records[index], self._framework)
        return self._records[index].load(self._framework)

    def __repr__(self) -> str:
        return f"<{len(self)} captured values>"


class _NoSuchCapture(NotFound, KeyError):
    __str__ = Exception.__str__


class Captures(Mapping[str, Values]):
    """Names come in the order in which each was first captured."""

    def __init__(self, path: Path, records: list[_Record], framework: str | None) -> None:
        self.path = path
        self._records, self._framework = records, framework
        self._named: dict[str, list[_Record]] = {}
        for record in records:
            self._named.setdefault(record.name, []).append(record)

    @property
    def steps(self) -> list[int]:
        """The steps that the `Capture` plugin recorded."""
        return sorted({record.step for record in self._records if record.step is not None})

    def at(self, step: int) -> "Captures":
        """The captures of one step."""
        if not (records := [record for record in self._records if record.step == step]):
            raise NotFound(f"{self.path} has no captures of step {step}. Its steps are: {listing(self.steps, 20)}.")
        return Captures(self.path, records, self._framework)

    def in_order(self) -> Iterator[tuple[str, Any]]:
        """Every name and value, in the order of the calls."""
        return ((record.name, record.load(self._framework)) for record in self._records)

    def __getitem__(self, name: str) -> Values:
        if name not in self._named:
            raise _NoSuchCapture(
                f"{self.path} has no capture {name!r}. It has: {listing(self, 20)}." + did_you_mean(str(name), self)
            )
        return Values(self._named[name], self._framework)

    def __contains__(self, name: object) -> bool:
        return name in self._named

    def __iter__(self) -> Iterator[str]:
        return iter(self._named)

    def __len__(self) -> int:
        return len(self._named)

    def __repr__(self) -> str:
        return f"<captures in {self.path}: {listing(self)}>"


def _numbered(folder: Path, pattern: Any) -> list[Path]:
    found = [(int(match[1]), name) for name in os.listdir(folder) if (match := pattern.fullmatch(name))]
    files.refuse_links(folder, {name for _, name in found})
    return [folder / name for _, name in sorted(found)]


def _files_of(step: Path) -> list[Path]:
    """A kill can leave a file empty. That is no loss once a later attempt has captured the step."""
    found = _numbered(step, FILE_NAME)
    return [each for each in found[:-1] if each.stat().st_size] + found[-1:]


def _scan(path: Path, on_loss: Callable[[str], None]) -> tuple[int, list[_Record]]:
    """The attempt that wrote a file, and its records. One that a kill or a full disk cut short is left out."""
    records = []
    with path.open("rb") as file:
        try:
            if (header := _parse(file.readline(limits.RECORD_BYTES))) is None:
                on_loss(f"{path} was cut short before its first value. Capture it again, or delete it.")
                return 0, []
            if header["format"] > FORMAT:
                raise StorageError(
                    f"{path} has format {header['format']}, and this pillion reads up to format {FORMAT}. Upgrade it."
                )
            forms.require(header, {"step?": forms.Either(None, int), "attempt?": int, str: object})
            size, end = os.fstat(file.fileno()).st_size, file.tell()
            while entry := _parse(file.readline(limits.RECORD_BYTES)):
                offset, arrays = file.tell(), {}
                for key, array in entry["arrays"].items():
                    spec = _spec(array)
                    arrays[key] = spec, str(array["framework"]), offset, array["checksum"]
                    offset += spec.nbytes
                if offset > size:
                    break
                end = file.seek(offset)
                records.append(_Record(str(entry["name"]), header.get("step"), path, entry["structure"], arrays))
            if header["size"] not in (None, end):
                on_loss(f"{path} is cut short or damaged from byte {end} on. The values after that are left out.")
            return header.get("attempt", 0), records
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            raise StorageError(f"{path} is damaged, or is not a capture file. Delete it to read the others.") from None


def _parse(line: bytes) -> Any:
    if not line.endswith(b"\n"):
        return None
    if not seal.holds(line):
        raise ValueError("wrong checksum")
    return limits.parse_json(line)


def _spec(array: dict[str, Any]) -> ArraySpec:
    if array["dtype"] not in dtypes.KNOWN or not dtypes.is_shape(array["shape"]):
        raise ValueError("no such array")
    return ArraySpec(array["dtype"], tuple(array["shape"]), dict(array["traits"]))
