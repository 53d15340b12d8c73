"""The layout of a run folder, and claiming one."""

import contextlib
import itertools
import os
import re
import shutil
import stat
import time
import uuid
from pathlib import Path
from typing import Any

from pillion.errors import NotFound, RunLocked, StorageError, UsageError, listing
from pillion.store import files, limits, seal
from pillion.store.lock import HEARTBEAT, LOCK, RunLock

_RECORD = "run.json"
_SCRATCH = files.TEMPORARY + "scratch"
_HARMLESS = {LOCK, HEARTBEAT, _SCRATCH, files.TEMPORARY + _RECORD, ".DS_Store", "lost+found", ".gitkeep"}
_OWN = {_RECORD, LOCK, HEARTBEAT, _SCRATCH, "attempts", "media"}
"""Not `checkpoints` and `captures`, which people move to a larger disk."""
_OWN_IN_ATTEMPT = {"events.jsonl", "events.index", "environment.json", "git.diff", "code", "pause"}


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.local(path)
        self.shown = os.fspath(path)
        """As the user wrote it, for messages."""
        self.checkpoints = self.path / "checkpoints"
        self.scratch = self.path / _SCRATCH
        """For whoever holds the lock, even before the folder holds a run."""

    def attempt(self, number: int) -> Path:
        return self.path / "attempts" / f"{number:04d}"

    def journal(self, attempt: int) -> Path:
        return self.attempt(attempt) / "events.jsonl"

    def pause_request(self, attempt: int) -> Path:
        """A live attempt pauses when this file appears."""
        return self.attempt(attempt) / "pause"

    def attempts(self) -> list[int]:
        with files.explained("list", self.path):
            return sorted(int(name) for name in _names(self.path / "attempts") if re.fullmatch(r"[0-9]{4,9}", name))

    def holds_run(self) -> bool:
        with files.explained("read", self.path / _RECORD):
            return stat.S_ISREG(files.mode_of(self.path / _RECORD))

    def record(self) -> dict[str, Any]:
        """The content of `run.json`."""
        path = self.path / _RECORD
        if not self.holds_run():
            state = f"it has no {_RECORD}" if os.path.exists(self.path) else "it does not exist"
            raise NotFound(f"{self.path} holds no run: {state}. Give the folder that was passed to pillion.Run.")
        self._refuse_links()
        with files.explained("read", path):
            data = limits.read(path, limits.RECORD_BYTES)
        record, expected = seal.opened(data), {"format": int, "id": str, "config": dict}
        files.refuse_newer(record.get("format") if record else seal.claimed_format(data), path)
        if record and all(isinstance(record.get(key), kind) for key, kind in expected.items()):
            return record
        if seal.holds(data) is False:
            raise StorageError(
                f"{path} is damaged, or has been edited: its checksum is wrong. Restore it from a copy, or correct it "
                'and delete its "checksum" member.'
            )
        raise StorageError(
            f"{path} is damaged, or was not written by pillion. Restore it from a copy, or use another folder."
        )

    def lock(self) -> RunLock:
        """Become the only writer. Refuses, without touching it, a path that holds anything but a run."""
        with files.explained("write to", self.path):
            if self.holds_run():
                self.record()
            elif self.path.exists() and not self.path.is_dir():
                raise UsageError(f"{self.path} is a file, and a run needs a folder. Choose another path.")
            elif (foreign := sorted(set(_names(self.path)) - _HARMLESS)) and not self.holds_run():
                raise UsageError(
                    f"{self.path} is not a pillion run, and holds other files ({listing(foreign, 4)}). "
                    f"Choose an empty or new folder, such as {self.path / 'run'}."
                )
            files.refuse_links(self.path, _OWN)
            files.make_folder(self.path)
            return RunLock(self.path)

    def create(self, config: dict[str, Any], launch: str | None) -> None:
        record = {"format": files.FORMAT, "id": uuid.uuid4().hex[:16], "created": time.time(), "launch": launch}
        with files.explained("write to", self.path):
            files.write_json(self.path / _RECORD, {**record, "config": config})
            files.sync_directory(self.path.parent)

    def claim_attempt(self) -> int:
        number = max(self.attempts(), default=0) + 1
        with files.explained("write to", self.path):
            self.checkpoints.mkdir(exist_ok=True)
            try:
                self.attempt(number).mkdir(parents=True)
            except FileExistsError:
                raise RunLocked(f"Another process started {self.path} at the same moment. Run only one.") from None
            files.sync_directory(self.attempt(number).parent)
            files.sync_directory(self.path)
        return number

    def sweep(self) -> None:
        """Remove the files that a killed attempt left half written, outside `checkpoints`."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        for place in ("attempts/*", "media"):
            with contextlib.suppress(OSError):
                for path in self.path.glob(f"{place}/{files.TEMPORARY}*"):
                    path.unlink()

    def withdraw(self, attempt: int) -> None:
        """Take back an attempt that was refused before it trained."""
        shutil.rmtree(self.attempt(attempt), ignore_errors=True)

    def unmake(self) -> None:
        """Take back `create`. Whatever else has appeared in the folder stays."""
        with contextlib.suppress(OSError):
            for path in (self.checkpoints, self.path / "attempts"):
                if path.exists():
                    path.rmdir()
            (self.path / _RECORD).unlink()

    def unlock(self, *, remove_folder: bool) -> None:
        """Take back `lock`, if the folder has not become a run."""
        with contextlib.suppress(OSError, StorageError):
            if not self.holds_run():
                (self.path / HEARTBEAT).unlink()
                (self.path / LOCK).unlink()
                if remove_folder:
                    self.path.rmdir()

    def move_aside(self) -> Path:
        """Rename the folder to a free `<name>.old-N`, and return that."""
        source = self.path.resolve()
        names = (source.with_name(f"{source.name}.old-{number}") for number in itertools.count(1))
        target = next(name for name in names if not os.path.lexists(name))
        with files.explained("move aside", source):
            source.rename(target)
            source.mkdir()
            (target / HEARTBEAT).unlink(missing_ok=True)
        return target

    def _refuse_links(self) -> None:
        files.refuse_links(self.path, _OWN)
        attempts = [self.attempt(number) for number in self.attempts()]
        files.refuse_links(self.path / "attempts", {each.name for each in attempts})
        for each in attempts:
            files.refuse_links(each, _OWN_IN_ATTEMPT)


def _names(path: Path) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []
