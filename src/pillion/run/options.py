"""What a script has asked of its run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

from pillion.errors import UsageError
from pillion.plugins.base import Plugin
from pillion.store.folder import RunFolder

ResumeMode = Literal["auto", "must", "never", "fresh"]

REHEARSAL = "PILLION_REHEARSAL"
"""The variable in which `pillion drill` and `pillion replay` give their plan to the script that they start."""


@dataclass(frozen=True)
class Options:
    """The arguments of `Run`, checked and in plain form."""

    folder: RunFolder
    config: dict[str, Any]
    plugins: Sequence[Plugin]
    resume: ResumeMode
    allow_change: tuple[str, ...]
    prefer_script: tuple[str, ...]
    launch: str | None
    """By this key, a job that its launcher restarts knows the run that it began."""


def resume_mode(resume: str) -> ResumeMode:
    """PILLION_RESUME decides where the script leaves the choice open."""
    source = "resume"
    if resume == "auto" and os.environ.get("PILLION_RESUME"):
        source, resume = "PILLION_RESUME", os.environ["PILLION_RESUME"].strip().lower()
    if resume not in get_args(ResumeMode):
        raise UsageError(f'{source} must be "auto", "must", "never" or "fresh", not {resume!r}.')
    return resume  # type: ignore[return-value]
