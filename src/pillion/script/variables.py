"""The script's variables, with what its own objects and small containers hold, by the names that it would write."""

import re
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from pillion.frameworks import fields, registry
from pillion.frameworks.adapter import MISSING
from pillion.frameworks.reach import names_in
from pillion.script import marks, objects
from pillion.script.flow import Flow
from pillion.script.frames import Key, Script
from pillion.script.holdings import Holdings

_DEPTH, _ITEMS, _ATTRIBUTES, _MOST = 3, 32, 256, 3000
_NOT_THE_SCRIPTS = re.compile(r"__.*|\W.*|In|Out|exit|quit|_(\d*|i\d*|ii+|[iod]h)")
"""Python's own names, and those under which a notebook keeps its cells and their results."""


class Variable(NamedTuple):
    name: str
    key: Key
    value: Any
    scope: str
    """Its function or module, which with the name is the same in another process."""
    holder: "Variable | None" = None

    @property
    def label(self) -> str:
        return f"{self.scope}:{self.name}"

    def member(self, name: str, key: Any, value: Any) -> "Variable":
        return Variable(self.name + name, (id(self.value), key), value, self.scope, self)

    def holders(self) -> Iterator["Variable"]:
        """From itself outwards."""
        yield self
        if self.holder:
            yield from self.holder.holders()


def of_script(script: Script, holdings: Holdings) -> list[Variable]:
    """Shortest names first, and none inside what is saved whole."""
    roots: dict[Key, Variable] = {}
    for frame in reversed(script.frames):
        own = [Variable(name, frame.key(name), each, frame.scope(name)) for name, each in frame.locals.items()]
        for each in _globals(frame.globals, "") + own:
            roots.setdefault(each.key, each)
    found = [each for each in roots.values() if not _NOT_THE_SCRIPTS.fullmatch(each.name)]
    seen, level = set(roots), found
    for _ in range(_DEPTH):
        deeper: list[Variable] = []
        for variable in level:
            if type(variable.value) not in objects.SCALARS and len(found) + len(deeper) < _MOST:
                inside = _inside(variable, script, is_saved=holdings.has(variable.value))
                # Through another variable, an object's attributes may be scratch, so they are listed under each.
                deeper += [each for each in inside if each.key not in seen and each.key not in holdings.keys]
        found, level = found + deeper, deeper
    return found


def updated_attributes(flow: Flow, holdings: Holdings, listed: list[Variable]) -> Iterator[Variable]:
    """Those inside a library's objects, where `of_script` does not look, as in `loader.dataset.noise *= 0.5`."""
    known, roots = {each.key for each in listed} | holdings.keys, {id(each.value): each for each in reversed(listed)}
    for key, (path, values) in flow.updated.items():
        *holders, value = values
        is_saved = any(holdings.has(each) or objects.is_pillions(each) for each in holders)
        if key not in known and not is_saved and (variable := roots.get(id(holders[0]))):
            # Where the owner computes the attribute, as an OmegaConf does, the owner stands for it.
            for name, each in zip(path[1:], [*holders[1:], holders[-1] if value is MISSING else value], strict=True):
                is_item = objects.is_a(variable.value, objects.CONTAINERS)
                variable = variable.member(f"[{name!r}]" if is_item else f".{name}", name, each)
            yield variable


def _is_of_every_module(owner: Any, name: str, value: Any) -> bool:
    is_table = name.startswith("_") and objects.is_a(value, objects.CONTAINERS)
    return is_table and marks.kind_of(owner) == "module"


def _globals(variables: dict[str, Any], prefix: str, holder: Variable | None = None) -> list[Variable]:
    home, listed = str(variables.get("__name__")), list(variables.items())
    return [Variable(f"{prefix}{name}", (id(variables), name), each, home, holder) for name, each in listed]


def _inside(outer: Variable, script: Script, *, is_saved: bool) -> list[Variable]:
    name, value, kind = outer.name, outer.value, type(outer.value)
    if is_saved:  # a module's plain values and generators go with it, but not an optimizer that it holds
        held = objects.attributes(value) if marks.kind_of(value) == "module" and script.wrote_class(kind) else {}
        others = (key for key, each in held.items() if marks.kind_of(each) not in (None, "generator"))
        return [outer.member(f".{key}", key, held[key]) for key in others]
    if kind is types.ModuleType:
        listed = _globals(vars(value), f"{name}.", outer) if not outer.holder and script.wrote_module(value) else []
        return [each for each in listed if not each.key[1].startswith("__")]
    if kind is types.FunctionType:
        if not script.wrote_function(value):
            return []
        shared = [Variable(each, ("shared", each), held, "") for each, held in objects.closure(value).items()]
        used, module = names_in(value.__code__), value.__globals__
        home = str(value.__module__)
        return shared + [
            Variable(f"{home}.{each}", (id(module), each), module[each], home) for each in used if each in module
        ]
    if objects.is_a(value, objects.CODE) or registry.of_array(value) or objects.is_pillions(value):
        return []
    if objects.is_a(value, objects.CONTAINERS):
        items = objects.items(value, _ITEMS) if objects.length(value) <= _ITEMS else []
        return [outer.member(f"[{key!r}]", key, each) for key, each in items if type(key) in (str, int)]
    stored = list(objects.attributes(value).items())[:_ATTRIBUTES]
    if fields.is_loader(value):  # its iterator is its own business
        stored = [each for each in stored if not each[0].startswith("_")]
    if script.wrote_class(kind) or kind.__name__.endswith("Namespace"):
        stored = [each for each in stored if not _is_of_every_module(value, *each)]
    elif marks.kind_of(value):
        stored = []
    else:  # of a library's object, only what the script may have given it
        stored = [each for each in stored if not each[0].startswith("_") and marks.kind_of(each[1])]
    return [outer.member(f".{key}", key, each) for key, each in stored]
