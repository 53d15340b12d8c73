"""The one crash harness: real child processes, forked from a warm parent so that a kill costs milliseconds.

A *script* is a module-level function `script(run, here)`. It calls `here(label)` wherever it may be killed, and returns
its final state. The same function runs under `PlainRun`, which is the loop without pillion.
"""

import collections
import contextlib
import dataclasses
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
import types
import warnings
from pathlib import Path

import numpy as np
import torch

import pillion
from tests import inside

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.warm"])


@dataclasses.dataclass
class Outcome:
    code: int
    value: object
    warnings: list[str]
    output: str


class Child:
    """Calls a module-level function in a process group of its own."""

    def __init__(self, function, *args, **kwargs):
        self._folder = tempfile.TemporaryDirectory()
        self._reader, writer = _CONTEXT.Pipe(duplex=False)
        self._log = Path(self._folder.name, "log")
        self.process = _CONTEXT.Process(target=_main, args=(writer, self._log, function, args, kwargs))
        self.process.start()
        writer.close()

    def wait(self, timeout=120):
        messages = []
        with self._folder, self._reader:
            with contextlib.suppress(EOFError):
                while self._reader.poll(timeout):
                    messages.append(self._reader.recv())
            deadline = time.monotonic() + 30  # `join` would also wait for orphaned loader workers, for 5 s
            while self.process.exitcode is None and time.monotonic() < deadline:
                self.process.join(0.005)
            hung = self.process.exitcode is None
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            output = self._log.read_text()
        assert not hung, f"the child hung:\n{output}"
        value = next((payload for kind, payload in messages if kind == "value"), None)
        warned = [payload for kind, payload in messages if kind == "warning"]
        return Outcome(self.process.exitcode, value, warned, output)


def _main(pipe, log, function, args, kwargs):
    os.setsid()
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.register_at_fork(after_in_child=pipe.close)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("always", pillion.PillionWarning)

    def show(message, category, *_):
        if category is pillion.PillionWarning:
            pipe.send(("warning", str(message)))
        print(f"{category.__name__}: {message}", file=sys.stderr)

    warnings.showwarning = show
    pipe.send(("value", function(*args, **kwargs)))


def in_child(function, *args, **kwargs):
    return Child(function, *args, **kwargs).wait()


def seed_everything(seed=0):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def frozen(value):
    """A form of any state that is equal only where dtypes, shapes and bits are."""
    if hasattr(value, "state_dict"):
        return frozen(value.state_dict())
    if isinstance(value, torch.Tensor):
        dense = (value.to_dense() if value.is_sparse else value).detach().cpu().resolve_conj()
        flat = torch.empty(value.numel(), dtype=value.dtype).copy_(dense.reshape(-1))
        return str(value.dtype), tuple(value.shape), bytes(flat.view(torch.uint8).numpy())
    if hasattr(value, "dtype") and hasattr(value, "shape") and not isinstance(value, type):
        if "key" in str(value.dtype):
            return str(value.dtype), frozen(sys.modules["jax"].random.key_data(value))
        return str(value.dtype), value.shape, np.asarray(value).tobytes()
    if isinstance(value, dict):
        return {key: frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple | collections.deque):
        return [frozen(item) for item in value]
    return repr(value) if isinstance(value, float) else value


def folder_state(path):
    """Every name and byte below a path."""
    return {str(each.relative_to(path)): each.is_file() and each.read_bytes() for each in Path(path).rglob("*")}


def flip_byte(path, offset=-5):
    data = bytearray(path.read_bytes())
    data[offset] ^= 0x40
    path.write_bytes(data)


