"""Whether time for each item, and resident memory, stay flat at ten times the steps, metrics and checkpoints.

Each trial is a new process with the default plugins. Its time includes all background work.
"""

import functools
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
from measuring import Target, column, in_turns, record, scratch, silenced, sized

import pillion

ROUNDS = sized(3, 1)
FLAT_TIME, FLAT_MEMORY = 1.25, 1.05
"""What counts as flat."""


def trial(steps, metrics, per, kept=False):
    names, process = [f"metric{number}" for number in range(metrics - 1)] + ["loss"], psutil.Process()
    plugins = [pillion.Checkpoint(every=1, keep_every=1)] if kept else []
    figures = {}
    with scratch() as folder, silenced(), pillion.Run(folder / "run", plugins=plugins) as run:
        state = run.track(weights={f"layer{number}": np.zeros(100) for number in range(50)})
        began = time.perf_counter()
        for step in run.steps(steps):
            state.weights["layer0"][0] = step
            run.log(dict.fromkeys(names, 1 / (step + 3)))
            if step in (999, steps - 1):
                figures["early" if step < steps - 1 else "memory"] = process.memory_info().rss
        run.close()
        return figures | {"time": (time.perf_counter() - began) / per}


def in_a_new_process(**size):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(trial, **size).result()


def grow(item, count, size_of):
    few = f"at {count // 10:,}"
    sizes = {"pillion": sized(count, count // 10 if count < 10_000 else 2000)}
    sizes[few] = sizes["pillion"] // 10
    samples = in_turns({name: functools.partial(in_a_new_process, **size_of(n)) for name, n in sizes.items()}, ROUNDS)
    work = f"{count:,} {item}s"
    record(f"{work}: time for each", column(samples, "time"), Target(FLAT_TIME, few, label="that"))
    memory = column(samples, "memory")
    if item == "step":
        few = "after its first 1,000"
        memory = {"pillion": memory["pillion"], few: column(samples, "early")["pillion"]}
    record(f"{work}: resident memory at the end", memory, Target(FLAT_MEMORY, few, label="that"), unit="B")


if __name__ == "__main__":
    grow("step", 1_000_000, lambda count: {"steps": count, "metrics": 2, "per": count})
    grow("metric", 1000, lambda count: {"steps": 2000, "metrics": count, "per": 2000 * count})
    grow("kept checkpoint", 500, lambda count: {"steps": count, "metrics": 2, "per": count, "kept": True})
