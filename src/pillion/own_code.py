"""Tells the user's own code from that of Python, of libraries and of pillion."""

import functools
import os
import re
import site
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterator

_PILLION = os.path.join(os.path.dirname(__file__), "")
_GENERATED = re.compile(r"__autograph_generated|_remote_module_|torchinductor_|<(frozen|eval_with_key)")
"""TensorFlow and PyTorch write modules into temporary folders, under other names at each start."""


@functools.cache
def is_own(file: str) -> bool:
    """Also true for code that has no file, as in a notebook or after `python -c`."""
    return not (file.startswith(_installed()) or "-packages/" in file or _GENERATED.search(file))


def callers() -> Iterator[tuple[int, types.FrameType]]:
    """The frames outside pillion, nearest first, with their `stacklevel` as seen by the function that asks."""
    frame: types.FrameType | None = sys._getframe(1)  # noqa: SLF001
    level = 1
    while frame:
        if not frame.f_code.co_filename.startswith(_PILLION):
            yield level, frame
        frame, level = frame.f_back, level + 1


def above_trainer() -> list[types.FrameType] | None:
    """If `run.fit` is running, the frames outside pillion that have led to it, nearest first."""
    frames = [frame for frame, _ in traceback.walk_stack(None)]
    inside = [frame.f_code.co_filename.startswith(_PILLION) for frame in frames]
    fit = next((n for n, frame in enumerate(frames) if inside[n] and frame.f_code.co_qualname == "Run.fit"), None)
    return None if fit is None else [frame for n, frame in enumerate(frames) if n > fit and not inside[n]]


@functools.cache
def _installed() -> tuple[str, ...]:
    places = [sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), *site.getsitepackages()]
    return (*(os.path.join(place, "") for place in places), _PILLION)