class PlainRun:
    """What a script would be without pillion: plain loops, and metrics in a list."""

    resumed, is_main = False, True

    def __init__(self):
        self.step = self.epoch = self.batch = 0
        self.history = collections.defaultdict(list)
        self._namespace, self._once = types.SimpleNamespace(), set()
        self._in_step = self._in_epochs = self._finished = False

    def track(self, **things):
        vars(self._namespace).update(things)
        return self._namespace

    def fit(self, trainer, *args, **kwargs):
        return (trainer.fit if hasattr(trainer, "fit") else trainer.train)(*args, **kwargs)

    def steps(self, n):
        self._finished = False
        for step in range(self.step, n):
            yield from self._step(step)
            if self._finished:
                return

    def epochs(self, n):
        self._in_epochs, self._finished = True, False
        for epoch in range(self.epoch, n):
            try:
                yield epoch
            finally:
                self.epoch, self.batch = self.epoch + 1, 0
            if self._finished:
                break
        self._in_epochs = False

    def batches(self, data, *, epochs=None, steps=None, accumulate=None):
        if self._in_epochs:
            yield from self._pass(data, accumulate, None)
            return
        self._finished = False
        while self.step != steps and self.epoch != (epochs or (None if steps else 1)) and not self._finished:
            if hasattr(getattr(data, "sampler", None), "set_epoch"):
                data.sampler.set_epoch(self.epoch)
            yield from self._pass(data, accumulate, steps)
            self.epoch, self.batch = self.epoch + 1, 0

    def _pass(self, data, accumulate, steps):
        items = iter(data) if accumulate else data
        for item in iter(lambda: list(itertools.islice(items, accumulate)), []) if accumulate else items:
            yield from self._step(item)
            if self._finished or self.step == steps:
                return

    def _step(self, item):
        self._in_step = True
        try:
            yield item
        finally:
            self.step, self.batch, self._in_step = self.step + 1, self.batch + 1, False

    def log(self, **metrics):
        for name, value in metrics.items():
            number = value.item() if hasattr(value, "item") else value
            self.history[name].append((self.step + self._in_step, repr(float(number))))

    score = log

    def check(self, loss=None, **_):
        return loss is None or bool(np.isfinite(loss.item()))

    def once(self, name):
        first = name not in self._once
        self._once.add(name)
        return first

    def finish(self):
        self._finished = True

    def save(self):
        pass


@dataclasses.dataclass
class Reference:
    state: object
    history: dict
    places: list


def _plain(script):
    seed_everything()
    run, places = PlainRun(), []
    state = frozen(script(run, places.append))
    return Reference(state, dict(run.history), places)


def reference(script):
    outcome = in_child(_plain, script)
    assert outcome.code == 0, outcome.output
    return outcome.value


def sigkill(run):
    os.kill(os.getpid(), signal.SIGKILL)


def sigkill_once_saved(run):
    """Lets the save in flight land first, so that the test decides which checkpoint the resume starts from."""
    inside.wait_for_saves(run)
    inside.flush_journal(run)
    sigkill(run)


def _attempt(script, path, at, how, plugins, options):
    seed_everything()
    with pillion.Run(path, plugins=plugins() if callable(plugins) else plugins, **options) as run:
        state = script(run, lambda label: label == at and how(run))
    return frozen(state)


def attempt(script, path, at=None, *, how=sigkill_once_saved, every=1, plugins=None, **options):
    """Run the script under pillion in a child, and call `how` when it comes to the place `at`."""
    plugins = [pillion.Checkpoint(every=every)] if plugins is None else plugins
    return in_child(_attempt, script, path, at, how, plugins, options)


def history_of(path, names):
    run = pillion.open(path)
    series = {name: run.metric(name) for name in names}
    return {
        name: list(zip(each.steps.tolist(), map(repr, each.values.tolist()), strict=True))
        for name, each in series.items()
    }


def assert_exact(script, path, kills, expected=None, **options):
    """Kill the script at each of these places in turn, let it finish, and compare it with the plain loop."""
    expected = expected or reference(script)
    for place in kills:
        outcome = attempt(script, path, place, **options)
        assert outcome.code == -signal.SIGKILL, f"not killed at {place}:\n{outcome.output}"
        assert outcome.warnings == [], f"on the way to {place}"
    outcome = attempt(script, path, **options)
    assert outcome.code == 0, outcome.output
    assert outcome.warnings == []
    assert outcome.value == expected.state, f"other weights after kills at {kills}"
    assert history_of(path, expected.history) == expected.history, f"another history after kills at {kills}"
    return outcome


def assert_exact_everywhere(script, folder, *, sparse=3):
    """A kill at every place, each resumed from the boundary before it; then again with steps to compute twice."""
    expected = reference(script)
    assert len(set(expected.places)) == len(expected.places) > 2
    assert_exact(script, folder / "dense", expected.places, expected, every=[1, "1 epoch"])
    assert_exact(script, folder / "sparse", expected.places[1::2], expected, every=sparse, how=sigkill)
