"""`pillion.open`."""

import os

from pillion.errors import UsageError
from pillion.history.reader import History


def open(path: str | os.PathLike[str]) -> History:
    """Read a run, live or ended, in its folder or its mirror. Nothing is written, and no framework is needed."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"pillion.open takes the path of a run, not {path!r}.")
    place = os.fspath(path)
    if "://" not in place and not any((run := History(path)).path.glob("attempts/*/events")):  # journals in pieces
        return run
    from pillion.history.remote import MirroredHistory

    return MirroredHistory(place)
