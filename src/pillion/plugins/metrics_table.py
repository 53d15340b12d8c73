"""A table of each epoch's metrics."""

import contextlib
import itertools
import math
import sys
from collections.abc import Sequence

from pillion import console
from pillion.console import number
from pillion.events import Epoch, Event, Metrics, Start
from pillion.plugins.base import Sink, plugin
from pillion.plugins.digest import Digest
from pillion.plugins.view import RunView
from pillion.store import lineage
from pillion.store.folder import RunFolder

_WIDEST = 60
_MOST_READ_BACK = 200_000


@plugin("metrics_table")
class MetricsTable(Sink):
    """After each epoch, print each metric's mean and each score, with the change since the epoch before.

    What follows the last whole epoch, which is everything in a run without epochs, is printed at the end.

    An epoch that was resumed is covered whole, up to the journal's last 200,000 events.
    """

    include: str | list[str] | None = None
    """Globs over the names to show. By default, all that the script logs and scores."""

    def on_start(self, run: RunView) -> None:
        self._folder = RunFolder(run.path)
        self._digest, self._next = Digest(self.include), Digest(self.include)
        self._before: dict[str, float] = {}
        self._ended: Epoch | None = None
        self._step = 0
        self._is_new = False
        """Whether this attempt has added to the table that is being filled."""

    def write(self, events: Sequence[Event]) -> None:
        for event in events:
            if isinstance(event, Start):
                for earlier in self._lead_up():
                    self._see(earlier, is_new=False)
            self._see(event, is_new=True)

    def flush(self) -> None:
        if self._ended:
            self._conclude()
        self._conclude()

    def _lead_up(self) -> list[Event]:
        """The epoch that a resume enters halfway, and the one before it to compare with."""
        segments = lineage.segments(self._folder)[:-1]
        backwards = (event for each in segments[::-1] for event in lineage.read_backwards(each.path, each.end))
        found, epochs = [], 0
        for event in itertools.islice(backwards, _MOST_READ_BACK):
            epochs += isinstance(event, Epoch)
            if epochs == 2:
                break
            found.append(event)
        return found[::-1]

    def _see(self, event: Event, *, is_new: bool) -> None:
        if self._ended and (event.step > self._ended.step or isinstance(event, Epoch)):
            self._conclude()
        if isinstance(event, Epoch):
            self._ended = event  # its table waits, since a plugin scores an epoch just after its end
        elif isinstance(event, Metrics):
            self._step = event.step
            (self._next if self._ended and type(event) is Metrics else self._digest).add(event)
        self._is_new |= is_new and isinstance(event, Epoch | Metrics)

    def _conclude(self) -> None:
        digest, ended = self._digest, self._ended
        values = {name: each.mean for name, each in digest.metrics.items()} | digest.scores
        if values and self._is_new:
            title = f"epoch {ended.epoch:,}, step {ended.step:,}" if ended else f"step {self._step:,}"
            _print(title, [self._row(name, value) for name, value in values.items()])
        self._before |= values
        self._digest, self._next, self._ended = self._next, Digest(self.include), None
        self._is_new &= bool(self._digest.metrics)

    def _row(self, name: str, value: float) -> tuple[str, ...]:
        spread, change = self._digest.metrics.get(name), value - self._before.get(name, math.nan)
        deviation = "" if spread is None or spread.deviation is None else f"± {spread.deviation:.2g}"
        return console.printable(name), number(value), deviation, f"{change:+.3g}" if math.isfinite(change) else ""


def _print(title: str, rows: list[tuple[str, ...]]) -> None:
    # Not rich's Table: importing that draws from Python's global generator, which would change the training.
    from rich.cells import cell_len

    rows = [(title, "value", "std", "change"), *rows]
    widths = [min(max(map(cell_len, column)), _WIDEST) for column in zip(*rows, strict=True)]
    lines = [
        "   ".join([name + " " * (widths[0] - cell_len(name)), *map(str.rjust, cells, widths[1:])]).rstrip()
        for name, *cells in rows
    ]
    rule = "─" if "utf" in (getattr(sys.stderr, "encoding", None) or "").lower() else "-"
    with contextlib.suppress(OSError, ValueError):  # a closed terminal or pipe is not worth a warning
        sys.stderr.write("\n".join(["", lines[0], rule * cell_len(lines[0]), *lines[1:], ""]))
        sys.stderr.flush()
