"""Answers a divergence by going back to healthy weights."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pydantic import PositiveInt

from pillion import console
from pillion.errors import CorruptCheckpoint, StateMismatch, listing
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.view import RunView
from pillion.store.info import CheckpointInfo
from pillion.store.retention import Retention

_ANCHORS = 2


@plugin("rollback")
class Rollback(Plugin):
    """In place of `Diverged`, put weights, moments and averages back to the last healthy anchor.

    Data, generators, the step and the schedule go on, past the bad batches. Anchors are resume points at fixed steps
    and at the start of each loop, so that neither a kill nor a timed save can change the outcome.

    It restores at the next boundary, and writes a `rollback` event. These go back:

    - weights, buffers, optimizer moments and their bias-correction count, and the loss scale;
    - what an optimizer's steps write into its `param_groups`, such as Prodigy's step size;
    - a module's plain attributes, if one has turned non-finite;
    - the EMA, the spike window and the count of `EarlyStopping`;
    - in JAX, each float array of a part that has any that is not a scalar;
    - any other float array that is not finite.

    These go on: random keys, schedulers, learning rates, optax's schedule counts, what the script writes into
    `param_groups`, a module's other attributes (such as a metric's totals), plain values, integer arrays, train/eval
    modes, best checkpoints and metrics. Gradients that were being accumulated in PyTorch are dropped.

    No anchor is taken while steps are bad, and the last two stay on disk, whatever `Checkpoint(keep=...)` says. If the
    very next step is bad again, the next rollback takes the anchor before. The loop runs at most `FiniteCheck`'s
    `patience` steps ahead of its device, so that the outcome does not depend on timing.

    >>> plugin = Rollback(every=500, max_times=3)
    """

    order: ClassVar[int] = 30  # at a boundary it has heard all the others

    every: PositiveInt = 1000
    """Steps between anchors."""
    max_times: PositiveInt = 3
    """Rollbacks in the run's life. The divergence after them raises."""

    def on_start(self, run: RunView) -> None:
        self._phase = self._times = 0
        self._anchors: list[int] = []
        self._last: int | None = None
        """The step of the last rollback."""
        self._claim: tuple[str, int] | None = None
        """A divergence that the next boundary answers."""

    def on_loop(self, run: RunView) -> None:
        if self._anchors and not _find(run.checkpoints(), self._phase, self._anchors):
            self._phase = 0  # a fork, or a copy without them: anchor here

    def on_diverge(self, run: RunView, reason: str, since: int) -> bool:
        claims = self._times < self.max_times and run.position is not None
        if claims and self._claim is None:
            self._claim = reason, since
        return claims

    def on_boundary(self, run: RunView) -> None:
        is_new = run.phase != self._phase
        due = is_new or run.step // self.every > run.previous[0] // self.every
        if (due or run.ending) and not self._claim and (ruined := run.nonfinite()):
            run.diverge(f"{listing(ruined, 4)} had turned non-finite by step {run.step}")
        # All ranks go back together, or none does. They wait for each other only where the step is no ordinary one.
        compare = due or run.ending or run.skipped
        if (run.agree("rollback", bool(self._claim) and not compare) or compare) and (
            claim := next(filter(None, run.gather(self._claim)), None)
        ):
            self._go_back(run, *claim)
        elif is_new or (due and not any(run.gather(any(each.is_alarmed(run) for each in run.plugins)))):
            # The code between two loops may have changed anything, so the earlier loop's anchors are of no use.
            self._anchors = [run.step] if is_new else [*self._anchors, run.step][-_ANCHORS:]
            self._phase = run.phase
            run.save()

    def checkpoint_labels(self, run: RunView, kind: str) -> Mapping[str, Any]:
        return {"anchors": {"phase": self._phase, "steps": list(self._anchors)}} if kind == "resume" else {}

    def retain(self, policy: Retention, checkpoints: Sequence[CheckpointInfo]) -> None:
        for newest in [each for each in checkpoints if "anchors" in each.labels and each.healthy][-1:]:
            policy.pinned.update(each.name for each in _find(checkpoints, **newest.labels["anchors"]))

    def state_dict(self) -> dict[str, Any]:
        counts = {"phase": self._phase, "times": self._times, "last": self._last}
        return counts | {"anchors": self._anchors, "claim": self._claim}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._phase, self._times, self._last = state["phase"], state["times"], state["last"]
        self._anchors, self._claim = state["anchors"], state["claim"]

    def _go_back(self, run: RunView, reason: str, since: int) -> None:
        if self._last is not None and since == self._last + 1 and len(self._anchors) > 1:
            self._anchors.pop()  # not one good step came of it: its weights are finite, but ruined
        problem = "no anchor is on disk"
        for anchor in reversed(_find(run.checkpoints(), self._phase, self._anchors)):
            try:
                run.roll_back(anchor, reason)
            except (CorruptCheckpoint, StateMismatch) as error:
                problem = str(error).rstrip(".")
                continue
            if ruined := next(filter(None, run.gather(run.nonfinite())), None):
                problem = f"the anchor at step {anchor.step} does not hold {listing(ruined, 4)}"
                continue
            self._times, self._last, self._claim = self._times + 1, run.step, None
            times = f"{self._times} of at most {self.max_times}"
            if run.is_main:
                console.say(f"rolled back at step {run.step} to the weights of step {anchor.step} ({times}): {reason}")
            return
        run.diverge(f"{reason}. It cannot be rolled back: {problem}", since=since, final=True)


def _find(checkpoints: Sequence[CheckpointInfo], phase: int, steps: Sequence[int]) -> list[CheckpointInfo]:
    """An anchor is the first checkpoint of its step that names itself one. A later one may follow an epoch's tail."""
    found: dict[int, CheckpointInfo] = {}
    for each in checkpoints:
        label = each.labels.get("anchors")
        if label and label["phase"] == phase and each.step in label["steps"] and each.healthy:
            found.setdefault(each.step, each)
    return [found[step] for step in steps if step in found]
