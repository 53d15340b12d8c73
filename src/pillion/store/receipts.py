"""Joins what each rank has written into one description of each part."""

from collections import defaultdict
from collections.abc import Sequence

from typing_extensions import TypedDict

from pillion.store.manifest import ArrayRecord, Chunk, FileRecord, PartRecord


class Receipt(TypedDict):
    """A rank's word that its files are durable. Its arrays list only the chunks that it wrote."""

    files: dict[str, FileRecord]
    parts: dict[str, PartRecord]
    nonfinite: list[str]
    features: list[str]


def merge(receipts: Sequence[Receipt]) -> dict[str, PartRecord]:
    if len(receipts) == 1:
        return receipts[0]["parts"]
    names = dict.fromkeys(name for receipt in receipts for name in receipt["parts"])
    return {
        name: _part({rank: each["parts"][name] for rank, each in enumerate(receipts) if name in each["parts"]})
        for name in names
    }


def _part(versions: dict[int, PartRecord]) -> PartRecord:
    shared: dict[str, dict[tuple[int, ...], Chunk]] = defaultdict(dict)
    for version in versions.values():
        for key, array in version["arrays"].items():
            if array["layout"] != "per_rank":
                for chunk in array["chunks"]:
                    if 0 not in chunk["shape"] or 0 in array["shape"]:
                        shared[key].setdefault(tuple(chunk["offset"]), chunk)

    def whole(key: str, array: ArrayRecord) -> ArrayRecord:
        return {**array, "chunks": list(array["chunks"] if array["layout"] == "per_rank" else shared[key].values())}

    (_, first), *others = versions.items()
    base = PartRecord(
        structure=first["structure"], arrays={key: whole(key, each) for key, each in first["arrays"].items()}
    )
    for rank, version in others:
        own = {}
        for key, array in version["arrays"].items():
            known = base["arrays"].get(key)
            if known is None or any(known[field] != array[field] for field in ("layout", "shape", "dtype")):
                own[key] = whole(key, array)
            elif array["layout"] == "per_rank":
                known["chunks"] += array["chunks"]
        if own or version["structure"] != base["structure"]:
            base.setdefault("ranks", {})[str(rank)] = PartRecord(structure=version["structure"], arrays=own)
    return base
