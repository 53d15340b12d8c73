"""The manifest: what a checkpoint holds, in a form that serves any number of ranks."""

import math
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired

import pydantic_core
from annotated_types import Ge, Le
from typing_extensions import TypedDict

from pillion.errors import CorruptCheckpoint, StorageError, listing
from pillion.store import dtypes, files, forms, limits
from pillion.store.seal import claimed_format, holds, sealed

NAME = "manifest.json"
HASH = "xxh3_64"
FEATURES = frozenset({"columns", "tables"})
"""Additions to the format that this reader knows. It refuses a manifest that lists another."""
FEED = "feed:"
"""Starts the feature that names a newer way back into the data, which only a resume has to know."""

Kind = Literal["resume", "best", "final", "crash"]
Layout = Literal["replicated", "sharded", "per_rank"]
Count = Annotated[int, Ge(0), Le((1 << 63) - 1)]

_FILE_NAME = re.compile(r"\w[\w.-]*\.safetensors")
_LABELS = {
    "best?": [{"order": int, "metric": str, "mode": forms.Either("min", "max"), "score": float, str: object}],
    "anchors?": {"phase": int, "steps": [int]},
    "scored?": str,
    str: object,
}
"""Readers and the retention rely on those that the built-in plugins give."""


class Chunk(TypedDict):
    offset: list[Count]
    shape: list[Count]
    file: str
    key: str
    rank: NotRequired[Count]
    checksum: NotRequired[str]
    """Of an array on a mesh of only some ranks. It tells whether another mesh holds the same."""


class ArrayRecord(TypedDict):
    dtype: str
    shape: list[Count]
    framework: str
    layout: Layout
    chunks: list[Chunk]
    traits: NotRequired[dict[str, Any]]
    """What the framework needs beside the bytes, such as a random key's implementation."""


class PartRecord(TypedDict):
    structure: Any
    arrays: dict[str, ArrayRecord]
    ranks: NotRequired[dict[str, "PartRecord"]]
    """For each rank that differs from rank 0: its structure, and the arrays that are not described above."""


class FileRecord(TypedDict):
    size: Count
    checksum: str


class JournalRecord(TypedDict):
    event: Count
    offset: Count


class Header(TypedDict):
    """What is known of a checkpoint before its arrays are written."""

    kind: Kind
    step: Count
    epoch: Count
    batch: Count
    attempt: Count
    serial: Count
    time: float
    metrics: dict[str, float]
    labels: dict[str, Any]
    needs: list[str]
    """The checkpoints that ended earlier phases. A resume from this one reads them too."""


class Manifest(Header):
    format: int
    features: list[str]
    hash: str
    world_size: Count
    journal: JournalRecord
    nonfinite: list[str]
    """Weights, buffers and moments that had turned NaN or infinite."""
    files: dict[str, FileRecord]
    parts: dict[str, PartRecord]


def seal(manifest: Manifest) -> bytes:
    data = sealed(pydantic_core.to_json(manifest, inf_nan_mode="strings") + b"\n")
    if len(data) > limits.MANIFEST_BYTES:
        raise StorageError(
            f"The tracked state's plain values and names take {len(data) // 1_000_000:,} MB, and the limit is "
            f"{limits.MANIFEST_BYTES // 1_000_000:,} MB. Keep large data in arrays."
        )
    return data


def check_labels(labels: dict[str, Any]) -> None:
    """Raises `ValueError` for labels that could not be written, or not read back."""
    limits.require_modest(labels, values=limits.LABEL_VALUES)
    forms.require(pydantic_core.from_json(pydantic_core.to_json(labels, inf_nan_mode="strings")), _LABELS, "labels")


def read(folder: Path) -> Manifest:
    path = folder / NAME
    with files.explained("read", path):
        try:
            data = limits.read(path, limits.MANIFEST_BYTES)
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{path} is missing.") from None
    try:
        with files.without_collection():
            manifest = _parse(data)
    except ValueError as error:
        files.refuse_newer(claimed_format(data), path)
        raise CorruptCheckpoint(f"{path} is damaged: {str(error).splitlines()[0]}.") from None
    _refuse_newer(manifest, path)
    return manifest


def _parse(data: bytes) -> Manifest:
    if not holds(data):
        raise ValueError("its checksum is wrong")
    manifest: Manifest = forms.validator(Manifest).validate_json(data)
    forms.require(manifest["labels"], _LABELS, "labels")
    if not all(_FILE_NAME.fullmatch(name) for name in manifest["files"]):
        raise ValueError("it names a file outside the checkpoint")
    check_parts(manifest["parts"], manifest["files"])
    return manifest


def check_parts(parts: dict[str, PartRecord], known_files: dict[str, FileRecord], *, whole: bool = True) -> None:
    """Raises `ValueError`. Without `whole`, an array may lack chunks."""
    checked = set()
    for part in parts.values():
        for version in (part, *part.get("ranks", {}).values()):
            for key, array in version["arrays"].items():
                if id(array["chunks"]) not in checked and not _is_consistent(array, known_files, whole=whole):
                    raise ValueError(f"its record of the array {key!r} is inconsistent")
                checked.add(id(array["chunks"]))  # the ranks of one mesh share the list


def _is_consistent(array: ArrayRecord, known_files: dict[str, FileRecord], *, whole: bool) -> bool:
    shape, elements = array["shape"], 0
    for chunk in array["chunks"]:
        size = math.prod(chunk["shape"])
        if (
            chunk["file"] not in known_files
            or size > known_files[chunk["file"]]["size"]
            or not len(chunk["offset"]) == len(chunk["shape"]) == len(shape)
            or any(
                start + length > limit
                for start, length, limit in zip(chunk["offset"], chunk["shape"], shape, strict=True)
            )
        ):
            return False
        elements += size
    copies = len(array["chunks"]) if array["layout"] == "per_rank" else 1
    is_covered = bool(array["chunks"]) and elements == copies * math.prod(shape)
    return array["dtype"] in dtypes.KNOWN and (is_covered or not whole)


def _refuse_newer(manifest: Manifest, path: Path) -> None:
    files.refuse_newer(manifest["format"], path)
    needed = {each for each in manifest["features"] if not each.startswith(FEED)}
    if unknown := sorted({*needed, manifest["hash"]} - FEATURES - {HASH}):
        raise StorageError(f"{path} needs {listing(unknown)}, which this pillion lacks. Upgrade it. Nothing was moved.")
