"""Activations on a schedule."""

import contextlib
from typing import Annotated, Any

from pydantic import BeforeValidator

from pillion import console
from pillion.activations import capture, recorder
from pillion.errors import StorageError
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.schedule import Every, Schedule
from pillion.plugins.view import RunView
from pillion.store.folder import RunFolder

Globs = Annotated[tuple[str, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)]


@plugin("capture")
class Capture(Plugin):
    """Turn capture on for some steps. Read them with `pillion.open_captures(run.path).at(step)`.

    Only the step itself is captured, not an evaluation between steps. A step that a resume computes again shows once.
    Only the main rank captures. If the disk is full, the plugin warns and training goes on.

    >>> Capture(every=500, include=["blocks.*.attention"])
    Capture(every=500, include=('blocks.*.attention',), exclude=())
    """

    every: Every
    """Steps 500, 1000 and so on for 500. For epochs or a time, the first step after they have passed."""
    include: Globs = ()
    """Globs on the names of `pillion.capture` calls and of tracked models' submodules. Unset: all calls."""
    exclude: Globs = ()

    def on_start(self, run: RunView) -> None:
        self._schedule = Schedule(self.every)
        self._multiples, self._schedule.steps = self._schedule.steps, []
        self._attempt = max(RunFolder(run.path).attempts(), default=0)
        self._due = False
        self._block = contextlib.ExitStack()
        self._recorder: recorder.Recorder | None = None
        self._told: set[str] = set()
        self._complaint: str | None = None

    def on_boundary(self, run: RunView) -> None:
        self._due |= self._schedule.due(run)
        if self._complaint:  # only now is it clear that no error cut the step short
            complaint, self._complaint = self._complaint, None
            run.warn(complaint)

    def on_step_start(self, run: RunView) -> None:
        step = run.step + 1
        due, self._due = self._due or any(step % every == 0 for every in self._multiples), False
        if not (due and run.is_main):
            return
        if self._first_time("compiled") and any(map(capture.is_compiled, run.tracked.values())):
            console.say("captured steps run uncompiled, so their numbers can differ from those of a compiled step")
        folder = recorder.step_folder(run.path / "captures", step)
        header = {"step": step, "attempt": self._attempt}
        block = capture.recording(folder, self.include or ("*",), self.exclude, self._models(run), header)
        try:
            self._recorder = self._block.enter_context(block)
        except StorageError as error:
            self._go_on_without(run, error)

    def on_step(self, run: RunView) -> None:
        if ended := self._recorder:
            self.on_close(run)
            if self._first_time("captured") and not ended.count:
                hint = "" if self.include else " For the outputs of submodules, name them in Capture(include=[...])."
                self._complaint = capture.why_nothing(ended) + hint

    def on_close(self, run: RunView) -> None:
        self._recorder = None
        try:
            self._block.close()
        except StorageError as error:
            self._go_on_without(run, error)

    def state_dict(self) -> dict[str, Any]:
        return {"due": self._due}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._due = state["due"]

    def _models(self, run: RunView) -> dict[str, Any]:
        """With several, each one's tracked name goes before those of its submodules."""
        models = {name: each for name, each in run.tracked.items() if self.include and capture.has_submodules(each)}
        return {f"{name}." if len(models) > 1 else "": each for name, each in models.items()}

    def _first_time(self, topic: str) -> bool:
        first = topic not in self._told
        self._told.add(topic)
        return first

    def _go_on_without(self, run: RunView, error: StorageError) -> None:
        if self._first_time("storage"):
            run.warn(f"{error} Training goes on without these captures.")
