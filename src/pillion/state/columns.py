"""A long collection of plain values, such as a replay buffer of tuples, is handled by the column, not by the item."""

import itertools
import operator
from collections.abc import Collection
from typing import Any

import numpy as np

FEATURE = "columns"
FROM = 1024
"""Items. Shorter collections are left as any reader of format 1 knows them."""
DEPTH = 4
SCALARS = frozenset({type(None), bool, int, float, str})

_MOST_COLUMNS = 64


def is_plain(values: Collection[Any], *, mutable: bool, as_keys: bool = False) -> bool:
    """Whether there are only scalars, also inside tuples or, with `mutable`, inside lists and dicts."""
    for _ in range(DEPTH):
        kinds = set(map(type, values)) - SCALARS
        kinds = {kind for kind in kinds if as_keys or not issubclass(kind, np.number | np.bool_)}
        if not kinds:
            return True
        if not all(
            kind is tuple or (mutable and kind in (list, dict)) or (_is_named(kind) and not as_keys) for kind in kinds
        ):
            return False
        containers = [each for each in values if type(each) in kinds]
        inner = (each.values() if type(each) is dict else each for each in containers) if dict in kinds else containers
        values = list(itertools.chain.from_iterable(inner))
    return False


def split(rows: Collection[Any], kind: type) -> dict[Any, list[Any]] | None:
    """The columns by index or key, if the rows, all of that type, have one shape."""
    if not issubclass(kind, tuple | list | dict) or len(sizes := set(map(len, rows))) != 1:
        return None
    keys: Any = range(sizes.pop())
    if kind is dict:
        keys = tuple(next(iter(rows)))
        if set(map(tuple, rows)) != {keys} or not all(type(key) is str and key.isascii() for key in keys):
            return None
    if not 0 < len(keys) <= _MOST_COLUMNS:
        return None
    names = getattr(kind, "_fields", keys)
    return {name: list(map(operator.itemgetter(key), rows)) for name, key in zip(names, keys, strict=True)}


def _is_named(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")
