"""Drives a `Loop` for a trainer, as if that were `run.batches` inside `run.epochs`.

What the trainer does before an epoch's first fetch is that epoch's head, which a resume runs again.
"""

import time
from collections.abc import Callable, Mapping
from typing import Any

from pillion.data.feeds.trainer import Fetches
from pillion.errors import UsageError, listing
from pillion.frameworks.selection import Trainable
from pillion.integrations.trainers.parts import TrainerPart
from pillion.run.cursor import Budget
from pillion.run.loop.loop import END, Batches, Loop
from pillion.run.stage import IN_STEP

_PASS = Budget("batches", epochs=1)


class Fit:
    """Implements `Driver`, where its members are documented."""

    def __init__(self, loop: Loop, ranks: int) -> None:
        loop.settle()
        if loop.entered:
            raise UsageError(
                f"run.fit has to be the first loop of its run, and comes after {loop.entered[-1]}. The trainer counts "
                "from 0, so give it a Run of its own, in another folder."
            )
        self._loop, self._view, self.cursor = loop, loop.view, loop.state.cursor
        self.tracked, self.ranks, self.resumed = loop.tracked, ranks, loop.view.resumed
        self.run_id, self.is_over = loop.view.id, False
        self._scripts_own = self.tracked.things.keys() - self.tracked.of_trainer
        self._fetches: Fetches | None = None
        self._is_spent = False
        """Whether the data of this epoch has ended."""

    @property
    def in_step(self) -> bool:
        return self._loop.state.stage is IN_STEP

    def track(self, **things: Any) -> None:
        known = self.tracked.things
        if taken := [
            name for name in things.keys() & self._scripts_own if _inner(known[name]) is not _inner(things[name])
        ]:
            raise UsageError(f"run.fit saves a part named {listing(taken)}. Track yours under another name.")
        # The script's own `model=pillion.trainable(model)` stays.
        self._loop.resume.track({name: each for name, each in things.items() if name not in self._scripts_own})
        self.tracked.of_trainer.update(things.keys() - self._scripts_own)

    def begin(self, *, steps: int | None, epochs: int | None) -> None:
        self.is_over = not self._loop.begin_loop(Budget("epochs", steps, epochs))

    def begin_epoch(self) -> bool:
        if self._fetches is not None:
            self._loop.close_epoch()
        self._fetches, self._is_spent = None, False
        self.is_over = self.is_over or self._loop.begin_step() is END
        self._hand_back(after_head=False)
        return not self.is_over

    def fetch(self, fetch: Callable[[], Any], updates: int | None) -> Any:
        loop = self._loop
        if self.in_step:
            began, batch = time.perf_counter(), fetch()
            for hook in loop.hooks.on_item:
                hook(self._view, batch, time.perf_counter() - began)
            return batch
        if self._fetches is None:
            self._fetches = Fetches(fetch, updates)
            loop.begin_loop(_PASS, Batches(self._fetches, None))
            self._hand_back(after_head=True)
        self._fetches.fetch = fetch
        if self._is_spent or (batch := loop.begin_step()) is END:
            self._is_spent = True
            self.is_over = bool(self.cursor.ending) or self.cursor.is_spent(self.cursor.budget)
            raise StopIteration
        return batch

    def check(self, loss: Any, optimizer: Any, grad_norm: Any = None) -> bool:
        return not self._loop.hooks.on_check or self._view.checks.check(loss, optimizer, grad_norm)

    def updates(self) -> int:
        return sum(self._view.updates().values())

    def end_step(self) -> None:
        self._loop.end_step()

    def log(self, metrics: Mapping[str, Any]) -> None:
        self._view.log(metrics)

    def score(self, metrics: Mapping[str, Any]) -> None:
        self._view.score(metrics)

    def end(self, *, is_cut_short: bool) -> None:
        if self._loop.state.budget:
            self._loop.end_training(keep_pass=is_cut_short)

    def _hand_back(self, *, after_head: bool) -> None:
        for each in self.tracked.things.values():
            if type(each) is TrainerPart:
                each.hand_back(after_head=after_head)


def _inner(thing: Any) -> Any:
    return thing.model if type(thing) is Trainable else thing
