"""Runs a script `script(run)` in this process: whole, or paused and then again."""

import contextlib
import warnings
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader

import pillion
from tests.harness import frozen, seed_everything


class Start(NamedTuple):
    state: object
    warnings: list[str]


class PauseAt(pillion.Plugin):
    def __init__(self, step):
        self.step = step

    def on_step(self, run):
        if run.step == self.step:
            run.pause()


def start(script, path, pause_at=None, plugins=()):
    seed_everything()
    state = None
    with warnings.catch_warnings(record=True) as caught, contextlib.suppress(pillion.Paused):
        warnings.simplefilter("always")
        with pillion.Run(path, plugins=[PauseAt(pause_at), *plugins]) as run:
            state = frozen(script(run))
    return Start(state, [str(each.message) for each in caught if each.category is pillion.PillionWarning])


def three_starts(script, folder, pause_at=13):
    """The whole run, the one that pauses, and its resume."""
    return start(script, folder / "whole"), start(script, folder / "run", pause_at), start(script, folder / "run")


def learner():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1), nn.Linear(4, 1))
    return model, torch.optim.Adam(model.parameters(), 0.02), DataLoader(torch.randn(80, 4), 8, shuffle=True)


def update(optimizer, output):
    optimizer.zero_grad()
    loss = (output - 1).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()
