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
from pillion.data.inspect.hidden import Hidden
from pillion.data.inspect.pipelines import Pipelines, is_pipeline_iterator
from pillion.errors import Untrackable
from pillion.frameworks import carried, fields, generators, registry
from pillion.frameworks.base import FrameworkHooks, Loader, Slot
from pillion.frameworks.reach import package_of, reached_from, reference_to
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
LOST = (
    "the data carries {} from item to item, and that is over 2 MB, or is not made of plain values and arrays. Keep "
    "less in it, such as indices, or load without workers and track it with pillion.attrs."
)
LATE_GENERATOR = "the dataset makes a generator while it loads, which a resume cannot restore. Make it in __init__."
LATE_IN_COLLATOR = (
    "the collator makes a generator at its first call, which a resume cannot restore. Make it in __init__, leave out "
    "the collator's `seed`, or load with workers."
)


class Tracked(Protocol):
    things: dict[str, Any]

    def generators(self) -> dict[str, Any]: ...

    def framework_hooks(self) -> list[FrameworkHooks]: ...


class Survey:
    def __init__(self, data: Any, tracked: Tracked) -> None:
        self._data, self._tracked = data, tracked
        self.reached = reached_from(data)
        self.generators = generators.among(self.reached)
        self.caveat: str | None = None
        self.loaders = {path: each for path, each in self.reached.items() if fields.is_loader(each)}
        self.drivers = {path: driver for path, each in self.loaders.items() if (driver := self._drive(path, each))}
        self._keepers = list(fields.keepers(self.reached))
        self.fields = dict(self._find_fields())
        self.carried = dict(self._find_carried())
        self.fields |= {
            path: Hidden(each.slot, each.owner) for path, each in self.carried.items() if path not in self.fields
        }
        self._lost_earlier: list[str] = []
        self.pipelines = Pipelines(self.reached)
        self.caveat = self.caveat or self.pipelines.caveat or _seeded_by_the_clock(self.reached)

    def hidden(self) -> dict[str, Hidden]:
        """Objects' own states come first, since loading one may set the rest."""
        owners = {path: self.reached[path] for path in self._keepers if not self.is_tracked(self.reached[path])}
        found = {f"{path}:state_dict()": Hidden(_own_state(owner), owner) for path, owner in owners.items()}
        found |= self.fields
        for path, slot in generators.slots_of(self.generators).items():
            found[path] = Hidden(slot, self.generators[path])
        for path, driver in self.drivers.items():
            if driver.persistent:
                found[f"{path}:workers"] = Hidden(driver.workers, self.loaders[path])
        return found | self.pipelines.hidden()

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
        for path, each in self.reached.items():
            if _is_iterator(each) and not path.startswith(kept):
                if any(each is other for other, _ in earlier) and _holds_a_position(each):
                    yield SHARED_ITERATOR
                memory.append((reference_to(each), None))
        variables = {(id(each.owner), each.name): each for each in self.carried.values() if each.advances}
        kept_on = (
            each for owner, each in earlier if type(each) is carried.Carried and (id(owner), each.name) in variables
        )
        self._lost_earlier = [each.label for each in kept_on if each.is_lost() and not _is_iterator(each.value)]
        memory += [(reference_to(each.owner), each) for each in variables.values()]
        for each in map(_memory, [*self._orders(), *self._subsets()]):
            if (content := _content(each)) is not None:
                order = str(Fingerprint(each, width=64))
                before = next((marks for other, marks in earlier if other is each), None)
                if before and before[0] == content and before[1] != order and not self.is_tracked(each):
                    yield SHUFFLED_IN_PLACE
                memory.append((reference_to(each), (content, order)))

    def lost(self, *, in_this_pass: bool) -> set[str]:
        """The variables that later items build on, and that no checkpoint holds."""
        labels = {*self._lost_earlier, *(label for driver in self.drivers.values() for label in driver.lost)}
        lost = {path: each for path, each in self.carried.items() if in_this_pass and each.is_lost()}
        return labels | {each.label for path, each in lost.items() if self.fields[path].slot.get() is None}

    def late_generator(self) -> str | None:
        """What to say, if loading has made one."""
        new = generators.owned_by(self._data).keys() - self.generators.keys()
        makers = {".dataset.": LATE_GENERATOR, ".collate_fn.": LATE_IN_COLLATOR}
        return next((reason for maker, reason in makers.items() if any(maker in path for path in new)), None)

    def _drive(self, path: str, loader: Any) -> Loader | None:
        persistent = loader.num_workers and loader.persistent_workers
        if loader.num_workers and not getattr(loader, "in_order", True):
            self.caveat = "the loader has in_order=False, so its order depends on timing"
        can_come_back = fields.is_prepared(self._data) or not _is_streamed(loader)
        is_wanted = persistent or (len(self.loaders) == 1 and can_come_back)
        if path and (not is_wanted or package_of(_torch().kept_iterator(loader)) not in ("builtins", "pillion")):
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
            for each in self.reached.values()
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

    def _selected(self) -> set[tuple[int, str]]:
        selections = [each for each in _within(self._tracked.things) if isinstance(each, Attributes)]
        return {(id(each.owner), name) for each in selections for name in each.names}

    def _find_carried(self) -> Iterator[tuple[str, carried.Carried]]:
        """Less those that the script tracks, and those that an object's own state stands for."""
        selected, tracked = self._selected(), {id(each) for each in _within(self._tracked.things)}
        for path, each in carried.carried_by(self.reached).items():
            is_tracked = not fields.is_scalar(each.value) and id(each.value) in tracked
            if is_tracked or (id(each.owner), each.name) in selected or fields.own_state(each.owner):
                continue
            if not (id(each.owner) in tracked and hasattr(each.owner, "state_dict")):
                yield path, each

    def _find_fields(self) -> Iterator[tuple[str, Hidden]]:
        """The counters and orders of samplers and streams, which the script may set too, as `set_epoch` does."""
        selected = self._selected()
        indexed = tuple(f"{path}.dataset." for path, each in self.loaders.items() if not _is_streamed(each))
        for path, owner in self.reached.items():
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


def _seeded_by_the_clock(objects: dict[str, Any]) -> str | None:
    """Two stages of webdataset are, by default."""
    for stage in (each for each in objects.values() if package_of(each) == "webdataset"):
        if getattr(stage, "deterministic", True) is False:
            return "webdataset resamples its shards by the clock. Use wds.ResampledShards(urls, deterministic=True)"
        shuffles = getattr(getattr(stage, "f", None), "__name__", "").endswith("_shuffle") and len(stage.args) < 3
        if shuffles and stage.kw.get("seed") is None and stage.kw.get("rng") is None:
            return "webdataset's shuffle is seeded by the clock. Use wds.detshuffle, or pass it rng=random.Random(0)"
    return None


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
    return of_a_loader or is_pipeline_iterator(value) or type(value) in (types.GeneratorType, *_PLAIN_ITERATORS)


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
