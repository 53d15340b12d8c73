"""Finds the file that a media event names, without ever leaving the run folder."""

import os
from pathlib import Path, PurePosixPath

from pillion.events import Media


def file_of(run: Path, event: Media) -> Path | None:
    """None unless the event names a regular file that lies under the run's `media/`, links followed."""
    name = event.data.get("path")
    if not isinstance(name, str) or PurePosixPath(name).parts[:1] != ("media",) or ".." in PurePosixPath(name).parts:
        return None
    path = run / name
    inside = os.path.isfile(path) and path.resolve().is_relative_to(run.resolve() / "media")
    return path if inside else None
