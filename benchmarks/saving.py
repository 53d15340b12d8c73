"""How one save and one restore are timed, for pillion and for the bare operations."""

import mmap
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import psutil
from measuring import timed

import pillion
from pillion.run.checkpoints.restored import Restored
from pillion.run.checkpoints.run_state import RunState
from pillion.state import snapshot
from pillion.state.shares import Share
from pillion.state.tracked import Tracked
from pillion.store import commit
from pillion.store.checkpoint import SavedCheckpoint


def gpt2_shapes():
    block = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), *[(768,)] * 5]
    return [(50257, 768), (1024, 768), *block * 12, (768,), (768,)]


@contextmanager
def emptied(folder):
    """So that no contender pays for writing out, or deleting, what the one before it left."""
    folder.mkdir()
    yield folder
    shutil.rmtree(folder)
    os.sync()


def _each_file(folder, action):
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                action(file.fileno())


def fsync(folder):
    _each_file(folder, os.fsync)


def drop_from_cache(folder):
    _each_file(folder, lambda descriptor: os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED))


STAGES = {
    "walking the state": (RunState, "encode"),
    "finding ties": (Share, "__init__"),
    "copying": (snapshot, "_copy"),
    "writing and syncing, on threads": (commit, "_write_files"),
    "verifying, from the disk": (SavedCheckpoint, "verify_together"),
    "filling the tensors, from the page cache": (Tracked, "restore"),
    "hashing them, to see what set-up code changes": (Restored, "_note"),
}


@contextmanager
def stages(*names):
    """Yields the seconds of each call of these stages."""
    seconds = {name: [] for name in STAGES if name.startswith(names)}

    def clocked(name, function):
        def call(*arguments, **options):
            began, result = time.perf_counter(), function(*arguments, **options)
            seconds[name].append(time.perf_counter() - began)
            return result

        return call

    with ExitStack() as patches:
        for name in seconds:
            patches.enter_context(mock.patch.object(*STAGES[name], clocked(name, getattr(*STAGES[name]))))
        yield seconds


def first_save(folder, things, step, *, idle, ready=lambda: None):
    """A run's first save, `idle` seconds after its first step. `step(s)` trains."""
    resident = psutil.Process().memory_info().rss
    with pillion.Run(folder, plugins=[pillion.Checkpoint(every=10**9)], defaults=False) as run:
        s = run.track(**things)
        for number in run.steps(3):
            if number == 0:
                step(s)
            elif number == 1:
                time.sleep(idle)
                ready()
                run.save()
                began = time.perf_counter()
            else:
                blocked = time.perf_counter() - began
                step(s)
                while not (folder / "checkpoints/latest").exists():  # made when the checkpoint is durable
                    time.sleep(0.003)
                durable, extra = time.perf_counter() - began, psutil.Process().memory_info().rss - resident
    return {"blocked": blocked, "durable": durable, "memory": extra}


def restore(folder, things):
    """With a cold cache, from the start of the run until `track` has returned, and until its first step."""
    drop_from_cache(folder)
    began = time.perf_counter()
    with pillion.Run(folder, defaults=False) as run:
        run.track(**things)
        restored = time.perf_counter() - began
        for _ in run.steps(4):
            stepping = time.perf_counter() - began
    return {"restore": restored, "first step": stepping}


def bare_file(folder, size, *, direct):
    """One buffer written, synced and read back by two threads: through the page cache, or past it."""
    memory = mmap.mmap(-1, size + -size % 4096)
    np.frombuffer(memory, np.uint32)[:] = np.arange(len(memory) // 4, dtype=np.uint32)
    view, block = memoryview(memory), 16 << 20

    def transfer(flags, call):
        descriptor = os.open(folder / "bare", flags | (os.O_DIRECT if direct else 0))
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda at: call(descriptor, [view[at : at + block]], at), range(0, len(view), block)))
        os.fsync(descriptor)
        os.close(descriptor)

    durable = timed(lambda: transfer(os.O_WRONLY | os.O_CREAT, os.pwritev))
    drop_from_cache(folder)
    return {"durable": durable, "restore": timed(lambda: transfer(os.O_RDONLY, os.preadv))}
