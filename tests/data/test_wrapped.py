"""A wrapper around a map-style loader seeks, and is replayed where it keeps something of the batches."""

import concurrent.futures
import copy
import functools
import itertools

import pytest
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

from pillion.data import feeds
from pillion.data.feeds.wrapped import WrappedFeed
from tests import harness, toys
from tests.data.kinds import Samples, assert_exact, check_exact, over, sample
from tests.data.test_carried import Packer
from tests.data.test_replay import PERSISTENT
from tests.data.test_seek import Logged


class Prefetcher:
    """Reads one batch ahead."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        ready = None
        for upcoming in self.loader:
            if ready is not None:
                yield ready
            ready = upcoming
        yield ready


class Preloads(Prefetcher):
    """An iterator that `iter` begins again."""

    def __iter__(self):
        self.batches = iter(self.loader)
        self.ready = next(self.batches)
        return self

    def __next__(self):
        if (batch := self.ready) is None:
            raise StopIteration
        self.ready = next(self.batches, None)
        return batch


class InAThread(Prefetcher):
    def __iter__(self):
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            batches = thread.submit(iter, self.loader).result()
            while (batch := thread.submit(next, batches, None).result()) is not None:
                yield batch


class Moves(DataLoader):
    def __iter__(self):
        for x, y in super().__iter__():
            yield x.to("cpu"), y


class Ripens(Samples):
    """Its state shows only late in the run."""

    def __init__(self):
        super().__init__(20)
        self.age = 0

    def __getitem__(self, index):
        self.age += 1
        return sample(index + (self.age > 35))

    def state_dict(self):
        return {"age": self.age}

    def load_state_dict(self, state):
        self.age = state["age"]


def subclass():
    return Moves(Ripens(), batch_size=2, shuffle=True)


def counts(loader):
    """Its count shows only after the places where the run is interrupted."""
    for number, (x, y) in enumerate(itertools.islice(loader, 9)):
        yield x.mul_(2) + (number > 7) + torch.rand(()), y


def adds_up(loader):
    """So does its sum."""
    total = 0.0
    for number, (x, y) in enumerate(loader):
        total += y.sum().item()
        yield x + total * (number > 7), y


class Centres(Prefetcher):
    mean = 0.0

    def __iter__(self):
        for x, y in self.loader:
            self.mean = 0.9 * self.mean + 0.1 * x.mean().item()
            yield x - self.mean, y


def wrapped(wrap, **options):
    return wrap(toys.noisy_loader(20, **options))


def in_each_head(wrap, options, run, here):
    model, optimizer = toys.learner()
    loader = toys.noisy_loader(20, **options)
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(2):
        for item in run.batches(wrap(loader)):
            toys.update(run, model, optimizer, item)
            here(run.step)
    return model


def of(wrap, **options):
    return functools.partial(in_each_head, wrap, options)


CASES = {
    "prefetcher": (of(Prefetcher), True),
    "prefetcher, persistent, packing": (of(Prefetcher, collate_fn=Packer(), **PERSISTENT), True),
    "iterator": (over(functools.partial(wrapped, Preloads)), True),
    "subclass, over a dataset with a state": (over(subclass), True),
    "tqdm, workers": (of(tqdm, num_workers=2), True),
    "generator that counts": (of(counts), True),
    "generator that adds up": (of(adds_up), False),
    "generator that adds up, persistent": (of(adds_up, **PERSISTENT), False),
    "running mean": (over(functools.partial(wrapped, Centres)), False),
}


def check_each_from_a_copy(script, path):
    """The script's arguments hold state, so each attempt gets its own."""
    check_exact(functools.partial(from_a_copy, script), path, [6, 7, 10, 16])


def from_a_copy(script, run, here):
    return copy.deepcopy(script)(run, here)


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact_and_replays_only_where_it_must(case, path):
    script, seeks = CASES[case]
    outcome = harness.in_child(check_each_from_a_copy, script, path)
    assert outcome.code == 0, outcome.output
    assert ("is replayed" not in outcome.output) == seeks and "will replay" not in outcome.output


def test_a_wrapper_that_reads_in_a_thread_is_replayed(path):
    assert_exact(of(InAThread), path, [6, 16])


def deep_in_an_epoch(log, run, here):
    s = run.track(seen=[])
    for index in run.batches(Prefetcher(DataLoader(Logged(log), batch_size=None, shuffle=True))):
        here(run.step)
        s.seen += [index] * (run.step >= 10_000)
    return s.seen


def test_a_resume_at_batch_10_000_loads_only_a_few_samples(path, tmp_path):
    log = tmp_path / "loaded"
    assert harness.attempt(functools.partial(deep_in_an_epoch, None), path, 10_000, every=10_000).code == -9
    outcome = harness.attempt(functools.partial(deep_in_an_epoch, log), path, every=10_000)
    loaded = list(map(int, log.read_text().split()))
    assert (outcome.warnings, outcome.value) == ([], loaded[-10:]) and len(loaded) <= 13


def without_the_feed(script, run, here):
    feeds.FEEDS.remove(WrappedFeed)
    return script(run, here)


def test_a_position_that_was_saved_for_a_replay_is_replayed(path):
    script = of(Prefetcher, num_workers=1)
    first = harness.attempt(functools.partial(without_the_feed, script), path, 6)
    assert first.code == -9 and "will replay" in first.output
    harness.assert_exact(script, path, [8, 15])
