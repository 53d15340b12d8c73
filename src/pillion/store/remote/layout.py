"""What a mirror's objects mean. It is laid out like a run folder, but an object cannot grow: journals lie in pieces."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pillion.errors import CorruptCheckpoint, StorageError
from pillion.store import files, lineage, manifest, seal
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_paths
from pillion.store.folder import RunFolder
from pillion.store.remote.storage import Storage

RECORD = "run.json"
PENDING = "pending.json"
"""Lists the files of a checkpoint that is half uploaded or half deleted, so that only these are ever cleaned up."""
PINS = "pins.json"
"""Lists the other checkpoints that plugins need after a resume from this one."""

CHECKPOINT = re.compile(r"checkpoints/(step-[0-9]{8,}-([0-9]{4,9})-[0-9]{4,12})/([^/]+)")
ATTACHMENT = re.compile(r"(?!.*/\.tmp-)(attempts/[0-9]{4,9}/(environment\.json|git\.diff|code/.+)|media/[^./][^/]*)")
WHOLE_JOURNAL = re.compile(r"attempts/([0-9]{4,9})/events\.jsonl")
_PIECE = re.compile(r"attempts/([0-9]{4,9})/events/([0-9]{1,18})-([0-9]{12})-([0-9]{12})-([0-9a-f]{16})\.jsonl")

PIECE_BYTES = 8 << 20


class Piece(NamedTuple):
    """The bytes of one attempt's journal from `start` to `end`."""

    attempt: int
    began: int
    """When the attempt began, which tells it from one that another machine gave the same number."""
    start: int
    end: int
    checksum: str

    @property
    def name(self) -> str:
        return (
            f"attempts/{self.attempt:04d}/events/{self.began}-{self.start:012d}-{self.end:012d}-{self.checksum}.jsonl"
        )


def journals(names: Iterable[str]) -> dict[int, list[Piece]]:
    """Each attempt's pieces, in order. One that a merged piece covers comes after it."""
    matches = filter(None, map(_PIECE.fullmatch, names))
    pieces = [Piece(int(each[1]), int(each[2]), int(each[3]), int(each[4]), each[5]) for each in matches]
    found: dict[int, list[Piece]] = {}
    for piece in sorted(pieces, key=lambda each: (*each[:3], -each.end)):
        if 0 < piece.end - piece.start <= PIECE_BYTES:
            known = found.setdefault(piece.attempt, [])
            if not known or known[0].began == piece.began:  # of two rivals, the first keeps the number
                known.append(piece)
    return found


def began(folder: RunFolder, attempt: int) -> int | None:
    start = lineage.start_of(folder, attempt)
    return round(start.time * 10_000) if start else None


def first_rival(folder: RunFolder, mirrored: dict[int, list[Piece]]) -> int | None:
    """The first number that stands for one attempt in the folder and for another in the mirror."""
    return next((each for each in sorted(mirrored) if began(folder, each) not in (None, mirrored[each][0].began)), None)


def listing(storage: Storage) -> dict[str, int]:
    """In this order, the journals of a live run reach as far as every checkpoint that is listed."""
    return storage.sizes("checkpoints") | storage.sizes("attempts") | storage.sizes("media")


def run_id(storage: Storage, record: bytes) -> str | None:
    """None for a damaged record."""
    name, version = (seal.opened(record) or {}).get("id"), seal.claimed_format(record)
    if isinstance(version, int) and version > files.FORMAT:
        raise StorageError(f"{storage.shown} has format {version}, which needs a newer pillion. Nothing was moved.")
    return name if isinstance(name, str) and re.fullmatch(r"[0-9a-f]{16}", name) else None


def note(names: Iterable[str]) -> bytes:
    """A `PENDING` or `PINS` object."""
    return seal.sealed(json.dumps({"names": sorted(names)}).encode())


def read_names(storage: Storage, name: str) -> list[str] | None:
    """The content of a `note`. None if it is missing or damaged."""
    names = (seal.opened(storage.read(name) or b"") or {}).get("names")
    if isinstance(names, list) and all(isinstance(each, str) and re.fullmatch(r"\w[\w.-]*", each) for each in names):
        return names
    return None


def checkpoints(storage: Storage, sizes: dict[str, int], root: Path) -> tuple[list[SavedCheckpoint], list[str]]:
    """The committed checkpoints, oldest first, with only their manifests in `root`; and the names of damaged ones."""
    listed = {match[1] for match in map(CHECKPOINT.fullmatch, sizes) if match and match[3] == manifest.NAME}
    for name in listed:
        if not (path := root / name / manifest.NAME).exists():
            storage.get(key := f"checkpoints/{name}/{manifest.NAME}", path, sizes[key])
    found, damaged = [], []
    for path in checkpoint_paths(root):
        if path.name in listed and (path / manifest.NAME).exists():
            try:
                found.append(SavedCheckpoint(path))
            except CorruptCheckpoint:
                (path / manifest.NAME).unlink()
                damaged.append(path.name)
    return found, damaged


def order(name: str) -> tuple[int, ...]:
    """A checkpoint's attempt and serial number."""
    return tuple(int(number) for number in re.findall(r"[0-9]+", name)[1:])


def is_half_sent(name: str) -> bool:
    """A piece of journal or an attachment whose upload was killed. No later upload need have the same name."""
    folder, _, base = name.rpartition("/")
    whole = f"{folder}/{base.removeprefix(files.TEMPORARY)}"
    return whole != name and bool(_PIECE.fullmatch(whole) or ATTACHMENT.fullmatch(whole))


def own_names(storage: Storage, sizes: dict[str, int]) -> list[str]:
    """All that pillion wrote, but for the record. Manifests come first."""
    saved, _ = checkpoints(storage, sizes, storage.scratch / "manifests")
    named = {f"checkpoints/{each.name}/{name}" for each in saved for name in each.manifest["files"]}
    notes = [name for name in sizes if (match := CHECKPOINT.fullmatch(name)) and match[3] in (PENDING, PINS)]
    for note in (name for name in notes if name.endswith(PENDING)):
        named.update(note.removesuffix(PENDING) + name for name in read_names(storage, note) or ())
    manifests = [name for name in sizes if (match := CHECKPOINT.fullmatch(name)) and match[3] == manifest.NAME]
    rest = [name for name in sizes if name in named or _PIECE.fullmatch(name) or ATTACHMENT.fullmatch(name)]
    return list(dict.fromkeys([*manifests, *rest, *filter(is_half_sent, sizes), *notes]))
