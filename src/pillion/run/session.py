"""What one attempt knows and has been asked to do. The loops, the resume and the plugins' view work on it."""

import os
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pillion import console, errors
from pillion.data.inspect.hidden import DataState
from pillion.data.passes import Pass
from pillion.events import Audit, Notice, Position, Skip
from pillion.run.attempt import Attempt, Options
from pillion.run.checkpoints.audit import Auditor
from pillion.run.cursor import Cursor, Ending
from pillion.run.hooks import Hooks
from pillion.run.loop.checks import PendingUpdate
from pillion.run.loop.plugin_view import PluginView
from pillion.run.ranks import collectives
from pillion.run.record.metrics import Window
from pillion.state.tracked import Tracked


@dataclass
class Requests:
    """Honoured at the next boundary. `any` is the one flag that an ordinary step has to look at."""

    any: bool = False
    save: bool = False
    pause: bool = False
    ending: Ending | None = None
    reason: str | None = None
    proposals: dict[str, Any] = field(default_factory=dict)
    """What plugins want all ranks to agree on."""
    troubled: bool = False

    def take(self) -> "Requests":
        """A pause stays asked for, since it ends the attempt."""
        self.any = False
        taken = replace(self)
        self.save, self.ending, self.proposals = False, None, {}
        return taken

    def add(self, other: "Requests") -> None:
        self.save, self.pause = self.save or other.save, self.pause or other.pause
        self.troubled |= other.troubled
        self.proposals = other.proposals | self.proposals
        if other.ending and self.ending != "stop":
            self.ending, self.reason = other.ending, other.reason or self.reason


class Session:
    def __init__(self, options: Options, tracked: Tracked) -> None:
        self.options, self.tracked = options, tracked
        self._pid = os.getpid()
        self.group = tracked.group = options.group
        self.requests = Requests()
        self._notices: deque[str] = deque()
        self._said: set[str] = set()
        self.attempt = Attempt(options, self.warn_soon)
        self.journal, origin = self.attempt.journal, self.attempt.origin
        self.hooks = Hooks(options.plugins)
        self.view = PluginView(self)
        self.window = Window(options.folder.path if self.attempt.owner else None)
        self.auditor = Auditor()
        same_ranks = not origin.latest or origin.latest.checkpoint.manifest["world_size"] == self.group.size
        if (owner := self.attempt.owner) and same_ranks:
            code = owner.environment.code
            try:
                self.auditor.load(options.folder, self.attempt.number, origin.parent, code, options.config)
            except errors.StorageError as error:
                self.warn_soon(f"{error} This resume is not audited.")
        self.agreed: dict[str, Any] = {}
        """The proposals from the last boundary's meeting."""
        self.skipped_at = -1

        self.cursor = Cursor()
        self.previous = (0, 0)
        self.in_step = False
        self.resumed = origin.latest is not None
        self.retracing = self.resumed
        """Whether the script is running code again whose effects the checkpoint already holds."""
        self.training = False
        self.closed = False

        self.once: set[str] = {*(origin.latest.own["once"] if origin.latest else ()), *origin.epilogue.get("once", ())}
        self.logged_before: set[str] = set(origin.epilogue.get("logged", ()))
        """Metrics that the code after the last loop has already logged, in an earlier attempt."""
        self.scores: tuple[int, dict[str, float]] = (0, {})
        self.settings: dict[str, dict[str, Any]] = {}

        self.data: Pass | None = None
        self.steps_in_pass: int | None = None
        self.carried = DataState()
        self.openings: list[bytes] = []
        """The cheap share of the state as this epoch began, and as each of its passes began and ended."""
        self.opening_counts: list[tuple[int, int]] = []

    @property
    def stamp(self) -> int:
        """The step in progress, counted from 1; between steps, the last one."""
        return self.cursor.step + self.in_step

    def is_own_process(self) -> bool:
        """False in a child that the script forked, which must leave the run alone."""
        return os.getpid() == self._pid

    def ask(self, *, save: bool = False, pause: bool = False, ending: Ending | None = None) -> None:
        requests = self.requests
        if save:
            requests.save = True
        if pause:
            requests.pause = True
        if ending and requests.ending != "stop":
            requests.ending = ending
        requests.any = True

    def agree(self, name: str, proposal: Any) -> Any:
        if self.group.size == 1:
            return proposal
        if proposal and name not in self.agreed:
            self.requests.proposals[name] = proposal
        return self.agreed.get(name)

    def score(self, metrics: Mapping[str, Any]) -> None:
        if self.group.size > 1:
            metrics = collectives.combine_scores(self.group, metrics)
        scores = self.window.add_scores(metrics)
        if not self.retracing and (
            scores := {name: each for name, each in scores.items() if name not in self.logged_before}
        ):
            step, earlier = self.scores
            self.scores = self.stamp, (earlier if step == self.stamp else {}) | scores
            for hook in self.hooks.on_score:
                hook(self.view, scores)

    def check(self, loss: Any, of: Any, grad_norm: Any) -> bool:
        update = self._pending(loss, of, grad_norm)
        reasons = [reason for hook in self.hooks.on_check if (reason := hook(self.view, update))]
        if self.group.size > 1 and any(failed for (failed,) in self.group.exchange([bool(reasons)])):
            reasons = reasons or ["a plugin on another rank refused it"]
        if reasons:
            for hooks in self.tracked.framework_hooks():
                hooks.skip_update(of)
            self.requests.any, self.skipped_at = True, self.stamp
            if not self.retracing:
                self.journal.append(Skip(step=self.stamp, reason="; ".join(reasons)))
        return not reasons

    def _pending(self, loss: Any, of: Any, grad_norm: Any) -> PendingUpdate:
        if self.group.size > 1:
            return collectives.SharedUpdate(self.group, self.tracked, loss, of, grad_norm)
        return PendingUpdate(self.tracked, loss, of, grad_norm)

    def before_update(self, name: str, optimizer: Any) -> None:
        if self.training and not self.retracing:
            update = self._pending(None, optimizer, None)
            for hook in self.hooks.on_update:
                hook(self.view, update, name)

    def close_window(self) -> None:
        window = self.window
        if window.values or window.media:
            values = window.close(self.cursor.step + self.in_step, self.journal)
            if self.auditor.active:
                self.report(self.auditor.see(self.stamp, values))
            for hook in self.hooks.on_metrics:
                hook(self.view, values)

    def report(self, verdict: Audit | None) -> None:
        if verdict:
            self.journal.append(verdict)
            (console.say if verdict.exact else errors.warn)(verdict.message)

    def position(self) -> Position | None:
        cursor = self.cursor
        if not self.training or self.retracing:
            return None
        budget = cursor.phases[-1].budget
        limits: dict[str, Any] = {"batches": self.steps_in_pass, "steps": budget.steps, "epochs": budget.epochs}
        return Position(step=cursor.step, epoch=cursor.epoch, batch=cursor.batch, **limits)

    def warn(self, message: str) -> None:
        self.journal.append(Notice(step=self.cursor.step, message=message))
        errors.warn(message)

    def warn_soon(self, message: str) -> None:
        """From any thread. The training thread gives the warning, where filters and `-W error` act on it."""
        self._notices.append(message)
        self.requests.any = True

    def give_warnings(self) -> None:
        while self._notices:
            self.warn(self._notices.popleft())

    def tell_once(self, message: str, tell: Callable[[str], None]) -> None:
        if message not in self._said:
            self._said.add(message)
            tell(message)

    def close_data(self) -> None:
        data, self.data, self.steps_in_pass = self.data, None, None
        if data:
            data.close()
