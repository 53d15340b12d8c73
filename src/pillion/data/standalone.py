"""What a `Pass` otherwise gets from the run, for data that the script iterates itself."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from pillion import console, errors
from pillion.data.inspect.hidden import DataState, Hidden
from pillion.frameworks import fields, generators, registry
from pillion.frameworks.adapter import dotted
from pillion.frameworks.base import FrameworkHooks
from pillion.frameworks.generators import Slots, States
from pillion.state.tracked import Tracked


class SingleDataState(DataState):
    """The data's generators, counters and workers. It is one object for life, so nothing has to be matched."""

    def __init__(self, report_inexact: Callable[[str], None]) -> None:
        super().__init__(report_inexact)
        self.slots: Slots = {}
        self._first: States = {}

    def meet(self, hidden: Mapping[str, Hidden], label: str, phase: int) -> tuple[Slots, dict[str, str]]:
        self.slots, _ = super().meet(hidden, label, phase)
        self._first = {
            path: self._first[path] if path in self._first else self.slots[path].get() for path in self.slots
        }
        return self.slots, {path: fields.digest(state) for path, state in self._first.items()}

    def changed(self) -> States:
        """What has never changed is the script's own setting, and stays so if the script is edited."""
        now = generators.read(self.slots)
        generator = {path for path in now if ":" not in path}  # saved in any case, since it may have had no seed
        return {
            path: state
            for path, state in now.items()
            if path in generator or fields.digest(state) != fields.digest(self._first[path])
        }

    def put(self, changed: States) -> None:
        generators.write(self.slots, self._first | changed)


class Host:
    """Stands for the run before a `Pass`, whether or not there is one.

    It drives loaders itself, so that a resumable and `run.batches` can each be in a pass over the same loader.
    """

    def __init__(self, owner: object) -> None:
        self._owner = weakref.ref(owner)
        self.tracked: Tracked | None = None
        self.things: dict[str, Any] = {}
        self._hooks: dict[str, FrameworkHooks] = {}
        self._said: set[str] = set()

    def generators(self) -> dict[str, Any]:
        return self.tracked.generators() if self.tracked else {}

    def framework_hooks(self) -> list[FrameworkHooks]:
        self._hooks |= {each.name: each.hooks() for each in registry.active() if each.name not in self._hooks}
        return list(self._hooks.values())

    def loop_generators(self) -> Slots:
        return generators.of_loop(self.generators())

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            errors.warn(message)

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            console.say(message)

    def not_exact(self, reason: str) -> None:
        objects = self.tracked.objects.items() if self.tracked else ()
        place = next((f" in {dotted(path)}" for path, (_, each) in objects if each is self._owner()), "")
        self.warn_once(f"The resume is not exact{place}: {reason}")

    def close(self) -> None:
        self.tracked, self.things = None, {}
        while self._hooks:
            self._hooks.popitem()[1].close()
