"""State anywhere in the data's path comes back, and a cache is left to fill again."""

import collections
import functools
import itertools
import random
import signal
import types

import pytest
import torch
from torch.utils.data import DataLoader, default_collate

import pillion
from pillion.frameworks import carried
from tests import harness, toys
from tests.data.kinds import Buffered, Samples, assert_exact, over, sample, warnings_of_resume
from tests.data.test_replay import PERSISTENT, Cursor


class Packer:
    def __init__(self):
        self.left = []

    def __call__(self, samples):
        self.left += [*samples, samples[0]]
        block, self.left = self.left[:2], self.left[2:]
        return default_collate(block)


def packer_in_a_closure():
    left, calls = collections.deque(), 0

    def collate(samples):
        nonlocal calls
        calls += 1
        left.extend([*samples, sample(calls)])
        return default_collate([left.popleft(), left.popleft()])

    return collate


class Anneals:
    strength = 1.0

    def __init__(self):
        self.flip, self.visits = False, collections.Counter()

    def __call__(self, index):
        self.strength *= 0.9
        self.flip = not self.flip
        self.visits[index] += 1
        return sample(index + self.strength + self.flip + self.visits[index])


class Transformed(Samples):
    def __init__(self):
        super().__init__()
        self.transforms = types.SimpleNamespace(all=[Anneals()])

    def __getitem__(self, index):
        return self.transforms.all[0](index)


class Caches(Samples):
    """Counts its calls, beside caches whose notes are wrong without them."""

    def __init__(self):
        super().__init__()
        self.calls, self.memo, self.filled = 0, {}, 0
        self.file, self.is_open, self.shard, self.rows = None, False, None, None

    def __getitem__(self, index):
        self.calls += 1
        if not self.is_open:
            self._open()
        if index // 4 != self.shard:
            self.rows = torch.full((100_000,), index // 4)
        self.shard = index // 4
        if index not in self.memo:
            self.memo[index] = torch.full((10_000,), index)
            self.filled += 1
        assert self.filled == len(self.memo) and not self.file.closed
        return sample(self.memo[index][0] + self.rows[0] + self.calls)

    def _open(self):
        self.file, self.is_open = open(__file__), True  # noqa: SIM115


def pack_into(left, samples):
    left += [*samples, samples[0]]
    return default_collate([left.pop(0), left.pop(0)])


def packer_in_an_argument():
    return functools.partial(pack_into, [])


class Mixes:
    """State in a bound method's object, in a namespace that it shares, in a table and in a module's buffer."""

    def __init__(self):
        self.stats, self.numbers, self.ramp = types.SimpleNamespace(seen=0), {}, Ramp()

    def collate(self, samples):
        self.stats.seen += 1
        for place in range(40):
            self.numbers[self.stats.seen, place] = len(self.numbers)
        x, y = default_collate(samples)
        return self.ramp(x) + (self.stats.seen + len(self.numbers) / 40) / 10, y


def mixing():
    return Mixes().collate


class Ramp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(()))
        self.gain = torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        self.level += 0.1
        self.scratch = x * self.gain
        return x + self.level


class Reader:
    def open(self):
        self.read = sample


class OpensOnce(Samples):
    """One flag stands for a deed that each process must do, and the other for one that must not be done twice."""

    def __init__(self):
        super().__init__()
        self.reader, self.opened, self.seeded = Reader(), False, False

    def __getitem__(self, index):
        if not self.opened:
            self.reader.open()
            self.opened = True
        if not self.seeded:
            random.seed(5)
            self.seeded = True
        return self.reader.read(index + random.random())


def loader(make_dataset=Samples, make_collate=lambda: None, **options):
    return DataLoader(make_dataset(), batch_size=2, collate_fn=make_collate(), **{"shuffle": True, **options})


def of(*parts, **options):
    return over(functools.partial(loader, *parts, **options))


def tracks_the_packer(options, run, here):
    model, optimizer = toys.learner()
    data = loader(Samples, Packer, **options)
    run.track(model=model, optimizer=optimizer, packer=pillion.attrs(data.collate_fn, "left"))
    for item in run.batches(data, epochs=3):
        toys.update(run, model, optimizer, item)
        here(run.step)
    return model


