"""The drill inside the script: reports the state at every boundary, and saves and halts where it is told to."""

import time
from collections.abc import Sequence
from typing import Any

from pillion.plugins.view import RunView
from pillion.rehearsal import variables
from pillion.rehearsal.places import Place
from pillion.rehearsal.plan import Plan
from pillion.rehearsal.probe import Probe, script_error
from pillion.run.checkpoints.audit import is_measured
from pillion.run.options import Options
from pillion.state import digests
from pillion.store.info import CheckpointInfo
from pillion.store.retention import Retention

# How far a drill goes when it is not told: so many steps, and on through so many epochs if they fit into the seconds.
_STEPS, _EPOCHS, _SECONDS = 30, 3, 20.0


class DrillProbe(Probe):
    """The first start finds the drill's end, from `steps` or by itself. The others are told it as `halt_at`."""

    def __init__(
        self, plan: Plan, real: Options, *, steps: int | None = None, halt_at: Any = None, save_at: Any = None
    ) -> None:
        super().__init__(plan, real)
        self._steps = steps
        self._halt_at = Place(*halt_at) if halt_at else None
        self._save_at = Place(*save_at) if save_at else None
        self._warm_since = time.monotonic()

    def on_boundary(self, run: RunView) -> None:
        if not self.watching:
            return
        place = self._place()
        self._report(place)
        if place == self._save_at:
            run.save()
        if run.step <= 1:  # the first step pays for compiling
            self._warm_since = time.monotonic()
        if self._halt_at:
            done = place == self._halt_at or run.step > self._halt_at.step
        elif self._steps:
            done = run.step >= self._steps
        else:
            done = run.step >= _STEPS and self.inside.group.broadcast("drill", not self._epochs_are_near(run))
        if done:
            self.halt(run)

    def on_close(self, run: RunView) -> None:
        if self.watching and script_error() is None:
            self._report(self._place()._replace(closed=True))
            self.halt(run)

    def retain(self, policy: Retention, checkpoints: Sequence[CheckpointInfo]) -> None:
        """The next start goes back to `save_at`, and has to find the anchors and best checkpoints of that time."""
        if point := self._save_at:
            policy.pinned.update(
                each.name for each in checkpoints if each.step == point.step or (each.step < point.step and each.labels)
            )

    def _place(self) -> Place:
        cursor = self.inside.state.cursor
        return Place(len(cursor.phases), cursor.step, cursor.epoch, cursor.batch, cursor.passes, cursor.in_pass)

    def _report(self, place: Place) -> None:
        tracked = self.inside.tracked
        things = {name: each for name, each in tracked.things.items() if not _is_clock(name, each)}
        parts = tracked.encode(things)
        plain = {name: each for name, each in things.items() if type(each) in (bool, int, float)}
        objects = [each for part in parts.values() for _, each in part.objects.values()]
        self.tell(
            place=place,
            digests={path: each for name, part in parts.items() for path, each in digests.by_path(name, part).items()},
            values={path: repr(each) for path, each in (tracked.settings() | plain).items()},
            variables=variables.of_script(leave_out=[*things.values(), *objects]),
            batches=self.inside.state.steps_in_pass,
        )

    def _epochs_are_near(self, run: RunView) -> bool:
        """Whether going on is likely to show the code between two epochs, and soon."""
        length, loop = self.inside.state.steps_in_pass, self.inside.state.cursor.budget.loop
        if loop == "steps" or (run.epoch >= _EPOCHS and run.batch):
            return False
        if length is None and loop == "batches" and not run.epoch:
            return False  # a stream, which may have no end
        ahead = max(length - run.batch, 0) if length and run.batch > 1 else 0
        return (time.monotonic() - self._warm_since) * (1 + ahead / run.step) < _SECONDS


def _is_clock(name: str, value: Any) -> bool:
    return isinstance(value, float) and is_measured(name)
