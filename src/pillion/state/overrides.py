"""The variables that change a run without an edit to its script, and the command that sets them."""

import os
import shlex
import sys
from collections.abc import Iterable

from pillion import console
from pillion.state import masking

ALLOW_CHANGE, PREFER_SCRIPT = "PILLION_ALLOW_CHANGE", "PILLION_PREFER_SCRIPT"

_OF_A_LAUNCHER = ("LOCAL_RANK", "SLURM_JOB_ID", "OMPI_COMM_WORLD_RANK")
"""Where one of these is set, this process's command is not the one that the user typed."""


def listed(variable: str) -> tuple[str, ...]:
    return tuple(filter(None, map(str.strip, os.environ.get(variable, "").split(","))))


def advice(variable: str, names: Iterable[str]) -> str:
    """The end of a sentence that has named the argument: how to add `names` to the variable instead."""
    if console.notebook():
        return "."
    values = {each: listed(each) for each in (ALLOW_CHANGE, PREFER_SCRIPT)}
    values[variable] += tuple(map(_as_glob, names))
    prefix = " ".join(f"{name}={shlex.quote(','.join(dict.fromkeys(each)))}" for name, each in values.items() if each)
    arguments = sys.orig_argv
    can_be_shown = masking.mask_arguments(arguments) == arguments and all(map(str.isprintable, arguments))
    if can_be_shown and not any(name in os.environ for name in _OF_A_LAUNCHER):
        return f", or run:\n  {prefix} {shlex.join(arguments)}"
    return f", or put this before your command:\n  {prefix}"


def _as_glob(name: str) -> str:
    """A list with commas cannot hold every character, so a wildcard stands for those."""
    if name.isprintable() and "," not in name and name == name.strip():
        return name
    return "".join(each if each.isprintable() and each not in ", *[" else "?" for each in name)
