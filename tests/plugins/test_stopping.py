"""StopIf and EarlyStopping, and what a plugin does when its metric never comes."""

import pytest
import torch

import pillion
from pillion import EarlyStopping, KeepBest, StopIf
from tests.plugins.scripts import INF, NAN, backward, give, regressor, train


@pytest.mark.parametrize(
    ("norms", "end"),
    [([1e9, *[1] * 9], 10), ([1, 1e9, NAN, INF, 1e9, 1e9, 1, 1], 6), ([*[1e9] * 4, 1, *[1e9] * 4], 9)],
)
@pytest.mark.parametrize("how", ["log", "score"])
def test_only_large_values_in_a_row_stop(path, norms, end, how):
    assert give(path, [StopIf(metric="val", above=1e3, times=5)], norms, how=how) == end


def test_a_target_ends_the_run_for_good_and_nan_does_not_reach_it(path):
    scores = [0.5, NAN, 0.05, 0.5, 0.5]
    assert give(path, [StopIf(metric="val", below=0.1)], scores) == 3
    assert give(path, [StopIf(metric="val", below=0.1)], scores, steps=100) == 3
    assert pillion.open(path).status == "finished"


def test_the_gradient_norm_counts_once_a_step_whether_logged_or_not_and_can_fail_the_run(path):
    plugin = StopIf(metric="grad/norm", above=1e3, times=3, fail=True)
    with pytest.raises(pillion.Diverged, match=r"(?s)above 1000 3 times in a row.*--step 5"):
        train(path, [plugin, pillion.Norms(every=2)], 20, {2: 1e6, 5: 1e6, 6: NAN, 7: 1e6})


@pytest.mark.parametrize(
    ("options", "scores", "end"),
    [
        ({}, [5, 4, 4, 3, 3, 3, 1], 6),
        ({}, [NAN, 4, NAN, -INF, 1], 4),
        ({"mode": "max"}, [1, 2, 1, 3, 2, 2, 9], 6),
        ({"min_delta": 0.5}, [5, 4.75, 4.25, 4, 3.75, 1], 5),
        ({"start_after": 3}, [1, 2, 3, 9, 8, 8, 8, 1], 7),
    ],
)
def test_it_stops_at_the_patience_th_score_that_is_no_better(path, options, scores, end):
    assert give(path, [EarlyStopping(**{"metric": "val", "mode": "min", "patience": 2, **options})], scores) == end


def test_steps_without_a_score_do_not_count_and_a_resume_keeps_the_count(path):
    def plugins():
        return [EarlyStopping(metric="val", mode="min", patience=2), pillion.Checkpoint(every=5)]

    scores = {10: 1, 20: 2, 30: 2, 40: 0}
    with pytest.raises(InterruptedError):
        give(path, plugins(), scores, until=27)
    assert give(path, plugins(), scores) == 30


def test_min_lr_stops_once_the_rate_has_fallen_but_not_in_a_warm_up(path):
    model, optimizer = regressor(lr=1.0)
    rates = [1e-6, 1e-5, 1e-2, 1e-3, 1e-5, 1e-6, 1e-6, 1e-6]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: rates[step])
    with pillion.Run(path, plugins=[EarlyStopping(metric="val", mode="max", patience=9, min_lr=1e-4)]) as run:
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for step in run.steps(7):
            backward(model)
            optimizer.step()
            scheduler.step()
            run.score(val=step)
    assert run.step == 4


def test_min_lr_without_a_learning_rate_is_refused_at_once(path):
    with pytest.raises(pillion.PillionError, match="finds no learning rate"):
        give(path, [EarlyStopping(metric="val", mode="max", patience=9, min_lr=1e-4)], [1])


@pytest.mark.parametrize(
    "plugin",
    [
        KeepBest(metric="val_los", mode="min"),
        EarlyStopping(metric="val/loss", mode="min", patience=1),
        StopIf(metric="Val_Loss", below=0),
    ],
)
def test_a_misspelt_metric_is_an_error_at_the_first_score(path, plugin):
    with pytest.raises(pillion.PillionError, match=r"seen: accuracy, val_loss\. Did you mean 'val_loss'"):
        give(path, [plugin], {2: {"val_loss": 1, "accuracy": 1}}, steps=50)
    assert pillion.open(path).step == 2


def test_a_metric_may_come_later_than_others(path):
    scores = {1: {"top1": 1}, 2: {"top1": 1, "probe": 1}, 3: {"top5": 1}}
    assert give(path, [KeepBest(metric="top5", mode="max")], scores) == 3


def test_one_that_never_comes_is_reported(path):
    with pytest.warns(pillion.PillionWarning, match="'accuracy', which has not been scored. The names seen: val"):
        give(path, [KeepBest(metric="accuracy", mode="max")], [1, 2])


def test_a_score_that_is_only_logged_is_an_error(path):
    with pytest.raises(pillion.PillionError, match="give that metric to run.score"):
        give(path, [KeepBest(metric="val", mode="max")], [1, 2], how="log")
