"""All that a finished run has left, in a form that can be compared with another's."""

import collections
import os
import sys
import types

import numpy as np

import pillion
from pillion.events import Media, Metrics, Stats
from pillion.history.verify import verify
from pillion.store.folder import RunFolder
from tests.harness import frozen, history_of

_TIMED = ("time/", "system/")


def of_run(place):
    """Of a run folder or a mirror."""
    run = pillion.open(place)
    events = list(run.events())
    names = {name for each in events if isinstance(each, Metrics) for name in each.values}
    return {
        "end": (run.status, run.step),
        "metrics": history_of(place, sorted(name for name in names if not name.startswith(_TIMED))),
        "media": [(each.step, each.name, each.data) for each in events if isinstance(each, Media)],
        "events": [(each.type, each.step) for each in events if each.type in ("skip", "rollback", "epoch")],
        "latest": _content(run, run.checkpoint("latest")),
        "best": [_content(run, each) for each in run.checkpoints() if each.kind == "best"],
    }


def of_folder(path):
    """What only the run's own folder has."""
    run = pillion.open(path)
    return {
        "captures": _captures(path) if (path / "captures").exists() else {},
        "checkpoints": sorted((each.kind, each.step) for each in run.checkpoints() if each.healthy),
        "link": os.readlink(path / "checkpoints" / "latest") == run.checkpoint("latest").name,
        "media files": {each.name: each.read_bytes() for each in (path / "media").iterdir()},
    }


def problems(path):
    return verify(RunFolder(path)).problems


def debris(home):
    marks = (".tmp-", "damaged-", "pruned-", "unmirrored-", "pending.json", "pillion-")
    return [str(each.relative_to(home)) for each in home.rglob("*") if each.name.startswith(marks)]


def curves(tracker, home):
    """What the tracker's own reader finds, and what it should: the journal's numbers that do not follow the clock."""
    run = pillion.open(home / "run")
    precision = np.float32 if tracker == "tensorboard" else float
    logged = [
        (name, each.step, value)
        for each in run.events()
        if isinstance(each, Metrics) and not isinstance(each, Stats)
        for name, value in each.values.items()
    ]
    names = {name for name, _, _ in logged}

    def counted(points):
        return collections.Counter(
            (name, step, repr(precision(value))) for name, step, value in points if name in names
        )

    return counted(_READERS[tracker](home, names)), counted(logged)


def _captures(path):
    captures = pillion.open_captures(path, framework="numpy")
    return {step: frozen(list(captures.at(step).in_order())) for step in captures.steps}


def _content(run, checkpoint):
    parts = {part: frozen(run.load(part, checkpoint, framework="numpy")) for part in checkpoint.parts}
    return checkpoint.step, frozen(checkpoint.metrics), parts


def _tensorboard(home, names):
    sys.modules.setdefault("tensorboard.compat.notf", types.ModuleType("notf"))  # or its reader imports TensorFlow
    from tests.plugins.sinks.test_tensorboard import in_the_files

    return [(name, *point) for name, points in in_the_files(home / "run" / "tensorboard").items() for point in points]


def _wandb(home, names):
    from tests.plugins.sinks.test_wandb import as_dict, of_kind, records

    rows = [as_dict(each.item) for each in of_kind(records(home / "run"), "history")]
    return [(name, row["step"], value) for row in rows for name, value in row.items()]


def _mlflow(home, names):
    from tests.plugins.sinks.test_mlflow import only_run

    _, curve = only_run(f"sqlite:///{home}/mlflow.db", "kills")
    return [(name, *point) for name in names for point in curve(name)]


_READERS = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}
