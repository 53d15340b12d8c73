"""One start of a run, from taking the lock to the last line of its journal."""

import atexit
import collections
import contextlib
import functools
import socket
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from pillion import console
from pillion.errors import Diverged, NotFound, Paused, PillionError, RankLost, StateMismatch, Untrackable, UsageError
from pillion.events import End, Status
from pillion.frameworks import registry
from pillion.group import Group, on_main, together
from pillion.plugins.base import Plugin
from pillion.run.checkpoints import find
from pillion.run.checkpoints.audit import Auditor
from pillion.run.checkpoints.devices import Devices
from pillion.run.checkpoints.pruning import Pruner
from pillion.run.checkpoints.resume import Resume
from pillion.run.checkpoints.run_state import RunState
from pillion.run.checkpoints.saver import Saver
from pillion.run.checkpoints.startup_checks import StartupChecks
from pillion.run.checkpoints.steering import Steering
from pillion.run.cursor import Cursor
from pillion.run.hooks import Hooks
from pillion.run.inbox import Inbox
from pillion.run.loop import misuse
from pillion.run.loop.iterators import Iterators
from pillion.run.loop.loop import Loop
from pillion.run.loop.plugin_view import PluginView
from pillion.run.options import Options
from pillion.run.ranks.agreement import Agreement
from pillion.run.ranks.keyvalue import KeyValueGroup
from pillion.run.ranks.stalls import Stalls
from pillion.run.record import sources
from pillion.run.record.metrics import Window
from pillion.run.record.notices import Notices
from pillion.run.record.writer import FolderWriter, Writer
from pillion.run.signals import Signals
from pillion.run.stage import CATCHING_UP, SET_UP, LoopState
from pillion.state import masking
from pillion.state.tracked import Tracked
from pillion.store.folder import RunFolder
from pillion.store.staging import StagingMemory

PAUSED_WITHOUT_SIGNAL = 75
"""EX_TEMPFAIL: try again later."""


