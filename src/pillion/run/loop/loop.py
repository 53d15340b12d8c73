"""The state machine behind the script's loops. Whatever iterates, as `iterators.py` does, calls:

    if loop.begin_loop(budget):
        while (item := loop.begin_step()) is not END:
            ...  # the script's step
            loop.end_step()
        loop.end_loop()

The calls apply to the innermost open loop. To `run.epochs`, a whole epoch is one such step, inside which `run.batches`
makes the four calls again. Only the steps of `run.steps` and `run.batches` are counted.
"""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from pillion import console
from pillion.data import passes
from pillion.errors import StateMismatch, UsageError, listing
from pillion.events import Changed, Epoch
from pillion.run.checkpoints.audit import Auditor
from pillion.run.checkpoints.resume import Resume
from pillion.run.checkpoints.run_state import RunState
from pillion.run.checkpoints.saver import PendingSave, Saver
from pillion.run.checkpoints.startup_checks import StartupChecks
from pillion.run.cursor import Budget
from pillion.run.hooks import Hooks
from pillion.run.inbox import Inbox
from pillion.run.loop import misuse
from pillion.run.loop.plugin_view import PluginView
from pillion.run.ranks.agreement import Agreement
from pillion.run.record.metrics import Window
from pillion.run.record.notices import Notices
from pillion.run.signals import Signals
from pillion.run.stage import BETWEEN_STEPS, CATCHING_UP, CLOSED, IN_STEP, LEFT_EARLY, SET_UP, LoopState
from pillion.state import config
from pillion.state.tracked import Tracked

END: Any = object()
"""From `begin_step`: the loop has no further step."""


class Batches(NamedTuple):
    """What `run.batches` iterates: its data, and how many items make a step if they come as a list."""

    data: Any
    accumulate: int | None


@dataclass
class EarlyExit:
    """What was done for a loop that the script left early: `settle` makes it final, and `retract` takes it back."""

    counts: tuple[int, int, int]
    """Step, epoch and batch, without the step that was cut short."""
    was_catching_up: bool
    save: PendingSave | None = None
    error: Exception | None = None
    """Raised while a generator was being closed, where Python would have swallowed it."""


