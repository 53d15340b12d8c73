"""The run as plugins see it."""

import contextlib
import shlex
import sys
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pillion import console
from pillion.errors import Diverged, NotFound, listing
from pillion.events import Event, Position, RolledBack, Stats
from pillion.frameworks import generators, registry
from pillion.group import Group, gather
from pillion.plugins.view import SaveClock
from pillion.run.checkpoints import rollback
from pillion.run.checkpoints.resume import Resume
from pillion.run.checkpoints.run_state import RunState
from pillion.run.checkpoints.saver import Saver
from pillion.run.hooks import Hooks
from pillion.run.inbox import Inbox
from pillion.run.loop.checks import Checks
from pillion.run.ranks import collectives
from pillion.run.ranks.stalls import Stalls
from pillion.run.record.metrics import Window
from pillion.run.record.notices import Notices
from pillion.run.record.writer import NoJournal
from pillion.run.stage import CATCHING_UP, LoopState
from pillion.state import health, masking
from pillion.state.tracked import Tracked
from pillion.store.folder import RunFolder
from pillion.store.info import CheckpointInfo, saved_behind
from pillion.store.journal import Journal


class Internals(NamedTuple):
    """What the drill, the replay and a few built-in plugins need beyond `RunView`. It is not public."""

    group: Group
    state: LoopState
    tracked: Tracked
    journal: Journal | NoJournal
    run_state: RunState
    notices: Notices
    inbox: Inbox
    stalls: Stalls | None


