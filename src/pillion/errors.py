"""One family of errors, one warning, and the exit that a pause takes."""

import difflib
import warnings
from collections.abc import Iterable

from pillion import own_code


class PillionError(Exception):
    """Base of every error that pillion raises. The message names the cause, the path and the way out."""


class UsageError(PillionError, ValueError):
    """A call or an option that cannot work as written."""


class NotFound(PillionError, LookupError):
    """A run, checkpoint, part or metric that was asked for does not exist."""


class NotTracked(PillionError, AttributeError):
    """A name on the run's namespace that was never passed to `track`."""


class Untrackable(PillionError, TypeError):
    """A value that pillion cannot save."""


class Unsupported(PillionError):
    """This release of a framework lacks something that pillion needs."""


class StorageError(PillionError):
    """The file system refused a read or a write, or a file needs a newer pillion."""


class ConfigMismatch(PillionError):
    """The run was started with another config."""


class RunLocked(PillionError):
    """Another process is writing to the run."""


class StateMismatch(PillionError):
    """The saved state does not fit the objects that it should go into."""


class CorruptCheckpoint(PillionError):
    """A checkpoint has a wrong checksum or lacks a file."""


class RankLost(PillionError):
    """Another rank has failed, left or fallen silent."""


class Diverged(PillionError):
    """Training has gone non-finite and does not recover."""


class PillionWarning(UserWarning):
    """Something is not exact or not safe, and training goes on."""


class Paused(SystemExit):
    """Ends the process after a pause, so that the code after the loop never sees a half-trained model."""


def warn(message: str) -> None:
    """Points at the user's nearest line, or else at the nearest one outside pillion."""
    outside = list(own_code.callers())
    levels = [level for level, frame in outside if own_code.is_own(frame.f_code.co_filename)]
    warnings.warn(message, PillionWarning, stacklevel=levels[0] if levels else outside[0][0] if outside else 2)


def listing(names: Iterable[object], most: int = 8) -> str:
    """Names for a message, cut short when there are many."""
    texts = [str(name) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest if texts else "none"


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no name is close."""
    close = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""
