"""Limits on size and nesting, for what users bring and what files hold. `docs/format.md` has the table.

Each holds for writing and for reading alike, so that pillion never writes what it would refuse to read.
"""

import json
import os
from collections import deque
from pathlib import Path
from typing import Any

DEPTH = 32
"""Of a config, a tracked part, a plugin file, a checkpoint's labels, and the names of nested metrics."""
JSON_DEPTH = 200
"""Of any JSON that is read. One level of tracked state takes up to four."""

CONFIG_VALUES = 1_000_000
PLUGIN_FILE_VALUES = 100_000
LABEL_VALUES = 100_000
NESTED_METRICS = 1_000_000
REPEATED_VALUES = 500_000_000
"""Of a tracked part: those reached again, through a further reference to their list. More would fit no manifest."""

CONFIG_BYTES = 20_000_000
"""Of its text, as JSON."""
TEXT_LENGTH = 10_000_000
"""In characters, each of which takes up to six bytes in the journal."""
PLUGIN_FILE_BYTES = 1_000_000
RECORD_BYTES = 100_000_000
"""Of a line of a journal or a capture, `run.json` and a safetensors header, for which it is that library's limit."""
MANIFEST_BYTES = 1_000_000_000


class Exceeded(ValueError):
    """For the caller to turn into an error that names the thing. Its text is a clause that begins with "it"."""


def require_size(size: int, most: int) -> None:
    if size > most:
        raise Exceeded(f"it is larger than the limit of {most // 1_000_000:,} MB")


def require_count(count: int, most: int) -> None:
    if count > most:
        raise Exceeded(f"it holds more than {most:,} values")


def read(path: Path, most: int) -> bytes:
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        require_size(size, most)
        data = file.read(size + 1 if size else min(most, RECORD_BYTES) + 1)  # a pipe or a device tells no size
    require_size(len(data), most)
    return data


def require_modest(document: Any, depth: int = DEPTH, values: int | None = None) -> None:
    """A few YAML aliases, or references in Python, can stand for billions of values or for a list that holds itself."""
    level, count = [document], 0
    for _ in range(depth + 1):
        if not (containers := [each for each in level if isinstance(each, dict | list | tuple)]):
            return
        if values is not None:
            require_count(count := count + sum(map(len, containers)), values)
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
    raise _too_deep(depth)


def require_few_repeats(document: Any) -> None:
    """For a walk that has no limit on values, and follows every reference. This looks into a container once a level."""
    level: dict[int, tuple[Any, int]] = {0: ([document], 1)}
    repeats = 0
    for _ in range(DEPTH + 1):
        below: dict[int, tuple[Any, int]] = {}
        for container, times in level.values():
            if (repeats := repeats + (times - 1) * len(container)) > REPEATED_VALUES:
                raise Exceeded(f"it contains itself, or shared references repeat more than {REPEATED_VALUES:,} values")
            for item in container.values() if isinstance(container, dict) else container:
                if isinstance(item, (dict, list, tuple, deque, set, frozenset)):
                    below[id(item)] = item, times + below.get(id(item), (item, 0))[1]
        if not (level := below):
            return


def parse_json(text: bytes | str) -> Any:
    """Raises `ValueError`. What it returns can be walked by recursion."""
    try:
        document = json.loads(text)
    except RecursionError:
        raise _too_deep(JSON_DEPTH) from None
    require_modest(document, JSON_DEPTH)
    return document


def _too_deep(depth: int) -> Exceeded:
    return Exceeded(f"it is nested more than {depth} levels deep")
