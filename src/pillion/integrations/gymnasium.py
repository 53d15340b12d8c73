"""Gymnasium's environments: the plain values in every Python object behind one, put back into the same objects.

Nothing is pickled, so objects cannot be built from a checkpoint. An environment whose objects come and go, or that
keeps state where Python cannot see it, is refused.
"""

import collections
import dataclasses
import functools
import inspect
import logging
import random
import sys
import threading
import types
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
import xxhash

from pillion.errors import Untrackable
from pillion.frameworks import generators, registry
from pillion.frameworks.adapter import MISSING, Adapter, Context, Planner, SavedObject, Thunk
from pillion.frameworks.reach import package_of
from pillion.frameworks.selection import attributes_of
from pillion.frameworks.stateful import StatefulAdapter
from pillion.state.adapters import CodeAdapter, adapter_for
from pillion.state.attributes import is_unchanged_config
from pillion.store import dtypes
from pillion.store.forms import fits

_KINDS = (gymnasium.Env, gymnasium.vector.VectorEnv, gymnasium.Space)
_SCALARS = {type(None), bool, int, float, complex, str, bytes, bytearray, range}
_SEQUENCES = (list, tuple, collections.deque)
_SIMULATORS = {"ale_py", "Box2D", "mujoco", "mujoco_py", "pybullet"}
"""An environment may hold only a number for its world in one of these, or nothing before its first reset."""
_SETTINGS = {"metadata", "render_mode", "spec"}
_CLOCKS = {"episode_start_time", "episode_start_times"}
"""Readings of `perf_counter`, which mean nothing to another process."""
_WITHOUT_STATE = (gymnasium.envs.registration.EnvSpec, logging.Logger, types.ModuleType, type(threading.Lock()))
_FOR_RENDERING = {"Surface", "Clock", "Font"}
_NEW_GENERATORS = {"Generator": np.random.default_rng, "RandomState": np.random.RandomState, "Random": random.Random}
_FORM = {"values": {str: object}, "layout": {str: str}, "rebound": [str]}
_WAY_OUT = "Give the environment state_dict() and load_state_dict(), or reset it with a seed at the start of each step"


class _Contents:
    """One walk over an environment. Paths are relative to it, as in `envs.0.env.state`."""

    def __init__(self, root: Any, configs: dict[Any, str]) -> None:
        self.values: dict[str, Any] = {}
        self.holders: dict[str, Any] = {}
        """The objects and containers that hold those values."""
        self.keys: dict[str, tuple[str, Any]] = {}
        """For each value, the path of its holder and its key there."""
        self.layout: dict[str, str] = {}
        """What a restore cannot change, and so has to find as it was: the objects' types, and a few constants."""
        self._configs = configs
        self._paths: dict[int, str] = {}
        self._visit(root, "")

    def _visit(self, holder: Any, path: str) -> None:
        if id(holder) in self._paths:
            self.layout[path] = f"the same as {self._paths[id(holder)] or 'the environment'}"
            return
        self._paths[id(holder)], self.holders[path] = path, holder
        self.layout[path] = _described(holder)
        for key, value in _members(holder, path):
            inner = f"{path}.{key}" if path else str(key)
            value = str(value) if isinstance(value, np.str_) else value
            if _holds_no_state(value) or is_unchanged_config(key, value, self._configs, inner):
                continue
            if _is_constant(holder, key, value):
                text = repr(value.tolist() if isinstance(value, np.ndarray) else value)
                self.layout[inner] = f"a constant with the digest {xxhash.xxh3_64_hexdigest(text.encode())}"
            elif _is_plain(value, set()):
                self.values[inner], self.keys[inner] = value, (path, key)
            else:
                self._visit(value, inner)


def _members(holder: Any, path: str) -> Iterator[tuple[Any, Any]]:
    if isinstance(holder, dict) and _is_plain(list(holder), set()):
        yield from holder.items()
    elif isinstance(holder, _SEQUENCES):
        yield from enumerate(holder)
    elif _is_code(holder):
        yield from ((name, each) for name, each in _used_by(holder).items() if generators.slot_of(each))
    elif StatefulAdapter().accepts(holder):  # its own methods speak for all but what gymnasium gave it
        yield "state_dict()", _OwnState(holder)
        given = ((name, each) for name, each in attributes_of(holder).items() if not name.endswith("seed"))
        yield from ((name, each) for name, each in given if isinstance(each, _KINDS) or "np_random" in name)
    else:
        _require_visible(holder, path)
        skipped = _SETTINGS | _CLOCKS if isinstance(holder, _KINDS) else ()
        yield from ((name, each) for name, each in attributes_of(holder).items() if name not in skipped)


