"""A script that iterates `pillion.resumable(data)` itself ends as the same script with the bare data does."""

import functools
import io
import itertools
import multiprocessing
import os
import signal

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

import pillion
from tests import harness, ranks, toys
from tests.data import kinds


class Counted:
    """A stream with a state of its own."""

    def __init__(self):
        self.position = self.fetches = 0.0

    def __iter__(self):
        while self.position < 4:
            self.position, self.fetches = self.position + 1, self.fetches + 1
            yield kinds.batch([self.position, self.position + 1])
        self.position = 0.0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def forever(data):
    for epoch in itertools.count():
        if hasattr(getattr(data, "sampler", None), "set_epoch"):
            data.sampler.set_epoch(epoch)
        yield from data


def drawing(rng):
    while True:
        yield kinds.batch(rng.integers(8, size=2), torch.rand(()))


DATA = {
    "list": lambda: [kinds.batch(each) for each in kinds.pairs(range(8))],
    "loader": toys.noisy_loader,
    "own generator": lambda: toys.noisy_loader(generator=torch.Generator().manual_seed(1)),
    "set_epoch": lambda: toys.noisy_loader(shuffle=False, sampler=DistributedSampler(range(8), 1, 0)),
    "workers": lambda: toys.noisy_loader(num_workers=2),
    "persistent": lambda: toys.noisy_loader(num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(kinds.Buffered(), batch_size=2),
    "own state": Counted,
}
ONE_SHOT = {
    "generator": lambda: drawing(np.random.default_rng(0)),
    "cycle": lambda: forever(toys.noisy_loader()),
    "loader's iterator": lambda: iter(DataLoader(kinds.Samples(40), batch_size=2)),
}


def wrap(run, data, repeat=False):
    """The reference has no pillion in it."""
    if isinstance(run, harness.PlainRun):
        return forever(data) if repeat else data
    return pillion.resumable(data, repeat=repeat)


def learner(run, **things):
    model, optimizer = toys.learner()
    return model, functools.partial(toys.update, run, model, optimizer), run.track(model=model, opt=optimizer, **things)


def repeated(make, run, here):
    data = wrap(run, make(), repeat=True)
    model, update, _ = learner(run, data=data)
    for step in run.steps(10):
        update(next(data))
        here(step)
    return model, torch.rand(1), next(data)


def restarted(make, run, here, early=False):
    data = wrap(run, make())
    items = iter(data) if early else None
    model, update, _ = learner(run, data=data)
    items = items if early else iter(data)
    for step in run.steps(10):
        try:
            batch = next(items)
        except StopIteration:
            items = iter(data)
            batch = next(items)
        update(batch)
        here(step)
    return model, torch.rand(1)


def prefetched(make, run, here, repeat=True, early=True):
    data = wrap(run, make(), repeat)
    model, update, s = learner(run, data=data, **({"batch": next(data)} if early else {}))
    if not early:
        run.track(batch=next(data))
    for step in run.steps(10):
        update(s.batch)
        s.batch = next(data)
        here(step)
    return model, torch.rand(1)


def left_early(make, run, here):
    data = wrap(run, make())
    model, update, _ = learner(run, data=data)
    first = next(iter(data))
    for step in run.steps(9):
        for number, batch in enumerate(data):
            update(batch) if not number else None
            if number == 1 and step % 3:
                break
        here(step)
    return model, first, torch.rand(1)


def begun_in_the_head(make, run, here):
    data = wrap(run, make())
    model, update, _ = learner(run, data=data)
    for _ in run.epochs(3):
        items = iter(data)
        first = next(items)
        for _ in run.batches(range(3)):
            update((next(items)[0] + first[0], first[1]))
            here(run.step)
    return model, torch.rand(1)


def check(script, make, path, places, **options):
    kinds.assert_exact(functools.partial(by_name, script, make, **options), path, places)


def by_name(script, name, run, here, **options):
    return script((DATA | ONE_SHOT)[name], run, here, **options)


@pytest.mark.parametrize("name", DATA)
def test_each_kind_of_data(name, path):
    check(repeated, name, path, [1, 4, 5])


@pytest.mark.parametrize("name", ["own generator", "persistent", "stream"])
@pytest.mark.parametrize("script", [restarted, prefetched, left_early, begun_in_the_head])
def test_each_kind_of_loop(script, name, path):
    check(script, name, path, [3, 4, 7])


@pytest.mark.parametrize("name", ["persistent", "stream"])
def test_an_iterator_that_was_made_before_track(name, path):
    check(restarted, name, path, [2, 4, 5], early=True)


@pytest.mark.parametrize("name", ["own generator", "own state"])
def test_a_batch_that_is_prefetched_after_track(name, path):
    check(prefetched, name, path, [2, 3, 4], early=False)


@pytest.mark.parametrize(("name", "early"), [*((name, True) for name in ONE_SHOT), ("cycle", False)])
def test_an_iterator_that_set_up_code_has_taken_an_item_from(name, early, path):
    check(prefetched, name, path, [0, 2, 3, 7], repeat=False, early=early)


def test_one_iterator_that_each_head_takes_from(path):
    check(begun_in_the_head, "cycle", path, [1, 3, 4, 7])


def side_by_side(run, here):
    """All three draw from one generator that is not tracked, and two read the same loader."""
    shared = torch.Generator().manual_seed(0)
    loader, other = toys.noisy_loader(generator=shared), toys.noisy_loader(6, generator=shared)
    same, rare = wrap(run, loader, repeat=True), wrap(run, other, repeat=True)
    model, update, _ = learner(run, same=same, rare=rare)
    for batch in run.batches(loader, steps=11):
        update((batch[0] + next(same)[0] + (next(rare)[0] if run.step % 3 == 0 else 0), batch[1]))
        here(run.step)
    return model, torch.rand(1, generator=shared)


def zipped(run, here):
    first, second = wrap(run, DATA["own generator"]()), wrap(run, DATA["stream"](), repeat=True)
    model, update, _ = learner(run, first=first, second=second)
    for _ in run.epochs(3):
        for one, other in run.batches(zip(first, second, strict=False)):
            update((one[0] + other[0], one[1]))
            here(run.step)
    return model


def through_batches(repeat, track, run, here):
    data = wrap(run, DATA["own generator"](), repeat)
    model, update, _ = learner(run, **({"data": data} if track else {}))
    for batch in run.batches(data, steps=10):
        update(batch)
        here(run.step)
    return model


def in_turns(run, here):
    loader = DATA["persistent"]()
    data = wrap(run, loader)
    model, update, _ = learner(run, data=data)
    for _ in run.epochs(3):
        for batch in run.batches(loader):
            update(batch)
            here(run.step)
        run.score(loss_again=sum(toys.loss_of(model, batch) for batch in data))
    return model


@pytest.mark.parametrize("script", [side_by_side, zipped, in_turns])
def test_beside_run_batches(script, path):
    kinds.assert_exact(script, path, [1, 2, 4, 5, 7, 9])


@pytest.mark.parametrize(("repeat", "track"), [(False, True), (True, False), (True, True)])
def test_passed_to_run_batches(repeat, track, path):
    kinds.assert_exact(functools.partial(through_batches, repeat, track), path)


def signal_the_group(run):
    os.killpg(0, signal.SIGTERM)


def test_a_signal_to_the_workers_too_is_a_pause(path):
    script = functools.partial(by_name, repeated, "workers")
    paused = harness.attempt(script, path, 1, how=signal_the_group, every=100)
    assert (paused.code, paused.warnings) == (128 + signal.SIGTERM, []), paused.output
    harness.assert_exact(script, path, [6])


def a_share_for_each_rank(run, here):
    loader = toys.noisy_loader(16, shuffle=False, sampler=DistributedSampler(range(16)))
    return repeated(lambda: loader, run, here)


def test_each_rank_has_its_own_place(path):
    expected = ranks.values(ranks.on_ranks(ranks.plain, a_share_for_each_rank))
    ranks.on_ranks(ranks.under_pillion, a_share_for_each_rank, path, 7)
    resumed = ranks.on_ranks(ranks.under_pillion, a_share_for_each_rank, path)
    assert ranks.values(resumed) == expected and expected[0] != expected[1]
    assert "resumed" in resumed[0].output and [each.warnings for each in resumed] == [[], []]


def in_two_phases(run, here):
    """One place serves both loops, and the code between them takes an item too."""
    data = wrap(run, DATA["own generator"](), repeat=True)
    model, update, _ = learner(run, data=data)
    taken = []
    for steps in (3, 9):
        taken.append(next(data))
        for step in run.steps(steps):
            update((next(data)[0] + taken[-1][0], taken[0][1]))
            here(step)
    return model, next(data)


def test_two_phases_and_a_finished_run(path):
    kinds.assert_exact(in_two_phases, path, [1, 3, 6, None])


def items_after_the_run(path, name):
    harness.seed_everything()
    expected = list(itertools.islice(forever(DATA[name]()), 6))
    harness.seed_everything()
    data = pillion.resumable(DATA[name](), repeat=True)
    with pillion.Run(path, defaults=False) as run:
        run.track(data=data)
        got = [next(data) for _ in run.steps(2)]
        assert multiprocessing.active_children()
    assert psutil.Process().children() == []
    assert harness.frozen(got + list(itertools.islice(data, 4))) == harness.frozen(expected)


@pytest.mark.parametrize("name", ["workers", "persistent"])
def test_the_workers_end_with_the_run_and_the_data_goes_on_after_it(name, path):
    outcome = harness.in_child(items_after_the_run, path, name)
    assert (outcome.code, outcome.warnings) == (0, []), outcome.output


def test_other_data_is_reported_by_name(path):
    first, then = (functools.partial(by_name, repeated, name) for name in ("stream", "own state"))
    (warning,) = kinds.warnings_of_resume(first, 2, path, then)
    assert "not exact in data" in warning


@pytest.mark.parametrize("taken", [0, 2, 4])
@pytest.mark.parametrize("name", ["list", "own generator", "set_epoch", "stream", "own state"])
def test_the_state_goes_through_torch_save_without_a_run(name, taken):
    data, file = pillion.resumable(DATA[name](), repeat=True), io.BytesIO()
    list(itertools.islice(data, taken))
    torch.save(state := data.state_dict(), file)
    harness.seed_everything(1)
    expected = harness.frozen([next(data)[1] for _ in range(1 if name == "stream" else 6)])

    again = pillion.resumable(DATA[name](), repeat=True)
    again.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert again.state_dict() == state
    assert again.handed_out == taken
    harness.seed_everything(1)
    assert harness.frozen([next(again)[1] for _ in expected]) == expected


def test_a_loop_after_load_state_dict_finishes_the_pass_without_a_replay():
    data, again = pillion.resumable(Counted()), pillion.resumable(Counted())
    items = iter(data)
    list(itertools.islice(items, 3))
    again.load_state_dict(data.state_dict())
    assert harness.frozen(list(again)) == harness.frozen(list(items))
    assert again.data.fetches == 2
    assert len(list(again)) == 4


def test_a_generator_that_has_ended_stays_so():
    data, again = (pillion.resumable(each for each in "ab") for _ in range(2))
    assert list(data) == ["a", "b"]
    again.load_state_dict(data.state_dict())
    assert list(again) == list(data) == []


def test_it_has_a_length_where_the_data_has_one():
    assert len(pillion.resumable(toys.noisy_loader())) == 4
    assert not hasattr(pillion.resumable(Counted()), "__len__")
    assert len(list(pillion.resumable(DATA["stream"]()))) == 4


def test_misuse():
    with pytest.raises(pillion.UsageError, match="not a function. Call the function"):
        pillion.resumable(forever)
    with pytest.raises(pillion.UsageError, match="no item from pass 2 over this generator"):
        list(pillion.resumable((each for each in "ab"), repeat=True))
    data = pillion.resumable([1, 2])
    with pytest.raises(pillion.UsageError, match="make two resumables"):
        list(zip(data, data, strict=True))
    with pytest.raises(pillion.StateMismatch, match="lacks 'handed_out'"):
        data.load_state_dict({})
