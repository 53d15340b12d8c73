"""Finds out why the ranks stand still: one is behind, or they take uneven numbers of steps."""

import contextlib
import json
import threading
from collections.abc import Mapping
from typing import NamedTuple

from pillion import console
from pillion.errors import RankLost, listing
from pillion.run.ranks.keyvalue import UNEVEN, KeyValueGroup
from pillion.run.stage import LoopState

_LOOK_EVERY = 0.5
SAME_STEPS = (
    "Every rank has to take the same number of steps in each pass. Use a DistributedSampler, or cut each rank's data "
    "to the length of the shortest."
)


class Place(NamedTuple):
    """Where a rank stands."""

    step: int
    """The last one that it has begun."""
    collectives: int
    passes: int
    """Those that it has ended in this attempt."""
    last_pass_ended_at: int


class Stalls:
    """Owns a thread that posts this rank's place once it stands still. On rank 0, it then compares all places."""

    def __init__(self, group: KeyValueGroup, state: LoopState) -> None:
        self._group, self._state, self._closed = group, state, threading.Event()
        self._thread = threading.Thread(target=self._keep_looking, name="pillion-stalls", daemon=True)
        self._thread.start()

    def who_is_behind(self) -> str:
        """For a job that has stood still for some time."""
        places = self._places()
        if silent := [str(rank) for rank in range(self._group.size) if rank not in places]:
            return f"No word has come from rank {listing(silent, 8)}."
        least, most = (choose(each[:2] for each in places.values()) for choose in (min, max))
        if least == most:
            return f"All ranks are at step {most[0]}, and have begun the same collectives."
        behind = listing([str(rank) for rank, each in places.items() if each[:2] == least], 8)
        if least[0] < most[0]:
            return f"Rank {behind} is behind: at step {least[0]}, where others are at step {most[0]}."
        return f"Rank {behind} is behind: in step {most[0]}, it has not come to a collective that others have begun."

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _keep_looking(self) -> None:
        last, looks = None, 0
        with contextlib.suppress(RankLost):
            while not self._closed.wait(_LOOK_EVERY):
                place = self._place()
                last, looks = place, looks + 1 if place and place == last else 0
                if looks == 1:
                    self._group.put(f"status/place/{self._group.rank}", place)
                is_due = looks > 2 and not looks & (looks - 1)  # ever more seldom, since a step may just be long
                if is_due and self._group.rank == 0 and (message := uneven(self._places())):
                    self._group.put(UNEVEN, message)
                    console.say(message)  # no rank may be in a place where it can raise
                    return

    def _place(self) -> Place | None:
        state = self._state
        return Place(state.stamp, self._group.collectives_begun(), *state.last_pass) if state.has_trained else None

    def _places(self) -> dict[int, Place]:
        posted = ((rank, self._group.peek(f"status/place/{rank}")) for rank in range(self._group.size))
        return {rank: Place(*json.loads(each)) for rank, each in posted if each}


def uneven(places: Mapping[int, Place]) -> str | None:
    """An old place still tells the truth: steps that were begun stay begun."""
    ended = {each[2:]: rank for rank, each in reversed(list(places.items())) if each.passes}
    for (passes, end), short in sorted(ended.items()):
        for rank, each in places.items():
            further = each.last_pass_ended_at if each.passes == passes else each.step if each.passes < passes else 0
            if further > end:
                return (
                    f"Rank {short} ended a pass at step {end}, and rank {rank} went on to step {further}. {SAME_STEPS}"
                )
    return None
