"""Refuses a checkpoint of version 0.1 that would give each stage of a pipeline the weights of the first.

That version listed one chunk for each name and offset. The other stages' chunks are in their files, but nothing says
which ranks they belong to.
"""

import contextlib
from collections import defaultdict
from pathlib import Path

import numpy as np

from pillion.errors import StateMismatch
from pillion.group import Group, together
from pillion.run.checkpoints.run_state import ResumePoint
from pillion.store import files
from pillion.store.checkpoint import SavedCheckpoint
from pillion.store.tensorfile import TensorFile


def require_all_listed(point: ResumePoint, group: Group) -> None:
    if "names" not in point.own and point.checkpoint.manifest["world_size"] > 1:  # later versions write the names
        names = sorted(point.checkpoint.manifest["files"])[group.rank :: group.size]
        together(group, "stages", lambda: _check(point.checkpoint, names), lambda _: None)


def _check(checkpoint: SavedCheckpoint, names: list[str]) -> None:
    listed: dict[str, set[str]] = defaultdict(set)
    for part in checkpoint.all_parts.values():
        for version in (part, *part.get("ranks", {}).values()):
            for chunk in (chunk for array in version["arrays"].values() for chunk in array["chunks"]):
                listed[chunk["key"]].add(chunk["file"])
    for name in names:
        with _opened(checkpoint.path / name) as file:
            unlisted = [key for key in file.header if key in listed and name not in listed[key]]
        for key in unlisted:  # under data parallelism, it is only a copy
            own = _bytes(checkpoint.path / name, key)
            if all(own != _bytes(checkpoint.path / other, key) for other in listed[key]):
                raise StateMismatch(
                    f"{checkpoint.path} was written by pillion 0.1 from pipeline stages that each have a "
                    f"{key.rsplit('@', 1)[0]!r}, and its manifest lists only the first stage's. A resume would give "
                    f"that one to all. The others are in their ranks' files, such as {name}, which safetensors reads: "
                    "load them in a new run."
                )


def _opened(path: Path) -> contextlib.closing[TensorFile]:
    with files.explained("read", path):
        return contextlib.closing(TensorFile(path))


def _bytes(path: Path, key: str) -> bytes:
    with _opened(path) as file:
        start, end = file.header[key]["data_offsets"]
        file.read_into(key, data := np.empty(end - start, np.uint8))
    return data.tobytes()
