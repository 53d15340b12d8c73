"""Picks the folder for `Run.new`."""

import collections
import contextlib
import itertools
import os
import re
import sys
from pathlib import Path

import xxhash

from pillion.errors import PillionError, UsageError
from pillion.store import files
from pillion.store.folder import RunFolder

_NUMBERED = re.compile(r"run-([0-9]{4,9})")
_calls: collections.Counter[str] = collections.Counter()


def launch_key(config_digest: str) -> str | None:
    """The same after a launcher restarts this command, and different for each run that one job makes."""
    environ = os.environ
    if "SLURM_JOB_ID" in environ:
        job = f"slurm:{environ['SLURM_JOB_ID']}:{environ.get('SLURM_ARRAY_TASK_ID', '')}"
    elif environ.get("TORCHELASTIC_RUN_ID", "none") != "none":
        job = f"torchrun:{environ['TORCHELASTIC_RUN_ID']}"
    elif "TORCHELASTIC_RUN_ID" in environ:  # torchrun has no id of its own here, but its agent outlives a restart
        job = f"torchrun:{os.uname().nodename}:{os.getppid()}"
    else:
        return None
    key = f"{job}:{xxhash.xxh3_64_hexdigest(ascii((sys.argv, config_digest)).encode())}"
    _calls[key] += 1
    return f"{key}:{_calls[key]}"


def is_restart() -> bool:
    return any(os.environ.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))


def next_folder(root: Path, launch: str | None) -> Path:
    if root.exists() and not root.is_dir():
        raise UsageError(f"{root} is a file, and Run.new needs a folder to put runs in. Choose another path.")
    with files.explained("make a run in", root):
        root.mkdir(parents=True, exist_ok=True)
        taken = sorted((int(match[1]), name) for name in os.listdir(root) if (match := _NUMBERED.fullmatch(name)))
        if launch and is_restart():
            for _, name in reversed(taken):
                with contextlib.suppress(PillionError):
                    if RunFolder(root / name).record().get("launch") == launch:
                        return root / name
        for number in itertools.count(taken[-1][0] + 1 if taken else 1):
            with contextlib.suppress(FileExistsError):  # another process was faster
                (root / f"run-{number:04d}").mkdir()
                break
    return root / f"run-{number:04d}"
