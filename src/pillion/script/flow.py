"""Which variables the script's loops read before they assign them, and so carry from one round to the next."""

import collections
import functools
import heapq
import inspect
import types
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from pillion.frameworks import registry
from pillion.frameworks.adapter import MISSING
from pillion.script import bytecode, marks, objects
from pillion.script.bytecode import Access, Inner, Jump, Loop
from pillion.script.frames import Frame, Key, Script

_DEPTH, _MOST_CALLS = 6, 200
_OVERWRITING = {
    *("zero_", "fill_", "copy_", "normal_", "uniform_", "random_", "bernoulli_", "fill", "clear"),
    *("reset", "seed", "manual_seed", "set_state", "setstate", "load_state_dict"),
}
_ADDING = {"append", "appendleft", "extend", "insert", "add"}
_NOT_VALUES = {"shape", "size", "dtype", "device", "ndim", "dim", "numel", "grad", "requires_grad"}

Assigned = frozenset[Key]
"""What every path to this point has assigned."""


class _Scope(NamedTuple):
    """Where the names in one function lead."""

    code: types.CodeType
    globals: dict[str, Any]
    values: Mapping[str, Any]
    keys: Mapping[str, Key]
    """A function that is not on the stack has none for its own variables, which do not outlive its call."""


class Flow:
    """Follows each loop's body once, and the script's functions and methods that it calls.

    Names are looked up in the objects as they are now. What cannot be found that way is in none of the sets.
    """

    def __init__(self, script: Script, in_data: Container[int]) -> None:
        """`in_data` has the ids of the objects that the data reaches."""
        self._script, self._in_data = script, in_data
        self.read_first: set[Key] = set()
        self.written: set[Key] = set()
        self.carried: set[Key] = set()
        """Read first and written in one loop, or written in some of its rounds and read after it."""
        self.renewed: set[Key] = set()
        """Assigned in each round of an outer loop, ahead of the inner one."""
        self.grown: set[Key] = set()
        """Written in part: by `append`, or at one index in each round."""
        self.collected: set[Key] = set()
        """Grown by a loop that does not make it anew in each round."""
        self.used: set[Key] = set()
        """Read for more than to be printed, logged or counted up."""
        self.updated: dict[Key, tuple[tuple[Any, ...], list[Any]]] = {}
        """Attributes that a loop changes by `*=`, or sets for the data: the path to each, and the values along it."""
        self._through_aliases: dict[str, set[str]] = collections.defaultdict(set)
        self._live = {frame.code: frame for frame in script.frames}
        self._calls: list[types.CodeType] = []
        for frame, loop in script.loops:
            scope, is_outermost = _scope_of(frame), (frame.code, loop) == script.outermost
            read, written, always = self._survey(scope, loop, _target(scope, frame, loop))
            if is_outermost:
                read |= self._survey(scope, Loop(loop.last + 1, len(frame.code.co_code)), always)[0] & written
            if frame is not script.loops[0][0]:  # each call has its own variables
                self.renewed.update(key for name, key in scope.keys.items() if name not in frame.code.co_freevars)
            if loop is not script.loops[-1][1]:
                self.renewed |= written - read
            self.carried |= read & written
            self.read_first |= read
            self.written |= written

    @property
    def updates_through_aliases(self) -> bool:
        """As a running average does in `for each in averages: each.lerp_(...)`."""
        return bool(self._through_aliases["update"] - self._through_aliases["overwrite"])

    def is_scratch(self, key: Key) -> bool:
        return key in self.written and key not in self.read_first

    def _survey(self, scope: _Scope, span: Loop, assigned: Assigned) -> tuple[set[Key], set[Key], Assigned]:
        """What that code reads first, what it may write, and what it always does."""
        self._read: set[Key] = set()
        self._written: set[Key] = set()
        self._read_at_replay: set[Key] = set()
        """By a CUDA graph that has been captured. Its inputs can be filled after that."""
        self._calls_left, self._is_past_head, self._is_recorded = _MOST_CALLS, False, False
        always = self._follow(scope, span, assigned, is_looping=False)
        return self._read | self._read_at_replay, self._written, always

    def _follow(self, scope: _Scope, loop: Loop | None, assigned: Assigned, *, is_looping: bool) -> Assigned:
        """Through one round of a loop, or else a whole call. An inner `for` is taken to run at least once."""
        first, last = loop or (0, len(scope.code.co_code))
        inner_loops = [each for each in bytecode.loops(scope.code) if each.first > first or not loop]
        ahead: list[tuple[int, int, Assigned]] = []
        exits: list[Jump] = []
        now: Assigned | None = assigned
        returned = []
        for each in bytecode.outline(scope.code):
            if not first <= each.offset <= last:
                continue
            while ahead and ahead[0][0] <= each.offset:
                arriving = heapq.heappop(ahead)[2]
                now = arriving if now is None else now & arriving
            if now is None:
                continue
            if isinstance(each, Access):
                repeats = is_looping or any(inner.first <= each.offset <= inner.last for inner in inner_loops)
                was_recorded = self._is_recorded
                self._is_recorded |= each in bytecode.recorded(scope.code)
                now, self._is_recorded = self._access(scope, each, now, repeats), was_recorded
            elif isinstance(each, Inner):
                free = each.code.co_freevars
                closure = _Scope(each.code, scope.globals, _only(scope.values, free), _only(scope.keys, free))
                self._call(closure, now, is_looping=True)
            elif each.how == "for":
                exits.append(each)
            else:
                target = each.target
                if 0 <= target <= each.offset:  # the end of an inner loop's round leads on to its exit
                    target = next((head.target for head in exits if 0 <= head.offset - target <= 4), -1)
                if target > each.offset:
                    heapq.heappush(ahead, (target, each.offset, now))
                returned += [now] if (each.target == first if loop else each.how == "return") else []
                now = now if each.how == "maybe" else None
        return frozenset.intersection(*returned) if returned else assigned

    def _access(self, scope: _Scope, access: Access, assigned: Assigned, is_looping: bool) -> Assigned:
        keys, values = _resolve(scope, access)
        how, rest = access.how, access.path[len(values) :]
        if rest and rest[0] in _NOT_VALUES:
            return assigned
        function, receiver = self._callee(values) if how == "call" and not rest else (None, None)
        if how == "call" and (rest or (len(values) > 1 and _is_method(values[-1]))):
            keys, values = (keys, values) if rest else (keys[:-1], values[:-1])
            how = _effect(access, values[-1], is_followed=function is not None)
        elif how == "add item" and objects.is_a(values[-1], dict):  # as a cache is filled
            return assigned
        elif how == "add item" and is_looping:
            how = "overwrite"
        *holders, key = keys
        if key is None or keys[0] in assigned:
            self._through_aliases[how].add(access.path[0])
        self._is_past_head |= access.path[-1] == "batches"
        if how == "assign" and self._is_past_head and not rest and key not in assigned and self._steers_data(values):
            how = "update"  # the next pass reads it, out of sight
        read = [*holders, key] if how in ("read", "call", "update") else holders
        (self._read_at_replay if self._is_recorded else self._read).update(filter(None, set(read) - assigned))
        if access.path[-1] == "replay":
            self._read, self._read_at_replay = self._read | (self._read_at_replay - assigned), set()
        if how in ("read", "call") and access not in bytecode.idle_reads(scope.code):
            self.used.update(filter(None, keys))
        if key and how == "update" and access.how != "call" and holders and holders[0] and not rest:
            self.updated[key] = access.path, values
        if key and how == "add item":
            self.grown.add(key)
            self.collected.update({key} - assigned)
        elif key and how not in ("read", "call"):
            self._written.add(key)
            if self._is_recorded and key in self._read_at_replay:  # the graph itself carries it on
                self._read.add(key)
            assigned |= {key}
        if function:
            return self._call(self._scope_for(function, receiver, scope), assigned, is_looping=is_looping)
        return assigned

    def _steers_data(self, values: list[Any]) -> bool:
        """Such as a sampler's weights. Its counters and indices are saved with the data."""
        *holders, value = values
        is_float = type(value) is float or (registry.of_array(value) is not None and "float" in str(value.dtype))
        return is_float and bool(holders) and id(holders[-1]) in self._in_data

    def _call(self, scope: _Scope, assigned: Assigned, *, is_looping: bool) -> Assigned:
        if scope.code in self._calls or len(self._calls) >= _DEPTH or not self._calls_left:
            return assigned
        self._calls_left -= 1
        self._calls.append(scope.code)
        assigned = self._follow(scope, None, assigned, is_looping=is_looping)
        self._calls.pop()
        return assigned

    def _callee(self, values: list[Any]) -> tuple[types.FunctionType | None, Any]:
        """The script's function that calling the last of `values` runs, and its `self`."""
        value, is_bound = values[-1], len(values) > 1 and not objects.is_a(values[-2], (types.ModuleType, dict))
        receiver = values[-2] if is_bound else MISSING
        for _ in range(_DEPTH):
            if objects.is_a(value, types.MethodType):
                value, receiver = value.__func__, value.__self__
            elif type(value) in (functools.partial, staticmethod):
                value, receiver = value.func if type(value) is functools.partial else value.__func__, MISSING
            elif (wrapped := objects.attributes(value).get("__wrapped__")) is not None:  # by `no_grad` or `jit`
                value = wrapped
            elif type(value) is not types.FunctionType and self._script.wrote_class(type(value)):
                methods = objects.members(objects.class_of(value))
                value, receiver = methods.get("forward") or methods.get("__call__"), value
        return (value, receiver) if self._script.wrote_function(value) else (None, None)

    def _scope_for(self, function: types.FunctionType, receiver: Any, caller: _Scope) -> _Scope:
        """A parameter is taken to be the caller's variable of the same name."""
        code = function.__code__
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        values = _only(caller.globals, parameters) | _only(caller.values, parameters) | objects.closure(function)
        if code in self._live:
            values |= self._live[code].locals
        if receiver is not MISSING and parameters:
            values[parameters[0]] = receiver
        return _Scope(code, function.__globals__, values, {name: ("shared", name) for name in code.co_freevars})


