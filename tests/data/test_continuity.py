"""Data that cannot come back is reported, inside a pass and between two; data that the script varies is not."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler, Subset

import pillion
from tests import toys
from tests.data.kinds import Samples, assert_exact, batch, over, pairs, warnings_of_resume

INSIDE, BETWEEN, LATER_BETWEEN = 6, 4, 8


def listed(size):
    return [batch(indices) for indices in pairs(range(size))]


@pytest.mark.parametrize("place", [INSIDE, BETWEEN, LATER_BETWEEN, "tail 0"])
@pytest.mark.parametrize(
    ("make", "change"),
    [(toys.noisy_loader, "8 samples in batches of 2 to 10 samples"), (listed, "4 items to 5 items")],
    ids=["loader", "list"],
)
def test_another_length_is_reported(make, change, place, path):
    first, then = (over(functools.partial(make, size)) for size in (8, 10))
    assert change in warnings_of_resume(first, place, path, then)[0]


def test_data_that_has_shrunk_below_the_position_is_reported_and_the_run_goes_on(path):
    first, then = (over(functools.partial(toys.noisy_loader, size)) for size in (8, 2))
    assert "length of the data has changed" in warnings_of_resume(first, 7, path, then)[0]


def test_another_kind_of_data_is_reported(path):
    assert (
        "another kind of data"
        in warnings_of_resume(over(toys.noisy_loader), 6, path, over(functools.partial(listed, 8)))[0]
    )


def split_with(seed):
    return DataLoader(Subset(Samples(20), random.Random(seed).sample(range(20), 8)), batch_size=2)


@pytest.mark.parametrize("place", [INSIDE, BETWEEN])
def test_another_split_is_reported(place, path):
    first, then = (over(functools.partial(split_with, seed)) for seed in (0, 1))
    assert "another subset" in warnings_of_resume(first, place, path, then)[0]


def shuffle(data, _):
    (np.random if isinstance(data, np.ndarray) else random).shuffle(data)


def index_array():
    return np.arange(8).reshape(4, 2)


@pytest.mark.parametrize("place", [INSIDE, BETWEEN, LATER_BETWEEN])
@pytest.mark.parametrize(
    "script",
    [over(index_array, head=shuffle, to_batch=batch), over(functools.partial(listed, 8), head=shuffle)],
    ids=["array", "list"],
)
def test_untracked_data_that_is_shuffled_in_place_is_reported(script, place, path):
    [warning] = warnings_of_resume(script, place, path)
    assert "shuffled in place and not tracked" in warning


def test_tracked_data_that_is_shuffled_in_place_is_exact(path):
    assert_exact(over(index_array, head=shuffle, to_batch=batch, track=True), path)


def refill(data, _):
    data[:] = np.random.randint(100, size=data.shape)


def test_an_array_that_the_head_fills_anew_is_exact(path):
    assert_exact(over(index_array, head=refill, to_batch=batch), path)


def cycled():
    loader = toys.noisy_loader(6)
    while True:
        yield from loader


def only_draws():
    while True:
        yield toys.random_batch()


def slices_of(make_iterator, run, here):
    model, optimizer = toys.learner()
    iterator = make_iterator()
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        for item in run.batches(itertools.islice(iterator, 4)):
            toys.update(run, model, optimizer, item)
            here(run.step)
        here(f"tail {epoch}")
    return model


@pytest.mark.parametrize("place", [INSIDE, BETWEEN, LATER_BETWEEN])
def test_an_iterator_that_lives_across_epochs_is_reported(place, path):
    [warning] = warnings_of_resume(functools.partial(slices_of, cycled), place, path)
    assert "one iterator lives across" in warning


def test_one_that_only_draws_is_exact(path):
    assert_exact(functools.partial(slices_of, only_draws), path)


def curriculum(make, run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        data = make(8 + 2 * epoch)
        for item in run.batches(data):
            toys.update(run, model, optimizer, item)
            here(run.step)
    return model


@pytest.mark.parametrize("make", [toys.noisy_loader, listed])
def test_a_length_that_the_head_changes_is_not_reported(make, path):
    assert_exact(functools.partial(curriculum, make), path, [4, 6, 9])


def phases(share_generator, run, here):
    model, optimizer = toys.learner()
    generator = torch.Generator().manual_seed(0)
    run.track(model=model, optimizer=optimizer)
    for epochs in (2, 4):
        generator = generator if share_generator else torch.Generator().manual_seed(0)
        for item in run.batches(toys.noisy_loader(generator=generator), epochs=epochs):
            toys.update(run, model, optimizer, item)
            here(run.step)
        here(f"after {epochs}")
    return model


@pytest.mark.parametrize("share_generator", [True, False])
def test_a_second_phase_goes_on_with_the_same_generator_and_not_with_an_equal_one(share_generator, path):
    assert_exact(functools.partial(phases, share_generator), path, [4, "after 2", 8, 10, 12])


def reseed(data, _):
    data.generator.manual_seed(0)


def seeded():
    return toys.noisy_loader(generator=torch.Generator().manual_seed(0))


def test_the_same_seed_in_every_head_is_known_after_two_epochs_and_reported_before(tmp_path):
    assert_exact(over(seeded, head=reseed), tmp_path / "a", [INSIDE, LATER_BETWEEN])
    [warning] = warnings_of_resume(over(seeded, head=reseed), BETWEEN, tmp_path / "b")
    assert "starts every epoch from the same state" in warning


def alternates(run, here):
    model, optimizer = toys.learner()
    sampler = DistributedSampler(Samples(), num_replicas=1, rank=0)
    loader = DataLoader(sampler.dataset, batch_size=2, sampler=sampler)
    run.track(model=model, optimizer=optimizer, epoch=pillion.attrs(sampler, "epoch"))
    for epoch in run.epochs(3):
        sampler.set_epoch(epoch % 2)
        for item in run.batches(loader):
            toys.update(run, model, optimizer, item)
            here(run.step)
    return model


def test_a_tracked_attribute_is_left_to_the_head(path):
    assert_exact(alternates, path, [LATER_BETWEEN])
