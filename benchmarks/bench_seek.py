"""Coming back to a batch deep in an epoch, beside Accelerate, torchdata and a replay.

A figure ends when that batch arrives. pillion's also holds opening the run and verifying its checkpoint.
Also what it costs, for each item, to be able to come back into a stream that draws random numbers.
"""

import functools
import itertools
import random
import shutil
import time
import warnings

import torch
from accelerate import skip_first_batches
from measuring import Target, in_turns, record, scratch, silenced, sized
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import pillion

SKIPPED, BATCH_SIZE, WORKERS, ROUNDS = sized(2000, 20), 8, 2, sized(5, 1)
COST, ITEMS = 100, sized(20_000, 50)


class Crops(Dataset):
    """Random crops of a small image. A sample in `costly` takes `COST` times the work."""

    def __init__(self, costly):
        self.costly, self.image = costly, torch.rand(3, 40, 40)

    def __len__(self):
        return (SKIPPED + 10) * BATCH_SIZE

    def __getitem__(self, index):
        for _ in range(COST if index in self.costly else 1):
            top, left = torch.randint(8, (2,)).tolist()
            crop = self.image[:, top : top + 32, left : left + 32].clone()
        return crop, index


def loader(kind=DataLoader, costly=frozenset()):
    torch.manual_seed(0)
    return kind(Crops(costly), BATCH_SIZE, shuffle=True, num_workers=WORKERS)


def stopped_run(folder):
    """Returns the samples that it has been through."""
    with pillion.Run(folder) as run:
        return {index for _, indices in run.batches(loader(), steps=SKIPPED) for index in indices.tolist()}


def with_pillion(stopped, expected, costly=frozenset()):
    with scratch() as folder:
        shutil.copytree(stopped, folder / "run", symlinks=True)
        data, began = loader(costly=costly), time.perf_counter()
        with pillion.Run(folder / "run") as run:
            for crops, _ in run.batches(data, steps=SKIPPED + 1):
                seconds = time.perf_counter() - began
                assert torch.equal(crops, expected)
    return seconds


def until_first(items):
    began = time.perf_counter()
    items = iter(items())
    next(items)
    return time.perf_counter() - began


def with_replay():
    data = loader()
    return until_first(lambda: itertools.islice(data, SKIPPED, None))


def with_accelerate():
    data = loader()
    return until_first(lambda: skip_first_batches(data, SKIPPED))


def torchdata_state():
    data = loader(StatefulDataLoader)
    next(itertools.islice(data, SKIPPED - 1, None))
    return data.state_dict()


def with_torchdata(state):
    data = loader(StatefulDataLoader)
    data.load_state_dict(state)
    return until_first(lambda: data)


def measure(stopped):
    skipped = stopped_run(stopped)
    expected, _ = next(itertools.islice(loader(), SKIPPED, None))
    contenders = {
        "pillion": functools.partial(with_pillion, stopped, expected),
        "costly": functools.partial(with_pillion, stopped, expected, skipped),
        "the first batch of an epoch": lambda: until_first(functools.partial(iter, loader())),
        "`skip_first_batches`": with_accelerate,
        "`StatefulDataLoader`": functools.partial(with_torchdata, torchdata_state()),
        "replay": with_replay,
    }
    return in_turns(contenders, ROUNDS)


def stream():
    while True:
        yield random.random()


def per_item(items, body_draws):
    """From the first item to the last, which leaves out opening the run and its last save."""
    times = []
    for _ in items:
        if body_draws:
            random.random()
        times.append(time.perf_counter())
    return (times[-1] - times[0]) / ITEMS


def per_item_in_a_run(body_draws):
    with scratch() as folder, silenced(), pillion.Run(folder / "run") as run:
        return per_item(run.batches(stream(), steps=ITEMS + 1), body_draws)


def measure_stream(body_draws):
    contenders = {
        "pillion": functools.partial(per_item_in_a_run, body_draws),
        "the plain loop": lambda: per_item(itertools.islice(stream(), ITEMS + 1), body_draws),
    }
    return in_turns(contenders, ROUNDS)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="torchdata")
    warnings.simplefilter("error", pillion.PillionWarning)
    with scratch() as folder, silenced():
        samples = measure(folder / "stopped")
    dependence = {"pillion": samples.pop("costly"), "pillion, cheap samples": samples["pillion"]}
    record("Resume at batch 2,000 of an epoch", samples, limit="the first batch of an epoch")
    target = Target(1.25, "pillion, cheap samples", label="that")
    record(f"The same, where each skipped sample costs {COST}x", dependence, target)
    for work, body_draws in (
        ("An item of a stream that draws from `random`", False),
        ("The same, where the loop draws too", True),
    ):
        record(work, measure_stream(body_draws), Target(50e-6), limit="the plain loop")
