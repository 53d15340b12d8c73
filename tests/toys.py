"""A small model and data that draw from every global generator, so that any slip in a resume shows in the weights."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Noisy(Dataset):
    def __init__(self, size=8):
        self.x = torch.linspace(-1, 1, size * 4).reshape(size, 4)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(4) + float(np.random.normal()) + random.gauss(0, 1)
        return self.x[index] + 0.1 * noise, self.x[index].sum(0, keepdim=True)


def noisy_loader(size=8, batch_size=2, **options):
    return DataLoader(Noisy(size), batch_size=batch_size, **{"shuffle": True, **options})


def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 1))


def learner():
    model = net()
    return model, torch.optim.AdamW(model.parameters(), lr=0.02)


def random_batch():
    return torch.randn(4, 4) + random.random(), torch.from_numpy(np.random.rand(4, 1)).float()


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def update(run, model, optimizer, batch):
    optimizer.zero_grad()
    loss = loss_of(model, batch)
    loss.backward()
    if run.check(loss):
        optimizer.step()
    run.log(loss=loss)
    return loss


def train(run, steps):
    model, optimizer = learner()
    run.track(model=model, optimizer=optimizer)
    for _ in run.steps(steps):
        update(run, model, optimizer, random_batch())
    return model


def over(make_data, run, here, epochs=3):
    """A script over any data, once `make_data` is bound."""
    model, optimizer = learner()
    data = make_data()
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(epochs):
        for batch in run.batches(data):
            update(run, model, optimizer, batch)
            here(run.step)
        here(f"tail {epoch}")
    return model, torch.rand(1)
