"""Real state and real runs, whose files the fuzzer edits."""

import collections
import dataclasses
import enum
import pathlib
import random
import types

import numpy as np

import pillion

Pair = collections.namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED GREEN")


@dataclasses.dataclass
class Config:
    width: int = 2
    betas: tuple[float, float] = (0.9, 0.99)
    colour: Colour = Colour.RED


class Counter:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def python_things():
    return {
        "model": {"w": np.ones((2, 2), np.float32).T, "b": np.float32(1), "none": np.ones((0, 2))},
        "plain": [1 << 60, float("nan"), "\udc80", b"ab", bytearray(70), 1j, range(3), [0.5] * 70],
        "boxes": ({(1, "a"): {2}}, collections.deque([1], 2), collections.defaultdict(list, a=[1]), frozenset("a")),
        "records": [Pair(1, np.ones(1)), Config(), types.SimpleNamespace(a=1), pathlib.Path("a"), len],
        "objects": [Counter(), pillion.attrs(Counter(), "count"), np.random.default_rng(0), random.Random(0)],
    }


def torch_things():
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2, affine=False))
    scale = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.1, momentum=0.9)
    for _ in range(2):
        optimizer.step()
        (model(torch.eye(2)) * scale).sum().backward()
    others = [scale, torch.eye(2).to_sparse(), torch.arange(6).view(2, 3).T, torch.float16, torch.Generator()]
    loader = torch.utils.data.DataLoader(range(4), generator=torch.Generator())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "others": [*others, loader]}


def jax_things():
    import jax
    import optax

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("x",))
    params = {"w": jax.device_put(np.ones(2, np.float32), jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x")))}
    others = [jax.random.key(0), jax.numpy.asarray(1.0), jax.tree_util.Partial(max, jax.numpy.ones(1))]
    return {"model": params, "moments": optax.adam(0.1).init(params), "others": others}


class Stream:
    """Data that is replayed, and that owns a generator."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __iter__(self):
        return (self.generator.random() for _ in range(3))


def loader():
    import torch

    return torch.utils.data.DataLoader(range(3), shuffle=True, generator=torch.Generator().manual_seed(0))


def train(path, *, until=None, data=lambda: [0.0, 1.0, 2.0]):
    """Two phases with most kinds of event. It pauses after the step `until`."""
    plugins = [
        pillion.Checkpoint(every=100, keep=1),
        pillion.FiniteCheck(),
        pillion.KeepBest(metric="val/loss", mode="min"),
        pillion.EarlyStopping(metric="val/loss", mode="min", patience=9),
    ]
    with pillion.Run(path, config={"lr": 0.1, "net": {"sizes": [1]}}, plugins=plugins, defaults=False) as run:
        s, items = run.track(model={"w": np.zeros(2)}, rate=0.1), data()
        for _ in run.steps(1):
            s.model["w"] += 1
            run.once("first")
            run.log(note="text", spread=pillion.Histogram([1.0, 2.0], bins=2))
            run.check(float("nan"))
        for _ in run.epochs(2):
            for item in run.batches(items):
                s.model["w"] += float(item) + 1
                run.log(loss=1 / run.step)
                if until is not None and run.step + 1 >= until:
                    run.pause()
            run.score({"val/loss": 1 / run.step})
        run.log(test=1.0)
