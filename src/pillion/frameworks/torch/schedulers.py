"""Learning-rate schedulers: which objects are one, their settings, and their state."""

from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from pillion.frameworks.base import Planner, SavedObject, Thunk
from pillion.frameworks.stateful import StatefulAdapter
from pillion.frameworks.torch import internals


class SchedulerAdapter(StatefulAdapter):
    kind = "torch.scheduler"
    unsettles = ("torch.optimizer",)  # building one sets the learning rate

    def accepts(self, value: Any) -> bool:
        return isinstance(inner := unwrapped(value), LRScheduler) or is_a(inner, "transformers", "GreedyLR")

    def settings(self, value: Any) -> dict[str, Any]:
        return _settings(value.state_dict())

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        if saved.type.rpartition(":")[2] != type(live).__qualname__:
            raise planner.mismatch(f"was saved from {saved.type.rpartition(':')[2]} and is now {type(live).__name__}")
        return super().plan(saved, live, planner)


def unwrapped(value: Any) -> Any:
    return value.scheduler if is_a(value, "accelerate", "AcceleratedScheduler") else value


def is_a(value: Any, package: str, name: str) -> bool:
    return any(kind.__name__ == name and kind.__module__.startswith(f"{package}.") for kind in type(value).__mro__)


def _settings(state: dict[str, Any]) -> dict[str, Any]:
    found = {key: value for key, value in state.items() if not key.startswith("_") and key != "last_epoch"}
    for index, inner in enumerate(internals.inner_schedules(state)):
        found.update({f"{index}.{key}": value for key, value in _settings(inner).items()})
    return found | internals.hidden_settings(state)
