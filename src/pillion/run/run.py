"""`Run`: the front that a script talks to."""

import contextlib
import dataclasses
import importlib
import operator
import os
import sys
import types
from collections.abc import Callable, Generator, Iterable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar, overload

from pillion import console, globs
from pillion.data import passes
from pillion.data.resumable import for_batches
from pillion.errors import UsageError
from pillion.group import Group, on_main
from pillion.integrations import trainers
from pillion.plugins.base import Plugin
from pillion.plugins.defaults import with_defaults
from pillion.run import notebook
from pillion.run.attempt import Attempt
from pillion.run.cursor import Budget
from pillion.run.loop.fit import Fit
from pillion.run.loop.iterators import Steps
from pillion.run.loop.loop import Batches
from pillion.run.options import REHEARSAL, Options, ResumeMode, resume_mode
from pillion.run.ranks import collectives
from pillion.run.ranks.keyvalue import find_group
from pillion.run.record import naming
from pillion.run.stage import CATCHING_UP, CLOSED, LEFT_EARLY
from pillion.state import config as configs
from pillion.state import overrides
from pillion.state.tracked import Tracked
from pillion.store.folder import RunFolder

T = TypeVar("T")


class Run:
    """One training run in one folder. Kill the script, run it again, and it goes on exactly.

    `config` is a mapping, dataclass, pydantic model, argparse namespace or OmegaConf. It may differ from the last
    start's only in keys that match a glob in `allow_change`. A plugin in `plugins` replaces the default of its kind.
    `resume` is "auto", "must", "never" (refuse a folder that holds a run) or "fresh" (move the old run aside).

    The tracked parts that match a glob in `prefer_script` resume with the settings that the script now builds them
    with, such as a new learning rate or a longer schedule, and keep their progress.

    - An optimizer, or the state of `optax.inject_hyperparams`, takes the settings that the script has changed, and
      keeps its moments. Its scheduler follows a new rate, named or not.
    - A scheduler of torch or transformers keeps only its count of steps: it goes on as the newly built one would.
    - `ReduceLROnPlateau` and `GreedyLR` take the changed settings. They keep their counts, and their cuts as a factor
      on the new rate.
    - Of a number, or a dict of them, the changed ones are taken.

    The run then saves at once. An unchanged script resumes exactly, with or without the option. A new rate is refused
    where two schedulers have stepped one optimizer, or where the scheduler is no `LRScheduler` or is built between two
    phases. Set it inside a step then, under `if run.once("a name"):`.

    `PILLION_ALLOW_CHANGE` and `PILLION_PREFER_SCRIPT` are lists with commas that add to the two arguments. They do not
    change which folder `Run.for_config` chooses.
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
        prefer_script: Iterable[str] = (),
    ) -> None:
        if not isinstance(path, str | os.PathLike) or not os.fspath(path) or "\0" in str(path):
            raise UsageError(f"Run takes the path of a folder, not {path!r}.")
        plain = configs.to_plain(config)
        allowed = globs.checked("allow_change", allow_change, 'config keys or globs, such as ["epochs", "log.*"]')
        preferred = globs.checked("prefer_script", prefer_script, 'names or globs of parts, such as ["optimizer"]')
        self._digest = configs.digest(plain, allowed)  # without the variable, which must not lead to another folder
        allowed += overrides.listed(overrides.ALLOW_CHANGE)
        preferred += overrides.listed(overrides.PREFER_SCRIPT)
        plugins, launch = with_defaults(plugins, defaults), naming.launch_key(self._digest)
        self._options = Options(RunFolder(path), plain, plugins, resume_mode(resume), allowed, preferred, launch)
        self._is_rehearsal = bool(os.environ.get(REHEARSAL))
        if self._is_rehearsal:  # the one hook of the drill and the replay: a scratch folder, and a probe as a plugin
            self._options = importlib.import_module("pillion.rehearsal.diversion").divert(self._options)
        self._attempt: Attempt | None = None
        self._group: Group | None = None
        self._is_open = False
        self._cells = notebook.Cells(self._close, self._after_cell)

    @classmethod
    def new(cls, root: str | os.PathLike[str], **options: Any) -> Self:
        """A run in the next free `root/run-0001`. A requeued SLURM job or restarted torchrun finds its own again."""
        run = cls(root, **options)
        run._relocate(lambda given: naming.next_folder(RunFolder(root).path, given.launch))
        return run

    @classmethod
    def for_config(cls, root: str | os.PathLike[str], config: Any, **options: Any) -> Self:
        """A run in a folder named by the config's hash, for sweeps. Keys in `allow_change` do not count."""
        run = cls(root, config=config, **options)
        run._relocate(lambda _: Path(root, run._digest[:12]))
        return run

    def start(self) -> Self:
        """With `close`, does what `with` does, across notebook cells."""
        if self._is_open and self._cells.is_first():
            raise UsageError(f"{self.path} is already started. Call start() once, or use `with`.")
        notebook.close_earlier_run(self.path)
        self._begin_attempt(Tracked())
        self._is_open = True
        self._cells.watch(self.path)
        return self

    def close(self) -> None:
        """End what `start` began."""
        self._close(sys.exception())

    def __enter__(self) -> Self:
        return self if self._is_open else self.start()

    def __exit__(self, kind: type | None, error: BaseException | None, trace: types.TracebackType | None) -> None:
        self._close(error)

    def __repr__(self) -> str:
        return f"<Run {self.path}>"

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._options.folder.path

    @property
    def id(self) -> str:
        """It stays the same through resumes and moves. A fork gets its own."""
        return self._last().view.id

    @property
    def step(self) -> int:
        """Steps completed."""
        return self._last().state.cursor.step

    @property
    def epoch(self) -> int:
        """Epochs completed."""
        return self._last().state.cursor.epoch

    @property
    def batch(self) -> int:
        """Steps completed in this epoch. Use it where `enumerate` was."""
        return self._last().state.cursor.batch

    @property
    def resumed(self) -> bool:
        """Whether this start found a checkpoint."""
        return self._last().view.resumed

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, or the only process."""
        return self._last().view.is_main

    def track(self, /, **things: Any) -> Any:
        """Save these with every checkpoint, and restore them now if there is one. Returns the run's namespace."""
        attempt = self._current()
        if budget := attempt.state.budget:
            raise UsageError(
                f"run.track was called inside {budget}, which a resume would not repeat. Track it before the loop, or "
                "split the loop into two phases and track it between them."
            )
        attempt.loop.settle()
        attempt.resume.track(things)
        return attempt.tracked.namespace

    def steps(self, n: int | None) -> Steps[int]:
        """Like `range(n)`, starting where the run stands. `None` has no end."""
        budget = Budget("steps", steps=_count(n, "run.steps"))
        return Steps(lambda: self._iterate(budget))

    def epochs(self, n: int | None) -> Steps[int]:
        """Like `range(n)`, starting where the run stands. `None` has no end."""
        budget = Budget("epochs", epochs=_count(n, "run.epochs"))
        return Steps(lambda: self._iterate(budget))

    @overload
    def batches(
        self, data: Iterable[T], *, epochs: int | None = None, steps: int | None = None, accumulate: None = None
    ) -> Steps[T]: ...

    @overload
    def batches(
        self, data: Iterable[T], *, epochs: int | None = None, steps: int | None = None, accumulate: int
    ) -> Steps[list[T]]: ...

    def batches(
        self, data: Any, *, epochs: int | None = None, steps: int | None = None, accumulate: int | None = None
    ) -> Steps[Any]:
        """One step for each item, or for each list of `accumulate` items.

        Inside `run.epochs` it makes one pass. Alone it makes `epochs` passes (default 1), or as many as `steps` needs.
        """
        passes.require_iterable(data)
        epochs, steps = _count(epochs, "epochs"), _count(steps, "steps")
        accumulate = _count(accumulate, "accumulate", least=1)
        budget = Budget("batches", steps, 1 if epochs is None and steps is None else epochs)

        def begin() -> Generator[Any, None, None]:
            outer = self._current().state.budget
            if outer and outer.loop == "epochs" and (epochs, steps) != (None, None):
                raise UsageError(
                    "Inside run.epochs, run.batches makes one pass and takes no epochs= or steps=. "
                    "To end a pass early, use `break`."
                )
            return self._iterate(budget, Batches(for_batches(data), accumulate))

        return Steps(begin)

    def fit(self, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call `fit` of a Lightning trainer, or `train` of a transformers one, under this run. Returns its result.

        The run tracks all that the trainer holds, and a step is one update.
        """
        train = trainers.integration_for(trainer)
        if self._cells.is_new_for_loop() and self._current().loop.entered:
            self._current().close(None)  # a cell runs again
        attempt = self._current()
        fit = Fit(attempt.loop, attempt.group.size)
        try:
            return train(fit, trainer, *args, **kwargs)
        except BaseException as error:  # the trainer cannot go on from the middle of a step, so nor can the attempt
            attempt.close(error)
            raise

    def check(self, loss: Any = None, *, of: Any = None, grad_norm: Any = None) -> bool:
        """Call between backward and update. False means: skip the update.

        `of` is an optimizer, a module or a tree of gradients, by default the tracked optimizers. Pass `grad_norm` if
        you have it already, as from `clip_grad_norm_`.
        """
        return self._current().view.checks.check(loss, of, grad_norm)

    def log(self, mapping: Mapping[str, Any] | None = None, /, **metrics: Any) -> None:
        """Record metrics for the step in progress. Never waits for a device."""
        window = self._for_logging().window
        if mapping is not None:
            window.add(mapping if type(mapping) is dict else _as_mapping(mapping, "run.log"))
        if metrics:
            window.add(metrics)

    def score(self, mapping: Mapping[str, Any] | None = None, /, **metrics: Any) -> None:
        """`log` for evaluation results, which plugins act on at once."""
        merged = metrics if mapping is None else {**_as_mapping(mapping, "run.score"), **metrics}
        attempt = self._for_logging()
        if attempt.state.stage is not CLOSED:
            attempt.loop.settle()
            attempt.view.score(merged)

    def mean(self, value: Any) -> float:
        """The mean of a number over all ranks, each of which calls this."""
        attempt = self._current()
        return collectives.mean(attempt.group, value, "The value given to run.mean", attempt.tracked.device_array())

    def once(self, name: str) -> bool:
        """True the first time in the run's life. Inside a step, it is how a resumed run changes its own state."""
        if not isinstance(name, str):
            raise UsageError(f"run.once takes a name, not {name!r}.")
        attempt = self._current()
        # What a head does when a resume runs it again is dropped, so a new name waits for the next epoch.
        if name in attempt.run_state.once or (attempt.state.stage is CATCHING_UP and attempt.state.budget):
            return False
        attempt.run_state.once.add(name)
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
        attempt = self._current()
        if attempt.state.stage is not CATCHING_UP:  # it was honoured the first time that this code ran
            attempt.inbox.ask(**request)

    def _iterate(self, budget: Budget, batches: Batches | None = None) -> Generator[Any, None, None]:
        attempt = self._current()
        if self._cells.is_new_for_loop() and not attempt.state.budget and not budget.follows(attempt.loop.entered):
            attempt.close(None)  # a cell runs its loop again, which is a new attempt and not a new phase
        return self._current().iterators.over(budget, batches)

    def _last(self) -> Attempt:
        if self._attempt is None:
            raise UsageError("This run has not started. Write `with pillion.Run(...) as run:`, or call run.start().")
        return self._attempt

    def _current(self) -> Attempt:
        """A pause or an error ends the attempt. If the script or the notebook goes on, that is a new one."""
        last = self._last()
        if last.state.stage is not CLOSED:
            return last
        if not self._is_open:
            raise UsageError(f"{self.path} is closed. Use the run inside its `with` block.")
        self._raise_swallowed_pause()
        if last.state.cursor.step and last.saver.newest_resume_step() is None:
            raise UsageError(
                f"{self.path} has no resume point, and what is tracked has already been trained. "
                "Build it again, and start a new Run on the same folder."
            )
        self._begin_attempt(last.tracked)
        last.tracked.watch(last.tracked.encode())
        return self._last()

    def _raise_swallowed_pause(self) -> None:
        last = self._last()
        if sys.exception() is None and last.signals.take_swallowed_pause() and not console.notebook():
            last.leave_paused()

    def _for_logging(self) -> Attempt:
        attempt = self._attempt or self._last()
        stage = attempt.state.stage
        # In a `finally` or an `except`, the error on its way out must not be displaced.
        if (stage is CLOSED or stage is LEFT_EARLY) and (sys.exception() is None or not self._is_open):
            (attempt := self._current()).loop.settle()
        return attempt

    def _relocate(self, choose: Callable[[Options], Path]) -> None:
        if not self._is_rehearsal:
            group = _find_group()
            self._group = group if group.size > 1 else None  # the script may yet join other processes
            folder = RunFolder(on_main(group, "folder", lambda: str(choose(self._options))))
            self._options = dataclasses.replace(self._options, folder=folder)

    def _begin_attempt(self, tracked: Tracked) -> None:
        group, self._group = self._group or _find_group(), None
        self._attempt = Attempt(self._options, group, tracked)
        self._options = dataclasses.replace(self._options, folder=self._attempt.folder, resume="auto")
        self._attempt.start()

    def _close(self, error: BaseException | None) -> None:
        if self._is_open:
            self._is_open = False
            self._cells.stop_watching()
            self._last().close(error)
            self._raise_swallowed_pause()

    def _after_cell(self, error: BaseException | None) -> None:
        attempt = self._last()
        if attempt.state.stage is not CLOSED:
            if error is not None and (attempt.state.stage is LEFT_EARLY or attempt.state.budget):
                attempt.close(error)
            else:
                attempt.loop.settle()
            attempt.signals.uninstall()


def _find_group() -> Group:
    trainers.join_ranks()
    return find_group()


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
