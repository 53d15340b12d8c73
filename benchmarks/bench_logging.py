"""What it costs to log 10 scalars a step, beside torch's TensorBoard writer and offline W&B.

"loop" is the time until the last call returns; "all" lasts until everything is written, background work included.
Starting up is left out, except for the process that feeds a pillion tracker, which "all" includes.
"""

import contextlib
import io
import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.tensorboard import SummaryWriter

import pillion

STEPS, ROUNDS = 1500, 3


def with_pillion(folder, values, plugins=list):
    with contextlib.redirect_stderr(io.StringIO()), pillion.Run(folder / "run", plugins=plugins()) as run:
        began = time.perf_counter()
        for _ in run.steps(STEPS):
            run.log(values)
            looped = time.perf_counter()
    return began, looped


def with_pillion_and_tensorboard(folder, values):
    return with_pillion(folder, values, lambda: [pillion.TensorBoard()])


def with_tensorboard(folder, values):
    with SummaryWriter(folder) as writer:
        began = time.perf_counter()
        for step in range(STEPS):
            for name, value in values.items():
                writer.add_scalar(name, value, step)
        return began, time.perf_counter()


def with_wandb(folder, values):
    os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_CONFIG_DIR=str(folder), WANDB_CACHE_DIR=str(folder))
    import wandb

    settings = wandb.Settings(silent=True, console="off", x_disable_stats=True, x_disable_machine_info=True)
    with wandb.init(dir=folder, mode="offline", settings=settings) as run:
        began = time.perf_counter()
        for _ in range(STEPS):
            run.log(values)
        return began, time.perf_counter()


WRITERS = {
    "pillion": with_pillion,
    "pillion + TensorBoard()": with_pillion_and_tensorboard,
    "SummaryWriter": with_tensorboard,
    "wandb, offline": with_wandb,
}


def main():
    floats = {f"metric_{index}": 1 / (index + 3) for index in range(10)}
    kinds = {"floats": floats, "tensors": {name: torch.tensor(value) for name, value in floats.items()}}
    times = {(kind, writer): [] for kind in kinds for writer in WRITERS}
    for _ in range(ROUNDS):
        for (kind, writer), found in times.items():
            with tempfile.TemporaryDirectory() as folder:
                began, looped = WRITERS[writer](Path(folder), kinds[kind])
                found.append((looped - began, time.perf_counter() - began))
    print(f"µs a step, median of {ROUNDS} runs of {STEPS:,} steps\n{'':34}{'loop':>8}{'all':>8}")
    for (kind, writer), found in times.items():
        loop, whole = (1e6 * statistics.median(each) / STEPS for each in zip(*found, strict=True))
        print(f"{kind:9}{writer:25}{loop:8.1f}{whole:8.1f}")


if __name__ == "__main__":
    main()
