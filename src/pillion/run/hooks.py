"""Calls the plugins, and keeps their state."""

import collections
import re
from collections.abc import Callable, Sequence
from typing import Any

from pillion.errors import StateMismatch
from pillion.plugins.base import Plugin, retention_of
from pillion.plugins.view import RunView
from pillion.store.checkpoint import SavedCheckpoint
from pillion.store.info import CheckpointInfo
from pillion.store.retention import Retention


class Hooks:
    """The run's plugins. For each hook it lists the methods that override it, so an unused hook costs nothing."""

    def __init__(self, plugins: Sequence[Plugin]) -> None:
        self.plugins = plugins
        self.tracked_parts = self._overriding("tracked_parts")
        self.on_step_start = self._overriding("on_step_start")
        self.on_item = self._overriding("on_item")
        self.on_update = self._overriding("on_update")
        self.on_loop = self._overriding("on_loop")
        self.on_check = self._overriding("on_check")
        self.on_metrics = self._overriding("on_metrics")
        self.on_score = self._overriding("on_score")
        self.on_step = self._overriding("on_step")
        self.on_boundary = self._overriding("on_boundary")
        self.on_diverge = self._overriding("on_diverge")

    def retention(self, checkpoints: Sequence[SavedCheckpoint]) -> Retention:
        return retention_of(self.plugins, checkpoints)

    def labels(self, run: RunView, kind: str) -> dict[str, Any]:
        hooks = self._overriding("checkpoint_labels")
        return {key: value for hook in hooks for key, value in hook(run, kind).items()}

    def saved(self, run: RunView, checkpoint: SavedCheckpoint) -> None:
        for hook in self._overriding("on_saved"):
            hook(run, CheckpointInfo(checkpoint))

    def on_rollback(self, run: RunView, states: dict[str, Any]) -> None:
        for name, each in self._named().items():
            each.on_rollback(run, states.get(name, {}))

    def state_dict(self) -> dict[str, Any]:
        return {name: state for name, each in self._named().items() if (state := each.state_dict())}

    def load_state_dict(self, states: dict[str, Any]) -> None:
        """A plugin that was added since the checkpoint starts afresh."""
        for name, each in self._named().items():
            if name in states:
                try:
                    each.load_state_dict(states[name])
                except (LookupError, TypeError, ValueError, AttributeError) as error:
                    raise StateMismatch(
                        f"The plugin {name} does not take its saved state ({error!r}). Let its load_state_dict accept "
                        "what it saved before, or give it another name, with which it starts afresh."
                    ) from error

    def _named(self) -> dict[str, Plugin]:
        seen: collections.Counter[str] = collections.Counter()
        named = {}
        for each in self.plugins:
            name = getattr(each, "name", None) or re.sub(r"(?<!^)(?=[A-Z])", "_", type(each).__name__).lower()
            seen[name] += 1
            named[name if seen[name] == 1 else f"{name}#{seen[name]}"] = each
        return named

    def _overriding(self, hook: str) -> list[Callable[..., Any]]:
        plugins = sorted(self.plugins, key=lambda each: each.order)
        return [getattr(each, hook) for each in plugins if getattr(type(each), hook) is not getattr(Plugin, hook)]
