"""The plugins that a run has unless it is told otherwise."""

from collections.abc import Iterable

from pillion.errors import UsageError
from pillion.plugins.base import Plugin
from pillion.plugins.checkpoint import Checkpoint
from pillion.plugins.finite_check import FiniteCheck
from pillion.plugins.forgotten_state import ForgottenState
from pillion.plugins.progress import Progress
from pillion.plugins.system_stats import SystemStats
from pillion.plugins.throughput import Throughput

DEFAULTS: tuple[type[Plugin], ...] = (Checkpoint, FiniteCheck, ForgottenState, Progress, SystemStats, Throughput)


def with_defaults(plugins: Iterable[Plugin] | Plugin, defaults: bool) -> list[Plugin]:
    """A plugin that is passed in replaces the default of its kind."""
    given = list(plugins) if isinstance(plugins, Iterable) and not isinstance(plugins, str) else [plugins]
    for each in given:
        if not isinstance(each, Plugin):
            hint = f"Write {each.__name__}()." if isinstance(each, type) else "Pass instances of pillion.Plugin."
            raise UsageError(f"plugins holds {each!r}, which is not a plugin. {hint}")
    added = [kind() for kind in DEFAULTS if defaults and not any(isinstance(each, kind) for each in given)]
    return [*given, *added]
