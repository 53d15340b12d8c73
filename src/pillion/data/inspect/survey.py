"""A look at the data before a pass: the loaders and the hidden state in it, and what no resume can bring back."""

import contextlib
import gc
import itertools
import math
import types
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from pillion.data.fingerprint import Fingerprint
from pillion.data.inspect.continuity import Outline
from pillion.data.inspect.hidden import Hidden, reference_to
from pillion.errors import Untrackable
from pillion.frameworks import fields, generators, registry
from pillion.frameworks.base import FrameworkHooks, Loader, Slot
from pillion.frameworks.reach import package_of, reached_from
from pillion.frameworks.selection import Attributes

_LONGEST_ORDER = 1 << 24
_LONGEST_LIST = 1 << 16
"""In a stream, where a longer one is more likely the data than its order."""
_PLAIN_ITERATORS: tuple[type, ...] = (itertools.cycle, itertools.count, type(iter([])), type(iter(range(0))))

SHARED_ITERATOR = (
    "one iterator lives across passes, and only the current pass is brought to its position. Pass the loader itself, "
    "as run.batches(loader, steps=N), or give the iterator state_dict() and load_state_dict()."
)
SHUFFLED_IN_PLACE = (
    "the data, or an index array, is shuffled in place and not tracked, so each epoch's order builds on the last. "
    "Pass it to run.track, or shuffle a fresh copy in each epoch."
)
LATE_GENERATOR = "the dataset makes a generator while it loads, which a resume cannot restore. Make it in __init__."


class Tracked(Protocol):
    things: dict[str, Any]

    def generators(self) -> dict[str, Any]: ...

    def framework_hooks(self) -> list[FrameworkHooks]: ...


class Survey:
    def __init__(self, data: Any, tracked: Tracked) -> None:
        self._data, self._tracked = data, tracked
        self._reached = reached_from(data)
        self.generators = generators.among(self._reached)
        self.caveat: str | None = None
        self.loaders = {path: each for path, each in self._reached.items() if fields.is_loader(each)}
        self.drivers = {path: driver for path, each in self.loaders.items() if (driver := self._drive(path, each))}
        self._keepers = list(fields.keepers(self._reached))
        self.fields = dict(self._find_fields())

    def hidden(self) -> dict[str, Hidden]:
        """Objects' own states come first, since loading one may set the rest."""
        owners = {path: self._reached[path] for path in self._keepers if not self.is_tracked(self._reached[path])}
        found = {f"{path}:state_dict()": Hidden(_own_state(owner), owner) for path, owner in owners.items()}
        found |= self.fields
        for path, slot in generators.slots_of(self.generators).items():
            found[path] = Hidden(slot, self.generators[path])
        for path, driver in self.drivers.items():
            if driver.persistent:
                found[f"{path}:workers"] = Hidden(driver.workers, self.loaders[path])
        return found

    def outline(self, length: int | None) -> Outline:
        loader = next(iter(self.loaders.values()), None)
        size = None if length is None else f"{length} items"
        if loader is not None and (samples := length_of(loader.dataset)) is not None:
            size = f"{samples} samples" + (f" in batches of {loader.batch_size}" if loader.batch_size else "")
        subsets = [each for each in self._subsets() if not self.is_tracked(each)]
        subset = str(Fingerprint([str(Fingerprint(each, width=64)) for each in subsets])) if subsets else None
        streams = loader is not None and _is_streamed(loader)
        return Outline(
            type(self.source).__name__, size, subset, loader.num_workers if loader is not None else 0, streams
        )

    @property
    def source(self) -> Any:
        """What holds the samples."""
        return next((loader.dataset for loader in self.loaders.values()), self._data)

    def is_tracked(self, value: Any) -> bool:
        return any(_memory(each) is _memory(value) for each in _within(self._tracked.things))

    def doubts(self, memory: list[Any]) -> Iterator[str]:
        """Compares with what the last epoch's pass left in `memory`, and leaves the same for the next."""
        earlier, memory[:] = [(reference(), mark) for reference, mark in memory], []
        kept = tuple(f"{path}." for path in self._keepers)
        for path, each in self._reached.items():
            if _is_iterator(each) and not path.startswith(kept):
                if any(each is other for other, _ in earlier) and _holds_a_position(each):
                    yield SHARED_ITERATOR
                memory.append((reference_to(each), None))
        for each in map(_memory, [*self._orders(), *self._subsets()]):
            if (content := _content(each)) is not None:
                order = str(Fingerprint(each, width=64))
                before = next((marks for other, marks in earlier if other is each), None)
                if before and before[0] == content and before[1] != order and not self.is_tracked(each):
                    yield SHUFFLED_IN_PLACE
                memory.append((reference_to(each), (content, order)))

    def has_new_generator(self) -> bool:
        now = generators.owned_by(self._data)
        return any(path.startswith(".dataset.") and path not in self.generators for path in now)

    def _drive(self, path: str, loader: Any) -> Loader | None:
        persistent = loader.num_workers and loader.persistent_workers
        if loader.num_workers and not getattr(loader, "in_order", True):
            self.caveat = "the loader has in_order=False, so its order depends on timing"
        if path and (not persistent or package_of(_torch().kept_iterator(loader)) not in ("builtins", "pillion")):
            driver = None  # the script is reading from its workers, so they cannot be replaced
        else:
            driver = next(filter(None, (each.loader(loader) for each in self._tracked.framework_hooks())), None)
        if persistent and not driver and not hasattr(loader, "base_dataloader"):
            self.caveat = (
                f"pillion cannot reach the persistent workers of data{path}, a {type(loader).__name__}. Pass a plain "
                "DataLoader to run.track before the script iterates it, or turn persistent_workers off"
            )
        return driver

    def _subsets(self) -> list[Any]:
        return [
            each.indices
            for each in self._reached.values()
            if type(each).__name__ == "Subset" and hasattr(each, "indices")
        ]

    def _orders(self) -> list[Any]:
        """The data, if it is stored, and the array that its items are views of."""
        data = self._data
        if type(data) is not list or not data:
            return [data] if registry.of_array(data) else []
        arrays = [each for each in _within(data[0]) if registry.of_array(each)]
        own = sum(math.prod(each.shape) for each in arrays if _memory(each) is each)
        # A list can only be recognised by keeping it alive, which a large one must not be.
        return (
            [data, *(each for each in arrays if _memory(each) is not each)] if own * len(data) <= _LONGEST_ORDER else []
        )

    def _find_fields(self) -> Iterator[tuple[str, Hidden]]:
        selections = [each for each in _within(self._tracked.things) if isinstance(each, Attributes)]
        selected = {(id(each.owner), name) for each in selections for name in each.names}
        indexed = tuple(f"{path}.dataset." for path, each in self.loaders.items() if not _is_streamed(each))
        for path, owner in self._reached.items():
            if fields.is_producer(owner) and not f"{path}.".startswith(indexed):
                # Restoring a tracked stream loads a state into it, which its next pass must not begin from.
                loaded = path in self._keepers and self.is_tracked(owner)
                for name, slot in fields.fields_of(
                    owner, _LONGEST_ORDER if path.endswith("sampler") else _LONGEST_LIST
                ):
                    if (id(owner), name) not in selected:
                        pending = vars(owner)[name] is None or isinstance(vars(owner)[name], dict)
                        yield f"{path}:{name}", Hidden(slot, owner, always=loaded and pending)


