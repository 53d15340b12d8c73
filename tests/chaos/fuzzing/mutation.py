"""Reads a fuzzer's bytes as a list of edits to a real document, so that nearly every input gets past the syntax."""

import copy
import math
import struct
from typing import NamedTuple

EDIT = struct.Struct("<HBH")  # the place, the kind of edit, and its argument
MOST_EDITS = 4


def _nested(depth, wrap):
    value = 0
    for _ in range(depth):
        value = wrap(value)
    return value


NUMBERS = (
    0,
    1,
    -1,
    2,
    65,
    0.5,
    -0.0,
    1 << 31,
    1 << 53,
    1 << 63,
    1 << 64,
    -(1 << 70),
    10**400,
    1e300,
    math.inf,
    math.nan,
)
WORDS = (
    "",
    "x",
    "a.b",
    "..",
    "../x.safetensors",
    "/",
    "\0",
    "\ud800",
    "²",
    "9" * 5000,
    "x" * 300,
    "NaN",
    "bool",
    "int4",
)
NODES = (
    *({"is": kind, "value": []} for kind in ("tuple", "set", "dict", "complex", "numbers", "array", "bytes")),
    {"is": "keep"},
    {"is": "range", "value": [0, 1 << 50]},
    {"is": "deque", "maxlen": 1, "value": [0, 1]},
    {"is": "object", "kind": "path", "type": "x:y", "value": "x"},
)
ODD = (
    *(None, True, False, [], {}, [[]], [None], [0], ["x"], {"x": 0}, [1] * 70, [0, 1 << 62], [1 << 40, 1 << 40, 0]),
    *(_nested(depth, wrap) for depth in (40, 180) for wrap in (lambda each: [each], lambda each: {"x": each})),
    *NUMBERS,
    *WORDS,
    *NODES,
)


class Put(NamedTuple):
    """An edit by name, which outlasts a change of the document: this value under each such key."""

    key: str
    value: object


def mutated(document, data):
    root = [copy.deepcopy(document)]
    if isinstance(data, Put):
        parents = [parent for parent, key in _places(root) if key == data.key]
        assert parents, f"there is no {data.key}"
        for parent in parents:
            parent[data.key] = copy.deepcopy(data.value)
        return root[0]
    for place, kind, argument in EDIT.iter_unpack(data[: min(len(data) // EDIT.size, MOST_EDITS) * EDIT.size]):
        if not (places := list(_places(root))):
            break
        parent, key = places[place % len(places)]
        _EDITS[kind % len(_EDITS)](parent, key, argument, [each[name] for each, name in places])
    return root[0] if root else None


def _places(root):
    pending = [(root, 0)]
    while pending:
        node, depth = pending.pop()
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list) and depth < 24:
                pending.append((node[key], depth + 1))


def _pick(choices, argument):
    return copy.deepcopy(choices[argument % len(choices)])


def _replace(parent, key, argument, values):
    parent[key] = _pick(ODD, argument)


def _graft(parent, key, argument, values):
    parent[key] = _pick(values, argument)


def _vary(parent, key, argument, values):
    """Keeps the type, which gets past a schema."""
    kind = type(parent[key])
    odd = NUMBERS if kind in (int, float) else WORDS if kind is str else ODD
    parent[key] = _pick(odd if argument % 2 else [each for each in values if type(each) is kind], argument // 2)


def _delete(parent, key, argument, values):
    del parent[key]


def _repeat(parent, key, argument, values):
    if isinstance(parent, list):
        parent.insert(key, copy.deepcopy(parent[key]))
    else:
        parent[_pick([*WORDS, *(each for each in values if isinstance(each, str))], argument)] = parent[key]


def _rename(parent, key, argument, values):
    _repeat(parent, key, argument, values)
    del parent[key]


_EDITS = (_replace, _replace, _graft, _vary, _vary, _delete, _repeat, _rename)
