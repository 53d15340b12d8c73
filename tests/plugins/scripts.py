"""Small loops that the tests of the guards share."""

import copy

import torch
from torch import nn

import pillion

NAN, INF = float("nan"), float("inf")


def events(path, kind):
    return [event for event in pillion.open(path).events() if event.type == kind]


def saved(path, kind):
    return [each for each in pillion.open(path).checkpoints() if each.kind == kind]


def regressor(optimizer=torch.optim.Adam, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    return model, optimizer(model.parameters(), **{"lr": 0.01, **options})


def backward(model, factor=1.0):
    model.zero_grad()
    inputs = torch.randn(16, 4)
    loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)) * factor
    loss.backward()
    return loss


def train(path, plugins, steps, factors=None, after=lambda run, model, optimizer: None):
    """`factors` multiplies the loss of some steps, counted from 1. Returns the weights after each step."""
    model, optimizer = regressor()
    weights = {0: copy.deepcopy(model.state_dict())}
    with pillion.Run(path, plugins=plugins) as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(steps):
            loss = backward(model, (factors or {}).get(step + 1, 1.0))
            if run.check(loss):
                optimizer.step()
            run.log(loss=loss)
            after(run, model, optimizer)
            weights[step + 1] = copy.deepcopy(model.state_dict())
    return weights


def ruin(*steps, factor=NAN):
    def after(run, model, optimizer):
        if run.step + 1 in steps:
            model[-1].weight.data.mul_(factor)

    return after


def give(path, plugins, scores, *, steps=None, how="score", until=None):
    """A run whose `weight` is its step, and that scores `scores[step]`. Returns the step that it ended at."""
    scores = scores if isinstance(scores, dict) else dict(enumerate(scores, 1))
    with pillion.Run(path, plugins=plugins) as run:
        s = run.track(weight=torch.zeros(2))
        for step in run.steps(steps or max(scores)):
            s.weight += 1
            if step + 1 == until:
                raise InterruptedError
            if (score := scores.get(step + 1)) is not None:
                getattr(run, how)(score if isinstance(score, dict) else {"val": score})
    return run.step
