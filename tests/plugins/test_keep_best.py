import pytest
import torch

import pillion
from pillion import Checkpoint, KeepBest
from tests.plugins.scripts import NAN, give, saved


def best(path):
    return [(each.step, each.metrics) for each in saved(path, "best")]


def test_the_best_are_on_disk_as_they_are_earned_and_nan_never_ranks(path):
    class Look(pillion.Plugin):
        def on_step(self, run):
            seen.append([each.metrics["val"] for each in run.checkpoints()])

    seen = []
    give(path, [KeepBest(metric="val", mode="min", k=2), Look()], [NAN, 0.9, 0.7, NAN, 0.8])
    assert seen == [[], [0.9], [0.9, 0.7], [0.9, 0.7], [0.7, 0.8]]
    assert pillion.open(path).load("weight", at="best").tolist() == [3, 3]


def test_the_weights_are_those_at_the_score_not_at_the_end_of_the_step(path):
    with pillion.Run(path, plugins=[KeepBest(metric="val", mode="max")]) as run:
        s = run.track(weight=torch.zeros(2))
        for step in run.steps(3):
            run.score(val=-abs(step - 1))
            s.weight += 1
    assert pillion.open(path).load("weight", at="best").tolist() == [1, 1]


def test_unscored_saves_carry_no_score_and_take_no_place(path):
    give(path, [KeepBest(metric="val", mode="min", k=3), Checkpoint(every=5, keep=99)], {20: 2, 40: 1}, steps=50)
    assert best(path) == [(20, {"val": 2}), (40, {"val": 1})]
    assert [each.step for each in saved(path, "resume") if each.metrics] == [20, 40]


@pytest.mark.parametrize("every", [10, 15, 1000])
def test_a_resume_leaves_the_best_untouched_even_if_its_score_comes_again(path, every):
    plugins, scores = (
        [KeepBest(metric="val", mode="min"), Checkpoint(every=every)],
        {10: 0.3, 20: 0.2, 25: 0.2, 40: 0.5},
    )
    with pytest.raises(InterruptedError):
        give(path, plugins, scores, until=29 if every == 15 else 31)
    (before,) = saved(path, "best")
    give(path, plugins, scores)
    assert [each.name for each in saved(path, "best")] == [before.name]
    assert before.step == 20


def test_several_share_a_checkpoint_and_the_first_decides_what_best_means(path):
    scores = [{"loss": 3, "acc": 1}, {"loss": 2, "acc": 9}, {"loss": 1, "acc": 2}, {"loss": 4, "acc": 3}]
    give(path, [KeepBest(metric="loss", mode="min"), KeepBest(metric="acc", mode="max")], scores)
    assert [[claim["metric"] for claim in each.labels["best"]] for each in saved(path, "best")] == [
        ["loss", "acc"],
        ["loss"],
    ]
    assert pillion.open(path).checkpoint("best").step == 3


def test_a_checkpoint_stays_if_the_script_no_longer_ranks_one_of_its_metrics(path):
    scores = [{"loss": 2, "acc": 9}, {"loss": 1, "acc": 1}]
    give(path, [KeepBest(metric="loss", mode="min"), KeepBest(metric="acc", mode="max")], scores, steps=1)
    give(path, [KeepBest(metric="loss", mode="min")], scores)
    assert [step for step, _ in best(path)] == [1, 2]
