"""Looks at the script: which of its variables a resume would have to bring back, and what they hold now."""

from collections.abc import Callable, Collection, Container
from typing import Any, Literal, NamedTuple

from pillion.frameworks import registry
from pillion.frameworks.reach import reference_to
from pillion.script import marks, objects, variables
from pillion.script.flow import Flow
from pillion.script.frames import Script
from pillion.script.holdings import Holdings, can_be_data, saved_names
from pillion.script.marks import Mark, Marker
from pillion.script.variables import Variable
from pillion.state.tracked import Tracked
from pillion.store import files

Role = Literal["stateful", "carried", "grown", "collected", "read", "scratch"]
"""Made to hold state; read and then assigned; added to and read; added to for the tail; only read; the rest."""


class Seen(NamedTuple):
    variable: Variable
    role: Role
    mark: Mark
    is_read_first: bool
    is_renewed: bool
    """Whether each epoch's head makes it anew, so that only a change within a pass counts."""
    is_tracked: bool
    """Whether it holds a tracked value just now. After a resume it may still hold the one that the script built."""

    is_used: bool
    """Whether the loop does more with it than print it, log it or count it up."""
    is_assigned: bool

    @property
    def is_state(self) -> bool:
        """As opposed to a number, which is more often printed than trained on."""
        return self.role == "stateful" or (self.role in ("carried", "grown") and self.mark.has_arrays)

    @property
    def rank(self) -> int:
        """0 for what most likely matters to training, and 2 for scratch."""
        return 0 if self.is_state else 2 if self.role in ("scratch", "grown", "collected") else 1


class Looks:
    """Those of one run. It remembers which loop is the run's, and what `run.batches` looks after."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self._outermost: Any = None
        self._data: list[int] = []
        """The ids of the last pass's data, and then of what it reaches."""
        self._in_data: dict[int, Callable[[], Any]] = {}

    def enter_loop(self) -> Script:
        """While the script is at the top of an outermost loop."""
        script = Script()
        self._outermost = script.outermost
        return script

    def meet(self, reached: Collection[Any]) -> None:
        """What the data of a pass reaches is left to `run.batches`, in later passes over other data too."""
        self._in_data = {key: each for key, each in self._in_data.items() if each() is not None}
        self._data = list(map(id, reached)) or self._data
        stateful = (each for each in reached if marks.kind_of(each) and can_be_data(each))
        self._in_data.update((id(each), reference_to(each)) for each in stateful)

    @files.without_collection()
    def take(self, *, waits: bool, with_scratch: bool = False) -> tuple[Script, dict[str, Seen]]:
        """By `Variable.label`. Without `waits`, no device is read."""
        script, tracked = Script(self._outermost), self._tracked.things
        in_data = {key for key, each in self._in_data.items() if each() is not None}
        holdings, flow = Holdings(tracked.values(), script), Flow(script, self._data)
        marker, found = Marker(holdings.has, waits=waits), {}
        listed = variables.of_script(script, holdings)
        for variable in [*listed, *variables.updated_attributes(flow, holdings, listed)]:
            value, keys = variable.value, [each.key for each in variable.holders()]
            role = _role(variable, flow, holdings, in_data, script)
            if role == "carried" and id(value) in self._data[:1]:
                continue
            if role not in (None, "collected") and any(map(flow.is_scratch, keys)):
                role = "scratch"
            if role is None or (role == "scratch" and (not with_scratch or holdings.has(value))):
                continue
            mark = marker.mark(value, arrays_only=role == "read" and not with_scratch)
            if mark.has_arrays or role != "read" or with_scratch:
                is_tracked = holdings.has(value) or tracked.get(variable.key[1], holdings) is value
                flags = variable.key in flow.read_first, not flow.renewed.isdisjoint(keys), is_tracked
                uses = variable.key in flow.used, variable.key in flow.carried
                found[variable.label] = Seen(variable, role, mark, *flags, *uses)
        return script, found


def _role(variable: Variable, flow: Flow, holdings: Holdings, in_data: Container[int], script: Script) -> Role | None:
    """None for code, for what is brought back, and for an object whose attributes are listed by themselves."""
    value, key, holder = variable.value, variable.key, variable.holder
    if objects.is_a(value, objects.CODE) or holdings.has_part_of(value):
        return None
    if marks.kind_of(value):
        if objects.has(value, "on_boundary") and objects.is_pillions(value):  # the run saves its plugins
            return None
        return None if saved_names(value, script) or holdings.has(value) or id(value) in in_data else "stateful"
    if holder and key[1] in saved_names(holder.value, script) and id(holder.value) not in in_data:
        return "stateful"
    if key in flow.carried:
        return "carried"
    is_array, is_container = registry.of_array(value), objects.is_a(value, objects.CONTAINERS)
    if not (is_array or is_container or type(value) in objects.SCALARS):
        return None
    if key not in flow.read_first:
        return "collected" if is_container and key in flow.collected and key in flow.used else "scratch"
    if key in flow.grown or (is_container and flow.updates_through_aliases):
        return "grown"
    return "stateful" if is_array and getattr(value, "requires_grad", False) else "read"  # a lone parameter