class PluginView:
    """Implements `RunView`, where its members are documented, by passing each call on to the part that owns it."""

    def __init__(
        self, folder: RunFolder, run_id: str, config: dict[str, Any], resumed: bool, group: Group, state: LoopState,
        run_state: RunState, tracked: Tracked, hooks: Hooks, inbox: Inbox, window: Window,
        journal: Journal | NoJournal, notices: Notices, saver: Saver, resume: Resume, stalls: Stalls | None,
    ) -> None:  # fmt: skip
        self.path, self.id, self.config, self.resumed, self.is_main = (
            folder.path,
            run_id,
            config,
            resumed,
            not group.rank,
        )
        self.plugins: Sequence[Any] = tuple(hooks.plugins)
        self.recovers = bool(hooks.on_diverge)
        self.internals = Internals(group, state, tracked, journal, run_state, notices, inbox, stalls)
        self.checks = Checks(self, state, tracked, hooks, group, inbox.wake)
        self._group, self._state, self._tracked, self._journal = group, state, tracked, journal
        self._folder, self._cursor, self._run_state, self._hooks = folder, state.cursor, run_state, hooks
        self._inbox, self._window, self._notices, self._saver, self._resume = inbox, window, notices, saver, resume
        self._thread = threading.current_thread()

    @property
    def step(self) -> int:
        return self._cursor.step

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    @property
    def batch(self) -> int:
        return self._cursor.batch

    @property
    def stamp(self) -> int:
        return self._state.stamp

    @property
    def phase(self) -> int:
        return len(self._cursor.phases)

    @property
    def ending(self) -> bool:
        cursor = self._cursor
        # Of several ranks, only this one may have asked.
        if cursor.ending or (self._inbox.requests.ending and self._group.size == 1):
            return True
        return bool(cursor.phases) and cursor.budget.is_reached(cursor.step, cursor.epoch)

    @property
    def skipped(self) -> bool:
        return self.checks.skipped_at == self.step

    @property
    def previous(self) -> tuple[int, int]:
        return self._state.previous

    @property
    def last_save(self) -> SaveClock:
        return self._saver.clock

    @property
    def position(self) -> Position | None:
        return self._state.position()

    @property
    def tracked(self) -> Mapping[str, Any]:
        return types.MappingProxyType(self._tracked.things)

    def assign(self, part: str, value: Any) -> None:
        setattr(self._tracked.namespace, part, value)

    def restore_early(self, parts: Mapping[str, Any]) -> None:
        self._resume.track_for_plugin(parts)

    def arrays(self, part: str) -> dict[str, Any]:
        tracked = self._tracked
        if part not in tracked.things:
            raise NotFound(f"{part!r} is not tracked. The script tracks: {listing(tracked.things, 20)}.")
        return {key: array.value for key, array in tracked.encode([part])[part].main_arrays().items()}

    def weights(self) -> dict[str, Any]:
        tracked = self._tracked
        # A scaler has no weights, and to ask for its state is to wait for the device.
        scalers = {path for path, (adapter, _) in tracked.objects.items() if adapter.kind == "torch.scaler"}
        own = [name for name in tracked.things if name not in tracked.of_plugins and (name,) not in scalers]
        return {name: array.value for name, array in health.watched(tracked.encode(own)) if array.role != "moments"}

    def settings(self) -> dict[str, Any]:
        return self._tracked.settings()

    def log(self, metrics: Mapping[str, Any]) -> None:
        self._window.add(metrics)

    def measure(self, metrics: Mapping[str, float]) -> None:
        if self._state.stage is not CATCHING_UP:
            self.record(Stats(step=self.step, values={name: float(value) for name, value in metrics.items()}))

    def score(self, metrics: Mapping[str, Any]) -> None:
        if self._group.size > 1:
            metrics = collectives.combine_scores(self._group, metrics)
        window = self._window
        scores = {name: each for name, each in window.add_scores(metrics).items() if name not in window.logged_before}
        if scores and self._state.stage is not CATCHING_UP:
            self._run_state.add_scores(self.stamp, scores)
            for hook in self._hooks.on_score:
                hook(self, scores)

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        tracked = self._tracked
        objects = [value for _, value in tracked.objects.values()]
        with contextlib.ExitStack() as undo:
            undo.enter_context(generators.kept(generators.of_loop(tracked.generators())))
            for framework in registry.active():
                if framework.name != "numpy":
                    undo.enter_context(registry.extension(framework, "modes").kept(objects, tracked.things))
            yield

    def record(self, event: Event) -> None:
        self._journal.append(event)

    def warn(self, message: str) -> None:
        (self._notices.warn if threading.current_thread() is self._thread else self._notices.warn_soon)(message)

    def agree(self, name: str, proposal: Any) -> Any:
        return proposal if self._group.size == 1 else self._inbox.propose(name, proposal)

    def gather(self, value: Any) -> list[Any]:
        return gather(self._group, "run.gather", value)

    def save(self) -> None:
        self._inbox.ask(save=True)

    def save_best(self, labels: Mapping[str, Any]) -> None:
        self._saver.save("best", dict(labels))

    def roll_back(self, to: CheckpointInfo, reason: str) -> None:
        states = rollback.go_back(self._tracked, saved_behind(to), self._group.rank, self._hooks.state_dict())
        self._run_state.forget_scores()  # other weights earned them
        self.record(RolledBack(step=self.step, to_step=to.step, reason=reason))
        self._hooks.on_rollback(self, states)

    def stop(self, reason: str) -> None:
        self._inbox.ask(ending="stop", reason=reason)

    def pause(self) -> None:
        self._inbox.ask(pause=True)

    def diverge(self, reason: str, *, since: int | None = None, final: bool = False) -> None:
        since = self.stamp if since is None else since
        if not final and any(hook(self, reason, since) for hook in self._hooks.on_diverge):
            return
        healthy = [each for each in self.checkpoints() if each.kind == "resume" and each.healthy]
        back = f"The last healthy resume point is step {healthy[-1].step}" if healthy else "It has no resume point yet"
        raise Diverged(
            f"{self.path} has diverged: {reason}. {back}. The state at the failure is saved as a crash checkpoint. "
            "Lower the learning rate or check the data, and guard the update with `if run.check(loss):`."
            + self._how_to_replay(since)
        )

    def _how_to_replay(self, step: int) -> str:
        if console.notebook() or step < 1:
            return ""
        replay = ["pillion", "replay", self._folder.shown, "--step", str(step), "--"]
        command = shlex.join([*replay, *masking.mask_arguments(sys.orig_argv)])
        return f" To run the first bad step again:\n  {console.printable(command)}"

    def checkpoints(self) -> Sequence[CheckpointInfo]:
        return [CheckpointInfo(each) for each in self._saver.checkpoints()]

    def nonfinite(self) -> list[str]:
        return self._saver.health.turned(self._tracked.encode())

    def loss_scale(self) -> float | None:
        return None if (scale := self._tracked.loss_scale()) is None else float(scale)

    def updates(self, *, of: str | None = None) -> dict[str, int]:
        tracked = self._tracked
        counts = {name: int(count) for name, count in tracked.updates().items() if count is not None}
        if of is None or not counts:
            return counts
        trainers = registry.extension("torch", "averaging").trainers
        optimizers = {name: each for name, each in tracked.hooks_of("torch").optimizers.items() if name in counts}
        return {name: counts[name] for name in trainers(tracked.things[of], optimizers)}
