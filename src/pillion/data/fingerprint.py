"""A cheap mark of an item, to tell whether a resume has put the data where it was."""

import dataclasses
import itertools
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import xxhash

from pillion.frameworks import registry

_DEPTH = 4
_ELEMENTS = 64
_PLAIN = (int, float, str, bytes, type(None), slice, range, pathlib.PurePath)

Piece = Any | Callable[[], bytes]


class Fingerprint:
    """Takes its samples at once, since the loop may change the item in place, and hashes them only when asked."""

    __slots__ = ("_pieces", "_text")

    def __init__(self, item: Any, width: int = 16) -> None:
        self._pieces: list[Piece] = []
        self._text: str | None = None
        self._add(item, _DEPTH, width)

    def __str__(self) -> str:
        if self._text is None:
            digest = xxhash.xxh3_64()
            for piece in self._pieces:
                piece = piece() if callable(piece) else piece
                digest.update(piece if isinstance(piece, bytes) else ascii(piece).encode())
            self._text, self._pieces = digest.hexdigest(), []
        return self._text

    def _add(self, item: Any, depth: int, width: int) -> None:
        if isinstance(item, _PLAIN):
            self._pieces.append(item)
        elif framework := registry.of_array(item):
            self._pieces.append(framework.sample(item, _ELEMENTS))
        elif not depth:
            return
        elif isinstance(item, list | tuple):
            children = item[:: -(-len(item) // width) or 1]
            self._pieces.append(len(item))
            if set(map(type, children)) == {int}:  # a batch of indices
                self._pieces.append(children)
            else:
                for child in children:
                    self._add(child, depth - 1, 8)
        elif isinstance(item, Mapping):
            # Sorted, because the order of a dict that was built from a set differs between processes.
            for key in sorted(itertools.islice(item, 256), key=str)[:width]:
                self._add(item[key], depth - 1, 8)
        elif dataclasses.is_dataclass(item):
            self._add([getattr(item, field.name, None) for field in dataclasses.fields(item)], depth, width)
        elif isinstance(attributes := getattr(item, "__dict__", None), dict):
            self._add([value for value in attributes.values() if registry.of_array(value)], depth, width)
