"""Chooses the boundaries that a drill resumes from."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple


class Place(NamedTuple):
    """A boundary. No two of a run are equal."""

    phase: int
    step: int
    epoch: int
    batch: int
    passes: int
    in_pass: bool
    closed: bool = False
    """Not a boundary, but the end of the run."""


def resume_points(places: Sequence[Place], learned_at: int | None = None) -> list[Place]:
    """As few as show the usual faults, since each costs a start of the script. Empty if there is no step to repeat.

    One comes early, which leaves time for a fault to show. One is in the second epoch, after the code between epochs
    has run just once: that is out of step with every period. And one is in the last phase. They come once the weights
    have changed, if a step follows that.
    """
    usable = [here for here, then in itertools.pairwise(places) if here.step and then.step > here.step]
    if not usable:
        return []
    usable = [each for each in usable if each.step >= (learned_at or 0)] or usable
    steps, idle = places[-1].step, usable[0].step - 1
    early = [each for each in usable if each.step <= (idle + steps) / 2] or usable
    in_second = [each for each in usable if each.epoch == 1]
    if in_second and in_second[-1] in early:
        early, in_second = in_second, []
    chosen = [_nearest([each for each in early if not each.epoch] or early, idle + (steps - idle) / 4)]
    if later := [each for each in in_second or usable if each.step > chosen[0].step]:
        chosen.append(_nearest(later, idle + (steps - idle) * 0.6))
    if chosen[-1].phase < usable[-1].phase:
        last_phase = [each for each in usable if each.phase == usable[-1].phase]
        chosen.append(_nearest(last_phase, (last_phase[0].step + steps) / 2))
    return chosen


def _nearest(places: Sequence[Place], step: float) -> Place:
    """Best is the middle of a pass, at a step that the usual periods (accumulation, decay) do not divide."""
    in_a_pass = [each for each in places if each.batch] or places
    return min(in_a_pass, key=lambda each: (math.gcd(each.step, 30) > 1, each.step == 1, abs(each.step - step)))
