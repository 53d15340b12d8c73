"""Carries requests to a backend, and gives up on one that takes too long.

Cloud clients get a process of their own. They draw their retry delays from Python's global generator, so in the
training process an outage would change the numbers. They also run an event loop, which a loader's fork would cut.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from typing import IO, Any

from pillion.store.remote.backend import Backend

Reply = dict[str, Any]
"""Either a `value`, or the `error` with its `kind`."""

_START_SECONDS = 120.0  # importing a cloud client from a cluster's file system can be slow


class Courier:
    """Each request runs on a thread, which is left behind if it hangs."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._url, self._options = url, options
        self._backend: Backend | None = None

    def ask(self, request: list[Any], seconds: float) -> Reply:
        replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        threading.Thread(target=lambda: replies.put(self.carry(request)), name="pillion-courier", daemon=True).start()
        try:
            return replies.get(timeout=seconds)
        except queue.Empty:
            self.close()
            return {"kind": "TimeoutError", "error": f"no answer within {seconds:.0f} s"}

    def close(self) -> None:
        pass

    def carry(self, request: list[Any]) -> Reply:
        try:
            self._backend = self._backend or Backend(self._url, self._options)
            return {"value": self._backend.answer(*request)}
        except Exception as error:
            return {
                "kind": "ImportError" if isinstance(error, ImportError) else type(error).__name__,
                "error": str(error),
            }


class CourierProcess(Courier):
    """Starts another process after one that hung or died."""

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        self._process: subprocess.Popen[str] | None = None
        self._is_ready = False
        with contextlib.suppress(OSError):  # now, since a loader that forked meanwhile would inherit its pipes
            self._process = _start()

    def ask(self, request: list[Any], seconds: float) -> Reply:
        if not self._is_ready:
            import fsspec

            # Not as arguments, which `ps` shows.
            reply = super().ask([self._url, self._options, fsspec.config.conf], max(seconds, _START_SECONDS))
            if "error" in reply:
                return reply
            self._is_ready = True
        return super().ask(request, seconds)

    def close(self) -> None:
        process, self._process, self._is_ready = self._process, None, False
        if process:
            process.kill()
            with contextlib.suppress(OSError), process:  # closes the pipes, and waits
                pass

    def carry(self, request: list[Any]) -> Reply:
        process = None
        try:
            process = self._process = self._process or _start()
            assert process.stdin and process.stdout
            _send(process.stdin, request)
            if not (line := process.stdout.readline()):
                raise ChildProcessError("the process that moves the files has ended")
            return json.loads(line)
        except (OSError, ValueError, TypeError) as error:
            if process is self._process:
                self.close()
            return {"kind": type(error).__name__, "error": str(error)}


def _start() -> "subprocess.Popen[str]":
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(os.getpid())],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
        start_new_session=True,
    )


def _send(pipe: IO[str], message: object) -> None:
    pipe.write(json.dumps(message) + "\n")
    pipe.flush()


def _serve(parent: int) -> None:
    # A scheduler signals every process of the job, and the checkpoint of the pause has yet to be sent.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # a client may print

    import fsspec

    url, options, settings = json.loads(sys.stdin.readline())
    fsspec.config.conf.update(settings)
    with contextlib.suppress(ImportError, ValueError):  # the first request reports it
        fsspec.get_filesystem_class(fsspec.utils.get_protocol(url))
    courier = Courier(url, options)
    _send(replies, {"value": None})
    for line in sys.stdin:
        _send(replies, courier.carry(json.loads(line)))


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
