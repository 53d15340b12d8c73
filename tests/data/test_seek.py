"""A map-style DataLoader comes back to its position without loading what it skips."""

import functools
import multiprocessing
import os
import random

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

import pillion
from tests import harness, toys
from tests.data.kinds import Samples, assert_exact, over, sample, warnings_of_resume
from tests.waiting import is_alive, wait_until

WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def noisy(**options):
    return functools.partial(toys.noisy_loader, **options)


def loader(make_dataset, make_sampler=None, **options):
    dataset = make_dataset()
    order = {"sampler": make_sampler(dataset)} if make_sampler else {"shuffle": True}
    return DataLoader(dataset, **{"batch_size": 2, **order, **options})


def of(make_dataset, make_sampler=None, **options):
    return functools.partial(loader, make_dataset, make_sampler, **options)


class OwnsGenerators(Samples):
    def __init__(self):
        super().__init__()
        MODULE_RNG.seed(3)
        self.rng, self.draw = np.random.default_rng(1), random.Random(2).random

    def __getitem__(self, index):
        x, y = sample(index)
        return x + self.rng.normal() + self.draw() + self._more(), y

    def _more(self):
        return MODULE_RNG.normal()


MODULE_RNG = np.random.RandomState()


class MakesItsGeneratorLate(Samples):
    rng = None

    def __getitem__(self, index):
        self.rng = self.rng or np.random.default_rng(torch.initial_seed())
        return sample(index)[0] + self.rng.normal(), sample(index)[1]


class SeededByInit(Samples):
    def __getitem__(self, index):
        assert get_worker_info().dataset is self
        x, y = sample(index)
        return x + self.rng.normal() + get_worker_info().id + get_worker_info().seed % 7, y


def seed_dataset(worker):
    get_worker_info().dataset.rng = np.random.default_rng(get_worker_info().seed + worker)


class LoadsWholeBatches(Samples):
    def __getitem__(self, indices):
        return default_collate([toys.Noisy()[index] for index in indices])


class HasGetitems(Samples):
    def __getitem__(self, index):
        raise AssertionError("__getitems__ must be used")

    def __getitems__(self, indices):
        shift = torch.randn(())
        return [(x + shift, y) for x, y in map(sample, indices)]


class EndsThePassItself(toys.Noisy):
    def __getitem__(self, index):
        item = super().__getitem__(index)
        if index == 8:
            raise StopIteration
        return item


class KnowsTheEpoch(Samples):
    epoch = None

    def __getitem__(self, index):
        return sample(index + self.epoch)


class DrawsLazily(Sampler):
    def __iter__(self):
        for _ in range(8):
            yield (torch.randint(8, ()).item() + random.randrange(8) + np.random.randint(8)) % 8


class CountsItsEpochs(Sampler):
    def __init__(self):
        self.epoch, self.order = 0, list(range(8))

    def __iter__(self):
        self.epoch += 1
        random.Random(self.epoch).shuffle(self.order)
        return iter(self.order)


class Buckets:
    """A batch sampler that has to draw its batches to count them."""

    def __iter__(self):
        return iter(np.split(np.random.permutation(10), [2, 5, 8]))

    def __len__(self):
        return len(list(iter(self)))


def lazily(_):
    return DrawsLazily()


def counting(_):
    return CountsItsEpochs()


def weighted(_):
    return WeightedRandomSampler(torch.arange(1.0, 9), 8)


def with_replacement(dataset):
    return RandomSampler(dataset, replacement=True, generator=torch.Generator().manual_seed(4))


def distributed(dataset):
    return DistributedSampler(dataset, num_replicas=1, rank=0)


def in_batches(dataset):
    return BatchSampler(RandomSampler(dataset), 2, drop_last=False)


def sequential(dataset):
    return range(len(dataset))


def bucketed():
    return DataLoader(toys.Noisy(10), batch_sampler=Buckets())


def with_generator(**options):
    return toys.noisy_loader(generator=torch.Generator().manual_seed(5), **options)


def mixing(samples):
    x, y = default_collate(samples)
    return x + torch.rand(()) * x.flip(0), y


def set_sampler_epoch(data, epoch):
    data.sampler.set_epoch(epoch)


