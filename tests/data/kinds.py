"""Scripts and checks that the data tests share. Most data here gives four batches in a pass."""

import contextlib
import functools
import random
import warnings

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

import pillion
from tests import harness, inside, toys
from tests.chaos.fuzzing.haste import quick_runs

PLACES = [2, 4, 7]
"""Steps count from 0, so these resume inside the first pass, after it, and inside the second."""


def sample(index):
    x = torch.linspace(-1, 1, 4) * (index + 1) / 8 + index % 3
    return x, x.sum(0, keepdim=True)


def batch(indices, noise=0.0):
    x, y = (torch.stack(column) for column in zip(*(sample(int(index)) for index in indices), strict=True))
    return x + noise, y


def pairs(order):
    return [order[start : start + 2] for start in range(0, len(order), 2)]


class Samples:
    """Draws nothing."""

    def __init__(self, size=8):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index)


def own_share(size):
    worker = get_worker_info()
    return range(worker.id, size, worker.num_workers) if worker else range(size)


class Buffered(IterableDataset):
    """A shuffle buffer and noise, drawn from the same generator as dropout."""

    def __init__(self, size=8):
        self.size = size

    def __iter__(self):
        buffer = []
        for index in own_share(self.size):
            buffer.append(index)
            if len(buffer) == 3:
                yield self._noisy(buffer.pop(torch.randint(3, ()).item()))
        random.shuffle(buffer)
        yield from map(self._noisy, buffer)

    def _noisy(self, index):
        x, y = sample(index)
        return x + np.random.normal(), y


def script(make_data, run, here, *, anew=False, head=None, stop=None, track=False, to_batch=None):
    """`toys.over`, with data that may be built in each head, prepared there, left early, or tracked."""
    model, optimizer = toys.learner()
    data = None if anew else make_data()
    run.track(model=model, optimizer=optimizer, **({"data": data} if track else {}))
    for epoch in run.epochs(3):
        data = make_data() if anew else data
        if head:
            head(data, epoch)
        for item in run.batches(data):
            toys.update(run, model, optimizer, to_batch(item) if to_batch else item)
            here(run.step)
            if run.batch + 1 == stop:
                break
        here(f"tail {epoch}")
    return model, torch.rand(1)


def over(make_data, **options):
    return functools.partial(script, make_data, **options)


class Interrupted(Exception):
    pass


def interrupt(run):
    inside.wait_for_saves(run)
    raise Interrupted


def attempts(path, *scripts_and_places):
    """The final state and the warnings of each attempt. An error in place of a kill lets them share one process."""
    results = []
    for script, place in scripts_and_places:
        with quick_runs(), warnings.catch_warnings(record=True) as caught, contextlib.suppress(Interrupted):
            warnings.simplefilter("always")
            state = None
            plugins = [pillion.Checkpoint(every=[1, "1 epoch"])]
            state = harness._attempt(script, path, place, interrupt, plugins, {"defaults": False})
        assert (state is None) == (place is not None), f"not interrupted at {place}"
        results.append((state, [str(each.message) for each in caught if each.category is pillion.PillionWarning]))
    return results


def check_exact(script, path, places=PLACES):
    expected = harness._plain(script)
    results = attempts(path, *((script, place) for place in [*places, None]))
    assert [warning for _, warned in results for warning in warned] == []
    assert results[-1][0] == expected.state
    assert harness.history_of(path, expected.history) == expected.history


def assert_exact(script, path, places=PLACES):
    outcome = harness.in_child(check_exact, script, path, places)
    assert outcome.code == 0, outcome.output


def warnings_of_resume(first, place, path, then=None):
    outcome = harness.in_child(attempts, path, (first, place), (then or first, None))
    assert outcome.code == 0, outcome.output
    (_, at_first), (_, at_resume) = outcome.value
    assert at_first == []
    return at_resume
