"""Which variables a piece of code writes, and under which conditions, as its bytecode tells. Nothing is run."""

import dis
import functools
import types
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

_ADDING = {"append", "appendleft", "extend", "extendleft", "insert", "add"}
_EDITING = {"pop", "popleft", "popitem", "remove", "discard", "clear", "rotate", "reverse", "sort", "move_to_end"}
_FILLING = {"setdefault", "update"}
_SCOPES = {"DEREF": "cell", "GLOBAL": "global", "FAST": "local"}

How = Literal["reads", "lends", "assigns", "fills", "edits", "advances"]
"""`lends` hands the whole value to other code, `fills` stores under a key, and `advances` builds on the old value."""


class Variable(NamedTuple):
    scope: str
    """`self`, or `other` for an attribute of another object; or else `cell`, `global`, `argument` or `local`."""
    name: str


class Branch(NamedTuple):
    """Code that runs only under a condition."""

    place: tuple[types.CodeType, int]
    tested: frozenset[Variable]


class Use(NamedTuple):
    variable: Variable
    how: How
    branch: Branch | None
    """The innermost."""


@functools.lru_cache(4096)
def uses_in(code: types.CodeType, receiver: str | None) -> tuple[Use, ...]:
    """With those of its inner functions. `receiver` is what a method calls its object."""
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    found = [(step, variable) for at, step in enumerate(steps) if (variable := _variable(steps, at, receiver))]
    chains = defaultdict[Any, list[dis.Instruction]](list)
    lines, locals_read = defaultdict[Any, list[Variable]](list), defaultdict[Any, list[Variable]](list)
    for step in steps:
        chains[_start(step)].append(step)
    for step, variable in found:
        if step.opname.startswith("LOAD"):
            (locals_read if variable.scope == "local" else lines)[_start(step)[0]].append(variable)
    branches, aliases, uses = list(_branches(code, steps, lines)), defaultdict[Variable, set[Variable]](set), []
    for step, variable in found:
        line = lines[_start(step)[0]]
        sources = set(line).union(*(aliases[each] for each in locals_read[_start(step)[0]]))
        branch = next((each for first, end, each in reversed(branches) if first < step.offset < end), None)
        if step.opname.startswith("STORE"):
            how: How = "advances" if variable in sources else "assigns"
        else:
            how = _how([each for each in chains[_start(step)] if each.offset > step.offset], variable, line)
        if variable.scope != "local":
            uses.append(Use(variable, how, branch))
        elif step.opname.startswith("STORE"):
            aliases[variable] |= sources  # as in `bucket = self.buckets[length]`
        elif how in ("fills", "edits", "advances"):
            uses += [Use(each, "lends", branch) for each in sorted(aliases[variable])]
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            uses += uses_in(inner, receiver)
    # A cell of its own lives only as long as one call.
    return tuple(use for use in uses if use.variable.scope != "cell" or use.variable.name not in code.co_cellvars)


def _start(step: dis.Instruction) -> tuple[Any, Any]:
    """The links of `self.rows[key].append(row)` all begin at the same place in the source."""
    return (step.positions.lineno, step.positions.col_offset) if step.positions else (None, None)


def _variable(steps: list[dis.Instruction], at: int, receiver: str | None) -> Variable | None:
    step = steps[at]
    verb, kind, *_ = (*step.opname.split("_"), "")
    if verb not in ("LOAD", "STORE"):
        return None
    if kind not in ("ATTR", "METHOD"):
        return Variable(_SCOPES[kind], _last_name(step)) if kind in _SCOPES else None
    if steps[at - 1].opname == "SWAP":  # `self.count += 1` loads `self` once, for both the read and the write
        at = next(
            (i for i in range(at - 1, 0, -1) if (steps[i].opname, steps[i].argval) == ("LOAD_ATTR", step.argval)), at
        )
    before = steps[at - 2] if steps[at - 1].opname == "COPY" else steps[at - 1]
    is_own = before.opname.startswith(("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD")) and _last_name(before) == receiver
    return Variable("self" if is_own else "other", step.argval)


def _last_name(step: dis.Instruction) -> str:
    """From Python 3.13 on, one instruction can take two variables."""
    return str(step.argval[-1] if isinstance(step.argval, tuple) else step.argval)


def _how(rest: list[dis.Instruction], variable: Variable, line: list[Variable]) -> How:
    """For a variable that is loaded, by the `rest` of its expression and all that its line loads."""
    operations = {each.opname for each in rest}
    names = {each.argval for each in rest if each.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    if "STORE_SUBSCR" in operations or "STORE_SLICE" in operations:
        in_place = any(each.opname == "BINARY_OP" and "=" in each.argrepr for each in rest)
        return "advances" if in_place or line.count(variable) > 1 else "fills"
    if names & _ADDING or any(name.endswith("_") and not name.startswith("_") for name in names):  # torch's `add_`
        return "advances"
    if names & _EDITING or "DELETE_SUBSCR" in operations:
        return "edits"
    if names & _FILLING:
        return "fills"
    is_indexed = "BINARY_SUBSCR" in operations or "BINARY_SLICE" in operations or any(e.argrepr == "[]" for e in rest)
    if is_indexed or names or Variable("global", "len") in line:
        return "reads"
    return "advances" if Variable("global", "next") in line else "lends"


def _branches(
    code: types.CodeType, steps: list[dis.Instruction], lines: dict[Any, list[Variable]]
) -> Iterator[tuple[int, int, Branch]]:
    """Each with the offsets that it lies between. Outer ones come first."""
    for at, step in enumerate(steps):
        end = len(code.co_code)
        if step.opname.startswith("POP_JUMP") and step.argval > step.offset:
            tested, target = frozenset(lines[_start(step)[0]]), step.argval
            yield step.offset, target, Branch((code, step.offset), tested)
            last = next(each for each in reversed(steps[at:]) if each.offset < target)
            if last.opname == "JUMP_FORWARD" or last.opname.startswith("RETURN"):  # `else`, or the rest after a return
                yield target - 1, last.argval if last.opname == "JUMP_FORWARD" else end, Branch((code, target), tested)