def _scope_of(frame: Frame) -> _Scope:
    code = frame.code
    keys = {name: frame.key(name) for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)}
    return _Scope(code, frame.globals, frame.locals, keys)


def _target(scope: _Scope, frame: Frame, loop: Loop) -> Assigned:
    """The variable of `while item := ...`, which Python assigns at the end of a round."""
    last = [each for each in bytecode.accesses(frame.code) if each.offset <= loop.last and each.how != "read"][-1:]
    is_test = last and last[0].how == "assign" and last[0].start and last[0].start < _start_of(frame.code, loop)
    return frozenset(filter(None, _resolve(scope, last[0])[0][-1:] if is_test else ()))


def _start_of(code: types.CodeType, loop: Loop) -> bytecode.Point:
    """In the source."""
    return next(
        (each.start for each in bytecode.instructions(code) if each.offset >= loop.first and each.start), (0, 0)
    )


def _only(mapping: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: mapping[name] for name in names if name in mapping}


def _resolve(scope: _Scope, access: Access) -> tuple[list[Key | None], list[Any]]:
    """The key and the value of each stage of the path, as far as it leads. It does not lead into an array."""
    name = access.path[0]
    is_global = access.kind in ("GLOBAL", "NAME")
    keys = [(id(scope.globals), name) if is_global else scope.keys.get(name)]
    values = [(scope.globals if is_global and name not in scope.values else scope.values).get(name, MISSING)]
    for name in access.path[1:]:
        owner = values[-1]
        if owner is MISSING or type(owner) in objects.SCALARS or registry.of_array(owner):
            break
        keys.append((id(vars(owner) if type(owner) is types.ModuleType else owner), name))
        values.append(objects.member(owner, name))
    return keys, values


def _is_method(value: Any) -> bool:
    return value is MISSING or objects.is_a(value, objects.CODE) or inspect.ismethoddescriptor(value)


def _effect(call: Access, receiver: Any, *, is_followed: bool) -> bytecode.How:
    """What a method does to its object, as far as its name says."""
    method = call.path[-1]
    if objects.is_a(receiver, objects.CONTAINERS) and method in _ADDING:
        return "add item"
    kind = marks.kind_of(receiver)
    if method in _OVERWRITING and (kind or not is_followed):
        return "read" if kind == "environment" and method == "reset" and "seed" not in call.keywords else "overwrite"
    return "update" if method in bytecode.UPDATING else "call"
