"""Models for the tests of model files."""

import dataclasses

import torch
from torch import nn

import pillion


@dataclasses.dataclass(frozen=True)
class Config:
    width: int = 3
    dropout: float = 0.5


@pillion.register
class Net(nn.Module):
    """A tiny language model."""

    def __init__(self, config: Config):
        super().__init__()
        self.config = config
        self.embed, self.norm = nn.Embedding(5, config.width), nn.BatchNorm1d(config.width)
        self.drop, self.head = nn.Dropout(config.dropout), nn.Linear(config.width, 5)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", torch.full((), 0.1), persistent=False)

    def forward(self, tokens):
        return self.head(self.drop(self.norm(self.embed(tokens)))) * self.scale


@pillion.register
class NetV2(Net):
    pass


def trained_run(path, *, steps=4, lr=0.1, plugins=(), wrap=lambda model: model):
    torch.manual_seed(0)
    model = Net(Config(width=4))
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    config = {"lr": lr, "model": dataclasses.asdict(model.config)}
    with pillion.Run(path, config=config, plugins=[pillion.Checkpoint(every=2), *plugins]) as run:
        run.track(model=wrap(model), optimizer=optimizer)
        for step in run.steps(steps):
            optimizer.zero_grad()
            model(torch.arange(5)).square().mean().backward()
            optimizer.step()
            run.score(val=abs(step - 2))
    return model
