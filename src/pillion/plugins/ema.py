"""An exponential moving average of the weights."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, cast

from pydantic import Field, PositiveInt

from pillion.errors import UsageError, did_you_mean, listing
from pillion.frameworks import registry
from pillion.frameworks.averaging import MovingAverage, Recipe
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.view import Check, RunView
from pillion.plugins.watcher import Name


@plugin("ema")
class EMA(Plugin):
    """Keep a float32 average of a tracked model, which only real updates move. It is saved as the part `ema`.

    The average starts from the weights before the first step, and is held in float32 (float64 stays so). Float buffers
    are averaged, and other buffers are copied. It is the part `ema`, with the keys of the model's part; a second `EMA`
    is `ema2`.

    `of` names a module, an NNX object or a tree of arrays; of a Flax `TrainState`, the `params` are averaged. Only real
    updates move the average: in PyTorch the steps of the tracked optimizers that train the model, wrapped or not, and
    otherwise any step that changes the parameters.

    Inside `with ema.applied():` the tracked model has the average for its weights; in JAX, read it from the namespace.
    The block holds a copy of the live weights, on the CPU with `offload`. Before the first loop it applies the saved
    average, if there is one.

    `checkpoint.labels["scored"]` of a best checkpoint is `"ema"` for a score given inside such a block, or first after
    one, and otherwise `"live"`. Load the part `ema` for the first kind, and the model's own for the second. To rank
    both, score them in separate calls.

    >>> ema = EMA(decay=0.999, warmup=True)
    """

    order: ClassVar[int] = 20  # it hears of a score after those that save for it

    of: Name = "model"
    """The name under which the model is tracked."""
    decay: Annotated[float, Field(ge=0, le=1)] = 0.999
    every: PositiveInt = 1
    """Move the average, by the same `decay`, at every so many updates."""
    warmup: bool = False
    """Cap the decay at (1 + n) / (10 + n) after n moves, so that the first weights are soon forgotten."""
    offload: bool = False
    """Keep the average in the CPU's memory."""

    def __post_init__(self) -> None:
        self._average: MovingAverage | None = None
        self._is_applied = self._was_applied = self._may_restore = False

    @property
    def updates(self) -> int:
        """How often the average has moved."""
        return self._average.updates // self.every if self._average else 0

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Inside the block, the tracked model has the average for its weights."""
        if self._average is None and self._may_restore and self.of in self._run.tracked:
            self._run.restore_early(self.tracked_parts(self._run))
        if self._average is None or self._is_applied:
            yield
            return
        run = self._run
        self._catch_up(run)
        live = run.tracked[self.of]
        with self._average.applied(live) as averaged:
            run.assign(self.of, averaged)
            self._is_applied = self._was_applied = True
            try:
                yield
            finally:
                self._is_applied = False
                run.assign(self.of, live)

    def on_start(self, run: RunView) -> None:
        self._run, self._has_begun, self._is_following = run, False, False
        self._may_restore = run.resumed
        place = [each for each in run.plugins if isinstance(each, EMA)].index(self)
        self._part = f"ema{place + 1}" if place else "ema"
        if run.tracked.get(self._part) is not self._average:  # it lives on only when a notebook's run starts again
            self._average = None

    def tracked_parts(self, run: RunView) -> Mapping[str, Any]:
        if self._average is None:
            recipe = Recipe(self.decay, self.every, self.warmup, self.offload, self.of)
            self._average = registry.extension(self._framework(run), "averaging").Average(recipe)
            self._average.reset(run.tracked[self.of])
        return {self._part: self._average}

    def on_loop(self, run: RunView) -> None:
        assert self._average
        if not self._has_begun:
            self._average.reset(run.tracked[self.of])
        self._has_begun = self._is_following = True
        self._average.begin(run.tracked[self.of], run.updates(of=self.of))

    def on_step_start(self, run: RunView) -> None:
        self._was_applied = False

    def on_update(self, run: RunView, check: Check, optimizer: str) -> None:
        """An optimizer can step several times in one step of the run."""
        self._require_live()
        if self._average and self._average.is_behind(optimizer, _counts(run)):
            self._catch_up(run)

    def on_step(self, run: RunView) -> None:
        self._require_live()
        self._was_applied = False
        self._catch_up(run)

    def on_boundary(self, run: RunView) -> None:
        if run.previous[0] == run.step:  # an epoch's head or tail may have trained
            self._catch_up(run)

    def on_score(self, run: RunView, scores: Mapping[str, float]) -> None:
        self._was_applied = False

    def on_rollback(self, run: RunView, state: dict[str, Any]) -> None:
        self.load_state_dict(state)
        self.on_loop(run)

    def checkpoint_labels(self, run: RunView, kind: str) -> Mapping[str, Any]:
        """A score is the average's if it is given inside `applied()`, or is the first after such a block."""
        return {"scored": self._part} if kind == "best" and (self._is_applied or self._was_applied) else {}

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self._average.updates} if self._average and self._has_begun else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._has_begun, self._is_following = bool(state), False
        if self._average and state:
            self._average.updates = state["updates"]

    def _catch_up(self, run: RunView) -> None:
        if self._average and self._is_following:
            self._average.follow(run.tracked[self.of], _counts(run))

    def _require_live(self) -> None:
        if self._is_applied:
            raise UsageError("Training went on inside `with ema.applied():`. Keep that block to evaluation.")

    def _framework(self, run: RunView) -> str:
        if self.of not in run.tracked:
            raise UsageError(
                f"EMA averages {self.of!r}, which is not tracked. The script tracks: {listing(run.tracked, 20)}."
                f"{did_you_mean(self.of, run.tracked)} Name the model with EMA(of=...)."
            )
        found = {framework.name for each in run.arrays(self.of).values() if (framework := registry.of_array(each))}
        if hasattr(run.tracked[self.of], "named_parameters"):  # a lazy module has no arrays yet
            return "torch"
        if not (found := found - {"numpy"}):
            raise UsageError(f"EMA averages {self.of!r}, which holds no PyTorch or JAX arrays. Name a model with of=.")
        return min(found)


def _counts(run: RunView) -> dict[str, Any]:
    """`run.updates()`, without its wait for the device."""
    return cast(Any, run).internals.tracked.updates()
