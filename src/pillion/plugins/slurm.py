"""Asks SLURM when this job ends, and to run it again."""

import datetime
import math
import os
import re
import subprocess
import time

from pillion.errors import PillionError

_PATIENCE = 60


class Unavailable(PillionError):
    """The message is a clause, for the caller to build on."""


def seconds_left() -> float:
    if (end := os.environ.get("SLURM_JOB_END_TIME", "").strip()).isdecimal() and int(end):
        return int(end) - time.time()
    shown = _scontrol("show", "job", _job())  # SLURM before 23.02 does not set the variable
    if "TimeLimit=UNLIMITED" in shown:
        return math.inf
    if not (found := re.search(r"\bEndTime=(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)", shown)):
        raise Unavailable("neither SLURM_JOB_END_TIME nor scontrol tells when the job ends")
    return datetime.datetime.fromisoformat(found[1]).timestamp() - time.time()


def requeue() -> str:
    job = _job()
    _scontrol("requeue", job)
    return job


def _job() -> str:
    """One task of an array has the array's own id, under which all of its tasks would be requeued."""
    array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
    job = f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID", "")
    if not re.fullmatch(r"[0-9]+(_[0-9]+)?", job):
        raise Unavailable("this is not a SLURM job (SLURM_JOB_ID holds no job id)")
    return job


def _scontrol(*arguments: str) -> str:
    environment = os.environ | {"SLURM_TIME_FORMAT": "standard"}
    try:
        done = subprocess.run(
            ["scontrol", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
            timeout=_PATIENCE,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise Unavailable(f"scontrol could not be run ({error})") from error
    if done.returncode:
        raise Unavailable(f"`scontrol {' '.join(arguments)}` failed ({done.stderr.strip()[:200] or done.returncode})")
    return done.stdout
