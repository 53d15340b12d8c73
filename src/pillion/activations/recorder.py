"""Appends captured values to a file. `docs/format.md` describes the format."""

import json
import os
import re
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from pillion import globs
from pillion.state.encode import Part
from pillion.store import files, limits, seal

FORMAT = 1
FILE_NAME = re.compile(r"([0-9]{4,12})\.capture")
STEP_FOLDER = re.compile(r"step-([0-9]{8,18})")

_KEPT_TRAITS = ("key_impl", "scalar")  # not where the array lay: a reader wants it on the host
_MAX_REMEMBERED = 100_000
_SIZE_WIDTH = 20


def step_folder(root: Path, step: int) -> Path:
    return root / f"step-{step:08d}"


@dataclass(frozen=True)
class Selection:
    """Which names are wanted, and from which model. Equal selections share their compiled functions."""

    include: tuple[str, ...]
    exclude: tuple[str, ...]
    model: Hashable = None

    def matches(self, name: str) -> bool:
        return globs.matches(name, self.include) and not globs.matches(name, self.exclude)


class Recorder:
    """One block's file. A value is in the operating system's hands when `write` returns, so a kill loses none."""

    def __init__(self, folder: Path, selection: Selection, header: dict[str, Any]) -> None:
        self.folder, self.selection = folder, selection
        self.count = 0
        self.asked: dict[str, bool] = {}
        """Each name that was offered, and whether it is wanted."""
        self._lock = threading.Lock()
        self._failure: OSError | limits.Exceeded | None = None
        with files.explained("write captures to", folder):
            self.path, self._file = _claim(folder)
        self._header = {"pillion": "capture", "format": FORMAT, **header}
        self._append([self._first_line(None)])

    def wants(self, name: str) -> bool:
        if (wanted := self.asked.get(name)) is None:
            if len(self.asked) >= _MAX_REMEMBERED:
                self.asked.clear()
            wanted = self.asked[name] = self.selection.matches(name)
        return wanted

    def write(self, name: str, part: Part) -> None:
        arrays, blocks = {}, []
        for key, array in part.arrays.items():
            blocks.append(array.framework.bytes_of(array.value).data)
            arrays[key] = {
                "dtype": array.spec.dtype,
                "shape": array.spec.shape,
                "framework": array.framework.name,
                "traits": {trait: value for trait, value in array.spec.traits.items() if trait in _KEPT_TRAITS},
                "checksum": xxhash.xxh3_64_hexdigest(blocks[-1]),
            }
        self._append([_line({"name": name, "structure": part.structure, "arrays": arrays}), *blocks])
        self.count += 1

    def close(self) -> None:
        """A failed write is raised here, since it may have happened inside a compiled function."""
        with self._lock, files.explained("write captures to", self.path):
            if not self._file.closed:
                with self._file as file:
                    if not self._failure:
                        os.pwrite(file.fileno(), self._first_line(file.tell()), 0)
            if self._failure:
                raise self._failure

    def _first_line(self, size: int | None) -> bytes:
        """The size tells a file that was cut short from one whose writer was killed. Spaces keep room for it."""
        return _line({**self._header, "size": size}, " " * (_SIZE_WIDTH - len(json.dumps(size))))

    def _append(self, blocks: list[Any]) -> None:
        with self._lock:
            if self._failure or self._file.closed:
                return
            try:
                limits.require_size(len(blocks[0]), limits.RECORD_BYTES)
                self._file.writelines(blocks)
                self._file.flush()
            except (OSError, limits.Exceeded) as error:
                self._failure = error


def _line(record: dict[str, Any], padding: str = "") -> bytes:
    return seal.sealed(f"{json.dumps(record)}{padding}\n".encode())


def _claim(folder: Path) -> tuple[Path, BinaryIO]:
    """A new file that sorts after all others, whichever of them were deleted and whoever else is claiming one."""
    folder.mkdir(parents=True, exist_ok=True)
    taken = [int(match[1]) for name in os.listdir(folder) if (match := FILE_NAME.fullmatch(name))]
    number = max(taken, default=0) + 1
    while True:
        path = folder / f"{number:04d}.capture"
        try:
            return path, path.open("xb")
        except FileExistsError:
            number += 1
