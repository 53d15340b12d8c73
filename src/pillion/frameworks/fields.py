"""What samplers and streams remember besides their generators: counters, index lists and a state of their own."""

import collections
import contextlib
import copy
import marshal
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from pillion.errors import Untrackable
from pillion.frameworks import registry
from pillion.frameworks.base import Slot
from pillion.frameworks.reach import package_of, reached_from

_SCALARS = {type(None), bool, int, float, str, bytes}
_LOADER_PACKAGES = ("torch", "torchdata")
_NO_PRODUCERS = {*sys.stdlib_module_names, "grain", "pandas", "pillion", "pyarrow", "tensorflow", "tqdm"}
SEQUENCES = (list, tuple, set, collections.deque)
MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, collections.Counter)


def digest(state: Any) -> str:
    """Equal for equal states, in any process."""
    if framework := registry.of_array(state):
        return xxhash.xxh3_64_hexdigest(framework.to_numpy(state).tobytes())
    if isinstance(state, dict):
        return digest([*state.items()])
    if isinstance(state, SEQUENCES):
        items = sorted(state, key=repr) if isinstance(state, set) else list(state)
        state = items if set(map(type, items)) <= _SCALARS else [digest(item) for item in items]
    return xxhash.xxh3_64_hexdigest(marshal.dumps(state, 2))  # later versions also record which objects are shared


def is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS


def refill(live: Any, value: Any) -> bool:
    """Gives a container or an array other contents, since the script may share it. False if that cannot be done."""
    framework = registry.of_array(live)
    if type(live) is list:
        live[:] = value
    elif type(live) is collections.deque:
        live.clear()
        live.extend(value)
    elif type(live) in (set, *MAPPINGS):
        live.clear()
        live.update(value)
    elif framework and framework.mutable and live.shape == getattr(value, "shape", None):
        live[...] = value
    else:
        return False
    return True


def copied(state: Any) -> Any:
    """A copy that a checkpoint can hold. Raises `Untrackable` for anything but plain values and arrays."""
    kind = type(state)
    if kind in _SCALARS:
        return state
    if kind in MAPPINGS:
        return {copied(key): copied(value) for key, value in state.items()}
    if kind in SEQUENCES:
        items = state if set(map(type, state)) <= _SCALARS else map(copied, state)
        return kind(items, state.maxlen) if kind is collections.deque else kind(items)
    if (framework := registry.of_array(state)) and framework.is_plain_array(state):
        framework.describe(state)
        return copy.deepcopy(state) if framework.mutable else state
    raise Untrackable(f"holds a {kind.__name__}")


def own_state(value: Any) -> Slot | None:
    """The state of a dataset, sampler or iterator that keeps one. It reads as None while there is none to store."""
    kind = type(value)
    if not (hasattr(kind, "__iter__") or hasattr(kind, "__getitem__")) or hasattr(kind, "named_parameters"):
        return None
    if is_prepared(value):  # Accelerate's has a `state_dict`, which then only raises
        return None
    for getter, setter in (("state_dict", "load_state_dict"), ("get_state", "set_state")):
        if hasattr(kind, getter) and hasattr(kind, setter):
            return _own_slot(getattr(value, getter), getattr(value, setter))
    return None


def _own_slot(read: Any, load: Any) -> Slot:
    def get() -> Any:
        try:
            return copied(read())
        except Exception:  # many have no state before their first item; the plain loop would never have asked
            return None

    def put(state: Any) -> None:
        if state is not None and digest(state) != digest(get()):
            load(copied(state))

    return Slot(get, put)


class Bookmark:
    """Marks a running stream by its own state, and takes the stream back to such a mark."""

    def __init__(self, stream: Any, slot: Slot) -> None:
        self._slot = slot
        self._owners = {
            path: each for path, each in reached_from(stream).items() if is_producer(each) and own_state(each)
        }

    @classmethod
    def of(cls, stream: Any) -> "Bookmark | None":
        slot = None if is_loader(stream) or _drops_a_buffer(stream) else own_state(stream)
        return slot and cls(stream, slot)

    def get(self) -> Any:
        if (state := self._slot.get()) is None:
            return None
        attributes = self._attributes()
        return state, {key: value for key, value in attributes.items() if value is None or type(value) in (bool, int)}

    @contextlib.contextmanager
    def at(self, mark: Any) -> Iterator[None]:
        """The block fetches the item at the mark.

        Many streams note a loaded state in an attribute, and would begin every later pass from it. So an attribute that
        the load has set and the fetch has left alone gets the value that it had in the stream that was never loaded.
        """
        state, unloaded = mark
        before = self._attributes()
        self._slot.set(state)
        loaded = self._attributes()
        yield
        for (path, name), value in self._attributes().items():
            if (path, name) in unloaded and value is loaded.get((path, name)) is not before.get((path, name)):
                vars(self._owners[path])[name] = unloaded[path, name]

    def _attributes(self) -> dict[tuple[str, str], Any]:
        owners = self._owners.items()
        return {(path, name): value for path, each in owners for name, value in getattr(each, "__dict__", {}).items()}


