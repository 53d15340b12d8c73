"""The three loops, and the boundary between their steps."""

import itertools
import time
import weakref
from collections.abc import Generator
from typing import Any

from pillion.data import passes
from pillion.errors import UsageError
from pillion.events import Epoch
from pillion.run.cursor import Budget
from pillion.run.loop.loop import Phases
from pillion.run.session import Requests, Session

_END = object()


class Loops:
    def __init__(self, session: Session, phases: Phases) -> None:
        self._session, self._phases = session, phases
        self._saver, self._resume, self._vigil = phases.saver, phases.resume, phases.vigil
        self._decisions = phases.decisions
        self._retraced = 0
        """Passes of this epoch that were complete before the interruption, and that the script has come by again."""
        self._held: list[weakref.ref[Generator[Any, None, None]]] = []

    def hand_out(self, loop: Generator[Any, None, None]) -> Generator[Any, None, None]:
        """Python closes a loop at `break` unless the script holds its iterator. Then `close_held` has to."""
        self._held = [*(each for each in self._held if each()), weakref.ref(loop)]
        return loop

    def close_held(self) -> None:
        for reference in reversed(self._held):
            if (loop := reference()) and loop.gi_suspended:
                loop.close()

    def boundary(self, budget: Budget) -> bool:
        """The state is whole: close the metrics, ask the plugins, act on the requests. False when the loop is to end.

        `Phases.complete_step` has counted the step. The checks before the calls keep an ordinary step cheap.
        """
        session = self._session
        cursor, window, view = session.cursor, session.window, session.view
        if self._phases.departure:  # an inner loop was left, and the script has gone on
            self._phases.settle()
        if window.values or window.media:
            session.close_window()
        for hook in session.hooks.on_boundary:
            hook(view)
        if window.values or window.media:  # what the plugins logged
            session.close_window()
        session.previous = cursor.step, cursor.epoch
        if cursor.step >= self._vigil.review_at:
            self._vigil.review()
        if requests := self._decisions.at_boundary(budget):
            self._act(requests, budget)
        return not cursor.is_spent(budget)

    def _act(self, requests: Requests, budget: Budget) -> None:
        cursor = self._session.cursor
        if requests.ending and cursor.ending != "stop":
            cursor.ending = requests.ending
        if cursor.is_spent(budget):
            return  # the end of the loop saves, and then pauses
        if requests.pause:
            self._phases.pause()
        if requests.save:
            self._saver.save()

    def steps(self, budget: Budget) -> Generator[int, None, None]:
        session = self._session
        with self._phases.outermost(budget) as has_work:
            while has_work and self.boundary(budget):
                session.in_step = True
                for hook in session.hooks.on_step_start:
                    hook(session.view)
                yield session.cursor.step
                self._phases.complete_step()

    def epochs(self, budget: Budget) -> Generator[int, None, None]:
        session = self._session
        with self._phases.outermost(budget) as has_work:
            while has_work and (session.retracing or self.boundary(budget)):
                self._open_epoch()
                try:
                    yield session.cursor.epoch
                finally:
                    self.close_held()
                self._resume.require_arrival()
                self._close_epoch()

    def batches(self, data: Any, budget: Budget, accumulate: int | None) -> Generator[Any, None, None]:
        session = self._session
        with self._phases.outermost(budget) as has_work:
            while has_work and (session.retracing or self.boundary(budget)):
                session.cursor.in_epoch = True
                passes.set_epoch(data, session.cursor.epoch)
                if not (yield from self._pass(data, budget, accumulate)):
                    break
                if not session.cursor.batch:
                    raise UsageError(
                        f"The data gave no item in epoch {session.cursor.epoch}: it is empty, or an iterator that is "
                        "used up. For more than one pass, give run.batches something that can be iterated again."
                    )
                self._end_pass()
                self._close_epoch()

    def epoch_batches(self, data: Any, accumulate: int | None) -> Generator[Any, None, None]:
        """`run.batches` inside `run.epochs`."""
        session = self._session
        if session.data:
            raise UsageError("run.batches cannot be nested in another run.batches. Iterate the inner data directly.")
        began = session.cursor.step
        try:
            if session.retracing and self._retraced < session.cursor.passes:
                self._retraced += 1
                self._resume.rewind(2 * self._retraced)
                return
            exhausted = yield from self._pass(data, session.cursor.phases[-1].budget, accumulate)
            if exhausted and session.cursor.step == began == session.opening_counts[-1][0]:
                message = "run.batches got no item: the data is empty, or an iterator that an earlier epoch used up."
                session.tell_once(message, session.warn)
        except BaseException:
            self._phases.depart()
            raise
        finally:
            if session.data and not session.closed:
                self._end_pass()
                self._note_opening()

    def _pass(self, data: Any, budget: Budget, accumulate: int | None) -> Generator[Any, None, bool]:
        """Returns whether the data ran out, as against the loop being told to end."""
        session = self._session
        current = self._open_pass(data, accumulate)
        while True:
            goes_on = self.boundary(budget) and not session.cursor.ending
            if not goes_on and not (budget.loop == "batches" and self._is_at_its_end(current)):
                return False
            began = time.perf_counter()
            items = current.items()
            item: Any = (list(itertools.islice(items, accumulate)) or _END) if accumulate else next(items, _END)
            if item is _END:
                return True
            session.in_step = True
            waited = time.perf_counter() - began
            for hook in session.hooks.on_item:
                if accumulate is None:
                    hook(session.view, item, waited)
                else:
                    for index in range(len(item)):  # a variable would keep the last one alive
                        hook(session.view, item[index], waited / len(item))
            for hook in session.hooks.on_step_start:
                hook(session.view)
            yield item
            del item  # or the last batch would live on while the next is loaded
            self._phases.complete_step()

    def _is_at_its_end(self, current: passes.Pass) -> bool:
        """A budget of steps that ends just as the data does completes that epoch."""
        return current.method in ("seek", "index") and self._session.cursor.batch == self._session.steps_in_pass

    def _open_pass(self, data: Any, accumulate: int | None) -> passes.Pass:
        session = self._session
        session.data = current = passes.Pass(data, session)
        session.steps_in_pass = None if current.length is None else -(-current.length // (accumulate or 1))
        if session.retracing:
            self._resume.seek()
            self._phases.go_live()
        else:
            session.cursor.in_pass = True
            self._note_opening()
        return current

    def _end_pass(self) -> None:
        self._session.close_data()
        self._session.carried.after_pass()
        self._session.cursor.end_pass()

    def _open_epoch(self) -> None:
        session = self._session
        self._retraced = 0
        if session.retracing:
            self._resume.rewind(0)
        else:
            session.cursor.in_epoch = True
            self._note_opening()

    def _close_epoch(self) -> None:
        session = self._session
        self._phases.settle()
        session.close_window()
        session.cursor.end_epoch()
        session.openings, session.opening_counts = [], []
        session.journal.append(Epoch(step=session.cursor.step, epoch=session.cursor.epoch))

    def _note_opening(self) -> None:
        session = self._session
        session.openings.append(session.tracked.epoch_start())
        session.opening_counts.append((session.cursor.step, session.cursor.batch))