@dataclass
class Loop:
    """Owns the stage and moves the cursor. At each boundary it calls the plugins, and acts on what was asked for."""

    state: LoopState
    run_state: RunState
    tracked: Tracked
    hooks: Hooks
    view: PluginView
    inbox: Inbox
    agreement: Agreement | None
    window: Window
    notices: Notices
    auditor: Auditor
    saver: Saver
    resume: Resume
    startup_checks: StartupChecks
    signals: Signals
    announce: Callable[[bool], None]
    """Prints the line "resumed at step ...". It is told whether the run has steps left to take."""
    leave_paused: Callable[[], NoReturn]

    entered: list[Budget] = field(default_factory=list, init=False)
    """The outermost loops that the script has come to in this attempt."""
    ended_by_break: bool = field(default=False, init=False)
    """Whether the script left its last outermost loop by `break`."""

    def __post_init__(self) -> None:
        self._cursor, self._pid = self.state.cursor, os.getpid()
        self._batches: Batches | None = None
        self._early_exit: EarlyExit | None = None

    # The four calls

    def begin_loop(self, budget: Budget, batches: Batches | None = None) -> bool:
        """False if the loop has nothing to do, as when it was finished before a resume. No other call follows then."""
        state = self.state
        if state.budget is None:
            if not self._enter_phase(budget):
                return False
            state.budget = budget
        else:
            misuse.require_nestable(budget, state.budget, in_pass=self._batches is not None)
            if state.stage is CATCHING_UP and self.resume.skip_finished_pass():
                return False
        self._batches = batches
        try:
            if state.stage is SET_UP:
                self._start_training()
            if self._is_inner_loop():
                self._open_pass()
        except BaseException:
            self.end_loop(early=True)
            raise
        return True

    def begin_step(self) -> Any:
        """Passes a boundary. Returns the number of the step or epoch, or the batch, or else END."""
        state = self.state
        if self._batches:
            item = self._next_batch(self._batches)
        elif state.budget and state.budget.loop == "epochs":
            return self._begin_epoch()
        else:
            item = self._cursor.step if self._boundary() else END
        if item is not END:
            state.stage = IN_STEP
            for hook in self.hooks.on_step_start:
                hook(self.view)
        return item

    def end_step(self) -> None:
        """Counts the step, and closes its metrics. For `run.epochs`, it ends the epoch."""
        state, cursor, window = self.state, self._cursor, self.window
        if state.stage is not IN_STEP:
            self._require_caught_up()
            return self._end_epoch()
        cursor.step += 1
        cursor.batch += cursor.in_pass
        state.stage = BETWEEN_STEPS
        if self.inbox.has_news:  # `run.check` sets it when it skips an update
            for hooks in self.tracked.framework_hooks():
                hooks.end_step()
        if window.values or window.media:
            self.close_window()
        for hook in self.hooks.on_step:
            hook(self.view)

    def end_loop(self, *, early: bool = False) -> None:
        """The end of an outermost loop saves. `early` is for `break` or an exception, and then this never raises."""
        state, is_inner = self.state, self._is_inner_loop()
        if state.stage is CLOSED or self.is_in_forked_child():
            return
        try:
            if early:
                self._leave_early(is_inner)
            elif not is_inner:
                self._end_phase()
        finally:
            self._batches = None
            if not is_inner:
                self._stop_training()
            elif self.run_state.data_pass:
                self._end_pass()
                self.run_state.note_rewind_point()
        if self.inbox.requests.pause and not (early or is_inner):
            self.leave_paused()

    def end_training(self, *, keep_pass: bool) -> None:
        """For a trainer, which decides by itself where `run.epochs` ends. It passes the last boundary.

        With `keep_pass`, a budget that ends inside a pass leaves the run there, for a larger one to go on from.
        """
        cursor = self._cursor
        if not (keep_pass and cursor.budget.is_reached(cursor.step, cursor.epoch)):
            self.close_epoch()
        if not cursor.is_spent(cursor.budget):
            cursor.ending = "finish"
        self._boundary()
        self._batches = None
        self.end_loop()

    def close_epoch(self) -> None:
        """For a trainer, which leaves a pass without asking for its end. Batches that made no update are no step."""
        if self.state.stage is IN_STEP:
            self.abandon_step()
        if self._is_inner_loop():
            self.end_loop()
        if self._cursor.in_epoch:
            self.end_step()

    # The boundary

    def _boundary(self) -> bool:
        """Between two steps the state is whole: the run saves, pauses or ends here. False if the loop is to end."""
        state, cursor, window = self.state, self._cursor, self.window
        if state.stage is not BETWEEN_STEPS:
            self.settle()
        if window.values or window.media:  # the tests before these calls keep an ordinary step cheap
            self.close_window()
        for hook in self.hooks.on_boundary:
            hook(self.view)
        if window.values or window.media:  # what the plugins logged
            self.close_window()
        state.previous = cursor.step, cursor.epoch
        if cursor.step >= self.startup_checks.review_at:
            self.startup_checks.review()
        if self.inbox.has_news or self.agreement or self.saver.retry_at < math.inf:
            self._act_on_requests()
        return not cursor.is_spent(cursor.phases[-1].budget)

    def _act_on_requests(self) -> None:
        cursor, inbox, saver = self._cursor, self.inbox, self.saver
        inbox.clear_news()
        self.notices.give_waiting()
        saver.deliver(bad_ones=self.agreement is None)
        if time.monotonic() >= saver.retry_at:
            inbox.ask(save=True)
        if self.agreement is None:
            requests = inbox.take()
        elif agreed := self.agreement.take(bad_save=saver.has_bad_save()):
            requests = agreed
        else:
            return
        if requests.bad_save:
            saver.wait()
            saver.deliver()
        if requests.ending and cursor.ending != "stop":
            cursor.ending = requests.ending
        if cursor.is_spent(cursor.budget):
            return  # the end of the loop saves, and then pauses
        if requests.pause:
            saver.make_durable(saver.copy("resume"))
            self.leave_paused()
        if requests.save:
            saver.save("resume")

    def close_window(self) -> None:
        """What has been logged since the last call goes to the journal, the audit and the plugins."""
        if self.window.values or self.window.media:
            stamp = self.state.stamp
            values = self.window.close(stamp)
            if self.auditor.active:
                self.auditor.see(stamp, values)
            for hook in self.hooks.on_metrics:
                hook(self.view, values)

    # Phases: the outermost loops

    def _enter_phase(self, budget: Budget) -> bool:
        state, cursor = self.state, self._cursor
        self.settle()
        misuse.require_larger(budget, self.entered, after_break=self.ended_by_break)
        self.window.discard_repeats()
        self._track_plugin_parts()
        is_repeat = self.resume.enter(budget)
        begins = not is_repeat and cursor.ending != "stop"
        if is_repeat:
            self.window.discard()
            if self.resume.has_caught_up:
                state.stage = SET_UP
        elif begins:
            self.close_window()
            misuse.require_ahead(budget, cursor, self.entered)
            self.run_state.begin_phase(budget, self.saver.last)
        self.entered.append(budget)
        has_work = begins or not cursor.is_spent(budget)
        if has_work or state.stage is not CATCHING_UP:
            self.announce(has_work)
        return has_work

    def _track_plugin_parts(self) -> None:
        tracked = self.tracked
        for hook in self.hooks.tracked_parts:
            things = hook(self.view)
            if taken := things.keys() & (tracked.things.keys() - tracked.of_plugins):
                raise UsageError(f"A plugin saves a part named {listing(taken)}. Track yours under another name.")
            tracked.add({name: value for name, value in things.items() if name not in tracked.things}, of_plugin=True)

    def _start_training(self) -> None:
        """From here on, every step is new."""
        state = self.state
        state.stage, state.previous = BETWEEN_STEPS, (self._cursor.step, self._cursor.epoch)
        state.has_trained, self.ended_by_break = True, False
        self.signals.install()
        self.window.logged_before.clear()
        self.tracked.start_training(self.view.checks.before_update if self.hooks.on_update else None)
        for hook in self.hooks.on_loop:
            hook(self.view)
        self.startup_checks.begin()
        self._record_new_settings()
        if position := state.position():  # marks the end of set-up
            self.view.record(position)

    def _record_new_settings(self) -> None:
        """Those of `prefer_script`. A save follows at once, so that the next resume has them without being told."""
        changes, self.resume.steering.changes = self.resume.steering.changes, {}
        if not changes:
            return
        self.view.record(Changed(step=self._cursor.step, settings=changes))
        self.auditor.active = False  # the steps that are computed again are meant to differ
        self.inbox.ask(save=True)
        if self.view.is_main:
            lines = [f"{key}: {config.show(old)} -> {config.show(new)}" for key, (old, new) in changes.items()]
            console.say(f"from step {self._cursor.step + 1} on, the script's settings hold ({listing(lines, 8)})")

    def _end_phase(self) -> None:
        self.inbox.drop_save()
        self.saver.make_durable(self.saver.copy("resume"))
        self.notices.give_waiting()
        self.saver.deliver()
        self.startup_checks.require_change()
        if self._cursor.ending == "stop" and self.view.is_main:
            reason = self.inbox.requests.reason or "as a plugin asked before the resume"
            console.say(f"stopped early at step {self._cursor.step}: {reason}")

    def _stop_training(self) -> None:
        state = self.state
        state.budget = state.steps_in_pass = None
        if state.stage is BETWEEN_STEPS:
            state.stage = SET_UP
        self.tracked.stop_training()
        self.run_state.close_pass()
        if state.stage is LEFT_EARLY:
            self.signals.repeat_soon()

    # Epochs, and passes over data

    def _begin_epoch(self) -> Any:
        if self.state.stage is CATCHING_UP:
            self.resume.rewind_epoch()
        elif self._boundary():
            self._cursor.in_epoch = True
            self.run_state.note_rewind_point()
        else:
            return END
        return self._cursor.epoch

    def _end_epoch(self) -> None:
        self.settle()
        self.close_window()
        self.run_state.end_epoch()
        self.view.record(Epoch(step=self._cursor.step, epoch=self._cursor.epoch))

    def _next_batch(self, batches: Batches) -> Any:
        """Inside `run.epochs`, the loop ends with its pass. Alone, it goes on to the next epoch's."""
        cursor, run_state = self._cursor, self.run_state
        while True:
            if run_state.data_pass is None:
                if self.state.stage is not CATCHING_UP and not self._boundary():
                    return END
                cursor.in_epoch = True
                passes.set_epoch(batches.data, cursor.epoch)
                self._open_pass()
            if not (self._boundary() and not cursor.ending) and not self._is_at_end_of_data():
                return END
            if (item := self._fetch(batches.accumulate)) is not END:
                return item
            if self._is_inner_loop():
                if cursor.step == run_state.rewind_points[-1].step:
                    self.notices.warn_once(misuse.EMPTY_PASS)
                return END
            misuse.require_items(cursor)
            self._end_pass()
            self._end_epoch()

    def _fetch(self, accumulate: int | None) -> Any:
        assert self.run_state.data_pass
        began, items = time.perf_counter(), self.run_state.data_pass.items()
        fetched = list(itertools.islice(items, accumulate or 1))
        if not fetched:
            return END
        self.state.stage, waited = IN_STEP, (time.perf_counter() - began) / len(fetched)
        for hook in self.hooks.on_item:
            for item in fetched:
                hook(self.view, item, waited)
        return fetched if accumulate else fetched[0]

    def _is_at_end_of_data(self) -> bool:
        """A budget of steps that ends just as the data does completes that epoch, if looking costs no sample."""
        is_free = self.run_state.data_pass is not None and self.run_state.data_pass.skips_for_free
        return is_free and not self._is_inner_loop() and self._cursor.batch == self.state.steps_in_pass

    def _open_pass(self) -> None:
        assert self._batches
        data = self.run_state.open_pass(self._batches.data, resumed=self.view.resumed)
        per_step = self._batches.accumulate or 1
        self.state.steps_in_pass = None if data.length is None else -(-data.length // per_step)
        if self.state.stage is CATCHING_UP:
            self.resume.seek()
            if (left := data.left) is not None:
                self.state.steps_in_pass = self._cursor.batch - (-left // per_step)
            self.window.discard()
            self._start_training()
        else:
            self._cursor.in_pass = True
            self.run_state.note_rewind_point()

    def _end_pass(self) -> None:
        self.state.steps_in_pass, self.state.last_pass = None, (self.state.last_pass[0] + 1, self._cursor.step)
        self.run_state.end_pass()

    def _is_inner_loop(self) -> bool:
        return self._batches is not None and self.state.budget is not None and self.state.budget.loop == "epochs"

    def _require_caught_up(self) -> None:
        if self.state.stage is CATCHING_UP:
            raise StateMismatch(
                f"{self.view.path} was saved inside run.batches, which this epoch no longer reaches. "
                "Either the loop has changed, or the code before run.batches decides by the weights, which are now "
                "those of the middle of the epoch. Move that decision after run.batches."
            )

    # Leaving early. Python does not tell a generator whether that was by `break` or by an exception.

    def _leave_early(self, is_inner: bool) -> None:
        """Does what a `break` needs, in a way that can be taken back."""
        state, cursor = self.state, self._cursor
        counts = cursor.step, cursor.epoch, cursor.batch
        left = self._early_exit or EarlyExit(counts, was_catching_up=state.stage is CATCHING_UP)
        self.auditor.is_held = True
        try:
            self._require_caught_up()
            if state.stage is IN_STEP:
                self.end_step()
            if not is_inner and not left.was_catching_up:
                self.close_window()
                if cursor.budget.loop == "epochs" and cursor.in_epoch:
                    cursor.end_epoch()
                self.run_state.close_pass()
                left.save = self.saver.copy("final", is_tentative=True)
        except Exception as error:
            left.error = left.error or error
        finally:
            self.auditor.is_held = False
            if state.stage is not CLOSED:
                self._early_exit, state.stage = left, LEFT_EARLY

    def settle(self) -> None:
        """The script has gone on to another call of the run. So if it left a loop early, that was a `break`."""
        if self.state.stage is CLOSED:
            raise UsageError(f"This loop belongs to a start of {self.view.path} that has ended. Begin a new loop.")
        if not (left := self._take_early_exit()):
            return
        if left.error:
            raise left.error
        if left.save:
            self.ended_by_break = True
            self.inbox.drop_finish()  # it was meant for the loop that has been left
            with self.signals.held():
                self.saver.make_durable(left.save)
            self.saver.deliver()
        if self.state.budget is None and self.inbox.requests.pause:
            self.leave_paused()

    def retract(self) -> None:
        """The attempt is ending. So if a loop was left early, that was an exception, and its step does not count."""
        if left := self._take_early_exit():
            self._cursor.step, self._cursor.epoch, self._cursor.batch = left.counts

    def _take_early_exit(self) -> EarlyExit | None:
        left, self._early_exit = self._early_exit, None
        if left:
            self.state.stage = CATCHING_UP if left.was_catching_up else BETWEEN_STEPS if self.state.budget else SET_UP
        return left

    def abandon_step(self) -> None:
        """After an error: what the step has logged goes into the journal, and the step is not counted."""
        self.retract()
        if self.state.stage is not CATCHING_UP:
            with contextlib.suppress(Exception):
                self.close_window()
        if self.state.stage is IN_STEP:
            self.state.stage = BETWEEN_STEPS

    def close(self) -> None:
        self.state.stage = CLOSED

    def is_in_forked_child(self) -> bool:
        """A process that the script has forked must leave the run alone."""
        return os.getpid() != self._pid