CASES = {
    "packer": of(Samples, Packer),
    "packer in workers": of(Samples, Packer, num_workers=2),
    "packer in persistent workers": of(Samples, Packer, **PERSISTENT),
    "packer, tracked": functools.partial(tracks_the_packer, {}),
    "packer in workers, tracked": functools.partial(tracks_the_packer, PERSISTENT),
    "packer behind a stream with a state": of(functools.partial(Cursor, 8), Packer, shuffle=False),
    "closure": of(Samples, packer_in_a_closure),
    "bound argument": of(Samples, packer_in_an_argument),
    "bound method": of(Samples, mixing),
    "flags": of(OpensOnce),
    "flags in workers": of(OpensOnce, num_workers=1),
    "transform": of(Transformed),
    "transform in persistent workers": of(Transformed, **PERSISTENT),
    "caches": of(Caches),
    "caches in persistent workers": of(Caches, **PERSISTENT),
}


@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact(case, path):
    assert_exact(CASES[case], path)


def pause(run):
    signal.raise_signal(signal.SIGTERM)


def test_after_a_pause_and_a_kill(path):
    script = CASES["packer in persistent workers"]
    assert harness.attempt(script, path, 1, how=pause, every=100).value is None
    harness.assert_exact(script, path, [6, "tail 1"])


def test_a_cache_is_not_saved(tmp_path):
    sizes = []
    for kind in (Samples, Caches):
        harness.attempt(of(kind), tmp_path / kind.__name__, 7)
        sizes.append(sum(each.stat().st_size for each in (tmp_path / kind.__name__ / "checkpoints/latest").iterdir()))
    assert sizes[1] < sizes[0] + 5000


class PacksObjects(Packer):
    def __call__(self, samples):
        self.left += [types.SimpleNamespace(sample=each) for each in [*samples, samples[0]]]
        return default_collate([self.left.pop(0).sample for _ in range(2)])


class PacksInALocal(Packer):
    def __call__(self, samples):
        left = self.left + [types.SimpleNamespace(sample=each) for each in [*samples, samples[0]]]
        self.left = left[2:]
        return default_collate([each.sample for each in left[:2]])


class CountsByIterator(Samples):
    def __init__(self):
        super().__init__()
        self.counter = itertools.count()

    def __getitem__(self, index):
        return sample(next(self.counter))


@pytest.mark.parametrize(
    ("script", "name"),
    [
        (of(Samples, PacksObjects), "PacksObjects.left"),
        (of(Samples, PacksObjects, num_workers=1), "PacksObjects.left"),
        (of(Samples, PacksInALocal), "PacksInALocal.left"),
        (of(CountsByIterator), "CountsByIterator.counter"),
    ],
)
def test_what_cannot_be_saved_is_named_in_the_first_attempt(script, name, path):
    [warning] = harness.attempt(script, path, 2).warnings
    assert f"cannot be exact: the data carries {name}" in warning


def test_a_replay_builds_it_up_again_but_not_from_an_earlier_pass(path):
    script = over(packed_stream)
    assert harness.attempt(script, path, 2).warnings == harness.attempt(script, path, 3).warnings == []
    [warning] = harness.attempt(script, path, 5).warnings
    assert "the data carries PacksObjects.left" in warning


def packed_stream():
    return DataLoader(Buffered(), batch_size=2, collate_fn=PacksObjects())


class Remembers(Samples):
    def __init__(self):
        super().__init__()
        self.memo = {}

    def __getitem__(self, index):
        if index not in self.memo:
            self.memo[index] = float(index)
        return sample(self.memo[index])


def test_a_small_cache_does_not_tie_the_run_to_its_number_of_workers(path):
    assert warnings_of_resume(of(Remembers, num_workers=1), 2, path, then=of(Remembers, num_workers=2)) == []


def test_a_large_list_that_is_only_lent_is_read_once_it_has_changed():
    class Picks:
        def __init__(self):
            self.names = list(map(str, range(1000)))

        def __call__(self, _):
            return random.choice(self.names)

    picks = Picks()
    [names] = carried.carried_by({"": picks}).values()
    assert names.slot.get() is None
    picks.names.reverse()
    assert names.slot.get() == (picks.names, True)