def _torch() -> Any:
    return registry.extension("torch", "internals")


def _is_streamed(loader: Any) -> bool:
    return any(kind.__name__ == "IterableDataset" for kind in type(loader.dataset).__mro__)


def _content(stored: Any) -> Any:
    """A mark that shuffling leaves as it is. None where it would cost too much."""
    if type(stored) is list:
        return sum(map(id, stored))
    framework = registry.of_array(stored)
    if not (framework and framework.mutable and framework.is_plain_array(stored)):
        return None
    with contextlib.suppress(Untrackable):
        if framework.describe(stored).nbytes <= _LONGEST_ORDER:
            return int(np.frombuffer(framework.to_numpy(stored).tobytes(), np.uint8).sum())
    return None


def length_of(data: Any) -> int | None:
    with contextlib.suppress(TypeError, NotImplementedError, OverflowError):
        return len(data)
    return None


def _within(value: Any, depth: int = 3) -> Iterator[Any]:
    yield value
    children = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    if isinstance(value, Attributes):
        children = [getattr(value.owner, name, None) for name in value.names]
    for child in children[:256] if depth else ():
        yield from _within(child, depth - 1)


def _memory(value: Any) -> Any:
    """The array that a view is of, or else the value itself."""
    if not (framework := registry.of_array(value)):
        return value
    base = _torch().viewed(value) if framework.name == "torch" else getattr(value, "base", None)
    return base if registry.of_array(base) else value


def _is_iterator(value: Any) -> bool:
    of_a_loader = package_of(value) == "torch" and _torch().is_passing(value)
    return of_a_loader or type(value) in (types.GeneratorType, *_PLAIN_ITERATORS)


def _holds_a_position(iterator: Any) -> bool:
    """False for a generator that only draws, such as `while True: yield torch.randn(4)`."""
    if type(iterator) is not types.GeneratorType:
        return True
    frame = iterator.gi_frame
    if frame is None:
        return False
    arguments = frame.f_code.co_varnames[: frame.f_code.co_argcount]
    counts = any(type(value) is int for name, value in frame.f_locals.items() if name not in arguments)
    return counts or any(issubclass(type(each), Iterator) for each in gc.get_referents(iterator))


def _own_state(owner: Any) -> Slot:
    """A slot that does not keep last epoch's stream alive."""
    reference = reference_to(owner)

    def live() -> Slot:
        return fields.own_state(reference()) or Slot(lambda: None, lambda _: None)

    return Slot(lambda: live().get(), lambda state: live().set(state))
