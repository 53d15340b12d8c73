"""Times, against a clock that the test moves, and counts, which kills do not change."""

import functools
import math

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import pillion
from pillion.events import Metrics, Stats
from pillion.plugins import throughput
from tests import toys
from tests.harness import attempt, history_of, sigkill


@pytest.fixture
def clock(monkeypatch):
    class Clock:
        now = 0.0

        def __call__(self):
            return self.now

    clock = Clock()
    monkeypatch.setattr(throughput, "perf_counter", clock)
    monkeypatch.setattr("pillion.run.loop.loop.time.perf_counter", clock)
    return clock


def monitored(path, **options):
    return pillion.Run(path, plugins=[pillion.Throughput(**options)], defaults=False)


def points(path, name):
    series = pillion.open(path).metric(name)
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def names(path, kind=Metrics):
    return {name for event in pillion.open(path).events() if type(event) is kind for name in event.values}


def test_percentiles_0_and_100_cover_a_bounded_window(path, clock):
    with monitored(path, every=100_000, percentiles=[0, 50, 100], window=101) as run:
        for step in run.steps(100_000):
            clock.now += 100_000 - step
    assert [points(path, f"time/step_p{each}") for each in (0, 50, 100)] == [{100_000: each} for each in (1, 51, 101)]


@given(st.lists(st.floats(0, 1e6), min_size=1), st.floats(0, 100))
def test_percentiles_are_numpys(values, percent):
    assert throughput.percentile(sorted(values), percent) == pytest.approx(np.percentile(values, percent), abs=1e-6)


