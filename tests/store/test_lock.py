import errno
import fcntl
import json
import os
import signal
import threading
import time

import pytest

import pillion
from pillion.store import lock
from tests.harness import Child, in_child


def open_and_hold(path, at, refused):
    time.sleep(max(at - time.time(), 0))
    try:
        with pillion.Run(path):
            while not refused.exists():
                time.sleep(0.01)
    except pillion.RunLocked:
        refused.touch()
        return "locked"
    return "wrote"


def test_of_two_simultaneous_writers_one_is_refused(path, tmp_path):
    at = time.time() + 0.3
    children = [Child(open_and_hold, path, at, tmp_path / "refused") for _ in range(2)]
    assert sorted(child.wait().value for child in children) == ["locked", "wrote"]


def dies_and_leaves_an_orphan(path):
    if not (writer := os.fork()):
        pillion.Run(path).start()
        reader, ready = os.pipe()
        if not os.fork():
            os.write(ready, b".")
            time.sleep(60)
        os.read(reader, 1)
        os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(writer, 0)
    status = pillion.open(path).status
    with pillion.Run(path):
        return status, pillion.open(path).status


def test_an_orphaned_child_does_not_hold_the_lock(path):
    assert in_child(dies_and_leaves_an_orphan, path).value == ("killed", "running")


def test_a_heartbeat_from_another_host_holds_the_run_until_it_stops(path, monkeypatch):
    pillion.Run(path).start().close()
    (path / "heartbeat").write_text(json.dumps({"host": "elsewhere", "pid": 1}))
    stop = threading.Event()

    def beat():
        while not stop.wait(0.05):
            (path / "heartbeat").touch()

    thread = threading.Thread(target=beat)
    thread.start()
    try:
        with pytest.raises(pillion.RunLocked, match="process 1 on elsewhere"):
            pillion.Run(path).start()
    finally:
        stop.set()
        thread.join()
    monkeypatch.setattr(lock, "STALE_AFTER", 0.5)
    pillion.Run(path).start().close()


def test_a_file_system_without_locks_still_has_one_writer(path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr("pillion.run.record.writer._BEAT_EVERY", 0)
    with pillion.Run(path):
        assert pillion.open(path).status == "running"
        with pytest.raises(pillion.RunLocked):
            pillion.Run(path).start()
    pillion.Run(path).start().close()
