"""State that a module holds outside its `state_dict`."""

import functools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import pillion
from tests import ranks, toys
from tests.harness import assert_exact
from tests.plugins.scripts import NAN, backward, events, regressor
from tests.roundtrip import assert_exact_after_pauses, restore, save


def with_metrics(run, here):
    import torchmetrics
    from torchmetrics import classification

    model, optimizer = toys.learner()
    mean, worst = torchmetrics.MeanMetric(), torchmetrics.MaxMetric()
    worst.persistent(True)
    kinds = (classification.BinaryAccuracy, classification.BinaryF1Score, classification.BinaryAUROC)
    several = torchmetrics.MetricCollection([kind() for kind in kinds])  # the first two come to share their totals
    s = run.track(model=model, optimizer=optimizer, mean=mean, worst=worst, several=several, results=[])
    for epoch in run.epochs(3):
        mean.reset()
        for batch in run.batches(toys.noisy_loader()):
            loss = toys.update(run, model, optimizer, batch).detach()
            mean(loss)
            worst.update(loss)
            several.update(torch.rand(8), torch.arange(8) % 2)
            here(run.step)
        s.results.append([mean.compute(), worst.compute(), several.compute()])
        several.reset()
        here(f"tail {epoch}")
    return s.results


def test_torchmetrics_keep_their_totals(path):
    assert_exact_after_pauses(with_metrics, path, [1, 3, "tail 0", 5, 7, 11])


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.GRU(4, 8), nn.Linear(8, 1)
        self.hidden, self.calls, self.temperature, self.recent = None, 0, 1.0, []
        self.memory, self.visits = torch.zeros(1 << 15), np.zeros(3)
        self.noise, self.choice = torch.Generator().manual_seed(1), random.Random(2)

    def forward(self, x):
        self.calls += 1
        x, self.hidden = self.cell(x, None if self.hidden is None else self.hidden.detach())
        self.recent = [*self.recent[-1:], x.detach().mean()]
        self.memory[self.calls] = self.recent[0]
        self.visits[self.choice.randrange(3)] += 1
        drift = self.memory.sum() + self.visits[0] + torch.rand(1, generator=self.noise)
        return self.out(x) / self.temperature + 0.1 * drift


def recurrent(run, here):
    model = Recurrent()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        model.temperature *= 0.9
        model.hidden = None
        for batch in run.batches(toys.noisy_loader()):
            toys.update(run, model, optimizer, batch)
            here(run.step)
    return model, model.calls, model.temperature


def test_counters_arrays_and_generators_survive_pauses(path):
    assert_exact_after_pauses(recurrent, path, [0, 3, 5, 10])


def test_they_survive_kills(path):
    assert_exact(recurrent, path, [2, 7], every=3)


def per_rank(run, here):
    model = nn.Module()
    model.total, model.count = torch.zeros(()), 0
    run.track(model=model, weight=(weight := torch.zeros(1)))
    for step in run.steps(6):
        weight += 1
        model.total, model.count = model.total + torch.rand(()), model.count + 1 + ranks.rank_of()
        here(step)
    return model.total, model.count


def test_each_rank_gets_its_own_back(path):
    expected = ranks.values(ranks.on_ranks(ranks.plain, per_rank))
    ranks.on_ranks(ranks.under_pillion, per_rank, path, 4)
    assert pillion.open(path).checkpoints()[-1].step == 3
    assert ranks.values(ranks.on_ranks(ranks.under_pillion, per_rank, path)) == expected


def holding(**values):
    module = nn.Linear(2, 2)
    vars(module).update(values)
    return module


def size(path):
    return events(path, "saved")[-1].size


