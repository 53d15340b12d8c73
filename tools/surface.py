"""The public surface, read from the code: for the manual's reference pages, and for `tests/public_surface.txt`."""

import ast
import dataclasses
import functools
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import typer.main

import pillion
from pillion.activations.reader import Captures, Values
from pillion.cli.app import build
from pillion.history.reader import Series
from pillion.models.diff import Diff, Difference
from pillion.models.summary import Summary
from pillion.models.weights import Loaded
from pillion.plugins.view import SaveClock

RETURNED = (Series, Captures, Values, Loaded, Diff, Difference, Summary, SaveClock)
"""Their members are public, and their names are not."""

_MADE_BY_PILLION = (*RETURNED, pillion.History, pillion.CheckpointInfo, pillion.Retention)
_SET_IN_INIT = {pillion.History: ("path", "id"), Captures: ("path",)}


class Entry(NamedTuple):
    name: str
    form: str
    """What follows the name: a signature, ` = default`, or nothing."""
    doc: str
    members: tuple["Entry", ...] = ()
    is_field: bool = False
    bases: tuple[str, ...] = ()
    thing: Any = None

    def takes(self, member: "Entry") -> bool:
        """Whether the member is a field that the constructor's signature shows already."""
        return member.is_field and bool(re.search(rf"[( ]{member.name}[=,)]", self.form))


def entries() -> dict[str, Entry]:
    """By the name that follows `pillion.`, or for a returned object by its class."""
    things = {name: getattr(pillion, name) for name in pillion.__all__}
    for prefix, module in (("events", pillion.events), ("jax", pillion.jax)):
        things |= {f"{prefix}.{name}": getattr(module, name) for name in module.__all__}
    things |= {kind.__name__: kind for kind in RETURNED}
    public = {thing for thing in things.values() if inspect.isclass(thing)}
    return {name: _entry(name, thing, public)._replace(thing=thing) for name, thing in things.items()}


def commands() -> dict[str, Any]:
    """By name. The program itself has the empty name."""
    program: Any = typer.main.get_command(build())
    return {"": program, **program.commands}


def usage(name: str, command: Any) -> str:
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    return " ".join(filter(None, ["pillion", name, *map(spelling, arguments)]))


def options(command: Any) -> list[Any]:
    return [each for each in command.params if each.param_type_name == "option"]


def spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        text = (parameter.metavar or parameter.name.upper()).rstrip(".") + "..." * (parameter.nargs == -1)
        return text if parameter.required else f"[{text}]"
    value = parameter.metavar or parameter.opts[0].lstrip("-").replace("-", "_").upper()
    return ", ".join(parameter.opts) + ("" if parameter.is_flag else f" {value}")


def remark(option: Any) -> str:
    if option.required or option.multiple:
        return "required" if option.required else "repeatable"
    return "" if option.is_flag or option.default is None else f"default {option.default}"


def listing() -> str:
    lines = []
    for name, entry in entries().items():
        prefix = "returned " if name in {kind.__name__ for kind in RETURNED} else "pillion."
        lines.append(f"{prefix}{name}{entry.form}" + (f": {', '.join(entry.bases)}" if entry.bases else ""))
        lines += [f"    .{member.name}{member.form}" for member in entry.members if not entry.takes(member)]
    for name, command in commands().items():
        lines.append(f"$ {usage(name, command)}")
        for option in options(command):
            lines.append(f"    {spelling(option)}" + (f" ({remark(option)})" if remark(option) else ""))
    return "\n".join(lines)


def _entry(name: str, thing: Any, public: set[type]) -> Entry:
    if thing is pillion.capture:  # a class only in the eyes of TorchScript
        return Entry(name, _signature(thing.__new__), inspect.cleandoc(thing.__doc__))
    if inspect.isfunction(thing):
        return Entry(name, _signature(thing), inspect.getdoc(thing) or "")
    if not inspect.isclass(thing):
        return Entry(name, "", "")
    ancestors = thing.__mro__[1:]
    nearest = [each for each in ancestors if each in public][:1]
    foreign = [each for each in thing.__bases__ if each.__module__ in ("builtins", "collections.abc")]
    # What an ancestor has is either listed there, as the hooks are, or internal.
    inherited = {name for each in ancestors if each.__module__.startswith("pillion") for name in dir(each)}
    members = tuple(_members(thing, inherited))
    has_constructor = "__init__" in vars(thing) and thing not in _MADE_BY_PILLION and not _is_protocol(thing)
    form = _constructor(thing) if has_constructor else ""
    bases = tuple(each.__name__ for each in nearest + foreign if each is not object)
    return Entry(name, form, inspect.cleandoc(thing.__doc__ or ""), members, bases=bases)


def _members(kind: type, inherited: set[str]) -> Iterator[Entry]:
    notes = _notes(kind)
    fields = [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    if issubclass(kind, pillion.Plugin) and kind not in (pillion.Plugin, pillion.Sink):
        yield Entry("name", f" = {kind.name!r}", "")
    elif issubclass(kind, pillion.events.Event) and kind is not pillion.events.Event:
        yield Entry("type", f" = {kind.type!r}", "")
        fields = [name for name in fields if name in inspect.get_annotations(kind)]
    declared = [name for name in inspect.get_annotations(kind) if name not in inherited]
    attributes = dict.fromkeys([*_SET_IN_INIT.get(kind, ()), *fields, *declared])
    yield from (Entry(name, "", notes.get(name, ""), is_field=True) for name in attributes if name[0] != "_")
    for name, value in vars(kind).items():
        if name.startswith("_") or name in inherited or name in attributes:
            continue
        if isinstance(value, property):
            yield Entry(name, "", inspect.cleandoc(value.__doc__ or ""))
        elif inspect.isroutine(function := getattr(kind, name)):
            yield Entry(name, _signature(function), inspect.cleandoc(function.__doc__ or ""))


def _is_protocol(kind: type) -> bool:
    return getattr(kind, "_is_protocol", False)


def _constructor(kind: type) -> str:
    if not dataclasses.is_dataclass(kind):
        return _signature(kind.__init__)
    parameters = []
    for field in dataclasses.fields(kind):
        default = inspect.Parameter.empty if field.default is dataclasses.MISSING else field.default
        if field.default_factory is not dataclasses.MISSING:
            default = {} if field.default_factory is dict else _Fresh()
        passing = inspect.Parameter.KEYWORD_ONLY if field.kw_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
        parameters.append(inspect.Parameter(field.name, passing, default=default))
    return str(inspect.Signature(parameters))


class _Fresh:
    def __repr__(self) -> str:
        return "..."


def _signature(function: Any) -> str:
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name not in ("self", "_")]
    return str(inspect.Signature(bare))


@functools.cache
def _notes(kind: type) -> dict[str, str]:
    """The strings that stand under fields, which Python itself drops."""
    notes = {}
    for each in kind.__mro__[:0:-1]:
        notes |= _notes(each) if each.__module__.startswith("pillion") else {}
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    for field, after in itertools.pairwise(definition.body):
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
            notes[field.target.id] = inspect.cleandoc(after.value.value)
    return notes


if __name__ == "__main__":
    print(listing())
