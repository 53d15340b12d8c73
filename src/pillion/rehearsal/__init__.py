"""Lets a command run the user's script in a scratch folder. `sandbox` is the command's side, `probe` the script's."""

import os

from pillion.run.attempt import Options
from pillion.run.session import Session

VARIABLE = "PILLION_REHEARSAL"
"""Holds the `Plan`, as JSON, in the environment of a script that `pillion drill` or `pillion replay` has started."""


def adjust(options: Options) -> Options:
    """The same object in an ordinary run."""
    if not os.environ.get(VARIABLE):
        return options
    from pillion.rehearsal.diversion import divert

    return divert(options)


def attach_probe(session: Session) -> None:
    """A probe has to see more than the run shows to plugins."""
    from pillion.rehearsal.probe import Probe

    for plugin in session.options.plugins:
        if isinstance(plugin, Probe):
            plugin.session = session