def test_what_training_has_not_changed_stays_the_choice_of_the_script(path):
    def train(s):
        s.model.calls = 5

    save(path, train, model=holding(calls=0, rate=0.1, sizes=[1], table=torch.zeros(1 << 18)))
    model = restore(path, model=holding(calls=0, rate=0.2, sizes=[2], table=torch.ones(1 << 18))).model
    assert (model.calls, model.rate, model.sizes, model.table[0]) == (5, 0.2, [2], 1)
    assert size(path) < 1 << 19
    assert pillion.open(path).load("model").keys() == {"weight", "bias"}


def test_an_array_that_was_assigned_is_not_written_into_the_one_before(path):
    def train(s):
        s.model.last = torch.ones(2)

    save(path, train, model=holding(last=torch.zeros(2)))
    data = torch.zeros(2)
    assert restore(path, model=holding(last=data)).model.last.tolist() == [1, 1]
    assert data.tolist() == [0, 0]


def pruned_in_tails(run, here):
    model, optimizer = toys.learner()
    prune.identity(model[0], "weight")
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for batch in run.batches(toys.noisy_loader()):
            toys.update(run, model, optimizer, batch)
            here(run.step)
        prune.l1_unstructured(model[0], "weight", 0.3)
    return model, model[0].weight.detach()


def test_a_tail_prunes_by_the_weights_of_the_last_forward_pass(tmp_path):
    assert_exact_after_pauses(pruned_in_tails, tmp_path, [3, 7, 11])


def test_views_of_parameters_and_normed_weights_stay_what_they_are(path):
    def build():
        model = nn.utils.spectral_norm(holding())
        model.first = model.bias[:1]
        return model

    save(path, lambda s: s.model(torch.ones(2)), model=build())
    model = restore(path, model=build()).model
    assert model.first.data_ptr() == model.bias.data_ptr()
    assert model.weight.data_ptr() == model.weight_orig.data_ptr()


class Plotted(nn.Linear):
    def forward(self, x):
        self.attention = super().forward(x)


class Carried(nn.Linear):
    hidden = torch.zeros(1)

    def forward(self, x):
        self.hidden = super().forward(x) + self.hidden.detach()


@pytest.mark.parametrize(("kind", "is_saved"), [(Plotted, False), (Carried, True)])
def test_a_large_activation_is_saved_only_if_the_model_reads_it(kind, is_saved, path):
    save(path, lambda s: s.model(torch.ones(1 << 17, 2)), model=kind(2, 2))
    assert (size(path) > 1 << 20) == is_saved


def add_hook(model):
    model.register_forward_hook(lambda *_: None)
    model.ready = True


def add_cache(model):
    model.cache, model.ready = object(), 128


@pytest.mark.parametrize("set_up", [add_hook, add_cache])
def test_a_value_is_not_put_back_without_what_it_may_stand_for(set_up, path):
    save(path, lambda s: set_up(s.model), model=holding(ready=False))
    with pytest.warns(pillion.PillionWarning, match="leaves ready of Linear as the script built it"):
        assert restore(path, model=holding(ready=False)).model.ready is False


def set_up_late(set_up, run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    set_up(model)
    for step in run.steps(4):
        toys.update(run, model, optimizer, toys.random_batch())
        here(step)
    return model, model.ready


@pytest.mark.parametrize("set_up", [add_hook, add_cache])
def test_set_up_that_runs_again_gets_no_warning(set_up, path):
    assert_exact_after_pauses(functools.partial(set_up_late, set_up), path, [1])


def test_a_rollback_takes_back_only_the_attributes_of_a_ruined_module(path):
    model, optimizer = regressor()
    model.calls, model[0].hidden = 0, torch.zeros(2)
    with pillion.Run(path, plugins=[pillion.Rollback(every=4), pillion.FiniteCheck(patience=1)]) as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(10):
            model.calls += 1
            model[0].hidden = model[0].hidden + (NAN if step == 6 else 1)
            if run.check(backward(model, model[0].hidden[0])):
                optimizer.step()
    [event] = events(path, "rollback")
    assert (model.calls, model[0].hidden[0]) == (10, 4 + 10 - event.step)
