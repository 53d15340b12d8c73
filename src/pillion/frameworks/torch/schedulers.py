"""Learning-rate schedulers: which objects are one, their settings, and their state."""

import contextlib
import dis
import functools
import types
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from pillion.clocks import is_measured
from pillion.frameworks.adapter import Planner, SavedObject, Thunk
from pillion.frameworks.stateful import StatefulAdapter
from pillion.frameworks.torch import internals


class SchedulerAdapter(StatefulAdapter):
    kind = "torch.scheduler"
    unsettles = ("torch.optimizer",)  # building one sets the learning rate

    def accepts(self, value: Any) -> bool:
        return isinstance(inner := unwrapped(value), LRScheduler) or is_a(inner, "transformers", "GreedyLR")

    def settings(self, value: Any) -> dict[str, Any]:
        return _settings(value.state_dict())

    def inputs(self, value: Any) -> dict[str, Any]:
        return _inputs(unwrapped(value))

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        if saved.type.rpartition(":")[2] != type(live).__qualname__:
            raise planner.mismatch(f"was saved from {saved.type.rpartition(':')[2]} and is now {type(live).__name__}")
        return super().plan(saved, live, planner)


def unwrapped(value: Any) -> Any:
    return value.scheduler if is_a(value, "accelerate", "AcceleratedScheduler") else value


def is_a(value: Any, package: str, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith(f"{package}.") for kind in type(value).__mro__)


def _settings(state: dict[str, Any]) -> dict[str, Any]:
    found = {key: value for key, value in state.items() if not key.startswith("_") and key != "last_epoch"}
    for index, inner in enumerate(internals.inner_schedules(state)):
        found.update({f"{index}.{key}": value for key, value in _settings(inner).items()})
    return found | internals.hidden_settings(state)


def _inputs(scheduler: Any) -> dict[str, Any]:
    found = {}
    for index, inner in enumerate(internals.inner_schedules(vars(scheduler))):
        found.update({f"{index}.{key}": value for key, value in _inputs(inner).items()})
    for function in getattr(scheduler, "lr_lambdas", ()):
        if isinstance(function, functools.partial):
            given = [*enumerate(function.args), *function.keywords.items()]
            found.update({f"function.{name}": value for name, value in given})
        else:
            found.update({f"function.reads.{name}": value for name, value in _variables(function, set()).items()})
    return {key: value for key, value in found.items() if type(value) in (int, float) and not is_measured(key)}


def _variables(function: Any, seen: set[Any]) -> dict[str, Any]:
    """Those that it names outside itself, their fields that it names, and the same of the functions among them."""
    if not isinstance(function, types.FunctionType) or function in seen:
        return {}
    seen.add(function)
    code, defaults = function.__code__, function.__defaults__ or ()
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    found = {name: function.__globals__.get(name) for name in names} | (function.__kwdefaults__ or {})
    found.update(zip(code.co_varnames[code.co_argcount - len(defaults) :], defaults, strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            found[name] = cell.cell_contents
    for name, value in list(found.items()):
        if isinstance(value, types.FunctionType) and value.__globals__ is function.__globals__:
            found = _variables(value, seen) | found
        elif not isinstance(value, types.ModuleType):
            fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            keys = (*code.co_names, *(each for each in code.co_consts if isinstance(each, str)))
            found.update({f"{name}.{key}": fields[key] for key in keys if key in fields})
    return found
