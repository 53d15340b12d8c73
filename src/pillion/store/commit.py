"""Writing checkpoints so that each is whole or absent, and removing them the same way."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pydantic_core

from pillion.group import Group, together
from pillion.store import files, manifest, receipts, streams
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_name, outline_of
from pillion.store.dtypes import Bytes
from pillion.store.manifest import FileRecord, Header, JournalRecord, Manifest, PartRecord
from pillion.store.threads import Threads

LATEST = "latest"


@dataclass
class Contents:
    """One rank's share of a checkpoint."""

    files: dict[str, Iterable[Bytes]]
    describe: Callable[[], tuple[dict[str, PartRecord], list[str]]]
    """The parts, and the arrays that have turned non-finite. Called while the files are being written."""
    features: Sequence[str] = ()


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
            return _write_files(temporary, contents)

    def seal(received: list[receipts.Receipt]) -> Manifest:
        with files.explained("write the checkpoint", final), files.without_collection():
            content = describe(header, received, sync_journal())
            files.write_durably(temporary / manifest.NAME, manifest.seal(content))
            files.sync_directory(temporary)
            temporary.rename(final)
            files.sync_directory(root)
        outline: Manifest = pydantic_core.to_jsonable_python(outline_of(content))
        tidy(SavedCheckpoint.from_outline(final, outline))
        return outline

    try:
        return SavedCheckpoint.from_outline(final, together(group, "commit", write, seal))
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
        parts=receipts.merge(received),
    )


def _write_files(folder: Path, contents: Contents) -> receipts.Receipt:
    def write(name: str) -> FileRecord:
        size, checksum = streams.write(folder / name, contents.files[name])
        return FileRecord(size=size, checksum=checksum)

    with Threads(3) as threads:
        writing = {name: threads.start(write, name) for name in contents.files}
        parts, nonfinite = contents.describe()
        written = {name: wait() for name, wait in writing.items()}
        return receipts.Receipt(files=written, parts=parts, nonfinite=nonfinite, features=list(contents.features))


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