class _OwnState:
    """An environment's own two methods, without the environment."""

    def __init__(self, env: Any) -> None:
        self.state_dict, self.load_state_dict = env.state_dict, env.load_state_dict


def _require_visible(holder: Any, path: str) -> None:
    kind: Any = type(holder)
    subject = f"has {kind.__name__} at {path}, which" if path else f"is {kind.__name__}, which"
    if isinstance(holder, gymnasium.vector.AsyncVectorEnv):
        raise Untrackable(f"{subject} keeps its environments in other processes. Use SyncVectorEnv")
    if isinstance(holder, _KINDS) and (simulator := _simulator_of(kind)):
        raise Untrackable(f"{subject} keeps its state inside {simulator}, where pillion cannot read it. {_WAY_OUT}")
    is_native = any(inspect.isbuiltin(vars(each).get("__new__")) for each in kind.__mro__[:-1])
    if is_native or not (hasattr(holder, "__dict__") or hasattr(kind, "__slots__")):
        raise Untrackable(f"{subject} pillion cannot save. {_WAY_OUT}")


@functools.cache
def _simulator_of(kind: type) -> str | None:
    """By what the modules of the class and its bases have imported. Wrappers only pass calls on."""
    if issubclass(kind, gymnasium.Wrapper | gymnasium.vector.VectorWrapper | gymnasium.Space):
        return None
    for base in kind.__mro__:
        scope = getattr(sys.modules.get(base.__module__), "__dict__", {})
        functions = [each.__code__ for each in vars(base).values() if inspect.isfunction(each)]
        used = [scope.get(name) for code in functions for name in code.co_names]
        homes = [each.__name__ if inspect.ismodule(each) else getattr(each, "__module__", None) for each in used]
        if found := _SIMULATORS & {str(home).partition(".")[0] for home in (base.__module__, *homes)}:
            return min(found)
    return None


def _is_plain(value: Any, ancestors: set[int]) -> bool:
    """Whether `track` would take it by itself, and it holds no environment and no function."""
    if type(value) in _SCALARS:
        return True
    if framework := registry.of_array(value):
        return framework.name != "numpy" or value.dtype.name in dtypes.KNOWN
    if id(value) in ancestors or isinstance(value, _KINDS):
        return False
    if isinstance(value, dict):
        members = [*value, *value.values()]
    elif isinstance(value, (*_SEQUENCES, set, frozenset)):
        members = list(value)
    elif (adapter := adapter_for(value)) and adapter.kind in ("dataclass", "namespace"):
        members = list(attributes_of(value).values())
    else:
        return adapter is not None and not isinstance(adapter, CodeAdapter)
    ancestors = ancestors | {id(value)}
    return set(map(type, members)) <= _SCALARS or all(_is_plain(each, ancestors) for each in members)


def _is_constant(holder: Any, key: Any, value: Any) -> bool:
    """A map drawn in characters, the large transition table of a toy-text game, or a tuple's number."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "SU"
    if isinstance(holder, tuple):
        return type(value) in _SCALARS
    return key == "P" and type(holder).__module__.startswith("gymnasium.envs.toy_text")


def _holds_no_state(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return bool(value) and all(map(_is_for_rendering, value.values() if type(value) is dict else value))
    if inspect.ismodule(value) and value.__name__.partition(".")[0] in _SIMULATORS:
        return False
    return isinstance(value, _WITHOUT_STATE) or _is_for_rendering(value)


def _is_for_rendering(value: Any) -> bool:
    return type(value).__name__ in _FOR_RENDERING and package_of(value) == "pygame"


def _is_code(value: Any) -> bool:
    return isinstance(adapter_for(value), CodeAdapter)


def _used_by(code: Any) -> Mapping[Any, Any]:
    if isinstance(code, functools.partial):
        return dict(enumerate(code.args)) | code.keywords
    if inspect.isfunction(code):
        variables = inspect.getclosurevars(code)
        return dict(sorted({**variables.globals, **variables.nonlocals}.items()))
    return {"self": getattr(code, "__self__", None)}


def _described(holder: Any) -> str:
    if isinstance(holder, (dict, *_SEQUENCES)):
        return f"a {type(holder).__name__} of {len(holder)}"
    return f"a {type(holder).__name__}" + (f" {getattr(holder, '__name__', '')}" if inspect.isroutine(holder) else "")


def _difference(now: Mapping[str, str], before: Mapping[str, str]) -> str | None:
    path = next((path for path in {**now, **before} if now.get(path) != before.get(path)), None)
    if path is None:
        return None
    return f"has {now.get(path, 'no object')} at {path or 'its top'}, where it had {before.get(path, 'no object')}"


@dataclasses.dataclass
class _Watch:
    """What is remembered of one tracked environment while the run lasts."""

    env: Any
    configs: dict[Any, str] = dataclasses.field(default_factory=dict)
    at_start: _Contents | None = None
    """As the last loop began."""
    rebound: set[str] = dataclasses.field(default_factory=set)
    """The values that training has put others in the place of. These get new arrays, since the first may be a constant
    or the script's observation. The others are filled in place, since they may be views, or shared with the script."""

    def look(self) -> _Contents:
        now = _Contents(self.env, self.configs)
        if start := self.at_start:
            moved = (path for path, value in now.values.items() if start.values.get(path) is not value)
            self.rebound.update(path for path in moved if type(now.values[path]) not in _SCALARS)
        return now


