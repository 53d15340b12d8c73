"""Warnings, which go both to the person and into the journal."""

from collections import deque
from collections.abc import Callable

from pillion import console, errors
from pillion.events import Notice
from pillion.run.cursor import Cursor
from pillion.run.record.writer import Writer


class Notices:
    """Gives an attempt's warnings, always on the training thread, where filters and `-W error` act on them."""

    def __init__(self, writer: Writer, cursor: Cursor, wake: Callable[[], None]) -> None:
        self._writer, self._cursor, self._wake = writer, cursor, wake
        self._waiting: deque[str] = deque()
        self._said: set[str] = set()
        self.data_differs = False
        """Whether the data is known not to have come back to its position."""
        self.not_brought_back: dict[str, bool] = {}
        """The script's state that this resume is known to have lost, and whether training may depend on it."""

    def warn(self, message: str) -> None:
        self._writer.journal.append(Notice(step=self._cursor.step, message=message))
        errors.warn(message)

    def warn_soon(self, message: str) -> None:
        """From any thread. The next boundary gives it."""
        self._waiting.append(message)
        self._wake()

    def give_waiting(self) -> None:
        while self._waiting:
            self.warn(self._waiting.popleft())

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            self.warn(message)

    def say_once(self, message: str) -> None:
        """A plain line, which is no warning."""
        if message not in self._said:
            self._said.add(message)
            console.say(message)

    def data_not_exact(self, reason: str) -> None:
        self.data_differs = True
        self.warn(f"The resume is not exact: {reason}")
