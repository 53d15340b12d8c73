"""Warns of state that the loop carries from step to step, and that no checkpoint holds."""

import math
import time
from collections.abc import Mapping
from typing import Any, cast

from pydantic import field_validator

from pillion import globs
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.view import RunView
from pillion.script.lookout import Lookout, Marks
from pillion.script.own_loaders import OwnLoaders

_FIRST_LOOKS = 4
"""After each of so many steps, and passes, there is a look. Then the gaps double."""
_SURE_LOOKS_UNTIL = 32
_SHARE = 0.002
"""Of the time, for the looks after that step, and for further ones between two epochs."""


@plugin("forgotten_state")
class ForgottenState(Plugin):
    """Warn, by name, of state that the loop carries from step to step and that is not tracked. On by default.

    It looks at the script's local and global variables, and at the attributes of its own objects, such as `self`. It
    warns of:

    - an untracked optimizer, scheduler, scaler, module, metric, generator, iterator, environment or replay buffer that
      changes;
    - an array that a step reads before it assigns it, such as `hidden` or a prefetched batch;
    - a tracked name that the loop binds to something else, and a copy of a model that is taken after `track`;
    - a tracked module that gains or loses a parameter or buffer inside the loop, as by pruning;
    - `zip`, `islice` or `enumerate` around a pillion loop. A count that is only printed gets a plain line.

    A plain line also names a number that a step reads before it assigns it, such as `best_loss`, and text or a growing
    list of numbers that the loop does more with than print, unless it is a clock's. At a resume it reports as lost any
    of all these, and any array that the loop only reads, that is not what it was at the checkpoint. It says nothing of
    an array that is overwritten before it is read, a list that is only printed, or a progress bar.

    It looks when a loop begins, after each of the first four steps and then at doubling gaps, between epochs, and at
    each resume point. After step 32, a look that would take over 0.2% of the time is left out. So what first moves late
    is named late, at the next save at the latest. A look calls none of the script's methods, draws no random number,
    and after the first step waits for a device only at a save. Rank 0 alone looks.

    It samples 32 elements of an array, and reads the script's bytecode to tell what a step reads first.
    """

    ignore: tuple[str, ...] = ()
    """Globs of names that the warnings give, such as `scheduler` or `self.meters*`."""

    @field_validator("ignore", mode="before")
    @classmethod
    def _as_globs(cls, given: Any) -> tuple[str, ...]:
        return globs.checked("ignore", given, "names of the script's variables, or globs")

    def on_start(self, run: RunView) -> None:
        inside = cast(Any, run).internals
        self._run_state, self._ranks = inside.run_state, inside.group.size
        self._lookout = Lookout(inside.tracked, inside.notices, self.ignore, resumed=run.resumed)
        self._loaders = OwnLoaders(inside.tracked)
        self._to_save: dict[str, Any] = {}
        self._loaded: dict[str, Any] = {}

    def tracked_parts(self, run: RunView) -> Mapping[str, Any]:
        """It has none. But only here is the script always at the top of its outermost loop."""
        self._loaders.find()
        self._lookout.enter_loop()
        return {}

    def on_loop(self, run: RunView) -> None:
        self._first_step = run.step
        self._look_at = run.step if run.is_main else math.inf
        self._pass, self._changes_of_pass, self._idle_until = None, 0, 0.0

    def on_boundary(self, run: RunView) -> None:
        if self._run_state.cursor.step >= self._look_at or self._run_state.data_pass is not self._pass:
            self._look_if_due(run)

    def checkpoint_labels(self, run: RunView, kind: str) -> Mapping[str, Any]:
        """It has none. But a save waits for the devices anyway, and a resume compares with this look."""
        marks = self._lookout.look(waits=True) if kind == "resume" and run.is_main else {}
        self._to_save = {"where": (run.phase, self._ranks), "marks": marks} if marks else {}
        return {}

    def state_dict(self) -> dict[str, Any]:
        return self._to_save | ({"workers": workers} if (workers := self._loaders.state_dict()) else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loaded = {"where": state.get("where"), "marks": Marks(state.get("marks", {}))}
        self._loaders.load_state_dict(state.get("workers", {}))

    def _look_if_due(self, run: RunView) -> None:
        done, is_due, began = run.step - self._first_step, run.step >= self._look_at, time.monotonic()
        if is_due:
            self._look_at = run.step + (1 if done < _FIRST_LOOKS else done)
            is_due = done <= _SURE_LOOKS_UNTIL or began >= self._idle_until
        if (now := self._run_state.data_pass) is not self._pass:
            self._pass, self._changes_of_pass = now, (changes := self._changes_of_pass + 1)
            is_due |= changes <= 2 * _FIRST_LOOKS or changes.bit_count() == 1 or began >= self._idle_until
            self._loaders.leave_out(now.reached if now else ())
            self._lookout.looks.meet(now.reached if now else ())
            self._lookout.begin_pass()
        if is_due and run.is_main:
            loaded, self._loaded = self._loaded, {}
            is_same_place = loaded.get("where") == (run.phase, self._ranks)
            self._lookout.look(waits=done <= 1, saved=loaded["marks"] if is_same_place else None)
            self._idle_until = began + (time.monotonic() - began) / _SHARE
