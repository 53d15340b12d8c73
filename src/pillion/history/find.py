"""From the paths and globs that a person gives to the runs that they mean."""

import glob
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from pillion.errors import NotFound
from pillion.store.folder import RunFolder

DEPTH = 4
"""How far below a folder runs are looked for."""

Pattern = str | os.PathLike[str]


def is_glob(pattern: Pattern) -> bool:
    """A folder may really be called `[red]`."""
    return glob.escape(os.fspath(pattern)) != os.fspath(pattern) and not os.path.lexists(os.path.expanduser(pattern))


def runs(patterns: Iterable[Pattern]) -> list[RunFolder]:
    """Each pattern is a run, a folder with runs below it, or a glob, and must stand for at least one."""
    found: dict[str, RunFolder] = {}
    for pattern in patterns:
        if not (matched := matching(pattern)):
            raise _nothing_at(pattern)
        for folder in matched:
            found.setdefault(os.path.realpath(folder.path), folder)
    return list(found.values())


def matching(pattern: Pattern) -> list[RunFolder]:
    text = os.path.expanduser(pattern)
    paths = sorted(glob.glob(text, recursive=True)) if is_glob(pattern) else [text]
    return [folder for path in paths for folder in _below(Path(path), DEPTH)]


def _below(path: Path, depth: int) -> Iterator[RunFolder]:
    if os.path.isdir(path) and os.access(path, os.X_OK) and (folder := RunFolder(path)).holds_run():
        yield folder
    elif depth:
        try:
            with os.scandir(path) as entries:
                names = sorted(each.name for each in entries if not each.name.startswith(".") and each.is_dir())
        except (OSError, ValueError):
            return
        for name in names:
            yield from _below(path / name, depth - 1)


def _nothing_at(pattern: Pattern) -> NotFound:
    path = os.path.expanduser(pattern)
    if "://" in path:  # not repeated, since it may hold a password
        return NotFound("This takes folders on a disk, not a URL. Download the run, or read it with pillion.open(url).")
    if is_glob(pattern):
        cause = "nothing that it matches has a run.json"
    elif os.path.isdir(path):
        cause = f"there is no run.json in it, or up to {DEPTH} levels below it"
    else:
        cause = "it is a file" if os.path.exists(path) else "it does not exist"
    return NotFound(
        f"{os.fspath(pattern)} holds no run: {cause}. Give the folder that was passed to pillion.Run, or one above it."
    )
