"""How an attempt begins and ends, and what it says when it does."""

import atexit
import contextlib
import sys
from typing import Any, NoReturn

from pillion import console
from pillion.errors import Diverged, Paused, PillionError, RankLost, StateMismatch, Untrackable, UsageError
from pillion.events import End, Status
from pillion.frameworks import registry
from pillion.run import notebook
from pillion.run.attempt import Options
from pillion.run.loop.iterators import Loops
from pillion.run.loop.loop import Phases
from pillion.run.session import Session
from pillion.run.signals import Signals
from pillion.state import masking
from pillion.state.tracked import Tracked

PAUSED_WITHOUT_SIGNAL = 75
"""EX_TEMPFAIL: try again later."""


class Lifecycle:
    def __init__(self, options: Options, tracked: Tracked) -> None:
        self.session = session = Session(options, tracked)
        self.signals = Signals(self._on_signal, self.leave_paused)
        self.phases = Phases(session, self.signals, self.leave_paused)
        self.loops = Loops(session, self.phases)
        self.status: Status = "running"
        self._started: list[Any] = []
        self._announced = False

    def start(self) -> None:
        session = self.session
        atexit.register(self._at_exit)
        try:
            if "offset" in session.attempt.origin.epilogue and session.resumed:
                self.phases.on_decided = self._announce  # whether it goes on depends on the budgets to come
            else:
                self._announce(trains=True)
            for message in session.attempt.origin.warnings if session.attempt.owner else ():
                session.warn(message)
            for plugin in session.hooks.plugins:
                plugin.on_start(session.view)
                self._started.append(plugin)
            if owner := session.attempt.owner:
                owner.begin(session.position, session.view.pause, session.warn_soon)
            if not notebook.shell():  # between cells, a kernel's signals are its own
                self.signals.install()
        except BaseException as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None) -> None:
        """`error` is what the script is being left with, which the caller passes on."""
        if self.session.closed or not self.session.is_own_process():
            return
        self.signals.cancel_repeat()
        if self.signals.received and error and _follows_from_a_signal(error):
            self.leave_paused()
        if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            try:
                self._wind_up()
            except BaseException as late:
                self.close(late)
                raise
        elif isinstance(error, KeyboardInterrupt | Paused):
            self.phases.retract()
            self._end("paused", "interrupted")
        elif isinstance(error, StateMismatch | Untrackable | UsageError) and not self.phases.has_trained:
            self._end(None)
        else:
            self._fail(error)

    def leave_paused(self) -> NoReturn:
        """Whatever could be saved has been."""
        number = self.signals.received
        if not self.session.closed:
            self.signals.can_wait = True
            self.phases.retract()
            self._end("paused", f"signal {number}" if number else "asked to")
            last = self.phases.saver.checkpointer.newest_resume_step()
            where = "before its first checkpoint" if last is None else f"at step {last}"
            if self.session.attempt.owner:
                console.say(f"paused {self._name()} {where}. Run the same command again to go on.")
            self.signals.call_earlier()
        if notebook.shell():
            raise KeyboardInterrupt("The run is paused. Run the cell again to go on.")
        raise Paused(128 + number if number else PAUSED_WITHOUT_SIGNAL)

    def _on_signal(self) -> None:
        self.session.ask(pause=True)
        self.session.group.hurry()
        for hooks in self.session.tracked.framework_hooks():
            hooks.expect_worker_deaths()

    def _wind_up(self) -> None:
        session, phases = self.session, self.phases
        self.loops.close_held()
        phases.settle()
        with self.signals.held():
            self._announce(trains=False)
            session.window.discard(session.logged_before)
            logged = session.logged_before | session.window.names()
            session.close_window()
            if session.requests.save and not session.retracing and session.tracked.things:
                phases.saver.make_durable(phases.saver.stage("final"))
            phases.saver.checkpointer.wait()
            phases.saver.deliver()
            if session.attempt.owner and phases.entered and not phases.saver.checkpointer.serial:
                # A kill may have come between the last save and its pruning, or a mirror brought back a pruned best.
                # But running a finished script again with a smaller `keep` is no order to delete.
                phases.saver.checkpointer.tidy(keep_resume_points="offset" in session.attempt.origin.epilogue)
        if self.signals.received:
            self.leave_paused()
        latest = session.attempt.origin.latest
        cursor = latest.cursor() if latest and session.retracing else None
        if cursor and not phases.entered and not cursor.is_spent(cursor.phases[-1].budget):
            self._end("paused", "the script ended before its loop")
            return
        # After a `break`, a rerun does everything since the last resume point again.
        epilogue = {"checkpoint": phases.saver.last_resume, "once": sorted(session.once), "logged": sorted(logged)}
        self._end("finished", session.requests.reason, None if phases.broke_off else epilogue)

    def _fail(self, error: BaseException) -> None:
        session = self.session
        session.group.hurry()
        with self.signals.held():
            self.phases.retract()
            with contextlib.suppress(Exception):
                if session.retracing:
                    session.window.discard()
                session.close_window()
            session.in_step = False
            if session.tracked.things and not session.retracing:
                self.phases.saver.save_crash()
        if isinstance(error, NameError) and session.resumed:
            console.say(
                "after a resume, an epoch's tail or the code after a loop can run with no step before it. Assign that "
                "variable before the loop, or keep it on the namespace that run.track returns."
            )
        reason = masking.mask_text(f"{type(error).__name__}: {error}"[:2000])
        with contextlib.suppress(PillionError, Warning):  # the first error is the one to pass on
            self._end("diverged" if isinstance(error, Diverged) else "failed", reason)

    def _end(self, status: Status | None, reason: str | None = None, epilogue: dict[str, Any] | None = None) -> None:
        """With no status, the attempt is taken back. Each step runs even if an earlier one raises."""
        session, attempt, saver = self.session, self.session.attempt, self.phases.saver
        session.closed, self.signals.can_wait, self.status = True, True, status or "failed"
        atexit.unregister(self._at_exit)
        hurry = self.signals.insisted

        def close_attempt() -> None:
            if attempt.owner is None:
                return
            if status is None and not saver.checkpointer.serial:
                attempt.owner.withdraw()
                return
            if epilogue:
                mark = session.journal.mark()
                with contextlib.suppress(OSError):
                    session.journal.flush()
                epilogue.update(event=mark.event, offset=mark.offset)
            latest = attempt.origin.latest
            step = latest.checkpoint.step if latest and session.retracing else session.cursor.step
            attempt.owner.close(End(step=step, status=self.status, reason=reason, epilogue=epilogue), hurry=hurry)

        steps = [
            attempt.owner.stop_pulsing if attempt.owner else lambda: None,
            lambda: saver.checkpointer.close(abandon=hurry),
            session.close_data,
            *(lambda plugin=plugin: plugin.on_close(session.view) for plugin in self._started),
            session.tracked.close,
            lambda: saver.deliver(to_plugins=False),
            lambda: session.report(session.auditor.conclude()),
            close_attempt,
            self.phases.decisions.close,
            lambda: session.group.leave(f"{self.status}: {reason}" if reason else self.status),
            self.signals.uninstall,
            session.give_warnings,
        ]
        with contextlib.ExitStack() as stack:
            for step in reversed(steps):
                stack.callback(step)

    def _at_exit(self) -> None:
        """For a script that called `start()` and never `close()`."""
        with contextlib.suppress(Paused):
            self.close(None if notebook.shell() else getattr(sys, "last_value", None))

    def _announce(self, trains: bool) -> None:
        owner, latest = self.session.attempt.owner, self.session.attempt.origin.latest
        if self._announced or owner is None:
            return
        self._announced = True
        changed = owner.previous and owner.previous.code != owner.environment.code
        notes = [*owner.notes, *(["the code has changed since"] if changed else [])]
        if latest is None:
            line = f"new run in {self._name()}" + (", which had no resume point yet" if owner.previous else "")
        elif trains:
            line = f"resumed {self._name()} at step {latest.checkpoint.step}"
        else:
            line = f"{self._name()} has already finished, at step {latest.checkpoint.step}"
            notes += [] if changed else ["same code"]
        console.say(line + (f" ({'; '.join(notes)})" if notes else ""))

    def _name(self) -> str:
        return self.session.options.folder.shown


def _follows_from_a_signal(error: BaseException) -> bool:
    """The signal that this process got has also ended a loader worker, or another rank."""
    return isinstance(error, RankLost) or any(each.killed_worker(error) for each in registry.active())
