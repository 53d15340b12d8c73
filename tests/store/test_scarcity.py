"""Saving where threads, memory or disk run short, and beside the script's own forks and threads."""

import errno
import gc
import itertools
import os
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import pillion
from pillion.store import files, staging, streams


def count_to(path, budget, size):
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=1, keep=1)], defaults=False) as run:
        s = run.track(weights=np.arange(size, dtype=np.float32))
        for _ in run.steps(budget):
            s.weights += 1
    return s.weights


@pytest.mark.parametrize("every", [1, 2, 3])
def test_threads_that_are_refused_leave_their_work_done_once(path, monkeypatch, every):
    start, turn, size = threading.Thread.start, itertools.count(), streams.BLOCK // 2 + 1000

    def start_or_refuse(thread):
        if thread.name.startswith(("pillion-worker", "pillion-save", "pillion-staging")) and not next(turn) % every:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_refuse)
    count_to(path, 1, size)
    assert np.array_equal(count_to(path, 2, size), np.arange(size) + 2)
    pillion.open(path).checkpoint().verify()
    assert next(turn) > 6


def test_a_thread_that_outlives_the_main_one_saves_and_resumes(path):
    script = """if True:
        import sys, threading, numpy, pillion
        def train():
            threading.main_thread().join()
            for budget in (1, 2):
                with pillion.Run(sys.argv[1], defaults=False) as run:
                    s = run.track(weights=numpy.zeros(1 << 18))
                    for _ in run.steps(budget):
                        s.weights += 1
            print(run.resumed, s.weights[-1])
        pillion.Run, threading.Thread(target=train).start()
    """
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "True 2.0\n"


def test_without_memory_for_a_copy_a_break_still_saves_the_state_of_that_moment(path, monkeypatch):
    monkeypatch.setattr(staging, "available_memory", lambda: 0)
    with pillion.Run(path, defaults=False) as run:
        s = run.track(weights=np.zeros(1 << 18), count=np.zeros(3, np.int8))
        for step in run.steps(10):
            s.weights += 1
            if step == 2:
                break
        s.weights[:] = s.count[:] = -1
    assert [np.unique(pillion.open(path).load(part)).tolist() for part in ("weights", "count")] == [[3], [0]]


def test_a_failed_save_lets_go_of_its_memory_without_the_collector(path, monkeypatch):
    write, views = streams.write, []

    def write_or_fail(file, blocks):
        if file.name != "weights.safetensors" or views:
            return write(file, blocks)
        _, block = next(blocks), next(blocks)
        views.append(weakref.ref(block))
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(streams, "write", write_or_fail)
    with files.without_collection(), pytest.warns(pillion.PillionWarning, match="No space"):
        count_to(path, 3, 1000)
        assert views[0]() is None


def test_a_worker_that_is_forked_during_a_save_collects_its_garbage():
    def child_collects():
        if not (child := os.fork()):
            os._exit(gc.isenabled())
        return bool(os.waitpid(child, 0)[1])

    with files.without_collection():
        assert child_collects() and not gc.isenabled()
    gc.disable()  # by the script, whose choice stands
    try:
        with files.without_collection():
            assert not child_collects()
        assert not gc.isenabled()
    finally:
        gc.enable()
