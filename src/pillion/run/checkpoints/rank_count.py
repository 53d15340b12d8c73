"""A resume on another number of ranks: what it refuses, and what it says."""

from collections.abc import Iterable, Sequence

from pillion.errors import StateMismatch, listing
from pillion.state import config, overrides, per_rank
from pillion.store.checkpoint import SavedCheckpoint


def require_shared_weights(
    checkpoint: SavedCheckpoint, parts: Iterable[str], ranks: int, allowed: Sequence[str]
) -> None:
    if (before := checkpoint.manifest["world_size"]) == ranks:
        return
    own = {part: per_rank.weights(checkpoint, part) for part in parts if not config.is_allowed(part, allowed)}
    if own := {part: names for part, names in own.items() if names}:
        raise StateMismatch(
            f"{checkpoint.path} was saved on {before} ranks, each with its own "
            f"{listing([name for names in own.values() for name in names], 4)}. On {ranks}, {_fate(before, ranks)}. "
            f"Resume on {before} ranks or, if that is meant, pass allow_change={[*allowed, *own]}"
            + overrides.advice(overrides.ALLOW_CHANGE, own)
        )


def warning(checkpoint: SavedCheckpoint, ranks: int, data: str | None) -> str:
    """`data` says how the interrupted pass goes on, if there is one."""
    before = checkpoint.manifest["world_size"]
    own = [name for part in checkpoint.parts for name in per_rank.state(checkpoint, part)]
    state = (
        f"Each rank had its own {listing(own, 6)}: {_fate(before, ranks)}." if own else "The tracked state is the same."
    )
    data = data or "with a DistributedSampler and the same global batch, each step has the same samples as before."
    return (
        f"The run was saved on {before} ranks and resumes on {ranks}, so its random numbers and its rounding are not "
        f"exact from here on. {state} {data[0].upper()}{data[1:]}"
    )


def _fate(before: int, now: int) -> str:
    return f"those from rank {now} on are dropped" if now < before else f"the ranks from {before} on get rank 0's"
