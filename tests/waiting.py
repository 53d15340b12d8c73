"""Tests wait for a condition and never for a time, so that a busy machine makes them slow and not wrong."""

import contextlib
import time

import psutil

import pillion


def wait_until(condition, process=None):
    """Returns its first true value. With `process`, which has to stay alive, a run may also not be there yet."""
    deadline = time.monotonic() + 240
    while True:
        with contextlib.suppress(*([pillion.PillionError] if process else [])):
            if found := condition():
                return found
        assert process is None or process.poll() is None, "the process ended too early"
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05 if process else 0.02)


def is_alive(pid):
    try:
        return psutil.Process(int(pid)).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