@pytest.mark.parametrize("accumulate", [None, 2])
def test_data_wait_items_and_epochs_are_timed_without_the_tail(path, clock, accumulate):
    class Slow:
        def __len__(self):
            return 4

        def __iter__(self):
            for _ in range(4):
                clock.now += 0.125
                yield {"id": "a", "inputs": [torch.zeros(8, 3), torch.zeros(8)]}

    with monitored(path) as run:
        for _ in run.epochs(2):
            for _ in run.batches(Slow(), accumulate=accumulate):
                clock.now += 0.375 * (accumulate or 1)
            clock.now += 100
    ends = [4 // (accumulate or 1), 8 // (accumulate or 1)]
    for name, value in {"items_per_s": 16, "data_share": 0.25, "data_wait": 0.125 * (accumulate or 1)}.items():
        assert set(points(path, f"time/{name}").values()) == {value}
    assert points(path, "time/epoch") == dict.fromkeys(ends, 102)
    assert points(path, "progress/epoch") == {1: 1 / ends[0], ends[0]: 1, ends[1]: 2}


def test_times_are_measurements_and_an_empty_loop_logs_nothing_else(path):
    with pillion.Run(path) as run:
        for _ in run.steps(200):
            pass
    assert {"time/step_p50", "time/steps_per_s", "system/cpu_percent"} <= names(path, Stats)
    assert names(path) == set()


@pytest.mark.parametrize("nested", [False, True])
def test_each_groups_rate_is_the_one_that_the_update_used(path, nested):
    model = toys.net()
    optimizer = torch.optim.SGD([{"params": model[0].parameters()}, {"params": model[4].parameters(), "lr": 0.5}], 0.25)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with monitored(path, every=1) as run:
        run.track(model=model, optimizer={"main": optimizer} if nested else optimizer, scheduler=scheduler)
        for _ in run.steps(3):
            toys.update(run, model, optimizer, toys.random_batch())
            scheduler.step()
    name = "optimizer.main" if nested else "optimizer"
    assert points(path, f"lr/{name}/0") == {1: 0.25, 2: 0.125, 3: 0.0625}
    assert points(path, f"lr/{name}/1") == {1: 0.5, 2: 0.25, 3: 0.125}
    assert not any(each.startswith("update/loss") for each in names(path))


def test_the_loss_scale_is_logged_when_it_changes_and_an_overflow_is_no_update(path):
    weight = torch.ones(2, requires_grad=True)
    optimizer, scaler = torch.optim.SGD([weight], 0.1), torch.amp.GradScaler("cpu", 64.0, growth_interval=3)
    with monitored(path, every=6) as run:
        run.track(weight=weight, optimizer=optimizer, scaler=scaler)
        for step in run.steps(6):
            optimizer.zero_grad()
            scaler.scale(weight.sum() * (math.inf if step == 1 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert points(path, "update/loss_scale") == {1: 64, 2: 32, 5: 64}
    assert points(path, "update/count/optimizer")[6] == 5


def accumulating(run, here):
    model, optimizer = toys.learner()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for batch in run.batches(toys.noisy_loader(10), epochs=3):
        toys.loss_of(model, batch).backward()
        run.log(loss=run.step + 1)
        if run.step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
        here(run.step)


def test_updates_are_told_from_micro_steps_with_or_without_kills(tmp_path):
    def plugins(every):
        return [pillion.Checkpoint(every=every), pillion.Throughput(every=4), pillion.Norms(every=2)]

    whole = tmp_path / "whole"
    assert attempt(accumulating, whole, plugins=plugins(100)).warnings == []
    assert points(whole, "update/loss/optimizer") == {3: 2, 6: 5, 9: 8, 12: 11, 15: 14}
    assert points(whole, "update/count/optimizer") == {1: 0, 4: 1, 5: 1, 8: 2, 10: 3, 12: 4, 15: 5}
    assert points(whole, "update/micro_steps") == {step: step for step in (1, 4, 5, 8, 10, 12, 15)}
    for folder, every, options, kills in (
        ("dense", 1, {}, (1, 2, 4, 5, 8, 10)),
        ("sparse", 4, {"how": sigkill}, (5, 10, 14)),
    ):
        for place in (*kills, None):
            outcome = attempt(accumulating, tmp_path / folder, place, plugins=plugins(every), **options)
            assert outcome.warnings == []
        assert history_of(tmp_path / folder, names(whole)) == history_of(whole, names(whole))


def test_the_items_of_an_accumulated_step_are_its_micro_steps(path):
    model, optimizer = toys.learner()
    with monitored(path) as run:
        run.track(model=model, optimizer=optimizer)
        for batches in run.batches(toys.noisy_loader(10), accumulate=2):
            toys.update(run, model, optimizer, batches[0])
    assert (points(path, "update/micro_steps")[3], points(path, "update/count/optimizer")[3]) == (5, 3)


def test_a_skipped_update_is_not_taken_for_accumulation(path):
    model, optimizer = toys.learner()
    with pillion.Run(path) as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(4):
            x, y = toys.random_batch()
            toys.update(run, model, optimizer, (x, y * (math.nan if step == 1 else 1)))
    assert "update/loss/optimizer" not in names(path)


def _multi_steps():
    sgd = optax.inject_hyperparams(optax.sgd)(learning_rate=optax.exponential_decay(0.5, 1, 0.5))
    return optax.MultiSteps(sgd, 3)


def _plain_optax(run):
    tx, params = _multi_steps(), {"w": jnp.ones(2), "learning_rate": jnp.ones(())}
    s = run.track(params=params, optimizer=tx.init(params))

    def step():
        updates, s.optimizer = tx.update(s.params, s.optimizer)
        s.params = optax.apply_updates(s.params, updates)

    return step


def _nnx(run):
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, _multi_steps().gradient_transformation(), wrt=nnx.Param)
    run.track(model=model, optimizer=optimizer)
    return functools.partial(
        nnx.jit(lambda model, optimizer: optimizer.update(model, nnx.state(model))), model, optimizer
    )


@pytest.mark.parametrize("build", [_plain_optax, _nnx])
def test_optax_multi_steps_and_injected_rates_are_found(path, build):
    for steps in (4, 6):  # the second attempt begins in the middle of an update
        with monitored(path, every=3) as run:
            update = build(run)
            for step in run.steps(steps):
                update()
                run.log(loss=jnp.float32(step + 1))
    assert points(path, "update/loss/optimizer") == {3: 2, 6: 5}
    assert points(path, "update/count/optimizer") == {1: 0, 3: 1, 6: 2}
    assert points(path, "lr/optimizer") == {1: 0.5, 3: 0.5, 6: 0.25}
    assert "lr/params" not in names(path)
