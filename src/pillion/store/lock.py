"""One writer per run: `flock`, and a heartbeat for file systems where locks do not span hosts."""

import contextlib
import errno
import fcntl
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

from pillion.errors import RunLocked

LOCK = "lock"
HEARTBEAT = "heartbeat"
STALE_AFTER = 30.0
"""Seconds without a beat after which a writer on another host counts as dead."""

ABANDONED_AFTER = 600.0
"""Seconds without a beat after which even its lock counts for nothing. NFSv3 keeps a dead client's for ever."""

_PROBE_PATIENCE = 0.3
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, 524)  # the kernel's own ENOTSUPP, which Cray DVS lets out
_held: set["RunLock"] = set()


class RunLock:
    """Taken when made. The lock file is unlinked only once it is abandoned: else that would let a second writer in."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(self)
        try:
            self._acquire()
            self._stamp = host, pid = socket.gethostname(), os.getpid()
            (folder / HEARTBEAT).write_text(json.dumps({"host": host, "pid": pid}))
        except BaseException:
            self.close()
            raise

    def beat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.folder / HEARTBEAT)

    def is_lost(self) -> bool:
        """Whether another start has taken this one for dead, as it may a job that was suspended."""
        holder = _heartbeat(self.folder)
        return bool(holder) and (holder.get("host"), holder.get("pid")) != self._stamp

    def release(self) -> None:
        if self in _held:
            with contextlib.suppress(OSError):
                if not self.is_lost():
                    (self.folder / HEARTBEAT).unlink()
            self.close()

    def close(self) -> None:
        _held.discard(self)
        os.close(self._descriptor)

    def _acquire(self) -> None:
        # A reader's probe holds the lock for an instant.
        deadline = time.monotonic() + _PROBE_PATIENCE
        while (locked := _try_lock(self._descriptor, fcntl.LOCK_EX)) is False and time.monotonic() < deadline:
            time.sleep(0.01)
        if locked is False and _is_abandoned(self.folder):
            (self.folder / LOCK).unlink(missing_ok=True)
            old, self._descriptor = self._descriptor, os.open(self.folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
            os.close(old)
            locked = _try_lock(self._descriptor, fcntl.LOCK_EX)
        if locked is False:
            raise self._refusal()
        # A fresh beat may be the last of a job that was just preempted elsewhere: wait to see which.
        first = _heartbeat(self.folder)
        while _beating(self.folder, locks_work=locked is True):
            if _heartbeat(self.folder).get("time") not in (first.get("time"), None):
                raise self._refusal()
            time.sleep(0.2)

    def _refusal(self) -> RunLocked:
        holder = _heartbeat(self.folder)
        who = f"process {holder.get('pid')} on {holder.get('host')}" if holder else "another process"
        return RunLocked(
            f"{self.folder} is being written by {who}. Wait for it or stop it, use another folder, "
            "or read the run with pillion.open()."
        )


def is_held(folder: Path) -> bool:
    """Whether a writer is alive. Writes nothing."""
    try:
        descriptor = os.open(folder / LOCK, os.O_RDONLY)
    except OSError:
        return False
    try:
        locked = _try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)
    return (locked is False and not _is_abandoned(folder)) or _beating(folder, locks_work=locked is True)


def _try_lock(descriptor: int, mode: int) -> bool | None:
    """None where the file system has no locks."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return None
        raise
    return True


def _heartbeat(folder: Path) -> dict[str, Any]:
    try:
        # Opening the file makes NFS revalidate its time.
        with (folder / HEARTBEAT).open("rb") as file:
            return {**json.loads(file.read(4096)), "time": os.fstat(file.fileno()).st_mtime}
    except (OSError, ValueError, TypeError):
        return {}


def _is_abandoned(folder: Path) -> bool:
    """On this host, the kernel knows better."""
    holder = _heartbeat(folder)
    return (
        bool(holder) and holder.get("host") != socket.gethostname() and time.time() - holder["time"] > ABANDONED_AFTER
    )


def _beating(folder: Path, *, locks_work: bool) -> bool:
    holder = _heartbeat(folder)
    if not holder or abs(time.time() - holder["time"]) > STALE_AFTER:
        return False
    if holder.get("host") != socket.gethostname():
        return True
    if locks_work:
        return False
    import psutil

    return isinstance(holder.get("pid"), int) and psutil.pid_exists(holder["pid"])


def _drop_inherited_locks() -> None:
    # A forked child shares the lock, so an orphaned loader worker would hold it. Unlocking would free the parent's.
    for lock in list(_held):
        lock.close()


os.register_at_fork(after_in_child=_drop_inherited_locks)
