"""Evaluate and Average."""

import math
import random
import time

import numpy as np
import pytest
import torch

import pillion
from pillion import Average, Evaluate, KeepBest
from tests import toys
from tests.harness import frozen, seed_everything
from tests.plugins.scripts import NAN, events, give, saved


def scores(path):
    return [(each.step, each.values) for each in events(path, "scores")]


def test_nested_results_and_per_example_values_become_means(path):
    def evaluate():
        batches = [torch.tensor([1.0, 2.0, 3.0], dtype=torch.bfloat16), torch.tensor([6.0], requires_grad=True)]
        return {"digits": {"hit": np.array([True, False]), "loss": batches}, "n": 3, "absent": None}

    give(path, [Evaluate(fn=evaluate, every=2), Evaluate(fn=lambda: [1, 2], every=4, prefix="test")], {}, steps=5)
    values = {"val/digits/hit": 0.5, "val/digits/loss": 3.0, "val/n": 3.0}
    assert scores(path) == [(2, values), (4, {**values, "test": 1.5})]


def test_a_step_that_is_due_twice_is_evaluated_once(path):
    steps = []
    with pillion.Run(path, plugins=[Evaluate(fn=lambda: steps.append(run.step), every=[2, "1 epoch"])]) as run:
        assert len(list(run.batches(range(3), epochs=2))) == 6
    assert steps == [2, 3, 4, 6]
    assert scores(path) == []


def test_epochs_without_steps_are_each_evaluated(path):
    with pillion.Run(path, plugins=[Evaluate(fn=lambda: run.epoch, every="1 epoch")]) as run:
        assert list(run.epochs(3)) == [0, 1, 2]
    assert [values["val"] for _, values in scores(path)] == [1, 2, 3]


def test_time_counts_from_the_end_of_an_evaluation(path, monkeypatch):
    now, steps = [time.monotonic()], []
    monkeypatch.setattr("pillion.plugins.schedule.time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def evaluate():
        steps.append(run.step)
        now[0] += 3600

    with pillion.Run(path, plugins=[Evaluate(fn=evaluate, every="3 min")]) as run:
        for _ in run.steps(7):
            now[0] += 61
    assert steps == [3, 6]


def test_an_evaluation_leaves_no_trace_in_the_training(tmp_path):
    def script(path, every):
        seed_everything()
        (model, optimizer), noise = toys.learner(), torch.Generator().manual_seed(1)
        model[1].eval()

        def evaluate():
            model.eval()
            torch.set_grad_enabled(False)
            losses = [toys.loss_of(model, batch) for batch in toys.noisy_loader()]
            model.train()
            return {"loss": losses, "noise": torch.rand(1, generator=noise) + random.random()}

        with pillion.Run(path, plugins=[Evaluate(fn=evaluate, every=every)]) as run:
            run.track(model=model, optimizer=optimizer, noise=noise)
            for inputs, targets in run.batches(toys.noisy_loader(), epochs=2):
                toys.update(run, model, optimizer, (inputs + torch.rand(1, generator=noise), targets))
        return frozen(model)

    assert script(tmp_path / "often", 1) == script(tmp_path / "never", 100)
    assert len(scores(tmp_path / "often")) == 8


def test_an_average_can_be_ranked_and_one_nan_makes_it_nan(path):
    given = [{"a": {"loss": a, "acc": 9}, "b": {"loss": b}} for a, b in [(1, 3), (NAN, 0), (2, 1)]]
    give(path, [Average(into="mean/loss", of="*/loss"), KeepBest(metric="mean/loss", mode="min")], given)
    np.testing.assert_equal(pillion.open(path).metric("mean/loss").values, [2, math.nan, 1.5])
    assert [each.step for each in saved(path, "best")] == [3]


@pytest.mark.parametrize("of", ["val/*", ["val/a", "val/b"]])
def test_parts_may_come_in_separate_calls_and_a_stale_one_is_never_used(path, of):
    with pillion.Run(path, plugins=[Average(into="val/mean", of=of)]) as run:
        for step in run.steps(3):
            run.score({"val/a": step})
            if step != 1:
                run.score({"val/b": 10})
    mean = pillion.open(path).metric("val/mean")
    assert (mean.steps.tolist(), mean.values.tolist()) == ([1, 3], [5, 6])


def test_logged_metrics_are_averaged_too(path):
    give(path, [Average(into="both", of=["a", "b"])], [{"a": 1, "b": 2}, {"a": 3, "b": 5}], how="log")
    both = pillion.open(path).metric("both")
    assert (both.steps.tolist(), both.values.tolist()) == ([1, 2], [1.5, 4])
