"""The order in which metrics are shown where there is no room for all."""

from enum import IntEnum

from pillion.events import Scores, Stats
from pillion.history.outline import Outline

_MONITORS = ("grad/", "weight/", "lr/", "update/", "progress/")


class Interest(IntEnum):
    LOSS = 0
    SCORE = 1
    LOGGED = 2
    MONITORED = 3
    MEASURED = 4


def ranked(outline: Outline) -> dict[str, Interest]:
    found = {name: _interest(name, kind) for name, kind in outline.names().items()}
    # Of a monitor's figures, the totals come before those of single tensors.
    return dict(sorted(found.items(), key=lambda pair: (pair[1], pair[1] == Interest.MONITORED and pair[0].count("/"))))


def _interest(name: str, kind: str) -> Interest:
    if kind in (Scores.type, Stats.type):
        return Interest.SCORE if kind == Scores.type else Interest.MEASURED
    if name.startswith(_MONITORS):
        return Interest.MONITORED
    return Interest.LOSS if "loss" in name.lower() else Interest.LOGGED
