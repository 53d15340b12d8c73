"""Sends a run to a scratch folder, without the plugins that reach outside it."""

import dataclasses
import itertools
import os
from pathlib import Path

from pillion.plugins.base import Plugin, Sink
from pillion.rehearsal.drill_probe import DrillProbe
from pillion.rehearsal.plan import Plan
from pillion.rehearsal.replay_probe import ReplayProbe
from pillion.run.options import Options
from pillion.store.folder import RunFolder

_PROBES = {"drill": DrillProbe, "replay": ReplayProbe}
_LEFT_OUT = ("checkpoint", "capture", "time_limit", "watchdog")
"""The probe decides what is saved and captured, and when the script ends. A time limit could requeue the real job."""

_numbers = itertools.count(1)


def divert(options: Options) -> Options:
    plan, number = Plan.from_environment(), next(_numbers)
    plugins = [each for each in options.plugins if not _is_left_out(each)]
    if plan.job:
        path = plan.run(number)
        plugins.append(_PROBES[plan.job](plan, options, **plan.options))
    else:
        path = Path(plan.reports, f"other-{os.getpid()}-{number}")
    return dataclasses.replace(options, folder=RunFolder(path), plugins=plugins, resume="auto")


def _is_left_out(plugin: Plugin) -> bool:
    return isinstance(plugin, Sink) or getattr(plugin, "name", None) in _LEFT_OUT
