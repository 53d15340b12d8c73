"""State that data carries from one pass to the next: its generators, its samplers' fields, its workers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from pillion.data.inspect.continuity import OUTLINE, Continuity
from pillion.data.inspect.preexisting import PreexistingObjects
from pillion.frameworks import generators
from pillion.frameworks.base import Slot
from pillion.frameworks.fields import digest
from pillion.frameworks.generators import Slots
from pillion.frameworks.reach import reference_to
from pillion.store.forms import Either

_MOST_ENTRIES = 512


class Hidden(NamedTuple):
    slot: Slot
    owner: Any
    always: bool = False
    """Whether it gets its saved state whatever state it is in."""


@dataclass
class _Entry:
    kind: str
    """The name of its owner's type."""
    phase: int
    moved: bool = False
    """Whether the last pass left it in another state than it was built with."""
    lasts: bool | None = None
    """Whether a pass goes on from the state that the one before left. It takes two passes to see."""
    state: Any = None
    """From a checkpoint, until the data shows up again."""
    slot: Slot | None = None
    owner: Callable[[], Any] = lambda: None
    guess: bool | None = None
    """What a resume took `lasts` to be."""


class DataState:
    """Hands hidden state to the data when the script first passes it to `run.batches` after a resume.

    Only what is still as the script built it gets the saved state. What the epoch's head has set, as with
    `set_epoch` or a seed per epoch, is right already.
    """

    FORM: ClassVar[dict[str, Any]] = {
        "entries": {(str, str, str): (str, int, bool, Either(None, bool), object)},
        "continuity": {"outlines": {(int, int): OUTLINE}, "doubts": [str]},
    }

    def __init__(self, report_inexact: Callable[[str], None]) -> None:
        self.continuity = Continuity(report_inexact)
        self._entries: dict[tuple[str, str, str], _Entry] = {}
        """By the data's label, the path within it, and a digest of the state that it was built with."""
        self._in_use: list[tuple[str, _Entry]] = []
        self._preexisting: dict[int, PreexistingObjects] = {}

    def meet(self, hidden: Mapping[str, Hidden], label: str, phase: int) -> tuple[Slots, dict[str, str]]:
        """Called before each pass. Returns the slots to use, and digests of the states that they were built with."""
        known = {(id(entry.owner()), _name(key[1])): key for key, entry in self._entries.items() if entry.slot}
        slots, built, states, carries = {}, {}, {}, False
        self._in_use = []
        for path, (slot, owner, always) in hidden.items():
            states[path] = slot.get()
            now = "" if always else digest(states[path])
            key = known.get((id(owner), _name(path)), (label, path, now))
            entry = self._entries.pop(key, None) or _Entry(type(owner).__name__, phase, slot=slot)
            if entry.slot is None and entry.state is not None and (always or self._lasts(entry, owner, phase)):
                states[path], carries = entry.state, True
            elif entry.slot and entry.moved and not always and (entry.phase == phase or entry.owner() is owner):
                self._learn(entry, now != key[2], path)
            if entry.owner() is not owner or entry.slot is None:
                entry.slot, entry.owner = slot, reference_to(owner)
            entry.phase, entry.state = phase, None
            self._entries[key], slots[path], built[path] = entry, entry.slot, key[2]
            self._in_use.append((key[2], entry))
        for path in slots if carries else ():  # all of them, since loading an object's own state sets its fields too
            generators.put(slots[path].set, states[path], path)
        for key in list(self._entries)[: -max(_MOST_ENTRIES, len(hidden))]:
            del self._entries[key]
        return slots, built

    def is_old(self, value: Any, phase: int) -> bool:
        """Whether it was there when this attempt came to the loop of that phase."""
        return phase not in self._preexisting or value in self._preexisting[phase]

    def forget_assumptions(self) -> None:
        """A resume inside a pass knows the states that the pass opened with."""
        for _, entry in self._in_use:
            entry.guess = None

    def after_pass(self) -> None:
        for built, entry in self._in_use:
            entry.moved = entry.slot is not None and digest(entry.slot.get()) != built

    def state_dict(self) -> dict[str, Any]:
        entries = {}
        for key, entry in self._entries.items():
            state = entry.slot.get() if entry.slot else entry.state
            if state is not None and digest(state) != key[2]:
                entries[key] = entry.kind, entry.phase, entry.moved, entry.lasts, state
            elif entry.lasts is not None:
                entries[key] = entry.kind, entry.phase, entry.moved, entry.lasts, None
        return {"entries": entries, "continuity": self.continuity.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Called as the script comes to a loop, before any head has run."""
        self._entries = {key: _Entry(*entry) for key, entry in saved["entries"].items()}
        self.continuity.load_state_dict(saved["continuity"])
        wanted = {(entry.phase, entry.kind) for entry in self._entries.values() if entry.state is not None}
        wanted |= self.continuity.kinds()
        for phase in {phase for phase, _ in wanted} - self._preexisting.keys():
            self._preexisting[phase] = PreexistingObjects({kind for each, kind in wanted if each == phase})

    def _lasts(self, entry: _Entry, owner: Any, phase: int) -> bool:
        if entry.lasts is not None and (entry.phase == phase or not entry.lasts):
            return entry.lasts
        guess = self.is_old(owner, entry.phase)
        entry.guess = guess if entry.moved and entry.phase == phase else None
        return guess

    def _learn(self, entry: _Entry, lasts: bool, path: str) -> None:
        if entry.guess is not None and entry.guess != lasts:
            found = "goes on from epoch to epoch" if lasts else "starts every epoch from the same state"
            self.continuity.mistake(
                f"data{path} {found}, and after one epoch pillion took it for the opposite. Build it once, before the "
                "loop, and if you seed it in the loop, seed it with the epoch."
            )
        entry.lasts, entry.guess = lasts, None


def _name(path: str) -> str:
    """What tells the slots of one owner apart, wherever it is reached from."""
    return path.rpartition(":")[2] if ":" in path else ""
