"""Coming back to a batch deep in an epoch, beside replay and torchdata, and what keeping the position costs a batch."""

import argparse
import contextlib
import io
import itertools
import shutil
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

import pillion

BATCH_SIZE = 8


class Crops(Dataset):
    """A random crop and flip of a small image."""

    def __init__(self, size):
        self.size, self.image = size, torch.rand(3, 40, 40)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        top, left, flip = torch.randint(8, (3,)).tolist()
        crop = self.image[:, top : top + 32, left : left + 32]
        return crop.flip(2) if flip % 2 else crop, index


def loader(kind, batches, workers):
    torch.manual_seed(0)
    return kind(Crops((batches + 10) * BATCH_SIZE), BATCH_SIZE, shuffle=True, num_workers=workers)


def seconds_until(first_batch):
    began = time.perf_counter()
    batch = first_batch()
    return time.perf_counter() - began, batch


def prepare(folder, batches, workers):
    """A run and a torchdata state that stand at the same batch, and torchdata's next batch."""
    with pillion.Run(folder, defaults=False) as run:
        for _ in run.batches(loader(DataLoader, batches, workers), steps=batches):
            pass
    stateful = loader(StatefulDataLoader, batches, workers)
    items = iter(stateful)
    next(itertools.islice(items, batches - 1, None))
    return stateful.state_dict(), next(items)


def seek(folder, batches, workers):
    copy = shutil.copytree(folder, folder.with_name("copy"), symlinks=True)
    with pillion.Run(copy, defaults=False) as run:
        items = iter(run.batches(loader(DataLoader, batches, workers), steps=batches + 1))
        result = seconds_until(lambda: next(items))
        list(items)
    shutil.rmtree(copy)
    return result


def replay(batches, workers):
    data = loader(DataLoader, batches, workers)
    return seconds_until(lambda: next(itertools.islice(data, batches, None)))


def torchdata(state, batches, workers):
    data = loader(StatefulDataLoader, batches, workers)
    data.load_state_dict(state)
    return seconds_until(lambda: next(iter(data)))


def resumes(root, batches, workers, repeats):
    state, torchdata_next = prepare(root / "run", batches, workers)
    results = defaultdict(list)
    for _ in range(repeats):
        results["pillion's seek"].append(seek(root / "run", batches, workers))
        results["iterate and discard"].append(replay(batches, workers))
        results["StatefulDataLoader"].append(torchdata(state, batches, workers))
    shutil.rmtree(root / "run")
    print(f"\nUntil batch {batches + 1:,} arrives, with {workers} workers")
    for name, trials in results.items():
        expected = torchdata_next if name == "StatefulDataLoader" else results["iterate and discard"][0][1]
        same = all(torch.equal(batch[0], expected[0]) for _, batch in trials)
        median = statistics.median(seconds for seconds, _ in trials)
        print(f"  {name:<22}{median * 1e3:9.0f} ms   {'the same crops' if same else 'other crops'}")


def per_item(items):
    """From the first item to the last, which leaves out starting and the final save."""
    times = [time.perf_counter() for _ in items]
    return (times[-1] - times[0]) / (len(times) - 1)


def overhead(root, repeats, count=2000):
    item = torch.rand(8, 3, 32, 32), torch.arange(8)
    kinds = {
        "DataLoader": lambda: DataLoader(range(count * BATCH_SIZE), BATCH_SIZE, shuffle=True),
        "generator": lambda: (item for _ in range(count)),
        "list": lambda: [item] * count,
    }
    print("\nAdded to each step, with data that costs next to nothing")
    for name, make in kinds.items():
        added = []
        for _ in range(repeats):
            with pillion.Run(root / "overhead", defaults=False) as run:
                added.append(per_item(run.batches(make())) - per_item(make()))
            shutil.rmtree(root / "overhead")
        print(f"  {name:<22}{statistics.median(added) * 1e6:9.0f} µs")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", module="torchdata")
    warnings.simplefilter("error", pillion.PillionWarning)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        for workers in (0, 2):
            resumes(Path(folder), options.batches, workers, options.repeats)
        overhead(Path(folder), options.repeats)


if __name__ == "__main__":
    main()
