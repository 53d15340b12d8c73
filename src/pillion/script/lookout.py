"""Compares looks at the script with each other and with a checkpoint's, and says what a resume would lose."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from pillion import globs
from pillion.clocks import is_measured
from pillion.frameworks.adapter import dotted
from pillion.frameworks.selection import Trainable
from pillion.script import advice, marks, objects, set_up, wrappers
from pillion.script.frames import Script
from pillion.script.look import Looks, Seen
from pillion.state.tracked import Tracked

Marks = dict[str, tuple[str, bool, bool]]
"""What a checkpoint keeps of a look. By label: a digest, whether the loop had changed it, and if it is a number."""


class Voice(Protocol):
    not_brought_back: dict[str, bool]

    def warn_soon(self, message: str) -> None: ...

    def say_once(self, message: str) -> None: ...


class Lookout:
    """Remembers what each variable first held, and speaks of each once."""

    def __init__(self, tracked: Tracked, voice: Voice, ignore: Sequence[str], *, resumed: bool) -> None:
        self._tracked, self._voice, self._ignore, self._resumed = tracked, voice, ignore, resumed
        self.looks = Looks(tracked)
        self._started = {clock: clock() for clock in (time.time, time.monotonic, time.perf_counter)}
        self._told: set[str] = set()
        self._has_looped = False

    def enter_loop(self) -> None:
        script = self.looks.enter_loop()
        # Between two phases, a resume shows the script the weights that it saw the first time.
        self._copies, self._has_looped = {} if self._has_looped else dict(set_up.copies(script)), True
        self._stale = set_up.stale_names(script)
        self._loops: set[Any] = set()
        self._first: dict[str, tuple[str, int] | None] = {}
        """The digest and the id that each variable began with. None until the next look, for a renewed one."""
        self._renewed: set[str] = set()
        self._changed: set[str] = set()
        self._structures: dict[str, set[str]] = {}

    def begin_pass(self) -> None:
        self._first.update(dict.fromkeys(self._renewed & self._first.keys()))

    def look(self, *, waits: bool, saved: Mapping[str, Any] | None = None) -> Marks:
        """`saved` are the marks of the checkpoint that the run has just come back to."""
        script, seen = self.looks.take(waits=waits)
        seen = {label: each for label, each in seen.items() if each.mark.digest and not self._is_ignored(each)}
        loops = {(frame.code, loop) for frame, loop in script.loops}
        if is_at_entry := not loops <= self._loops:
            self._tell_of_wrappers(script, is_inside=self._resumed and not self._loops)
            self._loops |= loops
        for label, each in seen.items():
            # A variable that the loop assigns under one `if` and reads under the next is not there at its entry.
            if is_at_entry or each.role == "stateful" or label in self._first:
                self._follow(label, each)
        if saved:
            self._tell_of_losses(seen, saved)
        self._tell_of_changes(seen)
        self._tell_of_structures()
        kept = {label: each for label, each in seen.items() if self._must_come_back(label, each)}
        return {
            label: (each.mark.digest, label in self._changed, self._is_number(each)) for label, each in kept.items()
        }

    def _follow(self, label: str, seen: Seen) -> None:
        value = seen.variable.value
        digest, identity = self._first[label] = self._first.get(label) or (seen.mark.digest, id(value))
        if seen.is_renewed:
            self._renewed.add(label)
        if digest != seen.mark.digest and not (seen.is_tracked and identity == id(value)):
            self._changed.add(label)

    def _is_ignored(self, seen: Seen) -> bool:
        return any(globs.matches(each.name, self._ignore) for each in seen.variable.holders())

    def _is_state(self, seen: Seen) -> bool:
        return seen.is_state or (seen.role == "carried" and seen.variable.name in self._stale)

    def _is_number(self, seen: Seen) -> bool:
        """Or another plain value. Text, and a list that grows, count only if the loop acts on them."""
        value = seen.variable.value
        if seen.is_state or seen.role not in ("carried", "grown", "collected"):
            return False
        if seen.role != "carried" or type(value) in (str, bytes):
            return seen.is_used
        if is_measured(seen.variable.name) and not (seen.is_used and type(value) is int and abs(value) < 1e9):
            return False
        readings = ((began, clock()) for clock, began in self._started.items())
        return not (type(value) is float and any(began <= value <= now for began, now in readings))

    def _must_come_back(self, label: str, seen: Seen) -> bool:
        if label in self._changed:
            return self._is_state(seen) or self._is_number(seen)
        # Other things made for state may hold a time or a process id.
        is_values = seen.role != "stateful" or marks.kind_of(seen.variable.value) == "module"
        return label in self._first and seen.is_read_first and seen.mark.has_arrays and is_values

    def _is_forgotten(self, seen: Seen) -> bool:
        """A variable that follows the namespace must also have been read from it after `track`, and only then."""
        return not seen.is_tracked or seen.is_renewed or seen.variable.name in self._stale

    def _tell_of_changes(self, seen: Mapping[str, Seen]) -> None:
        changed = [each for label, each in seen.items() if label in self._changed and self._is_forgotten(each)]
        for each in self._untold([each for each in changed if self._is_state(each)]):
            self._voice.warn_soon(advice.about_change(each, self._tracked.things))
        self._tell_of_numbers([each for each in changed if self._is_number(each)], is_lost=False)
        copies = [each for each in seen.values() if each.variable.name in self._copies]
        for each in self._untold([each for each in copies if each.is_read_first and not each.is_tracked]):
            self._voice.warn_soon(advice.about_copy(each.variable.name, self._copies[each.variable.name]))

    def _tell_of_losses(self, seen: Mapping[str, Seen], saved: Mapping[str, Any]) -> None:
        lost = {label: each for label, each in seen.items() if label in saved and saved[label][0] != each.mark.digest}
        had_changed = {label for label in lost if saved[label][1]}
        self._changed |= had_changed
        numbers = [label for label in had_changed if saved[label][2] and not self._is_state(lost[label])]
        for each in self._untold([each for label, each in lost.items() if label not in numbers]):
            message = advice.about_loss(each, self._tracked.things, had_changed=each.variable.label in had_changed)
            self._voice.warn_soon(message)
        self._tell_of_numbers([each for label, each in lost.items() if label in numbers], is_lost=True)

    def _tell_of_numbers(self, numbers: list[Seen], *, is_lost: bool) -> None:
        if names := [each.variable.name for each in self._untold(numbers)]:
            self._voice.say_once(advice.about_numbers(names, is_lost=is_lost))

    def _untold(self, found: list[Seen]) -> Iterator[Seen]:
        """Each object under one name, and nothing inside one that has been named."""

        def identity(seen: Seen) -> Any:
            variable = advice.subject(seen)
            return id(variable.value) if marks.kind_of(variable.value) else variable.key

        named = {identity(each) for each in found if advice.subject(each).name in self._told}
        for each in found:
            variable = advice.subject(each)
            if identity(each) not in named and self._told.isdisjoint(outer.name for outer in variable.holders()):
                if self._resumed:
                    self._voice.not_brought_back[variable.name] = each.is_state or each.is_used
                yield each
            named.add(identity(each))
            self._told.add(variable.name)

    def _tell_of_wrappers(self, script: Script, *, is_inside: bool) -> None:
        """`is_inside`: the run has resumed in that very loop."""
        for name, only_shown in wrappers.around_loop(script):
            if not (globs.matches(name, self._ignore) or f"{name}()" in self._told):
                self._told.add(f"{name}()")
                if is_inside:
                    self._voice.not_brought_back[f"the count of {name}"] = not only_shown
                (self._voice.say_once if only_shown else self._voice.warn_soon)(advice.about_wrapper(name))

    def _tell_of_structures(self) -> None:
        for path, (_, value) in self._tracked.objects.items():
            module, name = value.model if type(value) is Trainable else value, dotted(path)
            if marks.kind_of(module) == "module" and not globs.matches(name, self._ignore):
                now = _entries(module)
                if (first := self._structures.setdefault(name, now)) != now and f"{name}:" not in self._told:
                    self._told.add(f"{name}:")
                    self._voice.warn_soon(advice.about_structure(name, sorted(now - first), sorted(first - now)))


def _entries(root: Any) -> set[str]:
    """The names that its state dict has a place for, without those of wrappers."""
    found, modules = set[str](), [("", root)]
    for prefix, module in modules:
        stored = objects.attributes(module)
        (tensors, children), unlisted = marks.parts_of_module(stored), stored.get("_non_persistent_buffers_set", ())
        found.update(prefix + name for name in tensors if name not in unlisted)
        for name, each in children.items():
            is_wrapped = name == "module" or name.startswith(("_orig_mod", "_fsdp_wrapped", "_checkpoint_wrapped"))
            if each is None:
                found.add(prefix + name)
            else:
                modules.append((prefix if is_wrapped else f"{prefix}{name}.", each))
    return found
