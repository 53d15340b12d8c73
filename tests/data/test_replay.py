"""Streams, generators, wrappers and sequences come back to their position, by replay, their own state or an index."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from tqdm import tqdm

import pillion
from pillion.data.feeds import recorder
from tests import harness, toys
from tests.data.kinds import Buffered, Samples, assert_exact, batch, over, own_share, pairs, sample, warnings_of_resume

PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def streamed(make_dataset=Buffered, size=8, **options):
    return functools.partial(_streamed, make_dataset, size, options)


def _streamed(make_dataset, size, options):
    return DataLoader(make_dataset(size), batch_size=2, **options)


class Reshuffles(IterableDataset):
    """Each pass builds on the one before: by a counter, a generator, and a list that is shuffled in place."""

    def __init__(self, size):
        self.epoch, self.rng, self.files = 0, np.random.default_rng(0), [str(index) for index in range(size)]

    def __iter__(self):
        self.epoch += 1
        self.rng.shuffle(self.files)
        return (sample(int(self.files[index]) + self.epoch) for index in own_share(len(self.files)))


class Uneven(Buffered):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info().id
        return itertools.islice(super().__iter__(), 6 if worker else 2)


class Caches(IterableDataset):
    def __init__(self, size):
        self.size, self.is_cached = size, False

    def __iter__(self):
        if not self.is_cached:
            self.samples, self.is_cached = [sample(index) for index in range(self.size)], True
        return iter(self.samples)


def sparse_batches():
    return [tuple(each.to_sparse() for each in batch(indices)) for indices in pairs(range(8))]


def to_dense(item):
    return [each.to_dense() for each in item]


def generated():
    for indices in pairs(np.random.permutation(8)):
        yield batch(indices, torch.randn(()))


class OneShot:
    def __init__(self):
        self.order, self.position = pairs(torch.randperm(8).tolist()), 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == len(self.order):
            raise StopIteration
        self.position += 1
        return batch(self.order[self.position - 1])


class Scaled(DataLoader):
    def __iter__(self):
        for x, y in super().__iter__():
            yield x * torch.rand(()), y


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return super()._get_iterator()


def subclass(kind, **options):
    return kind(toys.Noisy(), batch_size=2, shuffle=True, **options)


class Wrapper:
    def __init__(self):
        self.loader = toys.noisy_loader(generator=torch.Generator().manual_seed(0), **PERSISTENT)

    def __iter__(self):
        return iter(self.loader)


def zipped():
    return map(min_by_target, zip(toys.noisy_loader(), toys.noisy_loader(num_workers=1), strict=True))


def min_by_target(batches):
    return min(batches, key=lambda each: each[1].sum())


def with_progress_bar():
    return tqdm(toys.noisy_loader())


class EndsByIndexError:
    def __getitem__(self, index):
        return batch(pairs(range(8))[index], random.random())


class ShufflingList(list):
    def __iter__(self):
        return iter(random.sample(self[:], len(self)))


def shuffling_list():
    return ShufflingList(map(batch, pairs(range(8))))


CASES = {
    "stream": over(streamed()),
    "stream in workers": over(streamed(num_workers=2)),
    "stream in persistent workers": over(streamed(**PERSISTENT)),
    "stream in persistent workers, left early": over(streamed(size=40, **PERSISTENT), stop=4),
    "workers that end at different times": over(streamed(Uneven, size=14, **PERSISTENT)),
    "stream that remembers": over(streamed(Reshuffles)),
    "stream that remembers, persistent": over(streamed(Reshuffles, **PERSISTENT)),
    "stream that fills a cache": over(streamed(Caches)),
    "sparse tensors": over(sparse_batches, to_batch=to_dense),
    "generator": over(generated, anew=True),
    "iterator built in the head": over(OneShot, anew=True),
    "subclass": over(functools.partial(subclass, Scaled, **PERSISTENT)),
    "subclass with its own iterator": over(functools.partial(subclass, OwnIterator, num_workers=1)),
    "wrapper": over(Wrapper),
    "zip": over(zipped, anew=True),
    "tqdm": over(with_progress_bar, anew=True),
    "getitem alone": over(EndsByIndexError),
    "list subclass": over(shuffling_list),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact(case, path):
    assert_exact(CASES[case], path)


def test_persistent_workers_out_of_reach_are_reported_at_the_start(path):
    [warning] = harness.attempt(over(functools.partial(subclass, OwnIterator, **PERSISTENT)), path).warnings
    assert "cannot reach the persistent workers" in warning and "OwnIterator" in warning


def test_the_first_start_says_what_a_resume_will_cost(tmp_path):
    assert harness.attempt(over(streamed()), tmp_path / "a").output.count("a resume will replay") == 1
    assert "replay" not in harness.attempt(over(streamed(Cursor)), tmp_path / "b").output


def test_another_number_of_workers_on_a_stream_is_reported(path):
    first, then = (over(streamed(Reshuffles, num_workers=count)) for count in (2, 1))
    [warning] = warnings_of_resume(first, 5, path, then)
    assert "num_workers=2 and now has 1" in warning


def endlessly(options, run, here):
    model, optimizer = toys.learner()
    loader = toys.noisy_loader(**options)

    def endless():
        while True:
            yield from loader

    run.track(model=model, optimizer=optimizer)
    for item in run.batches(endless(), steps=40):
        toys.update(run, model, optimizer, item)
        here(run.step)
    return model


@pytest.mark.parametrize("options", [{}, PERSISTENT], ids=["none", "persistent"])
def test_an_endless_generator_around_a_shuffling_loader_is_exact(options, path):
    harness.assert_exact(functools.partial(endlessly, options), path, [5, 9, 35], every=4)


def long_stream(buffer_size, run, here):
    def stream():
        buffer = list(range(buffer_size))
        for index in itertools.count(buffer_size):
            buffer.append(index)
            yield buffer.pop(torch.randint(len(buffer), ()).item()) + torch.rand(())

    s = run.track(total=0.0)
    for item in run.batches(stream(), steps=2 * recorder.REMEMBERED_DRAWS + 20):
        s.total += (item * torch.rand(())).item()
        here(run.step)
    return s.total


def test_draws_too_old_to_be_remembered_are_harmless_or_reported(tmp_path):
    late = 2 * recorder.REMEMBERED_DRAWS
    harness.assert_exact(functools.partial(long_stream, 0), tmp_path / "a", [late], every=late)
    assert harness.attempt(functools.partial(long_stream, 200), tmp_path / "b", late, every=late).code == -9
    [warning] = harness.attempt(functools.partial(long_stream, 200), tmp_path / "b", every=late).warnings
    assert "yields other items" in warning


class Cursor(IterableDataset):
    """Keeps its position in a state, and says what it loads."""

    def __init__(self, size):
        self.size, self.position, self.epoch = size, 0, 0

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(own_share(self.size))
        while self.position < len(order):
            self.position += 1
            print(f"loaded {self.epoch}.{self.position}", flush=True)
            x, y = sample(order[self.position - 1])
            yield x + torch.randn(()), y
        self.position, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.position, self.epoch = state["position"], state["epoch"]


class Sticky:
    """Would begin every pass from a state that was loaded once."""

    def __init__(self):
        self.start = self.position = 0

    def __iter__(self):
        for self.position in range(self.start + 1, 5):  # noqa: B020
            yield batch([self.position, self.position + 4])

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state["position"]


class Pending:
    def __init__(self):
        self.pending, self.state = None, {"position": 0}

    def __iter__(self):
        self.state, self.pending = self.pending or {"position": 0}, None
        while self.state["position"] < 4:
            self.state["position"] += 1
            yield batch([self.state["position"], 7])

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.pending = state


class Forgetful(Pending):
    """Its state leaves out a shuffle buffer."""

    def __iter__(self):
        buffer = []
        for item in super().__iter__():
            buffer.append(item)
            if len(buffer) == 2:
                yield buffer.pop(0)
        yield from buffer


class Unstorable(Pending):
    def state_dict(self):
        return {"handle": object()}


class Endless:
    """An iterator that lives across epochs, with a state that no attribute shows."""

    def __init__(self):
        self._state = {"next": 0}

    def __iter__(self):
        return self

    def __next__(self):
        self._state["next"] += 1
        if self._state["next"] % 5 == 0:
            raise StopIteration
        return batch([self._state["next"], 0])

    def get_state(self):
        return self._state

    def set_state(self, state):
        self._state = state


STATEFUL = {
    "cursor": over(streamed(Cursor)),
    "sticky": over(Sticky),
    "pending": over(Pending),
    "pending and tracked": over(Pending, track=True),
    "pending, left early": over(Pending, stop=4),
    "forgetful": over(Forgetful),
    "unstorable": over(Unstorable),
    "get_state": over(Endless),
}


@pytest.mark.parametrize("case", STATEFUL)
def test_data_with_a_state_of_its_own_is_exact(case, path):
    assert_exact(STATEFUL[case], path)


def test_a_state_of_its_own_spares_all_but_the_batch_that_is_checked(path):
    script = functools.partial(toys.over, streamed(Cursor, size=20), epochs=1)
    outcome = harness.assert_exact(script, path, [8])
    assert [line for line in outcome.output.splitlines() if "loaded" in line] == [
        f"loaded 0.{n}" for n in range(15, 21)
    ]


def accumulates(make_data, run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    for group in run.batches(make_data(), epochs=3, accumulate=3):
        toys.update(run, model, optimizer, [torch.cat(column) for column in zip(*group, strict=True)])
        here(run.step)
    return model


@pytest.mark.parametrize("make_data", [streamed(Cursor), Sticky, streamed(num_workers=1, persistent_workers=True)])
def test_a_last_short_group_has_used_the_data_up(make_data, path):
    assert_exact(functools.partial(accumulates, make_data), path, [1, 2, 4, 5])


def permutes_with_a_key(run, here):
    import jax

    x = jax.numpy.arange(8.0)
    s = run.track(key=jax.random.key(0), weight=jax.numpy.ones(()))
    for _ in run.epochs(3):
        s.key, key = jax.random.split(s.key)
        for rows in run.batches(jax.random.permutation(key, 8).reshape(4, 2)):
            s.key, key = jax.random.split(s.key)
            s.weight = 0.9 * s.weight + x[rows[0]] * jax.random.normal(key)
            here(run.step)
    return s.weight


def test_a_permutation_drawn_from_a_tracked_jax_key_comes_back(path):
    harness.assert_exact(permutes_with_a_key, path, [7])


def test_a_long_replay_shows_its_progress(path, monkeypatch, capsys):
    monkeypatch.setattr(recorder, "_REPORT_EVERY", 0.0)
    for steps in (50, 60):
        with pillion.Run(path, defaults=False) as run:
            seen = list(run.batches(iter(Samples(100)[index][1].item() for index in range(100)), steps=steps))
    assert len(seen) == 10
    assert "1 of 50 items" in capsys.readouterr().err
