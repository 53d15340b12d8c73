"""The one rule for which checkpoints stay."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

from pillion.store.checkpoint import SavedCheckpoint


@dataclass
class Retention:
    """What plugins may adjust before old checkpoints are removed."""

    keep: int = 3
    """The newest healthy resume points."""
    keep_every: int | None = None
    """Also keep the resume points whose step is a multiple of this."""
    pinned: set[str] = field(default_factory=set)
    """Names that stay, whatever else is true of them."""
    outranked: set[str] = field(default_factory=set)
    """Names of `best` checkpoints that may go. One that no plugin speaks for stays."""


def expendable(checkpoints: Sequence[SavedCheckpoint], policy: Retention) -> list[SavedCheckpoint]:
    """`checkpoints` come oldest first."""
    points = _distinct([each for each in checkpoints if each.is_resume_point])
    kept = points[-max(policy.keep, 1) :]
    if policy.keep_every:
        kept += [each for each in points if each.step % policy.keep_every == 0]
    kept += [each for each in checkpoints if each.kind == "best" and each.name not in policy.outranked]
    kept += [each for each in checkpoints if each.name in policy.pinned]
    # For the post-mortem, the last of each.
    kept += [each for each in checkpoints if each.kind == "crash"][-1:]
    kept += [each for each in checkpoints if each.kind in ("resume", "final") and not each.healthy][-1:]
    # A `final` checkpoint, for as long as it is what "latest" means.
    kept += [each for each in checkpoints if each.kind in ("resume", "final") and each.healthy][-1:]
    names = {each.name for each in kept}
    names.update(name for each in kept if each.kind == "resume" for name in each.outline["needs"])
    return [each for each in checkpoints if each.name not in names]


def _distinct(points: list[SavedCheckpoint]) -> list[SavedCheckpoint]:
    """Drop a resume point that a later one of the same step replaces, as at an epoch's last batch and at its end."""

    def replaced(older: SavedCheckpoint, newer: SavedCheckpoint) -> bool:
        return older.step == newer.step and (older.epoch == newer.epoch or older.outline["batch"] > 0)

    return [each for each, newer in itertools.pairwise(points) if not replaced(each, newer)] + points[-1:]
