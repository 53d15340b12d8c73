"""Joins what each rank has written into one description of each part."""

from collections import defaultdict
from collections.abc import Hashable, Mapping

from typing_extensions import TypedDict

from pillion.store.manifest import ArrayRecord, Chunk, FileRecord, PartRecord


class Receipt(TypedDict):
    """A rank's word that its files are durable. Its arrays list only the chunks that it wrote."""

    checkpoint: str
    files: dict[str, FileRecord]
    parts: dict[str, PartRecord]
    nonfinite: list[str]
    features: list[str]


def merge(by_rank: Mapping[int, Mapping[str, PartRecord]]) -> dict[str, PartRecord]:
    """The first rank that has a part describes it, and the others only where they differ."""
    if len(by_rank) == 1:
        return dict(*by_rank.values())
    names = dict.fromkeys(name for parts in by_rank.values() for name in parts)
    return {name: _part({rank: parts[name] for rank, parts in by_rank.items() if name in parts}) for name in names}


def _part(versions: dict[int, PartRecord]) -> PartRecord:
    shared = _shared_chunks(versions)

    def whole(key: str, array: ArrayRecord) -> ArrayRecord:
        is_own = array["layout"] == "per_rank"
        return {**array, "chunks": list(array["chunks"]) if is_own else shared.get(_identity(key, array), [])}

    (_, first), *others = versions.items()
    base = PartRecord(
        structure=first["structure"], arrays={key: whole(key, each) for key, each in first["arrays"].items()}
    )
    for rank, version in others:
        own = {}
        for key, array in version["arrays"].items():
            known = base["arrays"].get(key)
            if known is None or _form(known) != _form(array):
                own[key] = whole(key, array)
            elif array["layout"] == "per_rank":
                known["chunks"] += array["chunks"]
            elif "traits" in array and shared.get(_identity(key, array), known["chunks"]) is not known["chunks"]:
                own[key] = whole(key, array)
        if own or version["structure"] != base["structure"]:
            base.setdefault("ranks", {})[str(rank)] = PartRecord(structure=version["structure"], arrays=own)
    return base


def _shared_chunks(versions: dict[int, PartRecord]) -> dict[Hashable, list[Chunk]]:
    """By `_identity`. Meshes that hold the same values, as under data parallelism, get one and the same list."""
    found: dict[tuple[Hashable, ...], dict[tuple[int, ...], Chunk]] = defaultdict(dict)
    empty: dict[tuple[Hashable, ...], Chunk] = {}
    for version in versions.values():
        for key, array in version["arrays"].items():
            for chunk in array["chunks"] if array["layout"] != "per_rank" else ():
                if 0 in chunk["shape"]:
                    empty.setdefault(_identity(key, array), chunk)
                else:
                    found[_identity(key, array)].setdefault(tuple(chunk["offset"]), chunk)
    shared: dict[Hashable, list[Chunk]] = {identity: [chunk] for identity, chunk in empty.items()}
    by_values: dict[Hashable, list[Chunk]] = {}
    for identity, chunks in found.items():
        *name_and_form, mesh = identity
        values = None if mesh is None else frozenset((at, each.get("checksum")) for at, each in chunks.items())
        shared[identity] = by_values.setdefault((*name_and_form, values), list(chunks.values()))
    return shared


def _identity(key: str, array: ArrayRecord) -> tuple[Hashable, ...]:
    """The stages of a pipeline hold different arrays under the same names and offsets."""
    return key, array["dtype"], *array["shape"], array.get("traits", {}).get("mesh")


def _form(array: ArrayRecord) -> tuple[object, ...]:
    return array["layout"], array["shape"], array["dtype"]
