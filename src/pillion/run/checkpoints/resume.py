"""Brings a script that runs again from its top back to where the run stood. `docs/resume.md` has the rules."""

from collections.abc import Mapping
from typing import Any

from pillion.errors import StateMismatch, listing
from pillion.frameworks import generators
from pillion.run.checkpoints import edits
from pillion.run.checkpoints.find import ResumePoint
from pillion.run.cursor import Budget
from pillion.run.session import Session
from pillion.state import config
from pillion.state.decode import decode_part
from pillion.state.restore import Restoration, Restorer
from pillion.state.snapshot import OWN_PART
from pillion.store.checkpoint import ArrayReader


class Resume:
    def __init__(self, session: Session) -> None:
        self._session, self._tracked = session, session.tracked
        self._origin = session.attempt.origin
        self._edits: edits.EditWatch | None = edits.EditWatch()
        self._phase = 0
        """The phase that the script's next outermost loop is expected to repeat."""
        self._phases = len(self._origin.latest.cursor().phases) if self._origin.latest else 0
        self._overtook: Budget | None = None
        if point := self._upcoming():
            session.cursor = point.cursor()

    def track(self, things: Mapping[str, Any]) -> None:
        tracked, point = self._tracked, self._upcoming()
        before = dict(tracked.things)
        # Between two phases, what is tracked already must stay as the first of them left it.
        things = {name: each for name, each in things.items() if not (name in before and before[name] is each)}
        parts = tracked.add(things)
        built = {name: edits.settings(name, part, things[name]) for name, part in parts.items()}
        try:
            saved = self._saved_names(point, things) if point else []
            tracked.note_signatures(parts, point.own["signatures"] if point else {})
            if point:
                tracked.in_set_up = True
                tracked.restore(point.checkpoint, saved, point.own)
        except BaseException:
            tracked.things.clear()
            tracked.things.update(before)
            tracked.watch(tracked.encode())
            raise
        finally:
            tracked.in_set_up = False
        first = {name: point.own["settings"].get(name, {}) for name in saved} if point else {}
        self._session.settings.update(built | first)
        restored = tracked.encode(saved)
        for name, part in restored.items():
            now = edits.settings(name, part, tracked.things[name])
            changed = self._session.attempt.config_changed
            if message := edits.overridden(first[name], built[name], now, config_changed=changed):
                self._session.warn(message)
        if self._edits:
            self._edits.note(restored, tracked.things)

    def track_for_plugin(self, parts: Mapping[str, Any]) -> None:
        saved = point.checkpoint.parts if (point := self._upcoming()) else []
        if new := {name: each for name, each in parts.items() if name in saved and name not in self._tracked.things}:
            self.track(new)
            self._tracked.of_plugins.update(new)

    def enter(self, budget: Budget) -> bool:
        """Put the state where the loop's phase left it. False if the loop is a new phase, with nothing to put back."""
        session, latest = self._session, self._origin.latest
        if self._overtook:
            session.warn(
                f"{self._overtook} matches no earlier loop, so it took up the run in a later phase. The code between "
                f"it and {budget} may now have had its effect twice. Keep the budgets of finished phases as they were, "
                "and do not compute them from run.step."
            )
            self._overtook = None
        if latest is None or self._phase >= self._phases:
            return False
        session.window.discard()
        cursor = latest.cursor()
        index = cursor.match(budget, self._phase)
        if index is not None and index < self._phases - 1:
            self._phase = index + 1
            if point := self._origin.earlier.get(index):
                self._restore(point)
            session.cursor.ending = "finish"  # however it ended then, it yields nothing now
            return True
        self._restore(latest)
        session.cursor.take_up(budget)
        spent = session.cursor.is_spent(budget)
        if index is None and self._phase < self._phases - 1 and not spent:
            self._overtook = budget
        self._phase = self._phase + 1 if spent and index is None else self._phases
        if self._phase == self._phases:
            self._warn_about_untracked(latest)
            if spent or not session.cursor.in_epoch:
                self._arrive()
        return True

    def rewind(self, index: int) -> None:
        """To the state that the code after this opening first ran with."""
        session = self._session
        self._tracked.rewind(session.openings[index])
        session.cursor.step, session.cursor.batch = session.opening_counts[index]

    def seek(self) -> None:
        """The head has run again. Move the data, drop what the head did, and last of all set the generators."""
        session, latest = self._session, self._origin.latest
        assert latest and session.data
        cursor = session.cursor
        if (position := self._read_own(latest, "pass", None)) is not None:
            session.carried.forget_assumptions()
            self.rewind(-1)
            if problem := session.data.resume(position):
                session.auditor.data_differs = True
                session.warn(f"The resume is not exact: {problem}")
        self._restore(latest, carried=False)
        cursor.step, cursor.batch = session.cursor.step, session.cursor.batch
        session.cursor = cursor
        session.window.discard()
        self._arrive()

    def require_arrival(self) -> None:
        if self._session.retracing:
            raise StateMismatch(
                f"{self._session.view.path} was saved inside run.batches, which this epoch no longer reaches. "
                "Either the loop has changed, or the code before run.batches decides by the weights, which are now "
                "those of the middle of the epoch. Move that decision after run.batches."
            )

    def _upcoming(self) -> ResumePoint | None:
        if self._phase < self._phases - 1:
            return self._origin.earlier.get(self._phase)
        return self._origin.latest if self._phase < self._phases else None

    def _arrive(self) -> None:
        self._session.retracing = False
        self._session.previous = self._session.cursor.step, self._session.cursor.epoch

    def _saved_names(self, point: ResumePoint, things: Mapping[str, Any]) -> list[str]:
        there, allowed = point.checkpoint.parts, self._session.options.allow_change
        if new := [name for name in things if name not in there and not config.is_allowed(name, allowed)]:
            raise StateMismatch(
                f"{point.checkpoint.path} has no part {listing(new)}. Its parts are: {listing(there, 30)}. To go on "
                f"with the value that it has now, pass allow_change={[*allowed, *new]}."
            )
        return [name for name in things if name in there]

    def _warn_about_untracked(self, point: ResumePoint) -> None:
        allowed = self._session.options.allow_change
        dropped = [name for name in point.checkpoint.parts if name not in self._tracked.things]
        if dropped := [name for name in dropped if not config.is_allowed(name, allowed)]:
            self._session.warn(
                f"The checkpoint holds {listing(dropped)}, which the script no longer tracks: it is not restored, and "
                f"later checkpoints will lack it. If that is meant, add it to allow_change."
            )

    def _restore(self, point: ResumePoint, *, carried: bool = True) -> None:
        session, tracked, own = self._session, self._tracked, point.own
        watch, self._edits = self._edits, None
        message = watch.check(tracked.encode(), tracked.things) if watch else None
        tracked.restore(point.checkpoint, [name for name in tracked.things if name in point.checkpoint.parts], own)
        session.hooks.load_state_dict(self._read_own(point, "plugins", session.hooks.state_dict()))
        session.cursor = point.cursor()
        session.openings, session.opening_counts = list(own["openings"]), list(own["opening_counts"])
        session.scores = point.checkpoint.step, dict(point.checkpoint.metrics)
        if carried:
            session.carried.load_state_dict(own["carried"])
        generators.set_global_states(own["generators"])
        if message:
            # A `run.once` around the edit has had no effect, and should still be there when the user moves it.
            session.once &= {*(self._origin.latest or point).own["once"], *self._origin.epilogue.get("once", ())}
            session.warn(message)

    def _read_own(self, point: ResumePoint, key: str, live: Any) -> Any:
        rank = self._session.group.rank
        with ArrayReader(point.checkpoint, rank) as reader:
            saved = decode_part(point.checkpoint.part(OWN_PART, rank), reader)[key]
            return Restorer(self._tracked, Restoration(str(point.checkpoint.path)), (key,)).plan_anew(saved, live)()
