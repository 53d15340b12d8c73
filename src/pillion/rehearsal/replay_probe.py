"""The replay inside the script: captures one step, and halts after it."""

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pillion.activations import capture
from pillion.activations.recorder import Recorder
from pillion.errors import PillionError
from pillion.frameworks import registry
from pillion.plugins.view import Check, RunView
from pillion.rehearsal.plan import Plan
from pillion.rehearsal.probe import Probe, script_error
from pillion.run.loop.checks import PendingUpdate
from pillion.run.options import Options
from pillion.state.values import encode_values

BATCH, GRADIENTS = "batch", "gradients/"


def folder_of(output: Path, rank: int) -> Path:
    return output / f"rank-{rank}" if rank else output


class ReplayProbe(Probe):
    def __init__(self, plan: Plan, real: Options, *, step: int, output: str) -> None:
        super().__init__(plan, real)
        self._step, self._output = step, Path(output)
        self._items: list[Any] = []
        self._block = contextlib.ExitStack()
        self._recorder: Recorder | None = None
        self._captured = False
        self._blame: Any = None
        self._kept: set[str] = set()
        self._facts: dict[str, Any] = {}

    def on_item(self, run: RunView, item: Any, waited: float) -> None:
        if run.step + 1 == self._step:
            self._items.append(item)

    def on_step_start(self, run: RunView) -> None:
        if not self.watching or run.step + 1 != self._step:
            return
        found = {name: each for name, each in run.tracked.items() if capture.has_submodules(each)}
        models = {f"{name}." if len(found) > 1 else "": each for name, each in found.items()}
        self._facts = {"ruined_before": run.nonfinite(), "compiled": any(map(capture.is_compiled, models.values()))}
        folder = folder_of(self._output, self.inside.group.rank)
        self._recorder = self._block.enter_context(capture.recording(folder, ("*",), (), models, {"step": self._step}))
        for item in self._items:
            self._keep(BATCH, item)
        if sys.modules.get("torch") is not None:
            self._blame = registry.extension("torch", "blame").Blame(self._on_input)
            self._block.enter_context(self._blame.watching(models))

    def on_check(self, run: RunView, check: Check) -> None:
        if self._recorder:
            self._keep_gradients(check.gradients())

    def on_update(self, run: RunView, check: Check, optimizer: str) -> None:
        if self._recorder:
            self._keep_gradients({name: each for name, each in check.gradients().items() if name not in self._kept})

    def on_step(self, run: RunView) -> None:
        self._end_capture(run)
        # Where the loop was left, only what comes next shows whether by `break` or by an error.
        if self._captured and not isinstance(sys.exception(), GeneratorExit):
            self._conclude(run, None)

    def on_boundary(self, run: RunView) -> None:
        if self._captured:
            self._conclude(run, None)

    def on_close(self, run: RunView) -> None:
        self._end_capture(run)
        if self._captured:
            self._conclude(run, script_error())
        elif self.watching and script_error() is None:
            self.halt(run)

    def _on_input(self, inputs: Any) -> None:
        if not self._items:  # under run.steps, the nearest thing to a batch
            self._keep(BATCH, inputs)

    def _keep_gradients(self, gradients: Mapping[str, Any]) -> None:
        self._kept.update(gradients)
        for name, gradient in gradients.items():
            self._keep(GRADIENTS + name, gradient)

    def _keep(self, name: str, value: Any) -> None:
        assert self._recorder
        part = encode_values(dict(value) if isinstance(value, Mapping) else value, name, lenient=True)
        if part.structure is None and hasattr(value, "__dict__"):  # a batch of the script's own class
            part = encode_values(vars(value), name, lenient=True)
        self._recorder.write(name, part)

    def _end_capture(self, run: RunView) -> None:
        if not (recorder := self._recorder):
            return
        if not self._kept:
            self._keep_gradients(PendingUpdate(self.inside.tracked, None, None, None).gradients())
        self._block.close()
        self._recorder, self._captured = None, True
        with contextlib.suppress(PillionError):  # a step that failed may have donated the weights
            self._facts["ruined_after"] = run.nonfinite()
        self._facts |= {
            "traced": list(recorder.asked) if _is_unordered() else None,
            "tainted": sorted(self._blame.tainted) if self._blame else [],
            "types": self._blame.types if self._blame else {},
            "backward": self._blame and self._blame.backward,
            "scaled": run.loss_scale() is not None,
        }

    def _conclude(self, run: RunView, error: BaseException | None) -> None:
        self.tell(**self._facts, error=f"{type(error).__name__}: {error}".splitlines()[0][:500] if error else None)
        self.halt(run)


def _is_unordered() -> bool:
    """With several devices JAX delivers captures in any order, so that of tracing has to do."""
    return sys.modules.get("jax") is not None and len(registry.named("jax").devices().get("devices", ())) > 1
