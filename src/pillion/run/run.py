"""`Run`: the front that a script talks to."""

import contextlib
import operator
import os
import sys
import types
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Generic, Self, TypeVar, overload

from pillion import globs
from pillion.data import passes
from pillion.errors import UsageError
from pillion.plugins.base import Plugin
from pillion.plugins.defaults import with_defaults
from pillion.run.attempt import Options, ResumeMode, resume_mode
from pillion.run.cursor import Budget
from pillion.run.keeper import Keeper
from pillion.run.ranks import collectives
from pillion.run.record import naming
from pillion.state import config as configs
from pillion.store.folder import RunFolder

T = TypeVar("T")


class Run:
    """One training run in one folder. Kill the script, run it again, and it goes on exactly.

    `config` is a mapping, dataclass, pydantic model, argparse namespace or OmegaConf. It may differ from the last
    start's only in keys that match a glob in `allow_change`. A plugin in `plugins` replaces the default of its kind.
    `resume` is "auto", "must", "never" (refuse a folder that holds a run) or "fresh" (move the old run aside).
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        config: Any = None,
        plugins: Iterable[Plugin] = (),
        defaults: bool = True,
        resume: ResumeMode = "auto",
        allow_change: Iterable[str] = (),
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
            raise UsageError(f"Run takes the path of a folder, not {path!r}.")
        plain = configs.to_plain(config)
        allowed = globs.checked("allow_change", allow_change, 'config keys or globs, such as ["epochs", "log.*"]')
        plugins, launch = with_defaults(plugins, defaults), naming.launch_key(configs.digest(plain, allowed))
        self._keeper = Keeper(Options(RunFolder(path), plain, plugins, resume_mode(resume), allowed, launch))

    @classmethod
    def new(cls, root: str | os.PathLike[str], **options: Any) -> Self:
        """A run in the next free `root/run-0001`. A requeued SLURM job or restarted torchrun finds its own again."""
        run = cls(root, **options)
        run._keeper.relocate(lambda given: naming.next_folder(RunFolder(root).path, given.launch))
        return run

    @classmethod
    def for_config(cls, root: str | os.PathLike[str], config: Any, **options: Any) -> Self:
        """A run in a folder named by the config's hash, for sweeps. Keys in `allow_change` do not count."""
        run = cls(root, config=config, **options)
        run._keeper.relocate(lambda given: Path(root, configs.digest(given.config, given.allow_change)[:12]))
        return run

    def start(self) -> Self:
        """With `close`, does what `with` does, across notebook cells."""
        self._keeper.start()
        return self

    def close(self) -> None:
        """End what `start` began."""
        self._keeper.close(sys.exception())

    def __enter__(self) -> Self:
        return self if self._keeper.is_open else self.start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: types.TracebackType | None) -> None:
        self._keeper.close(error)

    def __repr__(self) -> str:
        return f"<Run {self.path}>"

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._keeper.options.folder.path

    @property
    def id(self) -> str:
        """It stays the same through resumes and moves. A fork gets its own."""
        return self._keeper.last().session.attempt.id

    @property
    def step(self) -> int:
        """Steps completed."""
        return self._keeper.last().session.cursor.step

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self._keeper.last().session.cursor.epoch

    @property
    def batch(self) -> int:
        """Steps completed in this epoch. Use it where `enumerate` was."""
        return self._keeper.last().session.cursor.batch

    @property
    def resumed(self) -> bool:
        """Whether this start found a checkpoint."""
        return self._keeper.last().session.resumed

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, or the only process."""
        return self._keeper.last().session.group.rank == 0

    def track(self, /, **things: Any) -> Any:
        """Save these with every checkpoint, and restore them now if there is one. Returns the run's namespace."""
        life = self._keeper.reopened()
        if life.phases.active:
            raise UsageError(
                f"run.track was called inside {life.phases.active}, which a resume would not repeat. Track it before "
                "the loop, or split the loop into two phases and track it between them."
            )
        life.phases.settle()
        life.phases.resume.track(things)
        return life.session.tracked.namespace

    def steps(self, n: int | None) -> "Loop[int]":
        """Like `range(n)`, starting where the run stands. `None` has no end."""
        budget = Budget("steps", steps=_count(n, "run.steps"))
        return Loop(lambda: (loops := self._keeper.loops(budget)).hand_out(loops.steps(budget)))

    def epochs(self, n: int | None) -> "Loop[int]":
        """Like `range(n)`, starting where the run stands. `None` has no end."""
        budget = Budget("epochs", epochs=_count(n, "run.epochs"))
        return Loop(lambda: (loops := self._keeper.loops(budget)).hand_out(loops.epochs(budget)))

    @overload
    def batches(
        self, data: Iterable[T], *, epochs: int | None = None, steps: int | None = None, accumulate: None = None
    ) -> "Loop[T]": ...

    @overload
    def batches(
        self, data: Iterable[T], *, epochs: int | None = None, steps: int | None = None, accumulate: int
    ) -> "Loop[list[T]]": ...

    def batches(
        self, data: Any, *, epochs: int | None = None, steps: int | None = None, accumulate: int | None = None
    ) -> "Loop[Any]":
        """One step for each item, or for each list of `accumulate` items.

        Inside `run.epochs` it makes one pass. Alone it makes `epochs` passes (default 1), or as many as `steps` needs.
        """
        passes.require_iterable(data)
        epochs, steps = _count(epochs, "epochs"), _count(steps, "steps")
        accumulate = _count(accumulate, "accumulate", least=1)
        budget = Budget("batches", steps, 1 if epochs is None and steps is None else epochs)

        def begin() -> Generator[Any, None, None]:
            life = self._keeper.reopened()
            if not (life.phases.active and life.phases.active.loop == "epochs"):
                loops = self._keeper.loops(budget)
                return loops.hand_out(loops.batches(data, budget, accumulate))
            if epochs is not None or steps is not None:
                raise UsageError(
                    "Inside run.epochs, run.batches makes one pass and takes no epochs= or steps=. "
                    "To end a pass early, use `break`."
                )
            return life.loops.hand_out(life.loops.epoch_batches(data, accumulate))

        return Loop(begin)

    def check(self, loss: Any = None, *, of: Any = None, grad_norm: Any = None) -> bool:
        """Call between backward and update. False means: skip the update.

        `of` is an optimizer, a module or a tree of gradients, by default the tracked optimizers. Pass `grad_norm` if
        you have it already, as from `clip_grad_norm_`.
        """
        return self._keeper.reopened().session.check(loss, of, grad_norm)

    def log(self, mapping: Mapping[str, Any] | None = None, /, **metrics: Any) -> None:
        """Record metrics for the step in progress. Never waits for a device."""
        window = self._keeper.for_logging().session.window
        if mapping is not None:
            window.add(mapping if type(mapping) is dict else _as_mapping(mapping, "run.log"))
        if metrics:
            window.add(metrics)

    def score(self, mapping: Mapping[str, Any] | None = None, /, **metrics: Any) -> None:
        """`log` for evaluation results, which plugins act on at once."""
        merged = metrics if mapping is None else {**_as_mapping(mapping, "run.score"), **metrics}
        life = self._keeper.for_logging()
        if not life.session.closed:
            life.phases.settle()
            life.session.score(merged)

    def mean(self, value: Any) -> float:
        """The mean of a number over all ranks, each of which calls this."""
        return collectives.mean(self._keeper.reopened().session.group, value, "The value given to run.mean")

    def once(self, name: str) -> bool:
        """True the first time in the run's life. Inside a step, it is how a resumed run changes its own state."""
        if not isinstance(name, str):
            raise UsageError(f"run.once takes a name, not {name!r}.")
        session = self._keeper.reopened().session
        # What a head does when a resume runs it again is dropped, so a new name waits for the next epoch.
        if name in session.once or (session.retracing and session.training):
            return False
        session.once.add(name)
        return True

    def save(self) -> None:
        """Save a resume point at the next boundary."""
        self._ask(save=True)

    def pause(self) -> None:
        """Save at the next boundary, and exit with status 75."""
        self._ask(pause=True)

    def finish(self) -> None:
        """End the loop at the next boundary. A rerun with the same budget does not go on."""
        self._ask(ending="finish")

    def _ask(self, **request: Any) -> None:
        session = self._keeper.reopened().session
        if not session.retracing:  # it was honoured the first time that this code ran
            session.ask(**request)


class Loop(Generic[T]):
    """Hands its generator to the `for` statement, so that `break` is seen at once even under a progress bar."""

    def __init__(self, begin: Callable[[], Generator[T, None, None]]) -> None:
        self._begin = begin
        self._stepped: Generator[T, None, None] | None = None

    def __iter__(self) -> Iterator[T]:
        return self._stepped or self._begin()

    def __next__(self) -> T:
        self._stepped = self._stepped or self._begin()
        return next(self._stepped)


def _count(value: Any, name: str, least: int = 0) -> int | None:
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():  # 1e5, as a config file gives it
        value = int(value)
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and operator.index(value) >= least:
            return operator.index(value)
    raise UsageError(f"{name} takes a whole number from {least} up, or None, not {value!r}.")


def _as_mapping(mapping: Any, call: str) -> Mapping[str, Any]:
    if not isinstance(mapping, Mapping):
        raise UsageError(f"{call} takes metrics by name, as in {call}(loss=loss), or a dict of them.")
    return mapping
