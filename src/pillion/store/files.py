"""Durable writes, and the JSON that goes into them."""

import contextlib
import errno
import fcntl
import gc
import itertools
import json
import os
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any

from pillion.errors import StorageError, UsageError
from pillion.store import limits, seal

FORMAT = 1
"""The version of the run folder and of checkpoints that this pillion writes, and the newest that it reads."""

TEMPORARY = ".tmp-"
"""Starts the name of whatever is half written or half deleted."""


def local(path: str | os.PathLike[str]) -> Path:
    """A path as the user gave it, made absolute. `Path` drops a URL's second slash, so one is enough to tell."""
    if scheme := re.match(r"[A-Za-z][\w+.:-]+:(?=/)", os.fspath(path)):
        raise UsageError(
            f"A path on a disk is needed here, and this is a URL ({scheme[0]}//...). Write to a local folder. "
            "pillion.Mirror(url) copies a run to a bucket, and pillion.open(url) reads it there."
        )
    return Path(os.path.expanduser(path)).absolute()


def sync(descriptor: int) -> None:
    # On macOS fsync stops at the drive's cache, and not every file system has the call that goes further.
    if hasattr(fcntl, "F_FULLFSYNC"):
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    os.fsync(descriptor)


def sync_directory(path: Path) -> None:
    """Make the names in a directory durable: syncing a file does not."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def make_folder(path: Path) -> None:
    """With its parents, and durably: all that is synced in a folder is lost with the folder's own name."""
    missing = list(itertools.takewhile(lambda each: not mode_of(each), (path, *path.parents)))
    path.mkdir(parents=True, exist_ok=True)
    for each in missing:
        with contextlib.suppress(PermissionError):  # a folder can be open to writing and not to reading
            sync_directory(each.parent)


def mode_of(path: Path) -> int:
    """0 if nothing is there. `os.path.exists` would say that of a failing disk too."""
    try:
        return os.stat(path).st_mode
    except ValueError:
        return 0
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
            return 0
        raise


def refuse_links(folder: Path, names: Container[str]) -> None:
    """A run may have come from anyone, and a link in place of one of its files could lead anywhere."""
    with (
        explained("list", folder),
        contextlib.suppress(FileNotFoundError, NotADirectoryError),
        os.scandir(folder) as entries,
    ):
        if link := next((each.path for each in entries if each.name in names and each.is_symlink()), None):
            raise StorageError(
                f"{link} is a symbolic link, and pillion follows none in place of a run's own files. If you trust it, "
                "copy the run with `cp -rL`. Nothing was moved."
            )


def write_durably(path: Path, data: bytes) -> None:
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        sync(file.fileno())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which then takes the place of `path` whole, or not at all."""
    temporary = path.with_name(TEMPORARY + path.name)
    try:
        temporary.unlink(missing_ok=True)  # it could be a link
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_directory(path.parent)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as temporary:
        write_durably(temporary, seal.sealed(json.dumps(content, indent=2, allow_nan=False).encode() + b"\n"))


def read_json(path: Path) -> dict[str, Any] | None:
    """None if the file is missing or damaged."""
    with explained("read", path), contextlib.suppress(FileNotFoundError):
        return seal.opened(limits.read(path, limits.RECORD_BYTES))
    return None


def inside(root: Path, name: str) -> Path | None:
    """For a name that was read from a file. None unless it leads, links followed, to a regular file below `root`."""
    path = root / name
    return path if os.path.isfile(path) and path.resolve().is_relative_to(root.resolve()) else None


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """For building very many small containers, which the cycle collector would walk again and again."""
    if not gc.isenabled():
        yield
        return
    _collection_pauses.append(None)
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
        del _collection_pauses[-1:]


def _collect_in_child() -> None:
    """A loader worker that is forked while another thread saves would otherwise never collect."""
    if _collection_pauses:
        _collection_pauses.clear()
        gc.enable()


_collection_pauses: list[None] = []
os.register_at_fork(after_in_child=_collect_in_child)


def refuse_newer(version: object, path: Path) -> None:
    if isinstance(version, int) and version > FORMAT:
        raise StorageError(
            f"{path} says that it has format {version}, and this pillion reads up to format {FORMAT}. "
            "Upgrade pillion to open it. Nothing was moved."
        )


@contextlib.contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turn a refusal of the file system into an error that names the action and the path."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        way_out = "Free some space there" if full else "Check the path, its permissions and its disk"
        raise StorageError(f"Could not {action} {path}: {error.strerror or error}. {way_out}.") from error
    except limits.Exceeded as error:
        way_out = "Restore it from a copy" if action == "read" else "Keep large data in a few arrays"
        raise StorageError(f"Could not {action} {path}: {error}. {way_out}.") from None
