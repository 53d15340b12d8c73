"""The programs that wrote `format-1-additions/`, and that resume it. They stay as they are, as `programs.py` does.

Their weights and gradients are whole numbers, so a `Witness` can be shown those after the resume point too.
"""

import collections
import dataclasses
import hashlib

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

import pillion
from tests.compatibility.programs import RESUME_POINT, Point, described, draws, seed


def checkpoint():
    return pillion.Checkpoint(every=RESUME_POINT, keep=1)


def counted(model):
    """A random start could differ in its last bits on another CPU."""
    with torch.no_grad():
        for each in model.parameters():
            each.copy_(torch.arange(each.numel()).reshape(each.shape) % 5 - 2)
    return model


def whole(tensors):
    return [int(number) for each in tensors for number in each.detach().flatten()]


class Noisy(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return torch.tensor([index, int(torch.randint(8, ()))], dtype=torch.float32)


class Prefetcher:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        ready = None
        for upcoming in self.loader:
            if ready is not None:
                yield ready
            ready = upcoming
        yield ready


@dataclasses.dataclass
class Shape:
    width: int = 1


class Counter(nn.Module):
    """No weight shows its `gain`, and its state dict lacks `calls` and `last`."""

    def __init__(self, config: Shape, gain: int = 1):
        super().__init__()
        self.config, self.gain, self.calls, self.last = config, gain, 0, torch.zeros(2)
        self.linear = counted(nn.Linear(2, config.width))
        self.register_buffer("seen", torch.zeros(2))

    def forward(self, x):
        if self.training:
            self.calls, self.last = self.calls + 1, self.last + x[0]
            self.seen += x.sum(0)
        return self.linear(x + self.last).sum() * self.gain * self.calls


class Turning(torch.optim.SGD):
    """Its steps write to its groups."""

    def step(self):
        super().step()
        self.param_groups[0]["turns"] = self.param_groups[0].get("turns", 0) + 1


class Lookahead(torch.optim.Optimizer):
    """Its `state_dict` lacks its count and its slow weights."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults, self.state = inner, inner.param_groups, inner.defaults, {}
        self.count, self.slow = 0, {}

    def zero_grad(self):
        self.inner.zero_grad()

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for each in self.param_groups[0]["params"] if self.count % 2 == 0 else ():
            each.copy_(self.slow.setdefault(each, each.clone()).add_(each).div_(2).floor_())

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)
        self.param_groups = self.inner.param_groups


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1.0, momentum=1.0)


def long_collections():
    """Every kind of row and of column, in as few bytes as will do."""
    rows = range(1024)
    return {
        "tuples": [(i, i % 3 == 0, np.int8(i % 100), "ab"[i % 2]) for i in rows],
        "dicts": collections.deque(({"at": Point(i % 2 == 0, np.uint8(i % 7)), "to": [i > 9]} for i in rows), 2000),
        "table": {(i % 2 == 0, i // 2): np.float16(i / 4) for i in rows},
    }


def typed(value):
    """Every type and value, in a form that NumPy's way of printing has no part in."""
    if isinstance(value, dict | list | tuple | collections.deque):
        items = value.items() if isinstance(value, dict) else value
        return [type(value).__name__, getattr(value, "maxlen", None), *map(typed, items)]
    return described(value)


def with_a_loop(path, witness, rate=2.0, scale=3):
    """Inside a pass over a prefetcher, between two halves of an update. Its first attempt had another `rate`."""
    import gymnasium  # slow to import

    seed()
    model, data = Counter(Shape(2), gain=2), Prefetcher(DataLoader(Noisy(24), batch_size=2, shuffle=True))
    optimizer = Lookahead(Turning(model.parameters(), lr=rate, momentum=1.0))
    side = pillion.resumable(DataLoader(range(5), shuffle=True), repeat=True)
    env = gymnasium.make("FrozenLake-v1", desc=["SF", "FG"], max_episode_steps=3)
    env.reset(seed=0)
    env.action_space.seed(0)
    held_out = DataLoader(Noisy(1), num_workers=1, persistent_workers=True)
    scales = np.arange(40) * scale  # not tracked, so a checkpoint has samples of it
    ema = pillion.EMA(decay=0.5)

    def state():
        with ema.applied():
            average = described(model.state_dict())
        rows = hashlib.sha256(str(typed(s.rows)).encode()).hexdigest()[:16]
        return {"model": model.state_dict(), "ema": average, "rows": rows, "group": optimizer.param_groups[0]["turns"]}

    options = {"config": {"width": 9, "name": "loop"}, "plugins": [checkpoint(), ema], "prefer_script": ["optimizer"]}
    with pillion.Run(path, **options) as run:
        s = run.track(model=model, optimizer=optimizer, side=side, env=env, rows={})
        for batch in run.batches(data, steps=14):
            place, _, *ends, _ = env.step(int(env.action_space.sample()))
            if any(ends):
                env.reset()
            numbers = whole([batch, next(side), *held_out]), int(place), ends, int(scales[run.step]), draws()
            witness.step_begins(run, state, *numbers, whole(model.parameters()))
            if run.step == 2:
                s.rows = long_collections()
            model(batch).backward()
            if run.step % 2:
                optimizer.step()
                optimizer.zero_grad()
            run.log(calls=model.calls)
    return witness.seen


def with_swapped_weights(path, witness):
    """Its best checkpoint has the weights that it was scored with, and beside them those that it trains."""
    seed()
    model = counted(nn.Linear(2, 1, bias=False))

    @torch.no_grad()
    def evaluate():
        model.weight *= 2
        score = int(model(torch.ones(2)))
        model.weight /= 2
        return score

    plugins = [
        checkpoint(),
        pillion.Evaluate(fn=evaluate, every=RESUME_POINT),
        pillion.KeepBest(metric="val", mode="max"),
    ]
    with pillion.Run(path, plugins=plugins) as run:
        run.track(model=model)
        for step in run.steps(9):
            witness.step_begins(run, lambda: {"model": model.state_dict()}, whole(model.parameters()))
            with torch.no_grad():
                model.weight += 1
            run.log(index=step)
    return witness.seen


class Reversed(nn.Module):
    """Its gradients come in another order than DDP first expects."""

    def __init__(self):
        super().__init__()
        self.sizes = nn.ParameterList(torch.ones(size) for size in (1, 2, 3))

    def forward(self, x):
        return sum(self.sizes[index].sum() * x for index in (1, 2, 0))


def summing(buckets, bucket):
    """Notes the layout of DDP's buckets, which decides how a sum of three is rounded."""
    buckets.append([each.numel() for each in bucket.parameters()])
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def on_three_ranks(path, witness):
    """DDP, FSDP1, two stages whose `DTensor`s have one name, and a gradient that is a term of a sum."""
    seed(rank := dist.get_rank())
    model, buckets = DistributedDataParallel(Reversed()), []
    model.register_comm_hook(buckets, summing)
    optimizer = sgd(model)
    flat = FullyShardedDataParallel(counted(nn.Linear(2, 2)), device_id=torch.device("cpu"))
    everyone, first, second = (DeviceMesh("cpu", ranks) for ranks in ([0, 1, 2], [0, 1], [2]))
    stage = distribute_tensor(torch.zeros(4 + rank // 2), second if rank == 2 else first, [Shard(0)])
    norm = nn.ParameterDict({"scale": nn.Parameter(distribute_tensor(torch.ones(2), everyone))})
    norm.register_buffer("seen", torch.zeros(1))  # each rank's own, and no weight

    def state():
        return {"model": model.module.state_dict(), "stage": stage, "sum": norm["scale"].grad}

    with pillion.Run(path, plugins=[checkpoint()]) as run:
        run.track(model=model, optimizer=optimizer, flat=flat, stage=stage, norm=norm)
        for step in run.steps(9):
            buckets.clear()
            optimizer.zero_grad()
            model(torch.tensor(rank + 1.0)).backward()
            term = norm["scale"].grad.to_local() if step else torch.zeros(2)
            own = whole([*model.parameters(), *flat.parameters(), stage.to_local(), norm.seen, term])
            witness.step_begins(run, state, buckets, own, draws())
            optimizer.step()
            with torch.no_grad():
                for each in (*flat.parameters(), stage.to_local(), norm.seen):
                    each += rank + 1
            norm["scale"].grad = DTensor.from_local(term + rank + 1, everyone, [Partial()])
            run.log(index=step)
    return witness.seen