def set_dataset_epoch(data, epoch):
    data.dataset.epoch = epoch


def seed_with_epoch(data, epoch):
    data.generator.manual_seed(epoch)


@pytest.mark.parametrize("options", [WORKERS, PERSISTENT], ids=["workers", "persistent"])
def test_augmentation_in_workers_survives_a_kill_at_every_place(options, tmp_path):
    harness.assert_exact_everywhere(functools.partial(toys.over, noisy(size=6, **options), epochs=2), tmp_path)


CASES = {
    "three workers and a dropped batch": over(noisy(size=9, drop_last=True, num_workers=3, prefetch_factor=1)),
    "own generator": over(with_generator),
    "own generator, persistent": over(functools.partial(with_generator, **PERSISTENT)),
    "own generator, seeded in the head": over(with_generator, head=seed_with_epoch),
    "own generator, built in the head": over(with_generator, anew=True),
    "persistent, built in the head": over(noisy(**PERSISTENT), anew=True),
    "persistent and tracked": over(noisy(**PERSISTENT), track=True),
    "persistent workers keep their first epoch": over(of(KnowsTheEpoch, **PERSISTENT), head=set_dataset_epoch),
    "weighted": over(of(toys.Noisy, weighted)),
    "with replacement": over(of(toys.Noisy, with_replacement)),
    "set_epoch": over(of(toys.Noisy, distributed), head=set_sampler_epoch),
    "lazy sampler": over(of(toys.Noisy, lazily)),
    "lazy sampler, prefetched": over(of(toys.Noisy, lazily, num_workers=1)),
    "sampler that counts": over(of(toys.Noisy, counting)),
    "sampler that counts, persistent": over(of(toys.Noisy, counting, **PERSISTENT)),
    "batch sampler": over(bucketed),
    "no batch size": over(of(LoadsWholeBatches, in_batches, batch_size=None, **WORKERS)),
    "getitems and a collate that draws": over(of(HasGetitems, collate_fn=mixing, **WORKERS)),
    "dataset owns generators": over(of(OwnsGenerators)),
    "dataset owns generators, persistent": over(of(OwnsGenerators, **PERSISTENT)),
    "generator made in a worker": over(of(MakesItsGeneratorLate, **PERSISTENT)),
    "worker_init_fn": over(of(SeededByInit, worker_init_fn=seed_dataset, **WORKERS)),
    "dataset raises StopIteration": over(of(functools.partial(EndsThePassItself, 20), sequential, **PERSISTENT)),
    "break": over(noisy(size=20, **WORKERS), stop=4),
    "break, persistent": over(noisy(size=20, **PERSISTENT), stop=4),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact(case, path):
    assert_exact(CASES[case], path)


def evaluates(run, here):
    """The second evaluation reads only its first batch."""
    model, optimizer = toys.learner()
    train, whole, glimpsed = toys.noisy_loader(), *(toys.noisy_loader(12, **PERSISTENT) for _ in range(2))
    run.track(model=model, optimizer=optimizer, whole=whole, glimpsed=glimpsed)
    for epoch in run.epochs(3):
        for batch in run.batches(train):
            toys.update(run, model, optimizer, batch)
            here(run.step)
        run.score(val=sum(toys.loss_of(model, batch) for batch in whole))
        here(f"tail {epoch}")
        run.score(glimpse=toys.loss_of(model, next(iter(glimpsed))))
    return model


def test_tracked_evaluation_loaders_keep_their_persistent_workers_state(path):
    assert_exact(evaluates, path, [4, "tail 1"])


def test_spawned_workers_resume_exactly(path):
    script = functools.partial(toys.over, noisy(num_workers=1, persistent_workers=True), epochs=2)
    spawned = noisy(num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
    assert harness.attempt(script, path, 7).code == -9
    outcome = harness.attempt(functools.partial(toys.over, spawned, epochs=2), path)
    assert (outcome.value, outcome.warnings) == (harness.reference(script).state, []), outcome.output


class Logged(Samples):
    def __init__(self, log):
        super().__init__(10_010)
        self.log = log

    def __getitem__(self, index):
        if self.log:
            with open(self.log, "a") as log:
                print(index, file=log)
        return index


def deep_in_an_epoch(log, workers, run, here):
    s = run.track(seen=[])
    for index in run.batches(DataLoader(Logged(log), batch_size=None, shuffle=True, num_workers=workers)):
        here(run.step)
        s.seen += [index] * (run.step >= 10_000)
    return s.seen


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_at_batch_10_000_loads_none_of_the_skipped_samples(workers, path, tmp_path):
    log = tmp_path / "loaded"
    assert harness.attempt(functools.partial(deep_in_an_epoch, None, 0), path, 10_000, every=10_000).code == -9
    outcome = harness.attempt(functools.partial(deep_in_an_epoch, log, workers), path, every=10_000)
    assert outcome.warnings == []
    assert len(outcome.value) == 10
    assert sorted(map(int, log.read_text().split())) == sorted(outcome.value)


@pytest.mark.parametrize(("before", "after", "place"), [(2, 1, 7), (2, 0, 7), (0, 2, 7), (2, 1, 5), (0, 1, 5)])
def test_another_number_of_workers_is_reported_where_they_draw(before, after, place, path):
    [warning] = warnings_of_resume(over(noisy(num_workers=before)), place, path, over(noisy(num_workers=after)))
    assert f"had num_workers={before} and now has {after}" in warning


@pytest.mark.parametrize(("before", "after"), [(2, 3), (2, 0), (0, 2)])
def test_another_number_of_workers_is_exact_where_they_draw_nothing(before, after, path):
    first, then = (over(of(Samples, num_workers=count)) for count in (before, after))
    assert harness.attempt(first, path, 6).code == -9
    harness.assert_exact(then, path, [7], harness.reference(first))


class Fails(Samples):
    def __getitem__(self, index):
        if index == 5:
            raise IndexError("sample 5 is missing")
        return sample(index)


def fail_and_look_around(path, options):
    data = DataLoader(Fails(), batch_size=2, **options)
    before = dict(vars(data))
    with pytest.raises(IndexError, match="sample 5 is missing") as raised, pillion.Run(path) as run:
        for _ in run.batches(data):
            pass
    assert ("DataLoader worker process 0" in str(raised.value)) == bool(options)
    assert (run.step, pillion.open(path).status) == (2, "failed")
    assert vars(data) == before
    assert psutil.Process().children() == []
    assert len(next(iter(data))[0]) == 2


@pytest.mark.parametrize("options", [{}, WORKERS, PERSISTENT], ids=["none", "workers", "persistent"])
def test_an_error_passes_through_and_leaves_the_loader_as_it_was_and_no_worker(options, path):
    outcome = harness.in_child(fail_and_look_around, path, options)
    assert outcome.code == 0, outcome.output


def count_workers(path):
    counts = []
    with pillion.Run(path) as run:
        for _ in run.epochs(3):
            for _ in run.batches(toys.noisy_loader(**PERSISTENT)):
                counts.append(len(multiprocessing.active_children()))
                break
    return counts, multiprocessing.active_children()


def test_the_workers_of_a_loader_that_the_script_drops_end_with_it(path):
    assert harness.in_child(count_workers, path).value == ([2, 2, 2], [])


def die_with_workers(pids, run):
    pids.write_text(" ".join(str(child.pid) for child in psutil.Process().children()))
    os.kill(os.getpid(), 9)


def test_workers_end_when_the_script_is_killed(path, tmp_path):
    pids = tmp_path / "pids"
    child = harness.Child(
        harness._attempt, over(noisy(**WORKERS)), path, 1, functools.partial(die_with_workers, pids), [], {}
    )
    child.process.join(60)
    workers = [int(pid) for pid in pids.read_text().split()]
    assert len(workers) == 2
    try:
        wait_until(lambda: not any(map(is_alive, workers)))
    finally:
        child.wait()


def test_an_order_that_depends_on_timing_is_reported_at_the_start(path):
    [warning] = harness.attempt(over(noisy(in_order=False, **WORKERS)), path).warnings
    assert "in_order=False" in warning


@pytest.mark.parametrize("place", [3, 5])
def test_a_generator_that_the_dataset_makes_late_is_reported_without_workers(place, path):
    [warning] = warnings_of_resume(over(of(MakesItsGeneratorLate)), place, path)
    assert "Make it in __init__" in warning
