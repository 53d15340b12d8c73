"""The things that a script tracks: its namespace, their encoding, and putting saved state into them."""

import contextlib
import itertools
import json
import keyword
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar

from pillion.errors import NotTracked, StateMismatch, Untrackable, UsageError, did_you_mean, listing, warn
from pillion.frameworks import generators, registry
from pillion.frameworks.adapter import Adapter, Path, dotted
from pillion.frameworks.base import CPU, FrameworkHooks
from pillion.state import digests
from pillion.state.adapters import CodeAdapter, adapter_for
from pillion.state.decode import decode, decode_part, parse_epoch_start
from pillion.state.encode import Part, encode, encode_epoch_start, encode_new, object_settings
from pillion.state.initial import InitialArrays
from pillion.state.restore import Intact, Restoration, Restorer
from pillion.store import files
from pillion.store.checkpoint import ArrayReader, SavedCheckpoint
from pillion.store.pending import Pending

_NAME = re.compile(r"[^\W\d_][\w.-]{0,99}")


class Namespace:
    """What `run.track` returns. Values that cannot change in place are read from it and assigned to it."""

    __slots__ = ("__dict__", "_on_assign")
    _on_assign: Callable[[str, Any], None]

    def __init__(self, on_assign: Callable[[str, Any], None]) -> None:
        object.__setattr__(self, "_on_assign", on_assign)

    def __getattr__(self, name: str) -> Any:
        raise _not_tracked(name, vars(self))

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dict__:
            raise _not_tracked(name, vars(self))
        if value is not self.__dict__[name]:
            self._on_assign(name, value)

    def __delattr__(self, name: str) -> None:
        raise UsageError(f"{name} cannot be untracked. Assign None to it instead.")

    def __repr__(self) -> str:
        return f"<tracked: {listing(vars(self), 30)}>"


def _not_tracked(name: str, known: Collection[str]) -> NotTracked:
    return NotTracked(
        f"{name!r} is not tracked (tracked: {listing(known, 20)}).{did_you_mean(name, known)} "
        f"Pass it to run.track first, with its initial value."
    )


def device_kinds(parts: Mapping[str, Part]) -> list[str]:
    """The accelerators that the parts are on, or else the CPU. A save waits for this, so it goes by a few arrays."""
    arrays = (array for part in parts.values() for array in itertools.islice(part.arrays.values(), 4))
    return sorted({array.framework.device_kind(array.value) for array in arrays} - {CPU}) or [CPU]


