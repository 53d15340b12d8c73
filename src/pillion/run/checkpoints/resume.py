"""Brings a script that runs again from its top back to where the run stood. `docs/resume.md` has the rules."""

from collections.abc import Mapping, Sequence
from typing import Any

from pillion.errors import StateMismatch, listing
from pillion.frameworks import generators
from pillion.frameworks.adapter import MISSING
from pillion.group import Group
from pillion.run.checkpoints import edits, rank_count
from pillion.run.checkpoints.find import ResumeSource
from pillion.run.checkpoints.restored import Restored
from pillion.run.checkpoints.run_state import ResumePoint, RunState
from pillion.run.checkpoints.steering import Steering
from pillion.run.cursor import Budget
from pillion.run.record.notices import Notices
from pillion.state import config, overrides
from pillion.state.tracked import Tracked

_SAME_COUNT = "each rank goes on at the same batch count of its pass, so samples may be skipped or seen twice."


class Resume:
    """Knows which checkpoint the script has to meet next, and restores from it at three points.

    `track` restores what is passed to it. `enter` undoes what set-up code has changed since, and `seek` what the head
    of the interrupted epoch has.
    """

    def __init__(
        self, source: ResumeSource, run_state: RunState, tracked: Tracked, notices: Notices, group: Group,
        allow_change: Sequence[str], steering: Steering,
    ) -> None:  # fmt: skip
        self._source, self._run_state, self._tracked, self._notices = source, run_state, tracked, notices
        self._allow_change, self.steering = allow_change, steering
        self._cursor, self._group = run_state.cursor, group
        self._restored = Restored(tracked, group.rank)
        self._phases = len(source.latest.cursor().phases) if source.latest else 0
        self._phase = 0
        """The phase that the script's next outermost loop is expected to repeat."""
        self._overtook: Budget | None = None
        """A loop that matched no saved phase, and so went on with the last one while earlier ones were still due."""
        self._passes_skipped = 0
        self.has_caught_up = False
        """After `enter`: whether the script is now where the run stood. If not, a later loop or `seek` gets there."""
        if point := self._upcoming():
            self._cursor.load(point.own["cursor"])

    def track(self, things: Mapping[str, Any], *, of_plugin: bool = False) -> None:
        tracked, point = self._tracked, self._upcoming()
        # Between two phases, what is tracked already must stay as the first of them left it.
        things = {name: each for name, each in things.items() if tracked.things.get(name, MISSING) is not each}
        with tracked.all_or_none():
            parts = tracked.add(things, of_plugin=of_plugin)
            built = {name: edits.settings(name, part, things[name]) for name, part in parts.items()}
            saved = self._saved_names(point, things) if point else []
            if point:
                rank_count.require_shared_weights(point.checkpoint, saved, self._group.size, self._allow_change)
            tracked.note_set_up(parts, built, point.own if point else None)
            if not point:
                return
            self.steering.before_restore(point, parts, built)
            restored = self._restored.at_track(point, saved)
        self._restored.let_change(self.steering.after_restore(point, restored))

    def track_for_plugin(self, parts: Mapping[str, Any]) -> None:
        """Restores a plugin's parts ahead of the loop, if the checkpoint has them."""
        saved = point.checkpoint.parts if (point := self._upcoming()) else []
        if new := {name: each for name, each in parts.items() if name in saved and name not in self._tracked.things}:
            self.track(new, of_plugin=True)

    def enter(self, budget: Budget) -> bool:
        """Puts the state where the loop's phase left it. False if the loop is a new phase, with nothing to put back."""
        cursor, latest = self._cursor, self._source.latest
        if self._overtook:
            self._notices.warn(
                f"{self._overtook} matches no earlier loop, so it took up the run in a later phase. The code between "
                f"it and {budget} may now have had its effect twice. Keep the budgets of finished phases as they were, "
                "and do not compute them from run.step."
            )
            self._overtook = None
        if latest is None or self._phase >= self._phases:
            return False
        index = latest.cursor().match(budget, self._phase)
        if index is not None and index < self._phases - 1:
            self._phase = index + 1
            if point := self._source.earlier.get(index):
                self._restore(point)
            cursor.ending = "finish"  # however it ended then, it yields nothing now
            return True
        self._restore(latest)
        cursor.take_up(budget)
        spent = cursor.is_spent(budget)
        if index is None and self._phase < self._phases - 1 and not spent:
            self._overtook = budget
        self._phase = self._phase + 1 if spent and index is None else self._phases
        if self._phase == self._phases:
            self._warn_about_untracked(latest)
            self.has_caught_up = spent or not cursor.in_epoch
            if self.has_caught_up:
                self._warn_about_ranks(None)
                self.steering.apply()
        return True

    def rewind_epoch(self) -> None:
        """The head of the interrupted epoch is about to run again, and must see what it first saw."""
        self._run_state.rewind(0)

    def skip_finished_pass(self) -> bool:
        """True for a pass that the epoch had completed. The code after it then sees what it first saw, too."""
        if self._passes_skipped == self._cursor.passes:
            return False
        self._passes_skipped += 1
        self._run_state.rewind(2 * self._passes_skipped)  # the end of that pass
        return True

    def seek(self) -> None:
        """The head has run again. Moves the data, drops what the head did, and last of all sets the generators."""
        run_state, latest = self._run_state, self._source.latest
        assert latest and run_state.data_pass
        taken_up = self._cursor.to_dict()  # with the budget that the script gives now
        problem = None
        if (position := latest.read("pass", self._tracked, None)) is not None:
            run_state.data_state.forget_assumptions()
            run_state.rewind(-1)  # the start of the interrupted pass
            problem = run_state.data_pass.resume(position)
        if not self._source.has_ranks(self._group.size):
            self._warn_about_ranks(problem or (position and _SAME_COUNT))
        elif problem:
            self._notices.data_not_exact(problem)
        self._restore(latest, data_state=False)
        self._cursor.load(taken_up | {"step": self._cursor.step, "batch": self._cursor.batch})
        self.steering.apply()

    def _upcoming(self) -> ResumePoint | None:
        if self._phase < self._phases - 1:
            return self._source.earlier.get(self._phase)
        return self._source.latest if self._phase < self._phases else None

    def _restore(self, point: ResumePoint, *, data_state: bool = True) -> None:
        edited = self._restored.again(point)
        for hooks in self._tracked.framework_hooks():
            hooks.load_reducers(point.own.get("reducers"), lambda: self._restored.again(point))
        self._run_state.load(point, data_state=data_state)
        # A new rank has none saved, and keeps its own through the epoch's head, which runs with rank 0's.
        point.own["generators"] = point.own["generators"] or generators.global_states()
        if edited:
            # A `run.once` around the edit has had no effect, and should still be there when the user moves it.
            self._run_state.once &= self._source.once()
            self._notices.warn(edits.undone(edited))

    def _saved_names(self, point: ResumePoint, things: Mapping[str, Any]) -> list[str]:
        there, allowed = point.checkpoint.parts, self._allow_change
        if new := [name for name in things if name not in there and not config.is_allowed(name, allowed)]:
            raise StateMismatch(
                f"{point.checkpoint.path} has no part {listing(new)}. Its parts are: {listing(there, 30)}. To go on "
                f"with the value that it has now, pass allow_change={[*allowed, *new]}"
                + overrides.advice(overrides.ALLOW_CHANGE, new)
            )
        return [name for name in things if name in there]

    def _warn_about_ranks(self, data: str | None) -> None:
        if (latest := self._source.latest) and not self._source.has_ranks(self._group.size) and self._group.rank == 0:
            self._notices.warn_once(rank_count.warning(latest.checkpoint, self._group.size, data))

    def _warn_about_untracked(self, point: ResumePoint) -> None:
        names = point.own.get("names", point.checkpoint.parts)  # another rank may track other parts
        dropped = [name for name in names if name not in self._tracked.things]
        if dropped := [name for name in dropped if not config.is_allowed(name, self._allow_change)]:
            self._notices.warn(
                f"The checkpoint holds {listing(dropped)}, which the script no longer tracks: it is not restored, and "
                "later checkpoints will lack it. If that is meant, add it to allow_change"
                + overrides.advice(overrides.ALLOW_CHANGE, dropped)
            )
