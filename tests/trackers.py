"""What the tests of the three trackers share: one script, kills that the tracker has seen coming, a silent server."""

import contextlib
import functools
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import pillion
from pillion.plugins.sinks import tracker
from tests import inside, toys
from tests.harness import attempt, reference, sigkill_once_saved
from tests.waiting import is_alive, wait_until

STEPS = 24
HOSTILE = "</script> =1+1 [red] \x1b[2J"
CONFIG = {"optimizer": {"lr": 0.02}, "note": HOSTILE, "../x": [1, 2]}
OFFLINE = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NO_PROXY": "127.0.0.1",
}


def environment(home, **more):
    """Nothing of the developer's own accounts, no telemetry, and every file below `home`."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB_", "MLFLOW_"))}
    folders = {f"WANDB_{kind}_DIR": str(Path(home, "wandb-home", kind)) for kind in ("CACHE", "CONFIG", "DATA")}
    return kept | folders | OFFLINE | more


def settle_in(home, **more):
    """For a child, whose environment is the fork server's and not the test's."""
    variables = environment(home, **more)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(home)


def script(run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        for batch in run.batches(toys.noisy_loader(16)):
            toys.update(run, model, optimizer, batch)
            run.log(drawn=random.random())
            here(run.step)
        run.score(val=(epoch - 1) ** 2)
    return model


def log_everything(path):
    """A run with no tracker, for `pillion sync`."""
    (note := path.parent / "note.txt").write_text("noted")
    with pillion.Run(path, config=CONFIG, defaults=False) as run:
        for step in run.steps(3):
            run.log({"recall@5": 1, "recall_5": 2, "mem(%)": 3, "../x": 4, "step": 5, "_step": 6}, loss=step)
        run.log(nan=float("nan"), spread=pillion.Histogram([0, 1, 1, 4, np.nan], bins=4), flat=pillion.Histogram([]))
        run.log({"../../../../picture": pillion.Image(np.eye(4), caption="eye")}, clip=pillion.Video(np.eye(4)[None]))
        run.log(sample=HOSTILE, note=pillion.File(note))


def sync(home, *arguments, **variables):
    command = [sys.executable, "-m", "pillion", "sync", *map(str, arguments)]
    return subprocess.run(command, cwd=home, env=environment(home, **variables), capture_output=True, text=True)


def _plugins(home, make, variables):
    settle_in(home, **variables)
    return [make(), pillion.Checkpoint(every=8), pillion.Throughput(every=1)]


def _sigkill_once_followed(run):
    process = wait_until(lambda: inside.view(run).plugins[0]._process)
    (run.path.parent / "sender").write_text(str(process.pid))
    sigkill_once_saved(run)


def killed_three_times(path, make, **variables):
    """Each time after steps that the tracker gets and the resume computes again. Returns the reference's curves."""
    expected, plugins = reference(script), functools.partial(_plugins, path.parent, make, variables)
    for place in (13, 10, 20):
        outcome = attempt(script, path, place, how=_sigkill_once_followed, plugins=plugins)
        assert (outcome.code, outcome.warnings) == (-signal.SIGKILL, []), outcome.output
        wait_until(lambda: not is_alive((path.parent / "sender").read_text()))
    outcome = attempt(script, path, plugins=plugins)
    assert (outcome.code, outcome.warnings) == (0, []), outcome.output
    assert outcome.value == expected.state
    return {name: [(step, float(value)) for step, value in points] for name, points in expected.history.items()}


@contextlib.contextmanager
def silent_server():
    """Takes connections and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


def train_while_it_hangs(path, make, variables):
    """Steps go on while a request is waiting. Returns how many were taken by the time of the warning."""
    settle_in(path.parent, **variables)
    tracker.STALL_SECONDS = 2.0
    with pillion.Run(path, plugins=[make()], defaults=False) as run:
        for _ in run.steps(None):
            run.log(loss=1.0)
            time.sleep(0.02)
            if run.step % 10 == 0 and any(each.type == "notice" for each in pillion.open(path).events()):
                run.finish()
    return run.step, len(psutil.Process().children())
