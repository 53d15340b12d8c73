"""What the ranks did not share, which is lost on a reader or on another number of ranks."""

from collections.abc import Iterator
from typing import Any

from pillion.errors import listing, warn
from pillion.store.checkpoint import SavedCheckpoint


def state(checkpoint: SavedCheckpoint, part: str) -> list[str]:
    """The names of all that differed from rank to rank."""
    record = checkpoint.all_parts[part]
    has_own_values = any(each["structure"] != record["structure"] for each in record.get("ranks", {}).values())
    return _names(part, checkpoint.of_single_ranks(part)) or [part] * has_own_values


def weights(checkpoint: SavedCheckpoint, part: str) -> list[str]:
    """The parameters and moments among that. Buffers, such as BatchNorm's statistics, differ in any DDP job."""
    if not (keys := checkpoint.of_single_ranks(part)):
        return []
    # Of all parts, since an average has the keys of its model.
    trained = {key for name in checkpoint.all_parts for key in _trained_by_single_ranks(checkpoint, name)}
    return _names(part, [key for key in keys if key in trained])


def warn_reader(checkpoint: SavedCheckpoint, part: str) -> None:
    if names := weights(checkpoint, part):
        warn(
            f"Each rank had its own {listing(names, 3)}, as under FSDP1, ZeRO or in a pipeline, and this reads only "
            f"rank 0's from {checkpoint.path}. For the whole model, resume the job and gather the weights there."
        )


def _names(part: str, keys: list[str]) -> list[str]:
    return [part if key == part else f"{part}.{key.replace('_extras.', '')}" for key in keys]


def _trained_by_single_ranks(checkpoint: SavedCheckpoint, part: str) -> set[str]:
    record, keys = checkpoint.all_parts[part], set(checkpoint.of_single_ranks(part))
    versions = (record, *record.get("ranks", {}).values()) if keys else ()
    return keys & {key for each in versions for key in _trained(each["structure"])}


def _trained(node: Any, *, is_inside: bool = False) -> Iterator[str]:
    """The keys of the arrays in a structure that are parameters or moments."""
    if isinstance(node, dict) and node.get("is") == "array":
        yield from [str(node.get("value"))] * is_inside
    elif isinstance(node, dict) and node.get("kind") == "torch.module":
        if isinstance(buffers := _members(node.get("extras")).get("listed_buffers"), list):
            for name, each in _members(node.get("value")).items():
                yield from _trained(each, is_inside=name not in buffers)
    elif isinstance(node, dict) and node.get("kind") == "torch.leaf":
        yield from _trained(node.get("value"), is_inside=True)
    elif isinstance(node, dict | list):
        is_inside |= isinstance(node, dict) and node.get("kind") == "torch.optimizer"
        for each in node.values() if isinstance(node, dict) else node:
            yield from _trained(each, is_inside=is_inside)


def _members(node: Any) -> dict[str, Any]:
    return node["value"] if isinstance(node, dict) and isinstance(node.get("value"), dict) else {}
