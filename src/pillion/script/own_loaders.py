"""Carries the persistent workers of loaders that the script iterates itself, as for evaluation.

Such a loader draws a seed from the global generator only when its workers start. After a resume it would draw again.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from pillion.frameworks import fields, registry
from pillion.frameworks.base import Loader
from pillion.script import variables
from pillion.script.frames import Script
from pillion.script.holdings import Holdings
from pillion.state.tracked import Tracked


class OwnLoaders:
    """By the label of the first variable that holds each."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self._drivers: dict[str, Loader] = {}

    def find(self) -> None:
        if sys.modules.get("torch") is None:
            return
        script, internals = Script(), registry.extension("torch", "internals")
        holdings = Holdings(self._tracked.things.values(), script)
        for variable in variables.of_script(script, holdings):
            loader = fields.loader_in(variable.value)
            if _is_persistent(loader) and not holdings.has(variable.value) and not internals.is_being_read(loader):
                driver = self._tracked.hooks_of("torch").loader(loader)
                if driver and driver not in self._drivers.values():
                    self._drivers[variable.label] = driver

    def leave_out(self, reached: Iterable[Any]) -> None:
        """`run.batches` carries those in its data."""
        if self._drivers:
            taken = [self._tracked.hooks_of("torch").loader(each) for each in reached if _is_persistent(each)]
            self._drivers = {label: each for label, each in self._drivers.items() if each not in taken}

    def state_dict(self) -> dict[str, Any]:
        return {label: state for label, each in self._drivers.items() if (state := each.workers.get())}

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        for label in states.keys() & self._drivers.keys():
            self._drivers[label].workers.set(states[label])


def _is_persistent(value: Any) -> bool:
    return fields.is_loader(value) and bool(value.persistent_workers)
