"""Writing checkpoints so that each is whole or absent, and removing them the same way."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from pillion.group import Group, together
from pillion.store import files, manifest, receipts, tensorfile
from pillion.store.checkpoint import SavedCheckpoint, checkpoint_name
from pillion.store.manifest import FileRecord, Header, JournalRecord, Manifest, PartRecord
from pillion.store.tensorfile import Tensor

SHARD_BYTES = 2 << 30
SHARD_TENSORS = 100_000  # keeps a header far below the limit of safetensors
LATEST = "latest"


@dataclass
class Contents:
    """One rank's share of a checkpoint."""

    rank: int = 0
    parts: dict[str, PartRecord] = field(default_factory=dict)
    files: dict[str, list[Tensor]] = field(default_factory=dict)
    nonfinite: Callable[[], list[str]] = list
    """Called while the files are being written."""
    _open: dict[str, tuple[str, int]] = field(default_factory=dict)

    def add(self, stem: str, tensor: Tensor) -> str:
        """Put a tensor into the current shard of `stem`, and return that file's name."""
        name, size = self._open.get(stem, ("", 0))
        if not name or size + tensor.nbytes > SHARD_BYTES or len(self.files[name]) >= SHARD_TENSORS:
            name, size = self._new_file(stem), 0
        self.files[name].append(tensor)
        self._open[stem] = name, size + tensor.nbytes
        return name

    def _new_file(self, stem: str) -> str:
        stem += f".rank{self.rank}" if self.rank else ""
        taken = {name.casefold() for name in self.files}  # parts `G` and `g` share a name on macOS
        name, number = stem + tensorfile.SUFFIX, 1
        while name.casefold() in taken:
            number += 1
            name = f"{stem}.{number}{tensorfile.SUFFIX}"
        self.files[name] = []
        return name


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
    committed: list[SavedCheckpoint] = []

    def write() -> receipts.Receipt:
        with files.explained("write the checkpoint", final):
            temporary.mkdir(exist_ok=True)
            return _write_files(temporary, contents)

    def seal(received: list[receipts.Receipt]) -> None:
        with files.explained("write the checkpoint", final), files.without_collection():
            content = describe(header, received, sync_journal())
            files.write_durably(temporary / manifest.NAME, manifest.seal(content))
            files.sync_directory(temporary)
            temporary.rename(final)
            files.sync_directory(root)
        committed.append(SavedCheckpoint(final, content))
        tidy(committed[0])

    try:
        together(group, "commit", write, seal)
    except BaseException:
        if group.rank == 0:
            shutil.rmtree(temporary, ignore_errors=True)
        raise
    return committed[0] if committed else SavedCheckpoint(final)


def describe(header: Header, received: Sequence[receipts.Receipt], journal: JournalRecord) -> Manifest:
    return Manifest(
        format=files.FORMAT,
        features=[],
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
        size, checksum = tensorfile.write(folder / name, contents.files[name])
        return FileRecord(size=size, checksum=checksum)

    # Two at a time, so that one file is hashed while another waits for the disk.
    with _mapper() as apply:
        writing = apply(write, contents.files)
        nonfinite = contents.nonfinite()
        return receipts.Receipt(
            files=dict(zip(contents.files, writing, strict=True)), parts=contents.parts, nonfinite=nonfinite
        )


@contextlib.contextmanager
def _mapper() -> Iterator[Callable[..., Iterator[FileRecord]]]:
    with ThreadPoolExecutor(2, "pillion-write") as pool:
        try:
            pool.submit(int)
        except RuntimeError:  # the interpreter is exiting, and starts no more pools
            yield map
        else:
            yield pool.map


def point_latest(checkpoint: SavedCheckpoint) -> None:
    """Keep the `latest` link current. It is for people, so a file system without links is no fault."""
    link = checkpoint.path.with_name(LATEST)
    if link.is_symlink() or not link.exists():
        with contextlib.suppress(OSError), files.replacing(link) as temporary:
            temporary.symlink_to(checkpoint.name)


def remove(checkpoint: SavedCheckpoint) -> None:
    doomed = checkpoint.path.with_name(files.TEMPORARY + checkpoint.name)
    foreign = set(os.listdir(checkpoint.path)) - {manifest.NAME, *checkpoint.manifest["files"]}
    if foreign or checkpoint.path.is_symlink():  # someone's own files, which are not ours to delete
        doomed = checkpoint.path.with_name(f"pruned-{checkpoint.name}")
    checkpoint.path.rename(doomed)
    if not doomed.is_symlink():
        for name in (manifest.NAME, *checkpoint.manifest["files"]):
            (doomed / name).unlink(missing_ok=True)
        if not foreign:
            doomed.rmdir()


def set_aside(path: Path) -> Path:
    """Take a damaged checkpoint out of the run, keeping its files."""
    with files.explained("set aside", path):
        return path.rename(path.with_name(f"damaged-{path.name}"))


def sweep(root: Path) -> None:
    """Remove what a killed attempt left half written or half deleted."""
    for path in root.glob(f"{files.TEMPORARY}step-*"):
        shutil.rmtree(path, ignore_errors=True)
    for name in (LATEST, "probe"):
        with contextlib.suppress(OSError):
            (root / (files.TEMPORARY + name)).unlink()
