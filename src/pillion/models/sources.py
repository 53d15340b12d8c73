"""Finds the weights behind a path: a run, a checkpoint, a safetensors file or a folder of shards."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from pillion.errors import CorruptCheckpoint, NotFound, UsageError, listing
from pillion.history.reader import At, History
from pillion.models import format
from pillion.models.stored import Stored, by_key, of_record
from pillion.state import per_rank
from pillion.store import files, limits, manifest, tensorfile
from pillion.store.checkpoint import ArrayReader, SavedCheckpoint
from pillion.store.folder import RunFolder
from pillion.store.info import CheckpointInfo, saved_behind

Source = str | os.PathLike[str] | History | CheckpointInfo


def path_of(source: Source) -> Path:
    if isinstance(source, History | CheckpointInfo):
        return source.path
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"Give the path of a run, a checkpoint or a safetensors file, not a {type(source).__name__}.")
    return files.local(source)


def checkpoint_of(source: Source, at: At) -> SavedCheckpoint | None:
    """None where the source is neither a run nor a checkpoint."""
    path = path_of(source)
    if RunFolder(path).holds_run():
        return saved_behind(History(path).checkpoint(at))
    if isinstance(source, CheckpointInfo):
        return saved_behind(source)
    return SavedCheckpoint(path) if os.path.isfile(path / manifest.NAME) and not _indexes(path) else None


@contextlib.contextmanager
def opened(source: Source, part: str, at: At) -> Iterator[Stored]:
    """Verified where there is a checksum, so that reading it will not fail halfway."""
    path = path_of(source)
    if at != "latest" and os.path.exists(path) and not RunFolder(path).holds_run():
        raise UsageError(f"at={at!r} picks a checkpoint of a run, and {path} is not a run. Leave it out.")
    if checkpoint := checkpoint_of(source, at):
        with opened_part(checkpoint, part) as stored:
            yield stored
        return
    with contextlib.ExitStack() as stack:
        found = [stack.enter_context(format.opened(file)) for file in (_shards(path) if path.is_dir() else [path])]
        if part not in ("model", (found[0].description or {}).get("bundled", {}).get("part")):
            raise NotFound(f"{path} holds one model, and no part {part!r}. Leave `part` out, or load from the run.")
        yield found[0].stored() if len(found) == 1 else _merged(path, [file.stored() for file in found])


@contextlib.contextmanager
def opened_part(checkpoint: SavedCheckpoint, part: str) -> Iterator[Stored]:
    checkpoint.verify(part)
    per_rank.warn_reader(checkpoint, part)
    with ArrayReader(checkpoint) as reader:
        yield of_record(checkpoint.part(part), reader, f"the part {part!r} of {checkpoint.path}")


def _indexes(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{tensorfile.SUFFIX}.index.json"))


def _shards(folder: Path) -> list[Path]:
    """As Hugging Face lays them out: one file, or an index that names several."""
    single = folder / f"model{tensorfile.SUFFIX}"
    candidates = [single] if single.exists() else _indexes(folder) or sorted(folder.glob(f"*{tensorfile.SUFFIX}"))
    if len(candidates) != 1:
        raise NotFound(
            f"{folder} is not a run or a checkpoint, and does not hold exactly one model in safetensors (found: "
            f"{listing(each.name for each in candidates)}). Name the file. pillion opens no pickle (.bin, .pt)."
        )
    if (index := candidates[0]).suffix != ".json":
        return candidates
    with files.explained("read", index):
        data = limits.read(index, limits.RECORD_BYTES)
    try:
        names = sorted(set(json.loads(data)["weight_map"].values()))
        if not names or any("/" in name or not name.endswith(tensorfile.SUFFIX) for name in names):
            raise ValueError(names)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise CorruptCheckpoint(f"{index} does not list safetensors files in its own folder. Copy it again.") from None
    return [folder / name for name in names]


def _merged(folder: Path, shards: list[Stored]) -> Stored:
    arrays = {key: array for shard in shards for key, array in shard.arrays.items()}
    if len(arrays) != sum(len(shard.arrays) for shard in shards):
        raise CorruptCheckpoint(
            f"The shards in {folder} hold some arrays twice, so they are not one model. Copy it again."
        )
    return Stored(str(folder), by_key(arrays), arrays)
