"""What is done once as training begins, and looked at again a few times in its first steps."""

import math
from collections.abc import Mapping

from pillion.run.checkpoints import grace
from pillion.run.checkpoints.devices import Devices
from pillion.run.checkpoints.saver import Saver
from pillion.run.cursor import Cursor
from pillion.run.record.notices import Notices
from pillion.run.record.writer import Writer
from pillion.state import digests
from pillion.state.encode import Part
from pillion.state.tracked import Tracked
from pillion.store import files

_REVIEWS = (1, 16, 256)
"""`review` is called this many steps into a loop."""


class StartupChecks:
    """Gets the first save ready, and warns if it would outlast the grace time, or if nothing that is tracked trains."""

    def __init__(
        self, cursor: Cursor, tracked: Tracked, saver: Saver, writer: Writer, notices: Notices, devices: Devices
    ) -> None:
        self._devices = devices
        self._cursor, self._tracked, self._saver, self._writer, self._notices = cursor, tracked, saver, writer, notices
        self._first_step = self._marked_at = 0
        self._marks: dict[str, int] = {}
        """Digests of the tracked arrays, kept until one has been seen to change."""
        self.review_at = math.inf

    @files.without_collection()
    def begin(self) -> None:
        """The state is whole, and the loop is about to take its first step."""
        parts = self._tracked.encode()
        self._devices.begin_loop(parts)
        self._saver.health.note_initial(parts)
        self._saver.may_use_spare = False
        self._first_step = self._marked_at = self._cursor.step
        self._marks, self.review_at = _marks(parts, sampled=True), self._first_step + _REVIEWS[0]
        if not self._first_step:  # a resumed run saves later, and its restore has had the memory until now
            self._saver.prepare(parts)
        self._writer.note_parameters(self._tracked.parameter_counts(parts))

    @files.without_collection()
    def review(self) -> None:
        """Optimizer state appears with the first update, so only now is the size of a checkpoint known."""
        done, parts = self._cursor.step - self._first_step, self._tracked.encode()
        self.review_at = next((self._first_step + steps for steps in _REVIEWS if steps > done), math.inf)
        size = self._saver.prepare(parts)
        self._saver.may_use_spare = done >= _REVIEWS[1]
        if done == _REVIEWS[0]:
            self._devices.after_first_step(parts)
            if not self._saver.group.rank and (message := grace.shortfall(self._saver.pruner.root, size)):
                self._notices.warn_once(message)
            # Training nearly always shows in a few elements. Only where it does not are the arrays read whole.
            has_changed = _marks(parts, sampled=True) != self._marks
            self._marks, self._marked_at = {} if has_changed else _marks(parts), self._cursor.step
        if done >= _REVIEWS[-1]:
            self.require_change()

    @files.without_collection()
    def require_change(self) -> None:
        before, self._marks = self._marks, {}
        steps = self._cursor.step - self._first_step
        # After a resume, a few steps of accumulation or a pass's leftovers rightly change nothing.
        if not before or self._cursor.step == self._marked_at or (self._first_step and steps < _REVIEWS[1]):
            return
        if _marks(self._tracked.encode()) == before:
            self._notices.warn(
                f"{steps} steps have run and no tracked array has changed, so the checkpoints hold no progress. Track "
                "the objects that train, and assign new values to the namespace from run.track (s.params = ...)."
            )


def _marks(parts: Mapping[str, Part], *, sampled: bool = False) -> dict[str, int]:
    arrays = {f"{name}/{key}": array for name, part in parts.items() for key, array in part.main_arrays().items()}
    return dict(zip(arrays, digests.of_arrays(arrays.values(), sampled=sampled), strict=True))
