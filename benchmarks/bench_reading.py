"""Reading a long run: one metric beside SQLite, and the commands beside `import numpy`.

python benchmarks/bench_reading.py [steps]
"""

import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

import pillion
from pillion.events import End, Metrics, Start
from pillion.store.folder import RunFolder
from pillion.store.journal import Journal

NAMES = [f"metric{number}" for number in range(10)]
ROUNDS = 5


def write_run(path, values):
    """Returns the processor time that appending and writing took."""
    folder, spent = RunFolder(path), 0.0
    path.mkdir()
    folder.create({}, None)
    journal = Journal(folder.journal(folder.claim_attempt()), print)
    journal.append(Start(step=0, attempt=1, parent=None, config={}, code=""))
    for first in range(0, len(values), 1000):
        rows = [dict(zip(NAMES, row, strict=True)) for row in values[first : first + 1000].tolist()]
        began = time.process_time()
        for step, row in enumerate(rows, first + 1):
            journal.append(Metrics(step=step, values=row))
        journal.flush()
        spent += time.process_time() - began
    journal.append(End(step=len(values), status="finished"))
    journal.close()
    return spent


def write_database(path, values):
    """SQLite at its best: a column for each metric, in rows that are stored in the order of their steps."""
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(f"create table metrics (step integer primary key, {', '.join(f'{n} real' for n in NAMES)})")
        rows = ((step, *row.tolist()) for step, row in enumerate(values, 1))
        database.executemany(f"insert into metrics values (?{', ?' * len(NAMES)})", rows)


def read_database(path):
    with closing(sqlite3.connect(path)) as database:
        return np.fromiter(database.execute("select step, metric3 from metrics"), "i8,f8")


def python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def main(steps=1_000_000):
    values = np.random.default_rng(0).normal(size=(steps, len(NAMES)))
    with tempfile.TemporaryDirectory() as scratch:
        run, database, report = (Path(scratch, name) for name in ("run", "metrics.db", "report.html"))
        spent = write_run(run, values)
        write_database(database, values)
        assert (pillion.open(run).metric("metric3").values == read_database(database)["f1"]).all()
        work = {
            "one metric, pillion.open": lambda: pillion.open(run).metric("metric3"),
            "one metric, SQLite": lambda: read_database(database),
            "import numpy": lambda: python("-c", "import numpy"),
            "pillion ls": lambda: python("-m", "pillion", "ls", run),
            "pillion show": lambda: python("-m", "pillion", "show", run),
            "pillion report": lambda: python("-m", "pillion", "report", run, "-o", report),
        }
        times = {name: [] for name in work}
        for name, call in list(work.items()) * ROUNDS:
            began = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - began)
        size = report.stat().st_size
    median = {name: statistics.median(each) for name, each in times.items()}
    print(f"{steps:,} steps of {len(NAMES)} metrics, warm cache; median (lowest to highest) of {ROUNDS}")
    for name, each in times.items():
        print(f"{name:<26}{median[name]:7.3f} s  ({min(each):.3f} to {max(each):.3f})")
    print(f"pillion.open / SQLite     {median['one metric, pillion.open'] / median['one metric, SQLite']:7.2f}")
    print(f"pillion ls / import numpy {median['pillion ls'] / median['import numpy']:7.2f}")
    print(f"the report                {size / 1e6:7.2f} MB")
    print(f"journal and index         {spent / steps * 1e6:7.1f} µs of processor time a step")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
