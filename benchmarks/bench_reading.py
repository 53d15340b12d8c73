"""Reading one metric of a long run, with a warm cache, beside SQLite and TensorBoard; and the commands on that run."""

import functools
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
from measuring import Target, in_turns, record, scratch, silenced, sized, timed
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.event_file_writer import EventFileWriter

import pillion

STEPS, ROUNDS = sized(1_000_000, 2000), sized(5, 1)
NAMES = [f"metric{number}" for number in range(10)]
TENSORBOARD_SHARE = 200
"""Its reader takes minutes for the whole run, so it gets this fraction, and its time is multiplied."""

LAYOUTS = {
    "SQLite, a column for each metric": "select step, metric3 from wide",
    "SQLite, clustered by name and step": "select step, value from narrow where name = 3 order by step",
}


def write_run(path, values):
    with silenced(), pillion.Run(path) as run:
        for step in run.steps(len(values)):
            run.log(dict(zip(NAMES, values[step].tolist(), strict=True)))


def write_database(path, values):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"create table wide (step integer primary key, {', '.join(f'{n} real' for n in NAMES)})")
        rows = ((step, *row.tolist()) for step, row in enumerate(values, 1))
        database.executemany(f"insert into wide values (?{', ?' * len(NAMES)})", rows)
        database.execute("create table narrow (name int, step int, value real, primary key (name, step)) without rowid")
        for number, name in enumerate(NAMES):
            database.execute(f"insert into narrow select {number}, step, {name} from wide")


def write_events(path, values):
    """One event a step, which is the least that its reader has to parse."""
    with closing(EventFileWriter(str(path))) as writer:
        for step, row in enumerate(values, 1):
            scalars = [Summary.Value(tag=name, simple_value=each) for name, each in zip(NAMES, row, strict=True)]
            writer.add_event(Event(step=step, summary=Summary(value=scalars)))


def read_database(path, query):
    with closing(sqlite3.connect(path)) as database:
        return np.fromiter(database.execute(query), "i8,f8")["f1"]


def read_events(path):
    scalars = EventAccumulator(str(path), size_guidance={"scalars": 0}).Reload().Scalars("metric3")
    assert len(scalars) == STEPS // TENSORBOARD_SHARE


def one_metric(folder, values):
    write_database(folder / "database", values)
    write_events(folder / "events", values[: STEPS // TENSORBOARD_SHARE])
    np.stack([np.arange(STEPS), values[:, 3]]).tofile(folder / "columns")
    readers = {
        "pillion": lambda: pillion.open(folder / "run").metric("metric3").values,
        "reading two arrays": lambda: np.fromfile(folder / "columns")[STEPS:],
        **{name: functools.partial(read_database, folder / "database", query) for name, query in LAYOUTS.items()},
    }
    assert all(np.array_equal(read(), values[:, 3]) for read in readers.values())
    contenders = {name: functools.partial(timed, read) for name, read in readers.items()}
    scaled = f"TensorBoard, scaled from 1/{TENSORBOARD_SHARE} of the run"
    contenders[scaled] = lambda: TENSORBOARD_SHARE * timed(lambda: read_events(folder / "events"))
    samples, target = in_turns(contenders, ROUNDS), Target(1, *LAYOUTS, label="SQLite")
    record("Read one metric of 1,000,000 steps", samples, target, limit="reading two arrays")


def python(*arguments):
    return lambda: timed(lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True))


def starting(folder):
    """Each in a new interpreter, with compiled bytecode as after an installation."""
    python("-m", "compileall", *pillion.__path__)()
    samples = in_turns(
        {
            "import": python("-c", "import pillion"),
            "Run": python("-c", "from pillion import Run"),
            "ls": python("-m", "pillion", "ls", folder / "run"),
            "show": python("-m", "pillion", "show", folder / "run"),
            "numpy": python("-c", "import numpy"),
            "nothing": python("-c", "pass"),
        },
        sized(11, 1),
    )
    beside = {"an empty script": samples["nothing"], "`import numpy`": samples["numpy"]}
    for work, name, targets in (
        ("`import pillion`", "import", [Target(2, "`import numpy`")]),
        ("`from pillion import Run`, which loads the rest", "Run", []),
        ("`pillion ls` on that run", "ls", [Target(3, "`import numpy`")]),
        ("`pillion show` on that run", "show", []),
    ):
        record(work, {"pillion": samples[name], **beside}, *targets, limit="an empty script")


if __name__ == "__main__":
    with scratch() as folder:
        values = np.random.default_rng(0).normal(size=(STEPS, len(NAMES)))
        write_run(folder / "run", values)
        one_metric(folder, values)
        starting(folder)
