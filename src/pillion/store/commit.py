"""Writing checkpoints so that each is whole or absent, and removing them the same way."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pydantic_core

from pillion.errors import StorageError, UsageError
from pillion.group import Group, together
from pillion.store import files, manifest, receipts, streams, tables
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_name, outline_of
from pillion.store.dtypes import Bytes
from pillion.store.manifest import FileRecord, Header, JournalRecord, Manifest, PartRecord
from pillion.store.threads import Threads

LATEST = "latest"


@dataclass
class Contents:
    """One rank's share of a checkpoint."""

    files: Mapping[str, Iterable[Bytes]]
    describe: Callable[[], tuple[dict[str, PartRecord], list[str]]]
    """The parts, and the arrays that have turned non-finite. Called while the files are being written."""
    features: Sequence[str] = ()
    peers: Sequence[int] = ()
    """The ranks that write the rest of what this one holds."""


def commit(
    root: Path,
    header: Header,
    contents: Contents,
    group: Group,
    sync_journal: Callable[[], JournalRecord],
    tidy: Callable[[SavedCheckpoint], None],
) -> SavedCheckpoint:
    """Each rank writes into one temporary folder, which rank 0 renames when it has every receipt.

    A failure leaves nothing behind. Rank 0 calls `tidy` before the others hear of it, so that all see the same disk.
    """
    final = root / checkpoint_name(header["step"], header["attempt"], header["serial"])
    temporary = root / (files.TEMPORARY + final.name)

    def write() -> receipts.Receipt:
        with files.explained("write the checkpoint", final):
            temporary.mkdir(exist_ok=True)
            receipt = _write_files(temporary, contents, final.name)
            if group.size >= tables.FROM_RANKS:
                _move_to_table(temporary, receipt, group.rank, contents.peers)
            return receipt

    def seal(received: list[receipts.Receipt]) -> Manifest:
        for rank, receipt in enumerate(received):
            if receipt["checkpoint"] != final.name:
                raise UsageError(
                    f"Rank 0 saved {final.name} and rank {rank} saved {receipt['checkpoint']}, so there is no "
                    "checkpoint. Every rank has to take the same steps."
                )
        with files.explained("write the checkpoint", final), files.without_collection():
            content = describe(header, received, sync_journal())
            files.write_durably(temporary / manifest.NAME, manifest.seal(content))
            files.sync_directory(temporary)
            temporary.rename(final)
            files.sync_directory(root)
        outline: Manifest = pydantic_core.to_jsonable_python(outline_of(content))
        sealed.append(SavedCheckpoint.from_outline(final, outline))
        tidy(sealed[0])
        return {**outline, "files": {}}  # the list grows with the ranks, and only rank 0 needs it

    sealed: list[SavedCheckpoint] = []
    try:
        outline = together(group, "commit", write, seal)
        return sealed[0] if sealed else SavedCheckpoint.from_outline(final, outline)
    except BaseException:
        if group.rank == 0:
            shutil.rmtree(temporary, ignore_errors=True)
        raise


def describe(header: Header, received: Sequence[receipts.Receipt], journal: JournalRecord) -> Manifest:
    return Manifest(
        format=files.FORMAT,
        features=sorted({name for receipt in received for name in receipt["features"]}),
        hash=manifest.HASH,
        world_size=len(received),
        **header,
        journal=journal,
        nonfinite=sorted({name for receipt in received for name in receipt["nonfinite"]}),
        files={name: record for receipt in received for name, record in receipt["files"].items()},
        parts=receipts.merge({rank: each["parts"] for rank, each in enumerate(received)}),
    )


def _write_files(folder: Path, contents: Contents, checkpoint: str) -> receipts.Receipt:
    def write(name: str) -> FileRecord:
        size, checksum = streams.write(folder / name, contents.files[name])
        return FileRecord(size=size, checksum=checksum)

    with Threads(3) as threads:
        writing = {name: threads.start(write, name) for name in contents.files}
        parts, nonfinite = contents.describe()
        written = {name: wait() for name, wait in writing.items()}
        features = list(contents.features)
        return receipts.Receipt(
            checkpoint=checkpoint, files=written, parts=parts, nonfinite=nonfinite, features=features
        )


def _move_to_table(folder: Path, receipt: receipts.Receipt, rank: int, peers: Sequence[int]) -> None:
    name, table = tables.file_name(rank), tables.Table(parts=receipt["parts"], peers=list(peers))
    size, checksum = streams.write(folder / name, tables.blocks(table))
    receipt["files"][name] = FileRecord(size=size, checksum=checksum)
    receipt["parts"] = {part: PartRecord(structure=None, arrays={}) for part in receipt["parts"]}
    receipt["features"].append(tables.FEATURE)


def probe(root: Path) -> None:
    """Tries what a commit and the journal need of the file system, so that a run does not train and save nothing."""
    first, second = (root / f"{files.TEMPORARY}step-probe{number}" for number in (1, 2))
    need = "make a folder"
    try:
        first.mkdir()
        with (first / "file").open("wb", buffering=0) as file:
            need = "write to a file again after syncing it"
            file.write(b"1")
            files.sync(file.fileno())
            file.write(b"2")
        need = "rename a folder that holds files"
        first.rename(second)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # which may pass, and the first save will say
            raise StorageError(
                f"Could not {need} in {root}: {error.strerror or error}. A checkpoint needs that. If this is a mounted "
                "bucket, keep the run on a disk, and copy it there with pillion.Mirror."
            ) from error
    finally:
        for each in (first, second):
            with contextlib.suppress(OSError):
                shutil.rmtree(each)


def point_latest(checkpoint: SavedCheckpoint) -> None:
    """Keep the `latest` link current. It is for people, so a file system without links is no fault."""
    link = checkpoint.path.with_name(LATEST)
    with contextlib.suppress(OSError):
        if link.is_symlink() or not link.exists():
            with files.replacing(link) as temporary:
                temporary.symlink_to(checkpoint.name)


def remove(checkpoint: SavedCheckpoint) -> None:
    doomed = checkpoint.path.with_name(files.TEMPORARY + checkpoint.name)
    foreign = set(os.listdir(checkpoint.path)) - {manifest.NAME, *checkpoint.outline["files"]}
    if foreign or checkpoint.path.is_symlink():  # someone's own files, which are not ours to delete
        doomed = checkpoint.path.with_name(f"pruned-{checkpoint.name}")
    checkpoint.path.rename(doomed)
    if not doomed.is_symlink():
        files.sync_directory(doomed.parent)  # or a power cut could bring its name back without its files
        for name in (manifest.NAME, *checkpoint.outline["files"]):
            (doomed / name).unlink(missing_ok=True)
        if not foreign:
            doomed.rmdir()


def set_aside(path: Path) -> Path:
    """Take a damaged checkpoint out of the run, keeping its files."""
    with files.explained("set aside", path):
        return path.rename(path.with_name(f"damaged-{path.name}"))


def sweep(root: Path) -> None:
    """Remove what a killed attempt left half written or half deleted."""
    with contextlib.suppress(OSError):
        for path in root.glob(f"{files.TEMPORARY}step-*"):
            if path.is_symlink():  # a save would write through it
                path.unlink()
            shutil.rmtree(path, ignore_errors=True)
    for name in (LATEST, "probe"):
        with contextlib.suppress(OSError):
            (root / (files.TEMPORARY + name)).unlink()
