"""Kill your training loop at any moment, run it again, and it ends with the same weights."""

from pillion.errors import (
    ConfigMismatch,
    CorruptCheckpoint,
    Diverged,
    Paused,
    PillionError,
    PillionWarning,
    RunLocked,
    StateMismatch,
)
from pillion.frameworks.selection import attrs, trainable
from pillion.history.reader import open
from pillion.plugins.base import Plugin, Sink, plugin
from pillion.plugins.checkpoint import Checkpoint
from pillion.plugins.finite_check import FiniteCheck
from pillion.plugins.progress import Progress
from pillion.run.metrics import Mean, Sum
from pillion.run.run import Run
