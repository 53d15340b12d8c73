"""Each script here resumes exactly, and so hears nothing."""

import copy
import time
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torchmetrics
from torch import nn
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader
from tqdm import tqdm

import pillion
from tests.harness import PlainRun, frozen, seed_everything
from tests.script.trying import learner, start, three_starts, update

HEALTHY = []


def healthy(script):
    HEALTHY.append(script)
    return script


@healthy
def scratch_lists_bars_and_clocks(run):
    model, optimizer, loader = learner()
    noise, label, losses, samples, fixed = torch.empty(8, 4), torch.zeros(8, 1), [], [], torch.randn(8, 4)
    run.track(model=model, optimizer=optimizer)
    last, loss = time.time(), None
    for _ in run.epochs(3):
        bar = tqdm(run.batches(loader), disable=True)
        for x in bar:
            noise.normal_()
            label.fill_(0.5)
            loss = update(optimizer, model(x + noise) - label)
            losses.append(loss.item())
            samples.append(model(fixed).detach())
            now = time.time()
            bar.set_postfix(loss=np.mean(losses[-5:]), took=now - last)
            last = now
    return model, loss


@healthy
def what_each_head_makes_anew(run):
    model, optimizer, loader = learner()
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        mask, scale = torch.rand(4), 1 / (epoch + 1)
        for x in run.batches(loader):
            update(optimizer, model(x * mask * scale))
    return model


@healthy
def generators_that_belong_to_the_data(run):
    model, optimizer, _ = learner()
    shuffler = torch.Generator().manual_seed(3)
    loader = DataLoader(torch.randn(80, 4), 8, shuffle=True, generator=shuffler)
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for x in run.batches(loader):
            update(optimizer, model(x))
    return model


@healthy
def a_frozen_teacher_a_wrapper_and_a_copy_for_evaluation(run):
    model, optimizer, loader = learner()
    teacher, tester, wrapper = copy.deepcopy(model).eval(), copy.deepcopy(model).eval(), nn.Sequential(model)
    error = torchmetrics.MeanMetric()
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for x in run.batches(loader):
            update(optimizer, wrapper(x) - teacher(x).detach())
        tester.load_state_dict(model.state_dict())
        error.reset()
        error.update(tester(torch.ones(4)).detach())
        run.score(error=error.compute())
    return model


@healthy
def a_hidden_state_that_each_head_sets_to_one_constant(run):
    model, optimizer, loader = learner()
    zeros = torch.zeros(8, 4)
    s = run.track(model=model, optimizer=optimizer, hidden=zeros)
    for _ in run.epochs(3):
        s.hidden = zeros
        for x in run.batches(loader):
            s.hidden = (s.hidden + model[0](x)).tanh().detach()
            update(optimizer, model(s.hidden))
    return model, zeros


@healthy
def variables_that_follow_the_namespace(run):
    s = run.track(weights=jnp.ones(4), key=jax.random.key(0))
    weights, key = s.weights, s.key
    for _ in run.steps(30):
        key, now = jax.random.split(key)
        weights = weights + jax.random.normal(now, (4,))
        s.weights, s.key = weights, key
    return weights


@healthy
def an_array_that_is_tracked_and_updated_in_place(run):
    weights = np.ones(4)
    run.track(weights=weights)
    for _ in run.steps(30):
        weights -= 0.1 * np.random.rand(4)
    return weights


@healthy
def a_lone_parameter_that_the_optimizer_saves(run):
    model, _, loader = learner()
    temperature = torch.zeros(2, requires_grad=True)
    optimizer = torch.optim.Adam([*model.parameters(), temperature], 0.02)
    run.track(model=model, optimizer=optimizer)
    for x in run.batches(loader, epochs=3):
        update(optimizer, model(x) * temperature.exp())
        optimizer.param_groups[0]["lr"] *= 0.9
    return model, temperature


@healthy
def settings_that_attrs_takes_once_they_change(run):
    agent = types.SimpleNamespace(config=types.SimpleNamespace(epsilon=1.0), weights=np.ones(4))
    run.track(agent=pillion.attrs(agent))
    for _ in run.steps(30):
        agent.config.epsilon *= 0.9
        agent.weights += agent.config.epsilon
    return agent.weights


class Trainer:
    def __init__(self):
        self.model, self.optimizer, self.loader = learner()
        self.scheduler, self.seen = StepLR(self.optimizer, 5, 0.5), 0

    def fit(self, run):
        run.track(trainer=pillion.attrs(self, "model", "optimizer", "scheduler", "seen"))
        for x in run.batches(self.loader, epochs=3):
            self.loss = update(self.optimizer, self.model(x))
            self.scheduler.step()
            self.seen += 1
        return self.model


@healthy
def a_trainer_that_is_tracked_by_its_attributes(run):
    return Trainer().fit(run)


@healthy
def two_loaders(run):
    model, optimizer, loader = learner()
    other = pillion.resumable(learner()[2], repeat=True)
    batches = iter(other)
    run.track(model=model, optimizer=optimizer, other=other)
    for x in run.batches(loader, epochs=3):
        update(optimizer, model(x + next(batches)))
    return model


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.randn(4)


@healthy
def an_evaluation_loader_with_persistent_workers(run):
    model, optimizer, loader = learner()
    held_out = DataLoader(Noisy(), 4, num_workers=1, persistent_workers=True)
    s = run.track(model=model, optimizer=optimizer, scores=[])
    for _ in run.epochs(3):
        for x in run.batches(loader):
            update(optimizer, model(x))
        s.scores.append(sum(model(x).mean().item() for x in held_out))
    return model, s.scores


@pytest.mark.parametrize("pause_at", [13, 20])
@pytest.mark.parametrize("script", HEALTHY, ids=lambda script: script.__name__)
def test_a_healthy_script_hears_nothing(script, pause_at, tmp_path, capsys):
    whole, first, resumed = three_starts(script, tmp_path, pause_at)
    assert whole.warnings == first.warnings == resumed.warnings == []
    assert resumed.state == whole.state
    assert "run.track" not in capsys.readouterr().err


def test_carrying_an_evaluation_loader_keeps_the_numbers_of_the_plain_loop(path):

    seed_everything()
    plain = frozen(an_evaluation_loader_with_persistent_workers(PlainRun()))
    assert start(an_evaluation_loader_with_persistent_workers, path).state == plain


def test_a_loader_that_the_script_is_reading_keeps_its_workers(path):
    def script(run):
        loader = DataLoader(range(9), num_workers=1, persistent_workers=True)
        items = iter(loader)
        return [next(items).item() for _ in run.steps(9)]

    assert start(script, path).state == list(range(9))


def test_a_look_runs_none_of_the_scripts_code_and_keeps_nothing_alive(path):
    calls = []

    class Touchy:
        def __getattribute__(self, name):
            calls.append(name)
            raise AttributeError(name)

    class Lazy(dict):
        def __len__(self):
            calls.append("len")

        def __iter__(self):
            calls.append("iter")

        @property
        def state(self):
            calls.append("state")

    def script(run):
        touchy, lazy = Touchy(), Lazy(a=torch.ones(3))
        for _ in run.steps(6):
            batch = torch.ones(3)
            alive = weakref.ref(batch)
            assert touchy is not lazy
            run.save()
            del batch
            assert alive() is None

    assert start(script, path).warnings == []
    assert calls == []
