"""Checks that what was read from a file has the form that the code after it relies on.

A form looks like the values that it stands for. Unlike a pydantic type, it costs nothing to build at each start.

    str, bool, SomeClass    an instance        int      a count, from 0 to 2⁶³       float   any number
    "text", None            itself             object   anything
    [form]                  a list of these    (a, b)   a tuple or list of just these two
    {"a": form, "b?": form}                    a dict with the key "a", perhaps "b", and no other
    {"a": form, str: other}                    one whose further keys are strings, each with a value of that form
"""

import functools
import reprlib
from typing import Any


class Either:
    def __init__(self, *forms: Any) -> None:
        self.forms = forms


class Malformed(ValueError):
    def __init__(self, problem: str, *path: Any) -> None:
        super().__init__(f"{'.'.join(key[:60] if isinstance(key, str) else _shown(key) for key in path)} {problem}")


def require(value: Any, form: Any, *path: Any) -> None:
    """`path` names the value in the error."""
    if isinstance(form, dict) and isinstance(value, dict):
        _require_entries(value, form, path)
    elif isinstance(form, list) and isinstance(value, list):
        for index, item in enumerate(value):
            require(item, form[0], *path, index)
    elif isinstance(form, tuple) and isinstance(value, tuple | list) and len(value) == len(form):
        for index, (item, inner) in enumerate(zip(value, form, strict=True)):
            require(item, inner, *path, index)
    elif not _is_a(value, form):
        raise Malformed(f"cannot be {_shown(value)}", *path)


def fits(value: Any, form: Any) -> bool:
    try:
        require(value, form)
    except Malformed:
        return False
    return True


@functools.cache
def validator(kind: type) -> Any:
    """For what has a type in place of a form. Built on first use, and pydantic is imported no sooner."""
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def _require_entries(value: dict[Any, Any], form: dict[Any, Any], path: tuple[Any, ...]) -> None:
    named = {key.removesuffix("?"): inner for key, inner in form.items() if isinstance(key, str)}
    others = [(key, inner) for key, inner in form.items() if not isinstance(key, str)]
    if absent := [key for key in named if key in form and key not in value]:
        raise Malformed(f"lacks {absent[0]!r}", *path)
    for key, item in value.items():
        if key in named:
            require(item, named[key], *path, key)
        elif others and fits(key, others[0][0]):
            require(item, others[0][1], *path, key)
        else:
            raise Malformed(f"cannot have the key {_shown(key)}", *path)


def _is_a(value: Any, form: Any) -> bool:
    if form is int:
        return type(value) is int and 0 <= value < 1 << 63
    if form is float:
        return type(value) is float or (type(value) is int and abs(value) < 1 << 63)
    if isinstance(form, type):
        return isinstance(value, form)
    if isinstance(form, Either):
        return any(fits(value, each) for each in form.forms)
    return isinstance(value, str | None) and value == form


def _shown(value: Any) -> str:
    is_short = isinstance(value, str | float | None) or (isinstance(value, int) and value.bit_length() < 100)
    return reprlib.repr(value) if is_short else f"this {type(value).__name__}"
