"""What the page marks on a run's curves, beside its attempts and rollbacks."""

import itertools
from typing import Any

from pillion.events import Saved, Skip
from pillion.history.outline import Outline
from pillion.store.checkpoint import readable

MOST_MARKS = 2000
"""Of one kind. Where there are more, one stands for each stretch of the run that has any."""
_MOST_REASON = 300


def of(outline: Outline) -> dict[str, Any]:
    # A resume point's own event comes after its place in the journal, so only the next attempt's start has it.
    saves = [*outline.steps_of(Saved), *(segment.start.step for segment in outline.segments if segment.start.parent)]
    stretch = _stretch(saves)
    return {
        "saves": sorted({step // stretch: step for step in saves}.values()),
        "skips": _skips(outline.events(Skip)),
        "chosen": _chosen(outline),
    }


def _stretch(steps: list[int]) -> int:
    return max(steps) // MOST_MARKS + 1 if len(steps) > MOST_MARKS else 1


def _skips(skips: list[Skip]) -> list[dict[str, Any]]:
    found, stretch = [], _stretch([each.step for each in skips])
    for _, group in itertools.groupby(skips, lambda skip: skip.step // stretch):
        together = list(group)
        reasons = "; ".join(dict.fromkeys(each.reason for each in together))
        reason = reasons if len(reasons) <= _MOST_REASON else f"{reasons[:_MOST_REASON]}…"
        found.append({"step": together[0].step, "last": together[-1].step, "count": len(together), "reason": reason})
    return found


def _chosen(outline: Outline) -> list[str]:
    """The metrics that `KeepBest` ranks by, in the order of the plugins."""
    checkpoints = readable(outline.folder.checkpoints, lambda _: None)  # `details` has warned of the damaged ones
    claims = [claim for each in checkpoints for claim in each.labels.get("best", ())]
    return list(dict.fromkeys(claim["metric"] for claim in sorted(claims, key=lambda claim: claim["order"])))
