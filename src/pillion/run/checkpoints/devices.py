"""What the devices mean for an exact resume: another kind of them, and the state that they keep to themselves."""

from collections.abc import Callable, Mapping
from typing import Any

from pillion.errors import listing
from pillion.frameworks import repeatable
from pillion.frameworks.base import CPU
from pillion.run.hooks import Hooks
from pillion.run.record.notices import Notices
from pillion.state.encode import Part
from pillion.state.tracked import Tracked, device_kinds


class Devices:
    """Compares the devices with the checkpoint's, and has their hidden state reseeded or else warns of it."""

    def __init__(
        self, tracked: Tracked, hooks: Hooks, notices: Notices, saved_on: list[str] | None, *, is_main: bool
    ) -> None:
        """`saved_on` is None for a new run, and for a checkpoint that does not tell."""
        self._tracked, self._hooks, self._notices, self._saved_on = tracked, hooks, notices, saved_on
        self._is_main = is_main
        self.is_cpu, self._has_stepped = True, False
        self.change: str | None = None
        """From which kind of device to which, if this attempt trains on another than its checkpoint did."""
        self._reseeders: list[Callable[[], None]] = []

    def begin_loop(self, parts: Mapping[str, Part]) -> None:
        if not self._has_stepped:
            self._compare(parts)
        self._warn_of_hidden_generators()
        if repeatable.is_on() and not self._reseeders:
            # A resume begins at a boundary. If the state is made anew at each, there is nothing to bring back.
            self._reseeders = [reseed for hooks in self._tracked.framework_hooks() if (reseed := hooks.reseeder())]
            self._hooks.on_boundary += [self._reseed] if self._reseeders else []

    def after_first_step(self, parts: Mapping[str, Part]) -> None:
        """It looks again, since a script may move its model inside the loop."""
        if self._has_stepped:  # a later phase may move it on purpose
            return
        self._has_stepped = True
        self._compare(parts)
        self._warn_of_hidden_generators()
        if self._is_main and self.change:
            self._notices.warn(
                f"The run has moved {self.change}. Weights and counters go on, but kernels round and draw differently "
                "there, so it will not end with the bits of a run that stayed."
            )

    def _compare(self, parts: Mapping[str, Part]) -> None:
        kinds, saved_on = device_kinds(parts), self._saved_on
        self.is_cpu = kinds == [CPU]
        self.change = f"from {listing(saved_on)} to {listing(kinds)}" if saved_on and saved_on != kinds else None

    def _warn_of_hidden_generators(self) -> None:
        for hooks in () if repeatable.is_on() else self._tracked.framework_hooks():
            for name, warning in hooks.hidden_generators().items():
                self._notices.not_brought_back[name] = True
                if self._is_main:
                    self._notices.warn_once(warning)

    def _reseed(self, _: Any) -> None:
        for reseed in self._reseeders:
            reseed()
