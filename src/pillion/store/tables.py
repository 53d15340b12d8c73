"""In a large job each rank describes its own chunks in a file, so that no rank has to handle those of all."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pydantic_core
from typing_extensions import TypedDict

from pillion.errors import CorruptCheckpoint
from pillion.store import files, forms, limits, tensorfile
from pillion.store.dtypes import Bytes
from pillion.store.manifest import Count, PartRecord

FEATURE = "tables"
FROM_RANKS = 17
"""A smaller job's chunks are listed in the manifest."""

_KEY = "json"


class Table(TypedDict):
    parts: dict[str, PartRecord]
    """With only the chunks that this rank wrote."""
    peers: list[Count]
    """The ranks that wrote the rest of what it holds."""


def file_name(rank: int) -> str:
    return f"_table.rank{rank}{tensorfile.SUFFIX}"


def blocks(table: Table) -> Iterator[Bytes]:
    """A tensor file, so that whatever copies, checks or removes a checkpoint treats it like the others."""
    text = pydantic_core.to_json(table, inf_nan_mode="strings")
    limits.require_size(len(text), limits.MANIFEST_BYTES)
    yield tensorfile.header([(_KEY, "uint8", (len(text),))])
    yield np.frombuffer(text, np.uint8)


def read(path: Path) -> Table:
    with files.explained("read", path):
        data = limits.read(path, limits.MANIFEST_BYTES + (1 << 13))
    try:
        table: Table = forms.validator(Table).validate_json(data[8 + int.from_bytes(data[:8], "little") :])
    except ValueError as error:
        raise CorruptCheckpoint(f"{path} is damaged: {str(error).splitlines()[0]}.") from None
    return table
