"""The run as plugins see it."""

import contextlib
import shlex
import sys
import threading
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from pillion import console, group
from pillion.errors import Diverged, NotFound, listing
from pillion.events import Event, Position, RolledBack, Stats
from pillion.frameworks import generators, registry
from pillion.plugins.view import SaveClock
from pillion.run import notebook
from pillion.run.checkpoints import rollback
from pillion.state import health, masking
from pillion.store.info import CheckpointInfo, saved_behind

if TYPE_CHECKING:
    from pillion.run.checkpoints.resume import Resume
    from pillion.run.checkpoints.saver import Saver
    from pillion.run.session import Session


class PluginView:
    _saver: "Saver"
    _resume: "Resume"

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._thread = threading.current_thread()
        self.path = session.options.folder.path
        self.id = session.attempt.id
        self.config = session.options.config
        self.is_main = session.group.rank == 0
        self.resumed = session.attempt.origin.latest is not None
        self.plugins: Sequence[Any] = tuple(session.hooks.plugins)
        self.recovers = bool(session.hooks.on_diverge)

    @property
    def step(self) -> int:
        return self._session.cursor.step

    @property
    def epoch(self) -> int:
        return self._session.cursor.epoch

    @property
    def batch(self) -> int:
        return self._session.cursor.batch

    @property
    def stamp(self) -> int:
        return self._session.stamp

    @property
    def phase(self) -> int:
        return len(self._session.cursor.phases)

    @property
    def ending(self) -> bool:
        cursor = self._session.cursor
        # Of several ranks, only this one may have asked.
        if cursor.ending or (self._session.requests.ending and self._session.group.size == 1):
            return True
        return bool(cursor.phases) and cursor.phases[-1].budget.is_reached(cursor.step, cursor.epoch)

    @property
    def skipped(self) -> bool:
        return self._session.skipped_at == self.step

    @property
    def previous(self) -> tuple[int, int]:
        return self._session.previous

    @property
    def last_save(self) -> SaveClock:
        return self._saver.checkpointer.clock

    @property
    def position(self) -> Position | None:
        return self._session.position()

    @property
    def tracked(self) -> Mapping[str, Any]:
        return types.MappingProxyType(self._session.tracked.things)

    def assign(self, part: str, value: Any) -> None:
        setattr(self._session.tracked.namespace, part, value)

    def restore_early(self, parts: Mapping[str, Any]) -> None:
        self._resume.track_for_plugin(parts)

    def arrays(self, part: str) -> dict[str, Any]:
        tracked = self._session.tracked
        if part not in tracked.things:
            raise NotFound(f"{part!r} is not tracked. The script tracks: {listing(tracked.things, 20)}.")
        return {key: array.value for key, array in tracked.encode([part])[part].main_arrays().items()}

    def weights(self) -> dict[str, Any]:
        tracked = self._session.tracked
        own = [name for name in tracked.things if name not in tracked.of_plugins]
        return {name: array.value for name, array in health.watched(tracked.encode(own)) if array.role != "moments"}

    def settings(self) -> dict[str, Any]:
        return self._session.tracked.settings()

    def log(self, metrics: Mapping[str, Any]) -> None:
        self._session.window.add(metrics)

    def measure(self, metrics: Mapping[str, float]) -> None:
        if not self._session.retracing:
            self.record(Stats(step=self.step, values={name: float(value) for name, value in metrics.items()}))

    def score(self, metrics: Mapping[str, Any]) -> None:
        self._session.score(metrics)

    @contextlib.contextmanager
    def undisturbed(self) -> Iterator[None]:
        tracked = self._session.tracked
        slots = generators.global_slots(devices=True) | generators.slots_of(tracked.generators())
        objects = [value for _, value in tracked.objects.values()]
        with contextlib.ExitStack() as undo:
            undo.callback(generators.write, slots, generators.read(slots))
            for framework in registry.active():
                if framework.name != "numpy":
                    undo.enter_context(registry.extension(framework, "modes").kept(objects, tracked.things))
            yield

    def record(self, event: Event) -> None:
        self._session.journal.append(event)

    def warn(self, message: str) -> None:
        (self._session.warn if threading.current_thread() is self._thread else self._session.warn_soon)(message)

    def agree(self, name: str, proposal: Any) -> Any:
        return self._session.agree(name, proposal)

    def gather(self, value: Any) -> list[Any]:
        return group.gather(self._session.group, "run.gather", value)

    def save(self) -> None:
        self._session.ask(save=True)

    def save_best(self, labels: Mapping[str, Any]) -> None:
        self._saver.save("best", dict(labels))

    def roll_back(self, to: CheckpointInfo, reason: str) -> None:
        session = self._session
        states = rollback.go_back(session.tracked, saved_behind(to), session.hooks.state_dict())
        session.scores = self.stamp, {}  # other weights earned them
        self.record(RolledBack(step=self.step, to_step=to.step, reason=reason))
        session.hooks.on_rollback(self, states)

    def stop(self, reason: str) -> None:
        self._session.requests.reason = reason
        self._session.ask(ending="stop")

    def pause(self) -> None:
        self._session.ask(pause=True)

    def diverge(self, reason: str, *, since: int | None = None, final: bool = False) -> None:
        since = self.stamp if since is None else since
        if not final and any(hook(self, reason, since) for hook in self._session.hooks.on_diverge):
            return
        healthy = [each for each in self.checkpoints() if each.kind == "resume" and each.healthy]
        back = f"The last healthy resume point is step {healthy[-1].step}" if healthy else "It has no resume point yet"
        raise Diverged(
            f"{self.path} has diverged: {reason}. {back}. The state at the failure is saved as a crash checkpoint. "
            "Lower the learning rate or check the data, and guard the update with `if run.check(loss):`."
            + self._how_to_replay(since)
        )

    def _how_to_replay(self, step: int) -> str:
        if notebook.shell() or step < 1:
            return ""
        replay = ["pillion", "replay", self._session.options.folder.shown, "--step", str(step), "--"]
        command = shlex.join([*replay, *masking.mask_arguments(sys.orig_argv)])
        return f" To run the first bad step again:\n  {console.printable(command)}"

    def checkpoints(self) -> Sequence[CheckpointInfo]:
        return [CheckpointInfo(each) for each in self._saver.checkpointer.checkpoints()]

    def nonfinite(self) -> list[str]:
        return self._saver.checkpointer.health.turned(self._session.tracked.encode())

    def loss_scale(self) -> float | None:
        return self._session.tracked.loss_scale()

    def updates(self, *, of: str | None = None) -> dict[str, int]:
        tracked = self._session.tracked
        counts = {name: count for each in tracked.framework_hooks() for name, count in each.updates().items()}
        if of is None or not counts:
            return counts
        trainers = registry.extension("torch", "averaging").trainers
        return {name: counts[name] for name in trainers(tracked.things[of], tracked.hooks_of("torch").optimizers)}