class EnvironmentAdapter(Adapter):
    """All of its state is in the extras, which the drill and the guards pass over.

    It holds episode times and unseeded generators that nothing draws from, and none of its arrays is a weight.
    """

    kind = "gymnasium"

    def __init__(self) -> None:
        self._watches: dict[int, _Watch] = {}

    def accepts(self, value: Any) -> bool:
        return isinstance(value, _KINDS) and not StatefulAdapter().accepts(value)

    def state(self, value: Any, context: Context) -> Any:
        return None

    def with_extras(self, value: Any, context: Context) -> tuple[Any, Any]:
        return None, self.epoch_start(value, context)

    def epoch_start(self, value: Any, context: Context) -> Any:
        watch = self._watches.get(id(value)) or _Watch(value)
        now, self._watches[id(value)] = watch.look(), watch
        if watch.at_start and (change := _difference(now.layout, watch.at_start.layout)):
            raise Untrackable(
                f"{change} as the loop began, and a resume can put back values but cannot build objects. If only the "
                f"first reset makes it, reset before the loop. {_WAY_OUT}"
            )
        return {"values": now.values, "layout": now.layout, "rebound": sorted(watch.rebound)}

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        return self._plan(saved.extras, live, planner)

    def plan_epoch_start(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        return self._plan(saved.state, live, planner)

    def start(self, value: Any) -> None:
        watch = self._watches.setdefault(id(value), _Watch(value))
        watch.at_start = watch.look()

    def close(self, value: Any) -> None:
        self._watches.pop(id(value), None)

    def _plan(self, saved: Any, live: Any, planner: Planner) -> Thunk:
        if not fits(saved, _FORM):
            raise planner.mismatch("was saved in a form that no environment has")
        watch = self._watches.setdefault(id(live), _Watch(live))
        now = watch.look()
        # At `track`, the first reset may be still to come. The loop's entry restores what it has made.
        if not planner.in_set_up and (change := _difference(now.layout, saved["layout"])):
            raise planner.mismatch(f"{change} when it was saved")
        rebound, plans = set(saved["rebound"]), []
        for path, item in saved["values"].items():
            parent, key = now.keys.get(path) or path.rpartition(".")[::2]
            if parent in now.holders and now.layout[parent] == saved["layout"].get(parent):
                value = _counterpart(item, now.values.get(path, MISSING))
                plan = planner.plan_anew if path in rebound else planner.plan_loosely
                plans.append((now.holders[parent], key, plan(item, value, path)))

        def restore() -> Any:
            for holder, key, plan in plans:
                _assign(holder, key, plan())
            watch.rebound, watch.at_start = rebound, None
            return live

        return restore


def _counterpart(saved: Any, live: Any) -> Any:
    """Gymnasium makes each generator when it is first used."""
    if isinstance(saved, SavedObject) and saved.kind == "generator" and (live is None or live is MISSING):
        return _NEW_GENERATORS.get(saved.type.rpartition(":")[2], lambda: live)()
    return live


def _assign(holder: Any, key: Any, value: Any) -> None:
    if isinstance(holder, dict | list | collections.deque):
        holder[key] = value
    elif not (isinstance(holder, tuple) or isinstance(value, _OwnState) or _is_code(holder)):  # restored in place
        object.__setattr__(holder, key, value)


ADAPTER = EnvironmentAdapter()
