"""One line at the foot of a terminal that makes way for whatever the script prints."""

import contextlib
import logging
import os
import sys
import threading
from typing import Any, TextIO

_ERASE = "\r\x1b[K"


def is_terminal(stream: Any) -> bool:
    with contextlib.suppress(AttributeError, OSError, ValueError):
        return bool(stream.isatty()) and os.isatty(stream.fileno()) and os.environ.get("TERM") != "dumb"
    return False


class StatusLine:
    """It sets no mode of the terminal and hides no cursor, so a kill leaves nothing to repair."""

    def __init__(self) -> None:
        self._descriptor = sys.stderr.fileno()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._drawn = self._mid_line = self._closed = False
        self._streams = {
            name: _Yielding(getattr(sys, name), self)
            for name in ("stdout", "stderr")
            if is_terminal(getattr(sys, name))
        }
        for name, stream in self._streams.items():
            setattr(sys, name, stream)
            _repoint_loggers(stream.stream, stream)

    @property
    def width(self) -> int:
        with contextlib.suppress(OSError):
            return os.get_terminal_size(self._descriptor).columns or 80
        return 80

    def draw(self, line: str) -> None:
        """A line of the full width makes output that bypasses Python's streams begin on the next."""
        with self._lock, contextlib.suppress(OSError):
            # A job in the background has lent the terminal to someone else.
            if not (self._mid_line or self._closed or _in_background(self._descriptor)):
                self._write(_ERASE + line)
                self._drawn = True

    def close(self) -> None:
        with self._lock:
            self._erase()
            self._closed = True
        for name, stream in self._streams.items():
            _repoint_loggers(stream, stream.stream)
            if getattr(sys, name) is stream:
                setattr(sys, name, stream.stream)

    def pass_on(self, stream: TextIO, text: str) -> int:
        if os.getpid() != self._pid:  # a forked worker, in which the lock may be held for good
            return stream.write(text)
        with self._lock:
            if text:
                self._erase()
                self._mid_line = text[-1:] != "\n"
            return stream.write(text)

    def _erase(self) -> None:
        if self._drawn:
            self._drawn = False
            with contextlib.suppress(OSError):
                self._write(_ERASE)

    def _write(self, text: str) -> None:
        # Not through the stream, whose lock a fork at this moment would inherit.
        os.write(self._descriptor, text.encode(getattr(sys.stderr, "encoding", None) or "utf-8", "replace"))


def _repoint_loggers(old: Any, new: Any) -> None:
    """A handler holds on to the stream that it was made with."""
    for logger in [logging.root, *logging.root.manager.loggerDict.values()]:
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.stream = new


def _in_background(descriptor: int) -> bool:
    try:
        return os.tcgetpgrp(descriptor) not in (os.getpgrp(), os.getpgid(os.getppid()))
    except OSError:  # it is not this process's controlling terminal
        return False


class _Yielding:
    def __init__(self, stream: TextIO, line: StatusLine) -> None:
        self.stream, self._line = stream, line

    def write(self, text: str) -> int:
        return self._line.pass_on(self.stream, text)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "stream"), name)
