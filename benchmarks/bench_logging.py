"""Logging 10 scalars a step, beside trackio, offline W&B and TensorBoard.

A figure runs from the first call until the log is closed, so it includes all background work. The same time for a log
of one step is taken off, so that no one pays for shutting down. pillion's includes the step and the default plugins.
The peers get tensors through `.item()`, which is their fastest way.
"""

import functools
import os
import struct
import threading
import time
import uuid

import torch
from measuring import Target, in_turns, record, record_profile, scratch, silenced, sized
from torch.utils.tensorboard import SummaryWriter

import pillion

ROUNDS = sized(5, 1)


def with_pillion(folder, values, steps):
    with pillion.Run(folder / "run") as run:
        began = time.perf_counter()
        for _ in run.steps(steps):
            run.log(values)
    seconds = time.perf_counter() - began
    assert len(pillion.open(folder / "run").metric("metric_9").values) == steps
    return seconds


def floats_of(values):
    """Returns what a peer's loop calls at each step."""
    if torch.is_tensor(values["metric_0"]):
        return lambda: {name: value.item() for name, value in values.items()}
    return lambda: values


def packed(folder, values, steps):
    floats, row = floats_of(values), struct.Struct(f"<{1 + len(values)}d")
    with (folder / "rows").open("wb") as file:
        began = time.perf_counter()
        for step in range(steps):
            file.write(row.pack(step, *floats().values()))
    return time.perf_counter() - began


def with_trackio(folder, values, steps):
    import trackio
    from trackio.sqlite_storage import SQLiteStorage

    floats, project = floats_of(values), uuid.uuid4().hex
    run = trackio.init(project, name="run", embed=False, auto_log_cpu=False, auto_log_gpu=False)
    began = time.perf_counter()
    for _ in range(steps):
        run.log(floats())
    trackio.finish()
    seconds = time.perf_counter() - began
    assert SQLiteStorage.get_log_count(project, "run") == steps
    return seconds


def with_wandb(folder, values, steps):
    import wandb

    floats = floats_of(values)
    settings = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_machine_info=True)
    with wandb.init(dir=folder, mode="offline", settings=settings) as run:
        began = time.perf_counter()
        for _ in range(steps):
            run.log(floats())
    return time.perf_counter() - began


def with_tensorboard(folder, values, steps):
    floats = floats_of(values)
    with SummaryWriter(folder, max_queue=10_000) as writer:
        began = time.perf_counter()
        for step in range(steps):
            for name, value in floats().items():
                writer.add_scalar(name, value, step)
    return time.perf_counter() - began


WRITERS = {  # with the steps that keep each busy for about half a second
    "pillion": (with_pillion, 30_000),
    "packing the bytes": (packed, 30_000),
    "trackio": (with_trackio, 8000),
    "W&B, offline": (with_wandb, 1500),
    "TensorBoard": (with_tensorboard, 800),
}


def per_step(write, steps, values):
    steps = sized(steps, steps // 10)
    with scratch() as short, scratch() as long, silenced():
        fixed = write(short, values, 1)
        return (write(long, values, 1 + steps) - fixed) / steps


def time_by_thread(values, steps):
    with scratch() as folder, silenced(), pillion.Run(folder / "run") as run:
        clock = [time.thread_time()]
        for _ in run.steps(steps):
            pass
        clock.append(time.thread_time())
        for _ in run.steps(2 * steps):
            run.log(values)
        clock.append(time.thread_time())
        ours = [each for each in threading.enumerate() if each.name in ("pillion-journal", "pillion-Progress")]
        threads = {each.name: time.clock_gettime(time.pthread_getcpuclockid(each.ident)) for each in ours}
    parts = {
        "the empty step": clock[1] - clock[0],
        "`run.log` and its hooks": clock[2] - 2 * clock[1] + clock[0],
        "the journal's thread": threads["pillion-journal"],
        "`Progress`": threads["pillion-Progress"],
    }
    return {part: seconds / steps for part, seconds in parts.items()}


def main():
    floats = {f"metric_{index}": 1 / (index + 3) for index in range(10)}
    kinds = {"floats": floats, "tensors": {name: torch.tensor(value) for name, value in floats.items()}}
    for kind, values in kinds.items():
        contenders = {name: functools.partial(per_step, *writer, values) for name, writer in WRITERS.items()}
        target = Target(1 / 5, "trackio", "W&B, offline", "TensorBoard")
        record(
            f"Log 10 {kind}, background work included", in_turns(contenders, ROUNDS), target, limit="packing the bytes"
        )
        parts = [time_by_thread(values, sized(30_000, 1000)) for _ in range(ROUNDS)]
        record_profile(f"Log 10 {kind}, processor time", {part: [each[part] for each in parts] for part in parts[0]})


if __name__ == "__main__":
    with scratch() as home:  # so that the peers find no account, and leave nothing behind
        for variable in ("HF_HOME", "TRACKIO_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            os.environ[variable] = str(home)
        for variable in ("HF_TOKEN", "HF_TOKEN_PATH", "TRACKIO_SERVER_URL", "TRACKIO_SPACE_ID", "WANDB_API_KEY"):
            os.environ.pop(variable, None)
        main()
