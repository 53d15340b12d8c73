"""Tells the differences that unrepeatable kernels make in a resume's metrics from those that lost state makes.

In doubt it is lost state. Rounding is tiny where it first shows, and leaves counts and learning rates alone.
"""

import itertools
import math

_ON_A_CPU = 1e-5, 1e-4
"""The share of a metric's size by which it may differ: at the first step that differs at all, and at the later ones."""
_ON_AN_ACCELERATOR = 1e-3, math.inf
"""TF32 and half precision blow a last bit up at once, and training then spreads it until it says nothing any more."""
_NEVER_ROUNDED = ("lr/", "progress/")
_DRIFT = 5
"""A difference that grows in one direction for so many values in a row is no noise."""


class Rounding:
    """Sees each difference in the order of the steps, from the first."""

    def __init__(self, step: int, name: str, *, on_cpu: bool) -> None:
        self.first_step, self._first_name, self._on_cpu = step, name, on_cpu
        self._course: list[float] = []
        """The first differences of the metric that differed first."""

    def explains(self, step: int, name: str, before: float, now: float, usual_size: float) -> bool:
        """`usual_size` is that of the metric, so that a value near zero is not held to a tighter bound."""
        at_first, later = _ON_A_CPU if self._on_cpu else _ON_AN_ACCELERATOR
        share = at_first if step == self.first_step else later
        if name.startswith(_NEVER_ROUNDED):
            return False
        if share == math.inf:
            return True
        is_count = before.is_integer() and now.is_integer()
        if is_count or not math.isfinite(now - before) or abs(now - before) > share * max(abs(before), usual_size):
            return False
        if name == self._first_name and len(self._course) < _DRIFT:
            self._course.append(now - before)
        return len(self._course) < _DRIFT or not all(b / a > 1 for a, b in itertools.pairwise(self._course))
