"""Finds the file that a media event names, without ever leaving the run folder."""

from pathlib import Path, PurePosixPath

from pillion.errors import warn
from pillion.events import Media
from pillion.store import files, streams


def file_of(run: Path, event: Media) -> Path | None:
    """None unless the file is there, and is as it was logged."""
    if (path := place_of(run, event)) and not streams.matches_its_name(path):
        warn(f"{path} is damaged: its checksum is wrong. It is left out. Restore it from a copy.")
        return None
    return path


def place_of(run: Path, event: Media) -> Path | None:
    """None unless the event names a regular file that lies under the run's `media/`, links followed."""
    name = event.data.get("path")
    if not isinstance(name, str) or PurePosixPath(name).parts[:1] != ("media",) or ".." in PurePosixPath(name).parts:
        return None
    path = files.inside(run, name)
    return path if path and path.resolve().is_relative_to(run.resolve() / "media") else None
