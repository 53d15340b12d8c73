"""The script's frames on the stack, while it waits for a pillion loop to give it the next item."""

import inspect
import sys
import types
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from pillion import own_code
from pillion.script import bytecode

Key = tuple[Hashable, Any]
"""Of one variable: what holds it, and its name or place there. It is good for one look."""


class Frame(NamedTuple):
    code: types.CodeType
    offset: int
    globals: dict[str, Any]
    locals: Mapping[str, Any]
    loops: list[bytecode.Loop]
    """Those that it is in, outermost first."""

    def key(self, name: str) -> Key:
        """Variables that inner functions share go by their names alone."""
        if name in self.code.co_cellvars or name in self.code.co_freevars:
            return "shared", name
        return id(self.code) if self.code.co_flags & inspect.CO_OPTIMIZED else id(self.globals), name

    def scope(self, name: str) -> str:
        return "" if self.key(name)[0] == "shared" else self.code.co_qualname

    @property
    def is_generator(self) -> bool:
        return bool(self.code.co_flags & inspect.CO_GENERATOR)


def read(frame: types.FrameType) -> Frame:
    code, live = frame.f_code, frame.f_locals
    variables = dict(live)
    # Before Python 3.13 the frame keeps that copy of its variables, and so their arrays, until it returns.
    if type(live) is dict and code.co_flags & inspect.CO_OPTIMIZED and {"locals", "vars"}.isdisjoint(code.co_names):
        live.clear()
    loops = bytecode.loops_around(code, frame.f_lasti)
    return Frame(code, frame.f_lasti, frame.f_globals, variables, loops)


class Script:
    """The user's code on the stack now. That is also the installed package, if any, from which pillion is called.

    `outermost` is that of an earlier look. The plain loops around it, as of a sweep, are none of this run's business.
    """

    def __init__(self, outermost: "tuple[types.CodeType, bytecode.Loop] | None" = None) -> None:
        above_trainer = own_code.above_trainer()  # a trainer's loop is its own, and `run.fit` looks after that
        stack = above_trainer or [frame for _, frame in own_code.callers()]
        # What runs a module, as `runpy` does, is a launcher and no part of the script.
        del stack[next((n + 1 for n, each in enumerate(stack) if each.f_code.co_name == "<module>"), len(stack)) :]
        packages = (_package(each.f_globals) for each in stack if not each.f_code.co_flags & inspect.CO_GENERATOR)
        self._package = next((each for each in packages if each not in sys.stdlib_module_names), None)
        self._classes: dict[type, bool] = {}
        self.frames = [read(each) for each in reversed(stack) if self._is_own(each.f_code.co_filename, each.f_globals)]
        """Outermost first."""
        looping = [each for each in self.frames if each.loops and not above_trainer]
        consumers = [each for each in looping if not each.is_generator] or looping
        self.outermost = outermost or ((consumers[-1].code, consumers[-1].loops[-1]) if consumers else None)
        loops = [(frame, loop) for frame in looping for loop in frame.loops]
        first = next((n for n, (frame, loop) in enumerate(loops) if (frame.code, loop) == self.outermost), 0)
        self.loops = loops[first:]
        """The run's outermost loop, and those inside it that the script is in."""

    def wrote_function(self, function: Any) -> bool:
        return type(function) is types.FunctionType and self._is_own(
            function.__code__.co_filename, function.__globals__
        )

    def wrote_module(self, module: types.ModuleType) -> bool:
        return self._is_own(vars(module).get("__file__"), vars(module))

    def wrote_class(self, kind: type) -> bool:
        if kind not in self._classes:
            module = sys.modules.get(kind.__module__)
            is_listed = type(module) is types.ModuleType and self.wrote_module(module)
            self._classes[kind] = is_listed or any(map(self.wrote_function, vars(kind).values()))
        return self._classes[kind]

    def _is_own(self, file: Any, variables: Mapping[str, Any]) -> bool:
        package = _package(variables)
        if package in ("__main__", self._package):
            return True
        # The methods that `dataclass` and `namedtuple` compile for a library have no file either.
        return isinstance(file, str) and own_code.is_own(file) and own_code.is_own(variables.get("__file__") or file)


def _package(variables: Mapping[str, Any]) -> str:
    return str(variables.get("__package__") or variables.get("__name__")).partition(".")[0]
