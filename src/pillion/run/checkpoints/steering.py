"""Decides whose settings a resume goes on with: the checkpoint's or, under `prefer_script`, the script's."""

import dataclasses
import sys
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from pillion import globs
from pillion.errors import did_you_mean, listing
from pillion.frameworks import generators, registry
from pillion.frameworks.adapter import SavedArray, SavedObject, dotted
from pillion.frameworks.selection import Attributes
from pillion.run.checkpoints import edits
from pillion.run.checkpoints.run_state import ResumePoint
from pillion.run.record.notices import Notices
from pillion.state.decode import KEEP, decode
from pillion.state.encode import Part
from pillion.state.restore import Restoration, Restorer
from pillion.state.tracked import Tracked

Settings = dict[str, Any]
"""Plain values by their dotted paths."""


class Steering:
    """Owns the settings that the script has built, from `track` until the run stands where its checkpoint does.

    Only a setting that the script builds differently than before is taken. So whatever training has made of the
    others stays, and a resume of an unchanged script is exact with `prefer_script` too.
    """

    def __init__(
        self, tracked: Tracked, notices: Notices, latest: ResumePoint | None, patterns: Sequence[str],
        config_changed: bool,
    ) -> None:  # fmt: skip
        self._tracked, self._notices, self._patterns, self._config_changed = tracked, notices, patterns, config_changed
        self._before: Mapping[str, Settings] = latest.own["settings"] if latest else {}
        """How the script built each part when the run last took its settings."""
        self._built: dict[str, Settings] = {}
        self._overridden: list[str] = []
        self._torch: Any = None
        self.changes: dict[str, tuple[Any, Any]] = {}
        """What `apply` has changed, from which value to which, until the loop has recorded it."""

    def before_restore(self, point: ResumePoint, parts: Mapping[str, Part], built: Mapping[str, Settings]) -> None:
        if self._built:  # a variable may now hold what an earlier `track` has restored
            built = {
                name: {k: v for k, v in each.items() if ".function.reads." not in k} for name, each in built.items()
            }
        self._built.update(built)
        if self._patterns and sys.modules.get("torch") is not None:
            self._torch = self._torch or registry.extension("torch", "steering").Steering()
            for name, part in parts.items():
                self._torch.note(name, part.objects, phase=len(point.cursor().phases))

    def after_restore(self, point: ResumePoint, restored: Mapping[str, Settings]) -> list[str]:
        """Returns the parts that it has changed for the rest of set-up."""
        if not self._patterns:
            self._warn_about_overridden(restored)
        to_come = (key for name, each in point.own["settings"].items() if name not in self._built for key in each)
        awaits_scheduler = any(key.endswith("_lrs") for key in to_come)
        return self._torch.show_as_built(restored) if self._torch and awaits_scheduler else []

    def apply(self) -> None:
        """Call it once the newest checkpoint is restored for the last time."""
        tracked = self._tracked
        self._built = {name: each for name, each in self._built.items() if name in tracked.things}  # not refused
        # A part that was tracked in an earlier phase has its first settings from that phase's checkpoint.
        tracked.first_settings.update({name: dict(self._before[name]) for name in self._built.keys() & self._before})
        if self._patterns:
            self._take_named()
        self._warn_about_new_functions()

    def _take_named(self) -> None:
        tracked, saved = self._tracked, self._settings()
        changed = {
            key: earlier
            for name, built in self._built.items()
            for key, value in built.items()
            if (earlier := tracked.first_settings[name].get(key, saved[name].get(key, value))) != value
        }
        named = [name for name in self._built if globs.matches(name, self._patterns)]
        taken = {key for name in named for key in self._take_values(name, changed)}
        if self._torch:
            others = {path: each for path, (adapter, each) in tracked.objects.items() if adapter.kind == "stateful"}
            with generators.kept():
                taken |= self._torch.apply(changed, named, others)
        now = self._settings()
        for name, built in self._built.items():
            tracked.first_settings[name].update({key: built[key] for key in built.keys() & taken})
            self.changes |= edits.differences(saved[name], now[name])
        if changed.keys() - taken:
            self._warn_about_patterns()
            self._warn_about_overridden(now)

    def _settings(self) -> dict[str, Settings]:
        parts = self._tracked.encode(self._built)
        return {name: edits.settings(name, part, self._tracked.things[name]) for name, part in parts.items()}

    def _take_values(self, name: str, changed: Collection[str]) -> set[str]:
        """Those that are numbers or arrays of their own, such as the rates that optax injects."""
        things = self._tracked.things
        new = {key: value for key, value in self._built[name].items() if key in changed}
        if not (name in self._patterns or self._config_changed):  # as in `edits.overridden`: it may be a clock reading
            new = {key: value for key, value in new.items() if "." in key}
        if not new:
            return set()
        taken = _put_arrays(self._tracked, name, new)
        for key, (holder, place) in edits.numbers(name, things).items():
            if key in new and key not in taken:
                number = float(new[key]) if isinstance(new[key], str) else new[key]  # JSON spells out "inf"
                if isinstance(holder, Attributes):
                    setattr(holder.owner, place, number)
                else:
                    holder[place] = number
                taken.add(key)
        return taken

    def _warn_about_patterns(self) -> None:
        for pattern in self._patterns:
            if not any(globs.matches(name, pattern) for name in self._tracked.things):
                self._notices.warn(
                    f"prefer_script has {pattern!r}, which matches no tracked part (tracked: "
                    f"{listing(self._tracked.things, 20)}).{did_you_mean(pattern, self._tracked.things)}"
                )

    def _warn_about_new_functions(self) -> None:
        """A scheduler's function always comes from the script, while the rate that it last gave is restored."""
        for name, built in self._built.items():
            first = self._tracked.first_settings[name]
            own = {key: value for key, value in built.items() if ".function." in key and key in first}
            if changes := edits.differences(first, own):
                self._notices.warn(edits.function_changed(changes, self._patterns, name))
                first.update(own)

    def _warn_about_overridden(self, restored: Mapping[str, Settings]) -> None:
        lost = []
        for name, now in restored.items():
            # The checkpoint of an earlier phase knows nothing of a change that the run took later.
            later = self._before.get(name, {})
            built = {key: value for key, value in self._built[name].items() if key not in later or later[key] != value}
            first = self._tracked.first_settings[name]
            if found := edits.overridden(first, built, now, config_changed=self._config_changed):
                lost += found
                self._overridden.append(name)
        if lost:
            self._notices.warn(edits.saved_ones_won(lost, self._patterns, self._overridden))


