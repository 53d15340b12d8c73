"""A best checkpoint holds the weights that earned its score, also where the evaluation swaps them in and out."""

import contextlib
import copy
import pickle

import pytest
import torch
from schedulefree import AdamWScheduleFree

import pillion
from pillion import Evaluate, KeepBest
from pillion.history.fork import fork
from tests import toys
from tests.harness import frozen, seed_everything
from tests.roundtrip import assert_exact_after_pauses

BATCH = torch.linspace(-1, 1, 32).reshape(8, 4), torch.ones(8, 1)


@torch.no_grad()
def loss_of(model):
    return toys.loss_of(model.eval(), BATCH).item()


def train(path, evaluate, kind=torch.optim.Adam, *, ranked=True, wrap=lambda model: model):
    seed_everything()
    model = wrap(toys.net())
    optimizer = kind(model.parameters(), lr=0.05)
    plugins = [Evaluate(fn=lambda: evaluate(model, optimizer), every=3), KeepBest(metric="val", mode="min")]
    with pillion.Run(path, plugins=plugins[: 1 + ranked]) as run:
        run.track(model=model, optimizer=optimizer)
        getattr(optimizer, "train", list)()
        for _ in run.steps(9):
            toys.update(run, model, optimizer, toys.random_batch())
    return model


def assert_best_earns_its_score(path):
    pillion.load_weights(model := toys.net(), path, at="best")
    assert loss_of(model) == min(pillion.open(path).metric("val").values)


def schedule_free(model, optimizer):
    optimizer.eval()
    loss = loss_of(model)
    optimizer.train()
    return loss


def with_new_statistics(model, optimizer):
    optimizer.eval()
    for _ in range(5):
        model(BATCH[0])
    return schedule_free(model, optimizer)


@contextlib.contextmanager
def scaled(model, factor):
    """Through `.data`, which torch does not count as a write."""
    own = copy.deepcopy(model.state_dict())
    for each in model.state_dict(keep_vars=True).values():
        each.data.copy_(each * factor)
    yield
    for name, each in model.state_dict(keep_vars=True).items():
        each.data.copy_(own[name])


def by_hand(model, optimizer):
    with scaled(model, 0.5):
        return loss_of(model)


def with_copies(model, optimizer):
    return loss_of(pickle.loads(pickle.dumps(copy.deepcopy(model))))


@pytest.mark.parametrize(
    ("evaluate", "kind"),
    [
        (schedule_free, AdamWScheduleFree),
        (with_new_statistics, AdamWScheduleFree),
        (by_hand, torch.optim.Adam),
        (with_copies, torch.optim.Adam),
    ],
)
def test_the_best_weights_earn_their_score_and_training_is_not_touched(evaluate, kind, tmp_path):
    model = train(tmp_path / "ranked", evaluate, kind)
    assert_best_earns_its_score(tmp_path / "ranked")
    assert frozen(model) == frozen(train(tmp_path / "plain", evaluate, kind, ranked=False))


def test_a_compiled_model_is_watched_too(path):
    train(path, schedule_free, AdamWScheduleFree, wrap=lambda model: torch.compile(model, backend="eager"))
    assert_best_earns_its_score(path)


def test_a_fork_from_the_best_checkpoint_goes_on_with_the_training_weights(tmp_path):
    expected = frozen(train(tmp_path / "run", by_hand))
    fork(tmp_path / "run", tmp_path / "fork", at="best")
    assert frozen(train(tmp_path / "fork", by_hand)) == expected


def test_a_weight_outside_the_model_is_saved_as_it_was_scored(path):
    model, scale = toys.net(), torch.ones(1, requires_grad=True)

    def evaluate():
        scale.data.mul_(2)
        loss = loss_of(model) * scale.item()
        scale.data.div_(2)
        return loss

    with pillion.Run(path, plugins=[Evaluate(fn=evaluate, every=1), KeepBest(metric="val", mode="min")]) as run:
        run.track(model=model, scale=scale)
        list(run.steps(1))
    assert pillion.open(path).load("scale", at="best") == 2
    assert pillion.open(path).load("scale") == 1


def with_both(model, optimizer):
    return min(loss_of(model), schedule_free(model, optimizer))


def past_the_hooks(model, optimizer):
    optimizer.eval()
    loss = model[0].weight.sum().item()
    optimizer.train()
    return loss


@pytest.mark.parametrize(("evaluate", "doubt"), [(with_both, "several sets"), (past_the_hooks, "cannot see which")])
def test_it_says_once_where_it_cannot_tell_which_weights_were_scored(evaluate, doubt, path):
    with pytest.warns(pillion.PillionWarning, match=doubt) as caught:
        train(path, evaluate, AdamWScheduleFree)
    assert len(caught) == 1


def swapping_each_epoch(run, here):
    model = toys.net()
    optimizer = AdamWScheduleFree(model.parameters(), lr=0.05)
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        optimizer.train()
        for batch in run.batches(toys.noisy_loader()):
            toys.update(run, model, optimizer, batch)
            here(run.step)
        optimizer.eval()
        here(f"tail {epoch}")
    return model


def test_swaps_in_the_head_and_tail_of_an_epoch_resume_exactly(path):
    assert_exact_after_pauses(swapping_each_epoch, path, [1, "tail 0", 5, 7])
