"""How each weight tensor's values are spread."""

from typing import Annotated, Any

from pydantic import Field

from pillion import globs
from pillion.errors import listing
from pillion.events import Media
from pillion.frameworks import binning, registry
from pillion.plugins.base import Plugin, plugin
from pillion.plugins.parameters import parameters
from pillion.plugins.schedule import Every, Schedule
from pillion.plugins.view import RunView


@plugin("histograms")
class Histograms(Plugin):
    """Log a histogram of each weight tensor as `weight/histogram/<path>`.

    CUDA tensors are binned on their device and others on the host, one at a time, so narrow `include` for a model with
    billions of parameters.

    >>> Histograms(every="1 epoch", include="model.head.*").bins
    64
    """

    every: Every = 500
    """The first step is always logged."""
    bins: Annotated[int, Field(ge=1, le=binning.MAX_BINS)] = binning.BINS
    include: str | list[str] = "*"
    """Globs over the tensors' paths."""

    def on_start(self, run: RunView) -> None:
        self._schedule = Schedule(self.every)
        self._warned = False

    def on_boundary(self, run: RunView) -> None:
        if not (self._schedule.due(run) or (run.step == 1 and run.previous[0] == 0)):
            return
        weights = parameters(run)
        chosen = [name for name in weights if globs.matches(name, self.include)]
        if not chosen and not self._warned:
            self._warned = True
            run.warn(f"Histograms(include={self.include!r}) matches no tracked weight. There are: {listing(weights)}.")
        for name in chosen:
            if framework := registry.of_array(weights[name]):
                data: Any = framework.histogram(framework.assemble(weights[name]), self.bins)  # the journal awaits it
                run.record(Media(step=run.step, name=f"weight/histogram/{name}", kind="histogram", data=data))
