"""Saving and restoring beside the peers and the bare operations, and the cost of an empty step."""

import argparse
import functools
import os
import shutil
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import pillion


def gpt2_with_adam():
    """The tensors of GPT-2 small and of its two moments: 1.49 GB."""
    block = [(768, 2304), (2304,), (768, 768), (768,), (768, 3072), (3072,), (3072, 768), *[(768,)] * 5]
    shapes = [(50257, 768), (1024, 768), *block * 12, (768,), (768,)]
    return {f"{kind}.{index}": torch.rand(shape) for kind in "wmv" for index, shape in enumerate(shapes)}


def many_small():
    return {f"w.{index}": torch.rand(1024) for index in range(10_000)}


def files_in(folder):
    return [each for each in folder.rglob("*") if each.is_file()]


def fsync(folder):
    for file in files_in(folder):
        with file.open("rb") as opened:
            os.fsync(opened.fileno())


def drop_from_cache(folder):
    for file in files_in(folder):
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def fill(state, loaded):
    for name, tensor in state.items():
        tensor.copy_(loaded[name])


def synchronous(save, load):
    def measure(state, folder):
        blocked = timed(lambda: save(state, folder / "state"))
        durable = blocked + timed(lambda: fsync(folder))
        drop_from_cache(folder)
        return blocked, durable, timed(lambda: fill(state, load(folder / "state")))

    return measure


def the_machine(state, folder):
    target = {name: tensor.clone() for name, tensor in state.items()}
    blocked = timed(lambda: torch._foreach_copy_(list(target.values()), list(state.values())))

    def each_tensor(mode, method):
        with (folder / "state").open(mode) as file:
            for tensor in state.values():
                getattr(file, method)(tensor.numpy().data)

    durable = timed(lambda: (each_tensor("wb", "write"), fsync(folder)))
    drop_from_cache(folder)
    return blocked, durable, timed(lambda: each_tensor("rb", "readinto"))


@functools.cache
def dcp_stager(tensors):
    """One for each state, reused between saves."""
    return dcp.staging.DefaultStager(dcp.staging.StagingOptions(False, False, False, False))


def with_dcp(state, folder):
    stager = dcp_stager(len(state))
    began = time.perf_counter()
    future = dcp.async_save(state, checkpoint_id=folder, async_stager=stager, no_dist=True)
    blocked = time.perf_counter() - began
    getattr(future, "upload_completion", future).result()
    durable = time.perf_counter() - began
    drop_from_cache(folder)
    return blocked, durable, timed(lambda: dcp.load(state, checkpoint_id=folder, no_dist=True))


def with_pillion(state, folder):
    """The first save of a run, a few seconds after its start."""
    with pillion.Run(folder, plugins=[pillion.Checkpoint(every=10**9)], defaults=False) as run:
        run.track(state=state)
        for step in run.steps(None):
            next(iter(state.values())).add_(1)
            if step == 1:
                time.sleep(3)
                run.save()
                began = time.perf_counter()
            elif step == 2:
                blocked = time.perf_counter() - began
                while not (folder / "checkpoints/latest").exists():
                    time.sleep(0.005)
                durable = time.perf_counter() - began
                run.finish()
    drop_from_cache(folder)
    began = time.perf_counter()
    with pillion.Run(folder, defaults=False) as run:
        run.track(state=state)
        return blocked, durable, time.perf_counter() - began


CONTENDERS = {
    "bare copy, write, read": the_machine,
    "pillion": with_pillion,
    "torch.save": synchronous(torch.save, torch.load),
    "safetensors": synchronous(safetensors.torch.save_file, safetensors.torch.load_file),
    "DCP async": with_dcp,
}


def compare(title, state, root, rounds, names):
    results = defaultdict(list)
    for _ in range(rounds):
        for name in names:
            (root / "one").mkdir()
            results[name].append(CONTENDERS[name](state, root / "one"))
            shutil.rmtree(root / "one")
            os.sync()
    print(f"\n{title}, seconds: median (least to most) of {rounds}")
    print(f"{'':24}{'loop blocked':26}{'until durable':26}restore, cold cache")
    for name, rows in results.items():
        cells = (
            f"{statistics.median(each):.3f} ({min(each):.3f} to {max(each):.3f})" for each in zip(*rows, strict=True)
        )
        print(f"{name:24}" + "".join(f"{cell:26}" for cell in cells), flush=True)


def empty_step(root, steps=300_000):
    with pillion.Run.new(root) as run:
        return timed(lambda: sum(1 for _ in run.steps(steps))) / steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch")
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        compare("GPT-2 with Adam, 1.49 GB", gpt2_with_adam(), Path(scratch), arguments.rounds, arguments.only)
        compare("10,000 tensors of 4 KB", many_small(), Path(scratch), arguments.rounds, arguments.only)
        times = [empty_step(scratch) * 1e6 for _ in range(5)]
        print(
            f"\nEmpty step, default plugins: {statistics.median(times):.1f} µs ({min(times):.1f} to {max(times):.1f})"
        )
