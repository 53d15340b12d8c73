"""Finds the weights behind a path: a run, a checkpoint, a safetensors file or a folder of shards."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pillion.errors import CorruptCheckpoint, NotFound, UsageError, listing
from pillion.history.reader import At, History
from pillion.models import adapters, blueprints, format
from pillion.models.stored import Stored, by_key, module_extra, of_record
from pillion.state import per_rank
from pillion.store import files, limits, manifest, tensorfile
from pillion.store.checkpoint import ArrayReader, SavedCheckpoint, noticing_pruning
from pillion.store.folder import RunFolder
from pillion.store.info import CheckpointInfo, saved_behind

Source = str | os.PathLike[str] | History | CheckpointInfo

_INDEX = f"{tensorfile.SUFFIX}.index.json"
_FOREIGN = {
    ("*.distcp",): "a checkpoint of torch.distributed.checkpoint (DCP), whose index is a pickle that could run code. "
    "If you trust it, read it with dcp.load",
    ("_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt"): "an Orbax checkpoint. Restore it with orbax.checkpoint",
}
"""The files by which another tool's folder is known, there or one level down, and how to read it."""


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
    if path.name == "latest" and path.is_symlink() and RunFolder(path.parent.parent).holds_run():
        path = path.parent / path.readlink()  # a live run moves the link
    elif not os.path.isfile(path / manifest.NAME) or _indexes(path):
        return None
    with noticing_pruning(path):
        return SavedCheckpoint(path)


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
        found = [stack.enter_context(format.opened(file)) for file in _files(path)]
        first = found[0]
        if part not in ("model", (first.description or {}).get("bundled", {}).get("part")):
            raise NotFound(f"{path} holds one model, and no part {part!r}. Leave `part` out, or load from the run.")
        stored = first.stored() if len(found) == 1 else _merged(path, [file.stored() for file in found])
        stored.has_config_file = first.description is None and first.path.with_name("config.json").exists()
        stored.adapter = _adapter_config(first.path) if first.path.name == adapters.WEIGHTS else None
        yield stored


@contextlib.contextmanager
def opened_part(checkpoint: SavedCheckpoint, part: str) -> Iterator[Stored]:
    with ArrayReader(checkpoint) as reader:
        reader.hold(part)
        per_rank.warn_reader(checkpoint, part)
        stored = of_record(checkpoint.part(part), reader, f"the part {part!r} of {checkpoint.path}")
        if (model := blueprints.read(checkpoint, part).get("average_of")) in checkpoint.parts:
            stored.frozen = module_extra(checkpoint.part(str(model)), "fingerprints", {str: str}, {})
        yield stored


def _indexes(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{_INDEX}"))


def _files(path: Path) -> list[Path]:
    """As Hugging Face lays them out: one file, or an index that names several."""
    if not path.is_dir():
        return _listed(path) if path.name.endswith(_INDEX) and path.exists() else [path]
    if (single := path / f"model{tensorfile.SUFFIX}").exists():
        # An index alone is no doubt: `save_pretrained` removes the shards that it replaces, and leaves that.
        shards = sorted(path.glob(f"model-*-of-*{tensorfile.SUFFIX}"))
        if (index := path / f"model{_INDEX}").exists():
            shards += [each for each in _listed(index) if each != single and each.exists()]
        if shards:
            raise UsageError(
                f"{path} holds both {single.name} and shards such as {shards[0].name}, and one of the two is left from "
                f"an earlier save. Name the one that you mean: {single.name} or model{_INDEX}."
            )
        return [single]
    candidates = _indexes(path) or sorted(path.glob(f"*{tensorfile.SUFFIX}"))
    if len(candidates) == 1:
        return _listed(candidates[0]) if candidates[0].name.endswith(_INDEX) else candidates
    for marks, what in () if candidates else _FOREIGN.items():
        if any(next(path.glob(above + mark), None) for mark in marks for above in ("", "*/")):
            raise NotFound(f"{path} holds {what}, and pass the result to pillion.save_model.")
    raise NotFound(
        f"{path} is not a run or a checkpoint, and does not hold exactly one model in safetensors (found: "
        f"{listing(each.name for each in candidates)}). Name the file. pillion opens no pickle (.bin, .pt)."
    )


def _adapter_config(weights: Path) -> dict[str, Any] | None:
    path = weights.with_name(adapters.CONFIG)
    if not path.exists():
        return None
    with files.explained("read", path):
        data = limits.read(path, limits.RECORD_BYTES)
    with contextlib.suppress(ValueError):
        if isinstance(config := limits.parse_json(data), dict):
            return config
    raise CorruptCheckpoint(f"{path} is not the JSON of an adapter's config. Copy it again.")


def _listed(index: Path) -> list[Path]:
    with files.explained("read", index):
        data = limits.read(index, limits.RECORD_BYTES)
    try:
        names = sorted(set(json.loads(data)["weight_map"].values()))
        if not names or any("/" in name or not name.endswith(tensorfile.SUFFIX) for name in names):
            raise ValueError(names)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise CorruptCheckpoint(f"{index} does not list safetensors files in its own folder. Copy it again.") from None
    return [index.with_name(name) for name in names]


def _merged(folder: Path, shards: list[Stored]) -> Stored:
    arrays = {key: array for shard in shards for key, array in shard.arrays.items()}
    if len(arrays) != sum(len(shard.arrays) for shard in shards):
        raise CorruptCheckpoint(
            f"The shards in {folder} hold some arrays twice, so they are not one model. Copy it again."
        )
    return Stored(str(folder), by_key(arrays), arrays)