class Attempt:
    """Opens the folder together with the other ranks, builds each part of the run once, and closes them at the end.

    It is made whole or not at all: a refused start leaves no attempt behind. What was moved aside stays there.
    """

    def __init__(self, options: Options, group: Group, tracked: Tracked) -> None:
        self.group, self.tracked = group, tracked
        self.status: Status = "running"
        self.inbox, self._cursor = Inbox(), Cursor()
        self._writer = FolderWriter(options) if group.rank == 0 else Writer()
        self._notices = Notices(self._writer, self._cursor, self.inbox.wake)
        self._started: list[Plugin] = []
        self._piled: str | None = None
        try:
            claimed = on_main(group, "claim", self._writer.claim)
            # Rank 0's folder, even where each rank has put its own clock reading into the path.
            self.folder = RunFolder(claimed["path"]) if group.rank else options.folder
            self.source = find.find(self.folder, group)
            if options.resume == "must" and self.source.latest is None:
                raise NotFound(
                    f'{self.folder.path} has no resume point, and resume="must". Check the path, or use resume="auto".'
                )
            hosts = together(group, "hosts", socket.gethostname, collections.Counter)
            where = self.source.step, self.source.parent
            number = on_main(group, "attempt", lambda: self._writer.open_attempt(*where, self._notices.warn_soon))
        except BaseException as error:
            self._writer.withdraw()
            group.leave(type(error).__name__)
            raise
        self._build(options, claimed, number, hosts[socket.gethostname()])

    def _build(self, options: Options, claimed: dict[str, Any], number: int, ranks_on_host: int) -> None:
        group, tracked, inbox, notices, source = self.group, self.tracked, self.inbox, self._notices, self.source
        journal, resumed = self._writer.journal, source.latest is not None
        self._hooks = hooks = Hooks(options.plugins)
        self.state = state = LoopState(self._cursor, CATCHING_UP if resumed else SET_UP)
        self.run_state = run_state = RunState(self._cursor, tracked, hooks, notices, source.once())
        logged_before = source.epilogue.get("logged", ())
        self.window = Window(journal, None if group.rank else self.folder.path, logged_before, self._on_pile)
        self.signals = Signals(
            self._on_signal, self.leave_paused, lambda: self.status != "running" or state.is_training
        )
        saved_on = source.latest.own.get("devices") if source.latest else None
        devices = Devices(tracked, hooks, notices, saved_on, is_main=group.rank == 0)
        self._auditor = Auditor(journal, notices, devices)
        if group.rank == 0 and source.has_ranks(group.size):
            self._auditor.load(self.folder, number, source.parent, self._writer.code, options.config)
        self._pruner = Pruner(self.folder.checkpoints, hooks.retention, notices.warn_soon)
        self.saver = saver = Saver(
            run_state, state, self._pruner, journal, notices, group, number, StagingMemory(ranks_on_host),
            resumed_from=source.latest.checkpoint if source.latest else None,
            labels=lambda kind: hooks.labels(self.view, kind),
            on_saved=lambda saved: hooks.saved(self.view, saved),
            wake=inbox.wake,
        )  # fmt: skip
        steering = Steering(tracked, notices, source.latest, options.prefer_script, claimed["config_changed"])
        self.resume = resume = Resume(source, run_state, tracked, notices, group, options.allow_change, steering)
        self._stalls = Stalls(group, state) if isinstance(group, KeyValueGroup) else None
        self.view: PluginView = PluginView(
            self.folder, claimed["id"], options.config, resumed, group, state, run_state, tracked, hooks,
            inbox, self.window, journal, notices, saver, resume, self._stalls,
        )  # fmt: skip
        startup_checks = StartupChecks(self._cursor, tracked, saver, self._writer, notices, devices)
        self._agreement = Agreement(group, inbox, state) if isinstance(group, KeyValueGroup) else None
        self.loop = Loop(
            state, run_state, tracked, hooks, self.view, inbox, self._agreement, self.window, notices, self._auditor,
            saver, resume, startup_checks, self.signals, announce=self._announce, leave_paused=self.leave_paused,
        )  # fmt: skip
        self.iterators = Iterators(self.loop)

    def start(self) -> None:
        atexit.register(self._at_exit)
        try:
            if not self.source.has_finished:  # or else the budgets to come decide what there is to say
                self._announce(trains=True)
            for message in self.source.warnings if self.group.rank == 0 else ():
                self._notices.warn(message)
            for plugin in self._hooks.plugins:
                plugin.on_start(self.view)
                self._started.append(plugin)
            self._writer.start_threads(self.state.position, self.view.pause, self._notices.warn_soon)
            if not console.notebook():  # between cells, a kernel's signals are its own
                self.signals.install()
        except BaseException as error:
            self.close(error)
            raise

    def close(self, error: BaseException | None) -> None:
        """`error` is what the script is being left with, which the caller passes on."""
        if self.status != "running" or self.loop.is_in_forked_child():
            return
        self.signals.cancel_repeat()
        if self.signals.received and error and _follows_from_a_signal(error):
            self.leave_paused()
        if error is None or (isinstance(error, SystemExit) and error.code in (None, 0)):
            try:
                self._finish()
            except BaseException as late:
                self.close(late)
                raise
        elif isinstance(error, KeyboardInterrupt | Paused):
            self._end("paused", "interrupted")
        elif isinstance(error, StateMismatch | Untrackable | UsageError) and not self.state.has_trained:
            self._end(None)
        else:
            self._fail(error)

    def leave_paused(self) -> NoReturn:
        """Ends the attempt and the script. Whatever could be saved has been."""
        number = self.signals.received
        if self.status == "running":
            self._end("paused", f"signal {number}" if number else "asked to")
            last = self.saver.newest_resume_step()
            where = "before its first checkpoint" if last is None else f"at step {last}"
            if self.group.rank == 0:
                console.say(f"paused {self.folder.shown} {where}. Run the same command again to go on.")
            self.signals.call_earlier()
        if console.notebook():
            raise KeyboardInterrupt("The run is paused. Run the cell again to go on.")
        raise Paused(128 + number if number else PAUSED_WITHOUT_SIGNAL)

    def _on_signal(self) -> None:
        self.inbox.ask(pause=True)
        self.group.hurry()
        for hooks in self.tracked.framework_hooks():
            hooks.expect_worker_deaths()

    def _on_pile(self, name: str) -> None:
        """Many values have been logged under one name. If a loop may yet follow, the warning waits for the end."""
        if not (self.loop.entered or self._piled):
            self._piled = name
            if not (console.notebook() or sources.may_loop()):
                self._notices.warn_once(misuse.logged_without_loop(name))

    def _finish(self) -> None:
        """The script has come to its end."""
        loop, saver, latest = self.loop, self.saver, self.source.latest
        self.iterators.close_held()
        loop.settle()
        if self._piled and not loop.entered:
            self._notices.warn_once(misuse.logged_without_loop(self._piled))
        catching_up = self.state.stage is CATCHING_UP
        with self.signals.held():
            self._announce(trains=False)
            self.window.discard_repeats()
            logged = self.window.logged_before | self.window.names()
            loop.close_window()
            if self.inbox.requests.save and not catching_up and self.tracked.things:
                saver.make_durable(saver.copy("final"))
            saver.wait()
            saver.deliver()
            if self.group.rank == 0 and loop.entered and not saver.serial:
                # A kill may have come between the last save and its pruning, or a mirror brought back a pruned best.
                # But running a finished script again with a smaller `keep` is no order to delete.
                self._pruner.prune(keep_resume_points=self.source.has_finished)
        if self.signals.received:
            self.leave_paused()
        if latest and catching_up and not loop.entered and not (cursor := latest.cursor()).is_spent(cursor.budget):
            self._end("paused", "the script ended before its loop")
            return
        # After a `break`, a rerun does everything since the last resume point again.
        epilogue = {"checkpoint": saver.last_resume, "once": sorted(self.run_state.once), "logged": sorted(logged)}
        self._end("finished", self.inbox.requests.reason, None if loop.ended_by_break else epilogue)

    def _fail(self, error: BaseException) -> None:
        self.group.hurry()
        with self.signals.held():
            self.loop.retract()
            self._auditor.end_at(self._cursor.step)
            self.loop.abandon_step()
            if self.state.has_trained:  # for the next audit, in case of a kill during the save
                self.view.record(self.state.position_in(self._cursor.budget))
            if self.tracked.things and self.state.stage is not CATCHING_UP:
                self.saver.save_crash()
        if isinstance(error, NameError) and self.source.latest:
            console.say(
                "after a resume, an epoch's tail or the code after a loop can run with no step before it. Assign that "
                "variable before the loop, or keep it on the namespace that run.track returns."
            )
        reason = masking.mask_text(f"{type(error).__name__}: {error}"[:2000])
        # The first error is the one to pass on. A device that has failed raises a RuntimeError at each later call.
        with contextlib.suppress(PillionError, Warning, RuntimeError):
            self._end("diverged" if isinstance(error, Diverged) else "failed", reason)

    def _end(self, status: Status | None, reason: str | None = None, epilogue: dict[str, Any] | None = None) -> None:
        """With no status, the attempt is taken back. Each step runs even if an earlier one raises."""
        self.status, hurry = status or "failed", self.signals.insisted
        atexit.unregister(self._at_exit)
        self.loop.retract()
        self._auditor.end_at(self._cursor.step)
        step = self.source.step if self.state.stage is CATCHING_UP else self._cursor.step

        def close_journal() -> None:
            if status is None and not self.saver.serial:
                self._writer.withdraw()
            else:
                self._writer.close(End(step=step, status=self.status, reason=reason, epilogue=epilogue), hurry=hurry)

        steps: list[Callable[[], None]] = [
            self._writer.stop_pulsing,
            lambda: self.saver.close(abandon=hurry),
            self.run_state.close_pass,
            *(functools.partial(plugin.on_close, self.view) for plugin in self._started),
            self.loop.close,
            self.tracked.close,
            lambda: self.saver.deliver(to_plugins=False),
            self._auditor.conclude,
            close_journal,
            *(each.close for each in (self._agreement, self._stalls) if each),
            lambda: self.group.leave(f"{self.status}: {reason}" if reason else self.status),
            self.signals.uninstall,
            self._notices.give_waiting,
        ]
        with contextlib.ExitStack() as stack:
            for each in reversed(steps):
                stack.callback(each)

    def _at_exit(self) -> None:
        """For a script that called `start()` and never `close()`."""
        with contextlib.suppress(Paused):
            self.close(None if console.notebook() else getattr(sys, "last_value", None))

    def _announce(self, trains: bool) -> None:
        self._writer.announce(self.source.step if self.source.latest else None, trains=trains)


def _follows_from_a_signal(error: BaseException) -> bool:
    """The signal that this process got has also ended a loader worker, or another rank."""
    return isinstance(error, RankLost) or any(each.killed_worker(error) for each in registry.active())
