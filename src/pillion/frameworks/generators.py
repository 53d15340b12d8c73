"""Random generators: the global ones, and those that an object owns."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pillion.errors import StateMismatch
from pillion.frameworks import registry
from pillion.frameworks.adapter import Adapter, Context, Planner, SavedObject, Thunk
from pillion.frameworks.base import Slot
from pillion.frameworks.reach import reached_from

Slots = dict[str, Slot]
States = dict[str, Any]

_REFUSALS = (TypeError, ValueError, LookupError, OverflowError, RuntimeError)
"""What NumPy, `random` and torch raise for a state that is not one of their generator's."""


def slot_of(value: Any) -> Slot | None:
    return next((slot for framework in registry.active() if (slot := framework.generator(value))), None)


def global_slots(*, devices: bool = False) -> Slots:
    found = (framework.global_generators(devices=devices) for framework in registry.active())
    return {name: slot for slots in found for name, slot in slots.items()}


def global_states() -> States:
    return read(global_slots(devices=True))


def set_global_states(states: Mapping[str, Any]) -> None:
    for framework in registry.active():
        for name, state in states.items():
            if name.partition(".")[0] == framework.name:
                put(functools.partial(framework.set_global_generator, name), state, f"the global generator {name}")


def of_loop(tracked: Mapping[str, Any]) -> Slots:
    """Those that a loop may draw from: the global generators, and the tracked ones."""
    return global_slots(devices=True) | slots_of(tracked)


@contextlib.contextmanager
def kept(slots: Mapping[str, Slot] | None = None) -> Iterator[None]:
    """Takes back what the block draws from these, or else from the global ones, so that the script does not notice."""
    slots = global_slots(devices=True) if slots is None else slots
    states = read(slots)
    try:
        yield
    finally:
        write(slots, states)


def read(slots: Mapping[str, Slot]) -> States:
    return {name: slot.get() for name, slot in slots.items()}


class Reader:
    """Reads the same generators again and again. It asks one for its state only if it has moved since the last time."""

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        self._stampers = [(name, slot.stamp or slot.get) for name, slot in slots.items()]
        self._known: dict[str, tuple[Any, Any]] = {}

    def stamps(self) -> States:
        return {name: stamp() for name, stamp in self._stampers}

    def state(self, name: str, stamp: Any) -> Any:
        """For a stamp that has just been taken. The state may be packed: see `unpacked`."""
        slot = self._slots[name]
        if not slot.stamp:
            return stamp
        if slot.unpack:
            return functools.partial(slot.unpack, stamp)
        if name not in self._known or self._known[name][0] != stamp:
            self._known[name] = stamp, slot.get()
        return self._known[name][1]

    def states(self) -> States:
        return {name: self.state(name, stamp) for name, stamp in self.stamps().items()}


def unpacked(states: Mapping[str, Any]) -> States:
    """Most of what a `Reader` reads is never needed, so it leaves the costly part for this."""
    return {name: state() if callable(state) else state for name, state in states.items()}


def write(slots: Mapping[str, Slot], states: Mapping[str, Any]) -> None:
    for name, state in states.items():
        if name in slots:
            put(slots[name].set, state, name)


def put(setter: Callable[[Any], None], state: Any, name: str) -> None:
    """For a state that was read from a checkpoint."""
    try:
        setter(state)
    except _REFUSALS as error:
        raise StateMismatch(
            f"The saved state of {name} was refused (the reason is above). Build the data and its generators as they "
            "were when the run began, with the same versions of their libraries."
        ) from error


def owned_by(root: Any) -> dict[str, Any]:
    return among(reached_from(root))


def among(objects: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are generators, other than the global ones."""
    frameworks = registry.active()
    return {
        path: value
        for path, value in objects.items()
        if any(framework.generator(value) for framework in frameworks)
        and not any(framework.is_global_generator(value) for framework in frameworks)
    }


def slots_of(owned: Mapping[str, Any]) -> Slots:
    return {path: slot for path, value in owned.items() if (slot := slot_of(value))}


class GeneratorAdapter(Adapter):
    kind = "generator"

    def accepts(self, value: Any) -> bool:
        return slot_of(value) is not None

    def state(self, value: Any, context: Context) -> Any:
        return self._slot(value).get()

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        slot = self._slot(live)
        state, before = planner.plan_anew(saved.state, None)(), slot.get()
        try:
            slot.set(state)
        except _REFUSALS as error:
            raise planner.mismatch(f"was saved from another kind of generator ({saved.type})") from error
        finally:
            slot.set(before)

        def restore() -> Any:
            slot.set(state)
            return live

        return restore

    def _slot(self, value: Any) -> Slot:
        slot = slot_of(value)
        assert slot is not None
        return slot