def _put_arrays(tracked: Tracked, name: str, values: Settings) -> set[str]:
    """Restores the part from a tree that has just these values, since JAX's trees can only be built anew."""
    part = tracked.encode([name])[name]
    paths = {
        key: dotted(array.path)
        for key, array in part.main_arrays().items()
        if dotted(array.path) in values
        if not part.objects or array.framework.setting(array.path, array.value) is not None
    }

    def as_if_saved(key: str) -> SavedArray:
        def read_into(out: NDArray[Any], offset: tuple[int, ...] | None = None) -> None:
            out[...] = float(values[paths[key]])

        return SavedArray(part.arrays[key].spec, part.arrays[key].framework.name, key, read_into)

    if paths:
        tree, _ = _only(paths, decode(part.structure, as_if_saved))
        restorer = Restorer(tracked, Restoration("the script's settings"), (name,), lenient=True)
        tracked.things[name] = restorer.plan(tree, tracked.things[name])()
        tracked.watch(tracked.encode([name]))
    return set(paths.values())


def _only(arrays: Collection[str], node: Any) -> tuple[Any, bool]:
    """The tree with KEEP for all that holds none of these arrays, and whether anything does."""
    if isinstance(node, SavedObject):
        state, found = _only(arrays, node.state)
        return dataclasses.replace(node, state=state) if found else KEEP, found
    if isinstance(node, dict):  # never KEEP itself: NNX compares the keys at every depth
        pairs = {key: _only(arrays, item) for key, item in node.items()}
        return {key: item for key, (item, _) in pairs.items()}, any(found for _, found in pairs.values())
    items = [_only(arrays, item) for item in node] if isinstance(node, list | tuple) else []
    if any(found for _, found in items):
        return type(node)(item for item, _ in items), True
    return (node, True) if isinstance(node, SavedArray) and node.identity in arrays else (KEEP, False)