def _drops_a_buffer(stream: Any) -> bool:
    """The state of a shuffled Hugging Face stream leaves out what is in the shuffle buffer."""
    return any(type(each).__name__ == "BufferShuffledExamplesIterable" for each in reached_from(stream).values())


def is_loader(value: Any) -> bool:
    return any(kind.__name__ == "DataLoader" and kind.__module__.startswith("torch.") for kind in type(value).__mro__)


def is_prepared(value: Any) -> bool:
    """Whether it is Accelerate's or Fabric's wrapper around a loader, and keeps no place in the pass of its own."""
    name = type(value).__name__
    if name in ("DataLoaderShard", "DataLoaderDispatcher") and package_of(value) == "accelerate":
        return vars(value).get("skip_batches") == 0 and vars(value).get("use_stateful_dataloader") is False
    return name == "_FabricDataLoader" and package_of(value).startswith("lightning")


def loader_in(value: Any) -> Any:
    """What a prepared loader wraps. Any other value is returned as it is."""
    stored = vars(value) if is_prepared(value) else {}
    return stored.get("base_dataloader", stored.get("_dataloader", value))


def epoch_counter_of(value: Any) -> str | None:
    """The attribute in which a prepared loader counts its passes, if anything inside it is told that count."""
    if is_prepared(value) and any(hasattr(type(each), "set_epoch") for each in reached_from(loader_in(value)).values()):
        return "iteration" if "iteration" in vars(value) else "_num_iter_calls"
    return None


def keepers(objects: Mapping[str, Any]) -> dict[str, Slot]:
    """The states of the outermost objects that keep one. A loader is not asked, since that would start it."""
    found: dict[str, Slot] = {}
    for path, value in objects.items():
        is_inner = any(path.startswith(f"{outer}.") for outer in found)
        if not is_inner and not is_loader(value) and (slot := own_state(value)):
            found[path] = slot
    return found


def is_producer(value: Any) -> bool:
    """Whether it is a sampler, a stream or a wrapper around a loader, whose `__iter__` may advance its fields."""
    kind, package = type(value), package_of(value)
    if not hasattr(kind, "__iter__") or not kind.__weakrefoffset__ or hasattr(kind, "named_parameters"):
        return False
    if package == "datasets":
        return hasattr(kind, "set_epoch")  # the stream itself, and not the stages that it builds for each pass
    if package in _LOADER_PACKAGES:
        return not hasattr(kind, "__next__") and not is_loader(value) and not registry.of_array(value)
    return package not in _NO_PRODUCERS and not registry.of_array(value)


def of_producers(objects: Mapping[str, Any], most: int) -> dict[str, Slot]:
    owners = ((path, owner) for path, owner in objects.items() if is_producer(owner))
    return {f"{path}.{name}": slot for path, owner in owners for name, slot in fields_of(owner, most)}


def fields_of(owner: Any, most: int) -> Iterator[tuple[str, Slot]]:
    """Its counters, and its lists of up to `most` indices or names, which it may shuffle in place.

    Flags are left out: one typically says that a cache is filled, and the cache would not come back with it.
    """
    keeps_state = own_state(owner) is not None
    if package_of(owner) in _LOADER_PACKAGES or is_loader(owner):
        most = 0
    for name, value in getattr(owner, "__dict__", {}).items():
        if name in ("data_source", "dataset") or (is_loader(owner) and name.startswith(("_", "num_workers"))):
            continue
        # `load_state_dict` typically leaves its state in an attribute that is otherwise None, for `__iter__` to find.
        awaits_state = keeps_state and (value is None or type(value) in MAPPINGS)
        if type(value) is int or awaits_state or _is_order(value, most):
            yield name, _Field(owner, name, most).slot


def _is_order(value: Any, most: int) -> bool:
    if registry.of_array(value):
        return most > 0 and value.ndim <= 1 and (value.shape or (1,))[0] <= most and not isinstance(value, np.memmap)
    if type(value) is not list or len(value) > most or not most:
        return False
    kinds = set(map(type, value))
    if kinds == {list}:
        return all(_is_order(item, most // len(value)) for item in value)
    return kinds <= {int, float} or (kinds == {str} and sum(map(len, value)) <= 64 * most)


class _Field:
    """Its state is the value and whether that is still the original container, which the script may share."""

    def __init__(self, owner: Any, name: str, most: int) -> None:
        self._owner, self._name, self._most = weakref.ref(owner), name, most
        self._original = id(vars(owner)[name])
        self.slot = Slot(self._get, self._put)

    def _get(self) -> tuple[Any, bool] | None:
        value = getattr(self._owner(), "__dict__", {}).get(self._name, self)
        if value is None or type(value) is int:
            return value, False
        try:
            return (copied(value), id(value) == self._original) if _is_order(value, self._most) else None
        except Untrackable:
            return None

    def _put(self, state: tuple[Any, bool] | None) -> None:
        if state is None or digest(state) == digest(self._get()):
            return
        attributes = vars(self._owner())
        value = copied(state[0])
        if not (state[1] and refill(attributes.get(self._name), value)):
            attributes[self._name] = value
