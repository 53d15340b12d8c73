"""How an outermost loop begins and ends: by its budget, by `break`, or by a pause."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NoReturn

from pillion import console
from pillion.errors import UsageError, listing
from pillion.run.checkpoints.checkpointer import PendingSave
from pillion.run.checkpoints.resume import Resume
from pillion.run.checkpoints.saver import Saver
from pillion.run.checkpoints.startup_checks import StartupChecks
from pillion.run.cursor import Budget
from pillion.run.decisions import Decisions
from pillion.run.session import Session
from pillion.run.signals import Signals


@dataclass
class EarlyExit:
    """A loop was left early. Whether by `break` or by an exception shows only in what the script does next."""

    counts: tuple[int, int, int]
    """Step, epoch and batch, should it have been an exception."""
    staged: PendingSave | None = None
    error: Exception | None = None
    """Raised while the generator was being closed, where Python would swallow it."""


class Phases:
    def __init__(self, session: Session, signals: Signals, leave_paused: Callable[[], NoReturn]) -> None:
        self._session, self._signals, self._leave_paused = session, signals, leave_paused
        self.saver = session.view._saver = Saver(session)  # noqa: SLF001
        self.resume = session.view._resume = Resume(session)  # noqa: SLF001
        self.vigil = StartupChecks(session, self.saver)
        self.decisions = Decisions(session, self.saver)
        self.active: Budget | None = None
        self.entered: list[Budget] = []
        self.departure: EarlyExit | None = None
        self.has_trained = False
        self.broke_off = False
        """Whether the last loop was left by `break`."""
        self.on_decided: Callable[[bool], None] = lambda _: None
        """Called when it is clear whether a finished run trains on."""

    @contextlib.contextmanager
    def outermost(self, budget: Budget) -> Iterator[bool]:
        """Yields whether the loop has anything to do."""
        session = self._session
        has_work = self._enter(budget)
        self.active, session.training = budget, has_work
        try:
            if has_work and not session.retracing:
                self.go_live()
            yield has_work
        except BaseException:
            self.depart(outermost=True)
            raise
        else:
            if has_work:
                self._end()
        finally:
            self.active = None
            session.training = session.tracked.in_loop = self._signals.can_wait = False
            session.close_data()
            if self.departure:
                self._signals.repeat_soon()
        if session.requests.pause and has_work:
            self._leave_paused()

    def can_follow(self, budget: Budget) -> bool:
        return all(budget.follows(earlier) for earlier in self.entered)

    def require_none_active(self, budget: Budget) -> None:
        if self.active:
            inner = (
                "For a fixed number of steps in each epoch, use run.batches(range(n)). "
                if self.active.loop == "epochs"
                else ""
            )
            if budget.loop == "batches":
                inner = "To stop after a number of steps, use run.batches(data, steps=n) alone. "
            raise UsageError(
                f"{budget} cannot run inside {self.active}. {inner}If that loop was meant to be over, end it with "
                "run.finish()."
            )

    def _enter(self, budget: Budget) -> bool:
        session = self._session
        self.require_none_active(budget)
        self.settle()
        if not self.can_follow(budget):
            raise _not_a_phase(budget, f"comes after {self.entered[-1]}", retry=self.broke_off)
        session.window.discard(session.logged_before)
        self._track_plugin_parts()
        repeats = self.resume.enter(budget)
        cursor = session.cursor
        if not repeats and cursor.ending != "stop":
            session.close_window()
            if self.entered and (budget.steps or budget.epochs) and budget.is_reached(cursor.step, cursor.epoch):
                raise _not_a_phase(budget, f"begins at step {cursor.step} and epoch {cursor.epoch}")
            cursor.begin_phase(budget, self.saver.last)
            session.openings, session.opening_counts = [], []
            session.previous = cursor.step, cursor.epoch
        self.entered.append(budget)
        has_work = not cursor.is_spent(budget) or (not repeats and cursor.ending != "stop")
        if has_work or not session.retracing:
            self.on_decided(has_work)
        return has_work

    def _track_plugin_parts(self) -> None:
        session, tracked = self._session, self._session.tracked
        for hook in session.hooks.tracked_parts:
            things = hook(session.view)
            if taken := things.keys() & (tracked.things.keys() - tracked.of_plugins):
                raise UsageError(f"A plugin saves a part named {listing(taken)}. Track yours under another name.")
            tracked.add({name: value for name, value in things.items() if name not in tracked.things})
            tracked.of_plugins.update(things)

    def go_live(self) -> None:
        """From here on, every step is new."""
        session = self._session
        self._signals.install()
        self._signals.can_wait = self.has_trained = session.tracked.in_loop = True
        self.broke_off, session.logged_before = False, set()
        session.tracked.watch(session.tracked.encode())
        for hooks in session.tracked.framework_hooks() if session.hooks.on_update else ():
            hooks.before_update = session.before_update
        for hook in session.hooks.on_loop:
            hook(session.view)
        self.vigil.begin()
        if position := session.position():  # marks the end of set-up
            session.journal.append(position)

    def complete_step(self) -> None:
        session = self._session
        cursor = session.cursor
        cursor.step += 1
        cursor.batch += cursor.in_pass
        session.in_step = False
        if session.requests.any:
            for hooks in session.tracked.framework_hooks():
                hooks.end_step()
        session.close_window()
        for hook in session.hooks.on_step:
            hook(session.view)

    def pause(self) -> NoReturn:
        self.saver.make_durable(self.saver.stage("resume"))
        self._leave_paused()

    def depart(self, *, outermost: bool = False) -> None:
        """Runs while a generator is being closed. Does what a `break` needs, in a way that can be taken back."""
        session, cursor = self._session, self._session.cursor
        if session.closed or not session.is_own_process():
            return
        departure = self.departure = self.departure or EarlyExit((cursor.step, cursor.epoch, cursor.batch))
        try:
            self.resume.require_arrival()
            if session.in_step:
                self.complete_step()
            if outermost:
                session.close_window()
                if cursor.phases[-1].budget.loop == "epochs" and cursor.in_epoch:
                    cursor.end_epoch()
                session.close_data()
                departure.staged = self.saver.stage("final", alone=True)  # an exception may have hit this rank only
        except Exception as error:
            departure.error = departure.error or error

    def settle(self) -> None:
        """The script has gone on, so it was a `break`."""
        departure, self.departure = self.departure, None
        if departure and departure.error:
            raise departure.error
        if departure and departure.staged:
            self.broke_off = True
            with self._signals.held():
                self.saver.make_durable(departure.staged)
            self.saver.deliver()
        if departure and not self.active and self._session.requests.pause:
            self._leave_paused()

    def retract(self) -> None:
        """It was an exception, and the step that it cut short does not count."""
        departure, self.departure = self.departure, None
        if departure:
            cursor = self._session.cursor
            cursor.step, cursor.epoch, cursor.batch = departure.counts

    def _end(self) -> None:
        session = self._session
        session.requests.save = False
        self.saver.make_durable(self.saver.stage("resume"))
        session.give_warnings()
        self.saver.deliver()
        self.vigil.require_change()
        if session.cursor.ending == "stop" and session.group.rank == 0:
            console.say(f"stopped early at step {session.cursor.step}: {session.requests.reason}")


def _not_a_phase(budget: Budget, where: str, *, retry: bool = False) -> UsageError:
    return UsageError(
        f"{budget} {where}, so it cannot be a new phase: budgets are totals for the run. For several passes, write "
        "`for epoch in run.epochs(n):` around run.batches, not a plain range. For a second phase, give a larger total."
        + " To retry after an error, catch it inside the step, or outside the `with` block."
        * retry
    )
