"""Boils a function's bytecode down to what it does with its variables, and where it jumps.

Instructions that belong to one expression are matched by where they begin in the source: the `CALL` of `a.b(c)` begins
where `a.b` does. That holds in every version of Python, and needs no model of the stack.
"""

import collections
import dis
import functools
import re
import types
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

How = Literal["read", "call", "assign", "update", "overwrite", "add item"]
"""To update is to read and then write. To overwrite is to replace all the contents, in place."""

Point = tuple[int, int]

UPDATING = {"add_", "sub_", "mul_", "div_", "lerp_", "addcmul_", "addcdiv_", "index_add_", "scatter_add_"}

_OUTPUT = re.compile(
    r"\w*(print|log(?!_prob))\w*|info|debug|write|format|display|score|set_(description|postfix)\w*|add_[a-z]+"
)
_SILENT = {"COPY", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME", "TO_BOOL"}
_VARIABLE = re.compile(r"(LOAD|STORE)_(FAST|NAME|GLOBAL|DEREF)(?!_AND_CLEAR)")
_ALIKE = {
    "LOAD_METHOD": "LOAD_ATTR",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "CALL_KW": "CALL",
    "CALL_FUNCTION_EX": "CALL",
    "RETURN_CONST": "RETURN_VALUE",
    "BINARY_SLICE": "BINARY_SUBSCR",
}
_ENDS = {"RETURN_VALUE", "RAISE_VARARGS", "RERAISE"}
_USERS = {"CALL", "BINARY_SUBSCR", "STORE_SUBSCR", "STORE_SLICE", "UPDATE"}
_TO_FIRST_ARGUMENT: dict[str, How | None] = {
    r"shuffle|_foreach_(add|mul|lerp)_": "update",
    r"copyto|_foreach_(copy|zero)_": "overwrite",
    r"len|\w+_like": None,
}
"""What some functions do with their first argument. None: nothing that depends on its values."""


class Instruction(NamedTuple):
    offset: int
    name: str
    value: Any
    start: Point | None
    end: Point


class Access(NamedTuple):
    offset: int
    how: How
    kind: str
    """Of the variable: FAST, NAME, GLOBAL or DEREF."""
    path: tuple[Any, ...]
    """The variable, then attributes and constant keys."""
    start: Point | None
    end: Point
    keywords: tuple[str, ...] = ()


class Jump(NamedTuple):
    offset: int
    how: Literal["always", "maybe", "for", "return", "raise"]
    target: int


class Inner(NamedTuple):
    """A function or a comprehension that is defined here."""

    offset: int
    code: types.CodeType


class Loop(NamedTuple):
    first: int
    last: int


@functools.lru_cache(1024)
def instructions(code: types.CodeType) -> list[Instruction]:
    """Under the names that they have in all versions."""
    found = []
    for each in dis.get_instructions(code):
        line, end_line, column, end_column = each.positions or (None,) * 4
        start = None if line is None or column is None else (line, column)
        name, value, end = _ALIKE.get(each.opname, each.opname), each.argval, (end_line or 0, end_column or 0)
        if variables := _VARIABLE.findall(name):  # from Python 3.13, one instruction can name two
            for parts, variable in zip(variables, value if type(value) is tuple else [value], strict=False):
                found.append(Instruction(each.offset, "_".join(parts), variable, start, end))
                start = None
            continue
        if name == "KW_NAMES":
            name, value = "LOAD_CONST", code.co_consts[each.arg or 0]
        elif name == "BINARY_OP":
            name = "BINARY_SUBSCR" if each.argrepr == "[]" else "UPDATE" if each.argrepr.endswith("=") else name
        elif each.opcode in dis.hasjrel and name != "FOR_ITER":
            name = "JUMP" if name.startswith(("JUMP_FORWARD", "JUMP_BACKWARD")) else "BRANCH"
        if name not in _SILENT:
            found.append(Instruction(each.offset, name, value, start, end))
    return found


@functools.lru_cache(1024)
def jumps(code: types.CodeType) -> list[Jump]:
    """Without those that only an exception leads to."""
    found, targets, is_reached = [], {0}, False
    for offset, name, target, *_ in instructions(code):
        if due := {each for each in targets if each <= offset}:
            targets, is_reached = targets - due, True
        if is_reached and name in _ENDS:
            found.append(Jump(offset, "return" if name == "RETURN_VALUE" else "raise", -1))
        elif is_reached and name in ("JUMP", "BRANCH", "FOR_ITER"):
            found.append(Jump(offset, "always" if name == "JUMP" else "maybe" if name == "BRANCH" else "for", target))
            targets.update([target] if target > offset else [])
        is_reached &= name not in _ENDS and name != "JUMP"
    return found


@functools.lru_cache(1024)
def loops(code: types.CodeType) -> list[Loop]:
    """Outermost first."""
    back = {jump.target: jump.offset for jump in jumps(code) if 0 <= jump.target <= jump.offset}
    return sorted(Loop(*each) for each in back.items())


def loops_around(code: types.CodeType, offset: int) -> list[Loop]:
    return [loop for loop in loops(code) if loop.first <= offset <= loop.last]


@functools.lru_cache(1024)
def outline(code: types.CodeType) -> list[Access | Jump | Inner]:
    """In the order in which they take effect."""
    inner = [Inner(each.offset, each.value) for each in instructions(code) if type(each.value) is types.CodeType]
    found: list[Access | Jump | Inner] = [*_with_arguments(list(_accesses(instructions(code)))), *inner, *jumps(code)]
    return sorted(found, key=lambda each: each.offset)


def accesses(code: types.CodeType) -> list[Access]:
    return [each for each in outline(code) if isinstance(each, Access)]


@functools.lru_cache(1024)
def recorded(code: types.CodeType) -> frozenset[Access]:
    """Those inside `with torch.cuda.graph(...)`, which take effect when the graph is replayed."""
    found: set[Access] = set()
    for call in (each for each in accesses(code) if each.how == "call" and each.path[-2:] == ("cuda", "graph")):
        # A block is what its handler covers, which begins right after the call.
        later = [each for each in dis.Bytecode(code).exception_entries if each.start > call.offset]  # type: ignore[attr-defined]
        end = max((each.end for each in later if each.target == later[0].target), default=0)
        found.update(each for each in accesses(code) if call.offset < each.offset < end)
    return frozenset(found)


@functools.lru_cache(1024)
def idle_reads(code: types.CodeType) -> frozenset[Access]:
    """Those whose value goes nowhere but into what is printed or logged, or back into the same variable by `+=`."""
    listed = accesses(code)
    outputs = [each for each in listed if each.how == "call" and is_output(each)]
    assigned = {(each.path, each.start) for each in listed if each.how == "assign"}
    return frozenset(
        each
        for each in listed
        if each.how == "update" or (each.path, each.start) in assigned or any(is_within(each, call) for call in outputs)
    )


def is_output(call: Access) -> bool:
    is_maths = call.path[0] in ("math", "np", "numpy", "torch", "jnp", "F")
    return bool(_OUTPUT.fullmatch(str(call.path[-1]))) and not is_maths


def is_within(inner: Access | Instruction, outer: Access | Instruction) -> bool:
    """In the source."""
    return bool(inner.start and outer.start and outer.start <= inner.start and inner.end <= outer.end)


def _accesses(listed: list[Instruction]) -> Iterator[Access]:
    users: dict[Point | None, list[int]] = collections.defaultdict(list)
    for place, each in enumerate(listed):
        if each.name in _USERS and each.start:
            users[each.start].append(place)
    for place, first in enumerate(listed):
        if not _VARIABLE.fullmatch(first.name):
            continue
        verb, _, kind = first.name.partition("_")
        path, last = _chain(listed, place) if verb == "LOAD" else ([first.value], place)
        later = [each for each in users.get(listed[last].start, ()) if each > last]
        how: How = "read"
        user, keywords = last, _keywords(listed[last + 1])
        if listed[last].name.startswith("STORE"):
            how = "assign"
        elif updates := [each for each in later if listed[each].name == "UPDATE"]:
            how, user = "read" if len(path) == 1 and updates[0] == later[0] else "update", updates[0]
        elif later and listed[later[0]].name != "BINARY_SUBSCR":
            user = later[0]
            is_slice = listed[user].name == "STORE_SLICE" or listed[user - 1].name in ("BUILD_SLICE", "LOAD_CONST")
            how = "call" if listed[user].name == "CALL" else "overwrite" if is_slice else "add item"
            keywords = _keywords(listed[user - 1])
        elif calls := [each for each in later if listed[each].name == "CALL"]:  # a[key].method(...)
            named = (each.value for each in listed[last : calls[0]] if each.name == "LOAD_ATTR")
            if method := next((each for each in named if each in UPDATING or each == "copy_"), None):
                how, user = "add item" if method == "copy_" else "update", calls[0]
        elif keywords[-1:] == ("out",):
            how = "overwrite"
        yield Access(listed[user].offset, how, kind, tuple(path), first.start, listed[user].end, keywords)


def _chain(listed: list[Instruction], place: int) -> tuple[list[Any], int]:
    """The path that begins with the variable loaded there, and the place of its last instruction."""
    path = [listed[place].value]
    while not listed[place].name.startswith("STORE"):
        following, *after = listed[place + 1 : place + 3]
        if following.name in ("LOAD_ATTR", "STORE_ATTR"):
            place += 1
        elif following.name == "LOAD_CONST" and type(following.value) in (str, int) and "_SUBSCR" in after[0].name:
            place += 2
        else:
            break
        path.append(following.value)
    return path, place


def _keywords(instruction: Instruction) -> tuple[str, ...]:
    return instruction.value if instruction.name == "LOAD_CONST" and type(instruction.value) is tuple else ()


def _with_arguments(found: list[Access]) -> Iterator[Access]:
    """`found` is in the order of the loads, so a call's first argument follows it."""
    read = {(each.start[0], each.path) for each in found if each.start and each.how != "add item"}
    for place, access in enumerate(found):
        before, line = found[place - 1], access.start[0] if access.start else 0
        if access.how == "add item" and (line, access.path) in read:  # a[i] = f(a[i])
            yield access._replace(how="update")
        elif access.path[-1] == "copy_" and any(
            each.path[0] == access.path[0] != "self" and is_within(each, access) for each in found[place + 1 :]
        ):
            yield access._replace(how="update", path=access.path[:-1])
        elif before.how == "call" and access.how == "read" and is_within(access, before):
            rules = (how for names, how in _TO_FIRST_ARGUMENT.items() if re.fullmatch(names, str(before.path[-1])))
            if how := next(rules, access.how):
                yield access._replace(how=how)
        else:
            yield access
