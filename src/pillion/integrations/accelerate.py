"""Accelerate's `Accelerator`: its place in the accumulation window, and its loss scaler."""

import sys
from typing import Any

from pillion.frameworks.adapter import Adapter, Context, Planner, SavedObject, Thunk
from pillion.store.forms import fits

_FORM = {"step": int, "sync_gradients": bool, "scaler": object}


class AcceleratorAdapter(Adapter):
    """What it has prepared is tracked by itself."""

    kind = "accelerator"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, getattr(sys.modules["accelerate.accelerator"], "Accelerator", ()))

    def state(self, value: Any, context: Context) -> Any:
        return {name: getattr(value, name) for name in _FORM}

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        if not fits(saved.state, _FORM):
            raise planner.mismatch("has a malformed state")
        scaler = planner.plan(saved.state["scaler"], live.scaler, "scaler")

        def restore() -> Any:
            live.step, live.sync_gradients = saved.state["step"], saved.state["sync_gradients"]
            scaler()
            return live

        return restore


ADAPTER = AcceleratorAdapter()