class Tracked:
    """Owns the tracked things by name, and the frameworks' hooks on them. In a notebook, it outlives an attempt."""

    FORM: ClassVar[dict[Any, Any]] = {
        "signatures": {str: str},
        "settings": {str: {str: object}},
        "reassigned": [str],
        "replaced": [str],
        "assigned_in_steps?": [str],
        "names?": [str],
        "devices?": [str],
        "donated?": [str],
        "reducers?": {str: {"order": [int], "has_synced": bool}},
    }
    """Of `notes`."""

    def __init__(self) -> None:
        self.namespace = Namespace(self._assign)
        self.things: dict[str, Any] = vars(self.namespace)
        self._is_training = False
        self.first_settings: dict[str, dict[str, Any]] = {}
        """The hyperparameters in each part when the run first tracked it."""
        self.objects: dict[Path, tuple[Adapter, Any]] = {}
        """Modules, optimizers, generators and the like, as of the last `watch`."""
        self._signatures: dict[str, str] = {}
        """The names and shapes that each part had when the run first tracked it."""
        self._reassigned: set[str] = set()
        """Parts that are no longer the object that was passed in, which the script may still use for other ends."""
        self._assigned_in_steps: set[str] = set()
        """Since the pass began. What the head assigned before that, such as a constant, must not be written to."""
        self._first_ids: dict[str, dict[Path, int]] = {}
        self._initial = InitialArrays()
        self.of_plugins: set[str] = set()
        self.of_trainer: set[str] = set()
        """The parts that `run.fit` has tracked, and tracks anew if a notebook calls it again."""
        self._as_built: set[str] = set()
        self._plain_types: set[type] = set()
        self._hooks: dict[str, FrameworkHooks] = {}

    def hooks_of(self, framework: str) -> Any:
        if framework not in self._hooks:
            self._hooks[framework] = registry.named(framework).hooks()
        return self._hooks[framework]

    def framework_hooks(self) -> list[FrameworkHooks]:
        return [self.hooks_of(framework.name) for framework in registry.active()]

    def began_bare(self, path: Path) -> bool:
        ids = self._first_ids.get(path[0])
        return ids is not None and not any(each[:-1] == path for each in ids)

    def loss_scale(self) -> float | Pending | None:
        return next((scale for each in self._hooks.values() if (scale := each.loss_scale()) is not None), None)

    def updates(self) -> dict[str, Any]:
        return {name: count for each in self._hooks.values() for name, count in each.updates().items()}

    def device_array(self) -> Any:
        return next((found for each in self._hooks.values() if (found := each.device_array()) is not None), None)

    def generators(self) -> dict[str, Any]:
        return {dotted(path): value for path, (adapter, value) in self.objects.items() if adapter.kind == "generator"}

    def add(self, things: Mapping[str, Any], *, of_plugin: bool = False) -> dict[str, Part]:
        """Refuses what cannot be saved, and then adds nothing."""
        for name, value in things.items():
            if not _NAME.fullmatch(name) or keyword.iskeyword(name):
                raise UsageError(
                    f"{name!r} cannot be tracked: a name starts with a letter and is a word, like `model`."
                )
            if isinstance(adapter_for(value), CodeAdapter):
                hint = (
                    "Pass an instance." if isinstance(value, type) else "Track the object or the values that it uses."
                )
                raise Untrackable(f"{name} is a {type(value).__name__}, which has no state to save. {hint}")
        for name in things:
            self._first_ids.pop(name, None)
        parts = {name: encode_new(value, name, self) for name, value in things.items()}
        self.things.update(things)
        self.of_plugins.update(things if of_plugin else ())
        self._reassigned -= things.keys()
        self._first_ids.update((name, part.ids) for name, part in parts.items())
        self._initial.add(parts.values())
        self.watch(parts)
        return parts

    @contextlib.contextmanager
    def all_or_none(self) -> Iterator[None]:
        """What is added inside the block is dropped again if the block raises."""
        before, first_ids = dict(self.things), dict(self._first_ids)
        try:
            yield
        except BaseException:
            self.things.clear()
            self.things.update(before)
            self._first_ids = first_ids
            self.watch(self.encode())
            raise

    def start_training(self, before_update: Callable[[str, Any], None] | None) -> None:
        self._is_training = True
        self.watch(parts := self.encode())
        self._initial.free(parts.values())
        for adapter, value in self.objects.values():
            adapter.start(value)
        for hooks in self.framework_hooks():
            hooks.before_update = before_update
            hooks.start()

    def stop_training(self) -> None:
        self._is_training, self._assigned_in_steps = False, set()
        for hooks in self._hooks.values():
            hooks.before_update = None

    def watch(self, parts: Mapping[str, Part]) -> None:
        self.objects = {
            path: each for path, each in self.objects.items() if path[0] in self.things and path[0] not in parts
        }
        for part in parts.values():
            # Not pytrees, which would keep their first arrays alive.
            self.objects.update((path, each) for path, each in part.objects.items() if each[0].in_place or each[0].role)
        for hooks in self.framework_hooks():
            hooks.watch({path: value for path, (_, value) in self.objects.items()})

    def note_set_up(self, parts: Mapping[str, Part], settings: Mapping[str, Any], notes: Any) -> None:
        """Keeps how the script first built these parts: as `notes` from a checkpoint say, or else as they are now."""
        saved = notes["signatures"] if notes else {}
        for name, part in parts.items():
            self.first_settings[name] = notes["settings"].get(name, settings[name]) if notes else settings[name]
            signature = digests.signature(part)
            self._signatures[name] = saved.get(name, signature)
            (self._as_built.add if self._signatures[name] == signature else self._as_built.discard)(name)

    @files.without_collection()
    def encode(self, names: Collection[str] | None = None) -> dict[str, Part]:
        return {
            name: encode(value, name, self) for name, value in self.things.items() if names is None or name in names
        }

    def notes(self, parts: Mapping[str, Part]) -> dict[str, Any]:
        """What a restore has to know beside the values: how the script built the parts, and what it has replaced."""
        ids = ((self._first_ids[name], part.ids) for name, part in parts.items())
        changed = (path for first, now in ids if first != now for path, each in first.items() if now.get(path) != each)
        return {
            "names": list(parts),
            "devices": device_kinds(parts),
            "donated": self._initial.in_the_way(),
            "reducers": {name: each for hooks in self._hooks.values() for name, each in hooks.reducers().items()},
            "signatures": self._signatures,
            "settings": self.first_settings,
            "reassigned": sorted(self._reassigned),
            "assigned_in_steps": sorted(self._assigned_in_steps),
            "replaced": [dotted(path) for path in changed if len(path) > 1],
        }

    def restore(
        self,
        checkpoint: SavedCheckpoint,
        rank: int,
        names: Collection[str],
        notes: Any,
        *,
        in_set_up: bool = False,
        intact: Intact | None = None,
    ) -> dict[str, Part]:
        """All of `names`, or none. Returns them as they now are."""
        reassigned, replaced = notes["reassigned"], set(notes["replaced"])
        in_steps = set(notes.get("assigned_in_steps", ()))
        firsts = ((dotted(path), first) for name in names if replaced for path, first in self._first_ids[name].items())
        replaced = {each for each in firsts if each[0] in replaced}
        shared = Restoration(str(checkpoint.path), self._all_objects, in_set_up, replaced=replaced, intact=intact or {})
        with ArrayReader(checkpoint, rank) as reader, files.without_collection():
            plans = {}
            for name in sorted(names, key=lambda name: name in reassigned):  # the others have first claim to an object
                saved = decode_part(checkpoint.part(name, rank), reader)
                anew = name in reassigned and (name not in self._reassigned or name in in_steps)
                plans[name] = Restorer(self, shared, (name,), name in self._as_built, anew).plan(
                    saved, self.things[name]
                )
            for name in sorted(plans, key=lambda name: name not in shared.fallible):
                self.things[name] = plans[name]()
        self._reassigned.update(set(names) & set(reassigned))
        self._assigned_in_steps |= in_steps
        self._initial.to_free = set(notes.get("donated", ()))
        before, parts = self.objects, self.encode(names)
        self.watch(parts)
        # An optimizer's parameters have their names from the modules, and the restore may have replaced one of those.
        is_same = all(before.get(path, each)[1] is each[1] for path, each in self.objects.items())
        return parts if is_same else self.encode(names)

    def epoch_start(self) -> bytes:
        """The global generators and the cheap share of each part, for running an epoch's head a second time."""
        self._assigned_in_steps.clear()
        return self.rewind_point(self.things)

    def rewind_point(self, names: Collection[str]) -> bytes:
        """`epoch_start` for some parts alone."""
        parts = {name: encode_epoch_start(self.things[name], name, self) for name in names}
        return json.dumps([encode_epoch_start(generators.global_states(), "generators", self), parts]).encode()

    def rewind(self, epoch_start: bytes) -> None:
        states, parts = parse_epoch_start(epoch_start)
        for name in self.things.keys() & parts.keys():
            if json.dumps(encode_epoch_start(self.things[name], name, self)) == json.dumps(parts[name]):
                continue
            restorer = Restorer(self, Restoration("", self._all_objects, of_epoch_start=True), (name,), lenient=True)
            try:
                self.things[name] = restorer.plan(decode(parts[name]), self.things[name])()
            except StateMismatch:
                continue  # it has changed shape within the epoch; the data's fingerprint tells if that matters
        generators.set_global_states(states)

    def settings(self) -> dict[str, Any]:
        found = object_settings(self.objects)
        trees = [name for name in self.things if (name,) not in self.objects or self.objects[name,][0].role is None]
        for part in self.encode(trees).values():
            found |= part.array_settings()
        return found

    def parameter_counts(self, parts: Mapping[str, Part]) -> dict[str, dict[str, int]]:
        """Total and trainable where the framework knows them; otherwise the elements of a part's arrays."""
        counts = {}
        for name, part in parts.items():
            adapter, value = part.objects.get((name,), (None, None))
            sizes = [math.prod(array.spec.shape) for array in part.main_arrays().values()]
            if found := (adapter and adapter.counts(value)) or (sizes and {"total": sum(sizes)}):
                counts[name] = found
        return counts

    def close(self) -> None:
        self._is_training = False
        for adapter, value in self.objects.values():
            adapter.close(value)
        while self._hooks:
            self._hooks.popitem()[1].close()

    def _all_objects(self) -> list[Any]:
        return [value for part in self.encode().values() for _, value in part.objects.values()]

    def _assign(self, name: str, value: Any) -> None:
        before, self.things[name] = self.things[name], value
        self._reassigned.add(name)
        if self._is_training:
            self._assigned_in_steps.add(name)
        if type(value) not in self._plain_types or type(before) not in self._plain_types:
            adapters = [None if registry.of_array(each) else adapter_for(each) for each in (before, value)]
            if any(adapter and adapter.in_place for adapter in adapters):
                self.watch(self.encode([name]))
                if self._is_training and adapters[1] and adapters[1].in_place and type(before) is not type(value):
                    warn(
                        f"{name} became a {type(value).__name__} inside the loop. A resume will fail, since only the "
                        "script can build one. Build and track it before the loop, or assign its state_dict() instead."
                    )
            else:
                self._plain_types.update((type(before), type(value)))
