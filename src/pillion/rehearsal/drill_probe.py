"""The drill inside the script: reports the state at every boundary, and saves and halts where it is told to."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from pillion.clocks import is_measured
from pillion.frameworks import repeatable
from pillion.plugins.view import RunView
from pillion.rehearsal.places import Place
from pillion.rehearsal.plan import Plan
from pillion.rehearsal.probe import Probe, script_error
from pillion.run.options import Options
from pillion.script import advice
from pillion.script.look import Looks
from pillion.state import digests, health
from pillion.store.info import CheckpointInfo
from pillion.store.retention import Retention

# How far a drill goes when it is not told: so many steps, and on through so many epochs if they fit into the seconds.
_STEPS, _EPOCHS, _SECONDS = 30, 3, 20.0
# It also waits so many seconds for the weights to change, and then takes so many steps more.
_SECONDS_TO_LEARN, _STEPS_OF_LEARNING = 60.0, 20


class DrillProbe(Probe):
    """The first start finds the drill's end, from `steps` or by itself. The others are told it as `halt_at`."""

    def __init__(
        self, plan: Plan, real: Options, *, steps: int | None = None, halt_at: Any = None, save_at: Any = None,
        deterministic: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(plan, real)
        self._deterministic = deterministic
        self._ask_for_kernels()
        self._steps = steps
        self._halt_at = Place(*halt_at) if halt_at else None
        self._save_at = Place(*save_at) if save_at else None
        self._warm_since = time.monotonic()
        self._first_weights: list[int] | None = None
        self._learned_at: int | None = None

    def on_start(self, run: RunView) -> None:
        super().on_start(run)
        self._looks = Looks(self.inside.tracked)

    def tracked_parts(self, run: RunView) -> Mapping[str, Any]:
        self._ask_for_kernels()  # again, since set-up code may have turned on cuDNN's benchmark
        self._looks.enter_loop()
        return {}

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
            goes_on = self._waits_for_learning(run) or self._epochs_are_near(run)
            done = run.step >= _STEPS and self.inside.group.broadcast("drill", not goes_on)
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

    def _ask_for_kernels(self) -> None:
        if self._deterministic:
            repeatable.deterministic()

    def _place(self) -> Place:
        cursor = self.inside.state.cursor
        return Place(len(cursor.phases), cursor.step, cursor.epoch, cursor.batch, cursor.passes, cursor.in_pass)

    def _report(self, place: Place) -> None:
        tracked = self.inside.tracked
        things = {name: each for name, each in tracked.things.items() if not _is_clock(name, each)}
        parts = tracked.encode(things)
        plain = {name: each for name, each in things.items() if type(each) in (bool, int, float)}
        if self._learned_at is None:
            weights = list(digests.of_arrays(each for _, each in health.watched(parts) if each.role != "moments"))
            self._first_weights = self._first_weights or weights
            self._learned_at = None if weights == self._first_weights else place.step
        self.tell(
            place=place,
            digests={path: each for name, part in parts.items() for path, each in digests.by_path(name, part).items()},
            values={path: repr(each) for path, each in (tracked.settings() | plain).items()},
            variables=self._variables(),
            has_learned=self._learned_at is not None,
            batches=self.inside.state.steps_in_pass,
        )

    def _variables(self) -> dict[str, tuple[str, str, int]]:
        """By label: a sample's digest, how to call the variable, and its `Seen.rank`."""
        data = self.inside.run_state.data_pass
        self._looks.meet(data.reached if data else ())
        return {
            label: (each.mark.digest, advice.named(each) if each.role == "stateful" else each.variable.name, each.rank)
            for label, each in self._looks.take(waits=True, with_scratch=True)[1].items()
        }

    def _waits_for_learning(self, run: RunView) -> bool:
        is_due = self._learned_at is None or run.step < self._learned_at + _STEPS_OF_LEARNING
        return is_due and bool(self._first_weights) and time.monotonic() - self._warm_since < _SECONDS_TO_LEARN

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
