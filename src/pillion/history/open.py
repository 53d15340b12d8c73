"""`pillion.open`."""

import os

from pillion.errors import UsageError
from pillion.history.reader import History


def open(path: str | os.PathLike[str]) -> History:
    """Read a run, live or ended, in its folder or its mirror. Nothing is written, and no framework is needed.

    From a mirror it downloads the newest attempt's journal for `status`, `step` and `config`; all journals for `metric`
    and `events`; the manifests for `checkpoints()`; and one part's files for `load`. Downloads lie in the system's
    temporary folder (`TMPDIR`) for as long as the reader lives. Credentials come from the environment or from fsspec's
    configuration. A run there that has not ended is `running` until its last event is 2 minutes old, and then `killed`.
    """
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"pillion.open takes the path of a run, not {path!r}.")
    place = os.fspath(path)
    if "://" not in place and not any((run := History(path)).path.glob("attempts/*/events")):  # journals in pieces
        return run
    from pillion.history.remote import MirroredHistory

    return MirroredHistory(place)
