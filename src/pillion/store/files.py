"""Durable writes, and the JSON that goes into them."""

import contextlib
import errno
import fcntl
import gc
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pillion.errors import StorageError

FORMAT = 1
"""The version of the run folder and of checkpoints that this pillion writes, and the newest that it reads."""

TEMPORARY = ".tmp-"
"""Starts the name of whatever is half written or half deleted."""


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
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    sync_directory(path.parent)


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as temporary:
        write_durably(temporary, json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """For building very many small containers, which the cycle collector would walk again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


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
