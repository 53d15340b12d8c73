"""State that data carries from one pass to the next: its generators, its samplers' fields, its workers."""

import marshal
import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from pillion.errors import warn
from pillion.frameworks.base import Slot
from pillion.frameworks.generators import Slots

_MOST_ENTRIES = 128
_SCALARS = (bool, int, float)


def samplers_of(data: Any) -> dict[str, Any]:
    batch_sampler = getattr(data, "batch_sampler", None)
    found = {"batch_sampler": batch_sampler, "sampler": getattr(data, "sampler", None)}
    found["batch_sampler.sampler"] = getattr(batch_sampler, "sampler", None)
    first = {id(sampler): name for name, sampler in reversed(found.items())}
    return {name: sampler for name, sampler in found.items() if sampler is not None and first[id(sampler)] == name}


def fields_of(owner: Any, *, indices: bool) -> Iterator[tuple[str, Slot]]:
    """Counters that `__iter__` may advance and, with `indices`, lists of them that it may shuffle in place."""
    for name, value in getattr(owner, "__dict__", {}).items() if hasattr(owner, "__weakref__") else ():
        if type(value) is int or (indices and name != "data_source" and _holds_indices(value)):
            yield name, _field(weakref.ref(owner), name)


class Identity:
    """Equal for the same object, which it does not keep alive. A bare id could pass to the next epoch's sampler."""

    def __init__(self, owner: Any) -> None:
        self._id, self._owner = id(owner), weakref.ref(owner)

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self._owner() is other._owner() is not None


def _holds_indices(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim == 1 and value.dtype.kind in "iuf"
    if type(value) is list:
        return all(type(item) in _SCALARS or (type(item) is list and _holds_indices(item)) for item in value)
    return type(value) in _SCALARS


def _field(owner: "weakref.ref[Any]", name: str) -> Slot:
    def get() -> Any:
        value = getattr(owner(), name, None)
        if isinstance(value, np.ndarray):
            return value.dtype.str, value.tobytes()
        return _copy(value) if _holds_indices(value) else None

    def put(state: Any) -> None:
        if state is not None and state != get():
            value = np.frombuffer(state[1], state[0]).copy() if isinstance(state, tuple) else _copy(state)
            setattr(owner(), name, value)

    return Slot(get, put)


def _copy(value: Any) -> Any:
    return [_copy(item) if type(item) is list else item for item in value] if type(value) is list else value


@dataclass
class _Entry:
    state: Any = None
    """From a checkpoint, until the data shows up again."""
    slot: Slot | None = None
    owner: Hashable = None
    phase: int = 0
    moved: bool = False
    """Whether the last pass left it in another state than it was built with."""
    resets: bool = False
    """Whether the script puts it back to that state for every pass."""
    assumed: bool = False


class Carried:
    """Hands hidden state to the data when the script first passes it to `run.batches` after a resume.

    Only what is still as the script built it gets the saved state. What the epoch's head has set, as with
    `set_epoch` or a seed per epoch, is right already.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], _Entry] = {}
        self._in_use: list[tuple[str, _Entry]] = []

    def meet(self, slots: Slots, owners: dict[str, Hashable], label: str, phase: int) -> None:
        """Called before each pass. `label` tells this data from the run's other data."""
        known = {entry.owner: key for key, entry in self._entries.items() if entry.slot}
        self._in_use = []
        for path, slot in slots.items():
            now = _digest(slot.get())
            key = known.get(owners[path], (label + path, now))
            entry = self._entries.pop(key, None) or _Entry(slot=slot, owner=owners[path], phase=phase)
            if entry.slot is None and not entry.resets:
                slot.set(entry.state)
                entry.assumed = entry.moved
            elif entry.slot is not None and (entry.phase == phase or entry.owner == owners[path]):
                entry.resets = entry.moved and now == key[1]
                if entry.resets and entry.assumed:
                    warn(
                        f"The last resume was not exact: data{path} starts every epoch from the same seed, and was "
                        "taken for one that carries on. Seed it with the epoch, or build it once before the loop."
                    )
                entry.assumed = False
            entry.slot, entry.owner, entry.phase, entry.state = slot, owners[path], phase, None
            self._entries[key] = entry
            self._in_use.append((key[1], entry))
        for key in list(self._entries)[: -max(_MOST_ENTRIES, len(slots))]:
            del self._entries[key]

    def forget_assumptions(self) -> None:
        """A resume inside a pass knows the states that the pass opened with."""
        for _, entry in self._in_use:
            entry.assumed = False

    def after_pass(self) -> None:
        for built, entry in self._in_use:
            entry.moved = entry.slot is not None and _digest(entry.slot.get()) != built

    def state_dict(self) -> dict[tuple[str, str], Any]:
        return {
            key: (entry.slot.get() if entry.slot else entry.state, entry.phase, entry.moved, entry.resets)
            for key, entry in self._entries.items()
        }

    def load_state_dict(self, saved: dict[tuple[str, str], Any]) -> None:
        self._entries = {
            key: _Entry(state, phase=phase, moved=moved, resets=resets)
            for key, (state, phase, moved, resets) in saved.items()
        }


def _digest(state: Any) -> str:
    return xxhash.xxh3_64_hexdigest(marshal.dumps(state, 2))  # later versions also record which objects are shared
