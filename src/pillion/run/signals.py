"""Turns the signals that ask a job to stop into a pause."""

import contextlib
import os
import signal
import threading
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

PAUSING = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_REPEAT_AFTER = 0.05
_NAMES_OF_A_PAUSE = frozenset({"Paused", "SystemExit"})
_HOLDERS_OF_SHARED_LOCKS = (
    "logging.",
    "concurrent.futures.thread.ThreadPoolExecutor.submit",
    "multiprocessing.popen_fork.Popen._launch",
)


class Signals:
    """Owns the handlers. A signal calls `on_signal`, and then `pause_now` unless a boundary is coming (`can_wait`)."""

    def __init__(
        self, on_signal: Callable[[], None], pause_now: Callable[[], None], can_wait: Callable[[], bool]
    ) -> None:
        self.received: int | None = None
        self.insisted = False
        """Whether a second Ctrl-C has come, which ends the run without waiting for a save."""
        self._raised: BaseException | None = None
        self._on_signal, self._pause_now, self._can_wait, self._is_held = on_signal, pause_now, can_wait, False
        self._earlier: dict[int, Any] = {}
        self._frames: dict[int, types.FrameType | None] = {}
        self._pid = os.getpid()
        self._repeat: threading.Timer | None = None
        self._is_repeat = False

    def install(self) -> None:
        """Safe to repeat: a notebook kernel or a library may have taken a signal back meanwhile."""
        if threading.current_thread() is threading.main_thread():
            for number in PAUSING:
                current = signal.getsignal(number)
                under_nohup = number == signal.SIGHUP and current == signal.SIG_IGN
                if current != self._handle and not under_nohup:
                    self._earlier[number] = signal.signal(number, self._handle)

    def uninstall(self) -> None:
        self.cancel_repeat()
        if threading.current_thread() is threading.main_thread():
            for number, earlier in self._earlier.items():
                if signal.getsignal(number) == self._handle:
                    signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def repeat_soon(self) -> None:
        """For a signal that came where a pause cannot be raised, as in the generator that a `break` closes."""
        if self.received and self._repeat is None and os.getpid() == self._pid:
            self._repeat = threading.Timer(_REPEAT_AFTER, self._send_again, (self.received,))
            self._repeat.start()

    def cancel_repeat(self) -> None:
        if self._repeat:
            with self.held():
                self._repeat.cancel()
                self._repeat.join()

    def call_earlier(self) -> None:
        """For each signal that came: submitit ignores a SIGTERM, and requeues on the SIGUSR2 that follows it."""
        for number, frame in list(self._frames.items()):
            earlier = self._earlier.get(number)
            if callable(earlier) and earlier is not signal.default_int_handler and not self.insisted:
                earlier(number, frame)

    def take_swallowed_pause(self) -> bool:
        """Whether a pause, raised at whichever line was running, got no further than a finalizer or a catch-all.

        Its traceback starts at the function where it ended. One that means to catch it has to name it.
        """
        trace = self._raised.__traceback__ if self._raised else None
        self._raised = None
        return trace is not None and _NAMES_OF_A_PAUSE.isdisjoint(trace.tb_frame.f_code.co_names)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """For work that a pause must not cut short."""
        before, self._is_held = self._is_held, True
        try:
            yield
        finally:
            self._is_held = before

    def _send_again(self, number: int) -> None:
        self._is_repeat = True
        signal.pthread_kill(threading.main_thread().ident or 0, number)

    def _handle(self, number: int, frame: types.FrameType | None) -> None:
        if os.getpid() != self._pid:
            # A forked child leaves the decision to its parent, but `Process.terminate()` has to keep working.
            if number == signal.SIGTERM:
                signal.signal(number, self._earlier[number] or signal.SIG_DFL)
                signal.raise_signal(number)
            return
        is_repeat, self._is_repeat = self._is_repeat, False
        self.insisted = number == self.received == signal.SIGINT and not is_repeat
        self._frames.setdefault(number, frame)
        if self.received is None:
            self.received = number
            self._on_signal()
        if not self.insisted and (self._is_held or self._can_wait()):
            return
        if not self.insisted and _holds_a_shared_lock(frame):
            self._repeat = None if is_repeat else self._repeat
            self.repeat_soon()
            return
        try:
            self._pause_now()
        except BaseException as pause:
            self._raised = pause
            raise


def _holds_a_shared_lock(frame: types.FrameType | None) -> bool:
    """A pause waits for threads that log and use pools, and a fork takes the locks of both."""
    for caller, _ in traceback.walk_stack(frame) if frame else ():
        name = f"{caller.f_globals.get('__name__')}.{caller.f_code.co_qualname}"
        if name == "multiprocessing.process.BaseProcess._bootstrap":  # what called this is a parent's fork, long over
            break
        if name.startswith(_HOLDERS_OF_SHARED_LOCKS):
            return True
    return False
