"""Picks the folder for `Run.new`."""

import collections
import contextlib
import itertools
import math
import os
import re
import sys
from pathlib import Path

import xxhash

from pillion.errors import PillionError, UsageError
from pillion.store import files, lock
from pillion.store.folder import RunFolder

_NUMBERED = re.compile(r"run-([0-9]{4,9})")
_calls: collections.Counter[str] = collections.Counter()


def launch_key(config_digest: str) -> str | None:
    """The same after a launcher restarts this command, and different for each run that one job makes."""
    environ = os.environ
    if "SLURM_JOB_ID" in environ:
        job = f"slurm:{environ['SLURM_JOB_ID']}:{environ.get('SLURM_ARRAY_TASK_ID', '')}"
        if "TORCHELASTIC_RUN_ID" not in environ:  # srun's tasks may each train alone; torchrun's rank 0 may change node
            job += f":{environ.get('SLURM_PROCID', '0')}"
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


def is_own(folder: RunFolder, launch: str | None) -> bool:
    """Whether this command began the run in the folder, and its launcher has started it again."""
    if launch is None or not folder.holds_run() or (record := folder.record()).get("launch") != launch:
        return False
    return is_restart() or _agent_started() < record.get("created", 0)


def _agent_started() -> float:
    """torchrun does not count a restart for which another node was the cause, but its agent lives through it."""
    if "GROUP_RANK" in os.environ:
        import psutil

        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(os.getppid())
            if "GROUP_RANK" not in parent.environ():  # or it is a wrapper, which may repeat a command on purpose
                return float(parent.create_time())
    return math.inf


def next_folder(root: Path, launch: str | None) -> Path:
    with files.explained("make a run in", root):
        if root.exists() and not root.is_dir():
            raise UsageError(f"{root} is a file, and Run.new needs a folder to put runs in. Choose another path.")
        files.make_folder(root)
        taken = sorted((int(match[1]), name) for name in os.listdir(root) if (match := _NUMBERED.fullmatch(name)))
        if launch:
            for _, name in reversed(taken):
                with contextlib.suppress(PillionError):
                    if is_own(RunFolder(root / name), launch) and (is_restart() or not lock.is_held(root / name)):
                        return root / name
        for number in itertools.count(taken[-1][0] + 1 if taken else 1):
            with contextlib.suppress(FileExistsError):  # another process was faster
                (root / f"run-{number:04d}").mkdir()
                break
    return root / f"run-{number:04d}"
