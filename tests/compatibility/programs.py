"""The programs that wrote `format-1/`, and that resume it. They stay as they are: only public names are used.

Each shows a `Witness` its state at the resume point, and after it only whole numbers, which no CPU rounds differently.
"""

import argparse
import collections
import dataclasses
import enum
import hashlib
import pathlib
import random
import typing

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import torch
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.utils.data import DataLoader, Dataset

import pillion

RESUME_POINT = 7


def described(value):
    """JSON that is equal only where types, dtypes, shapes and bits are."""
    if isinstance(value, torch.Tensor):
        dense = (value.full_tensor() if isinstance(value, DTensor) else value).detach().to_dense().resolve_conj()
        data = dense.contiguous().reshape(-1).clone().view(torch.uint8).numpy().tobytes()
        return _array(str(dense.dtype).removeprefix("torch."), dense.shape, data)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return f"key {described(jax.random.key_data(value))}"
    if isinstance(value, jax.Array | np.ndarray | np.generic):
        return _array(value.dtype.name, value.shape, np.asarray(value).tobytes())
    if type(value) in (dict, collections.OrderedDict):
        return {str(key): described(item) for key, item in value.items()}
    return [described(item) for item in value] if type(value) is list else ascii(value)


def _array(dtype, shape, data):
    return f"{dtype}{list(shape)} {hashlib.sha256(data).hexdigest()[:16]}"


class Witness:
    def __init__(self, interrupt=None):
        self.seen = {"state": None, "steps": []}
        self._interrupt = interrupt

    def step_begins(self, run, state, *numbers):
        if run.step == RESUME_POINT:
            self.seen["state"] = described(state())
        if run.step >= RESUME_POINT:
            self.seen["steps"].append(" ".join(map(str, [run.step, run.epoch, run.batch, *numbers])))
        if self._interrupt:
            self._interrupt(run)


def seed(value=0):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def draws():
    return [random.getrandbits(16), int(np.random.randint(1 << 16)), int(torch.randint(1 << 16, ()))]


@pillion.plugin("tally")
class Tally(pillion.Plugin):
    def on_start(self, run):
        self.steps = 0

    def on_step(self, run):
        self.steps += 1

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


@dataclasses.dataclass
class Config:
    width: int = 3
    shape: tuple[int, int] = (1, 2)


class Net(nn.Module):
    def __init__(self, config: Config):
        super().__init__()
        self.first, self.norm = nn.Linear(config.width, config.width), nn.BatchNorm1d(config.width)
        self.tied = nn.Linear(config.width, config.width)
        self.tied.weight, self.given = self.first.weight, config

    def forward(self, x):
        return self.tied(self.norm(self.first(x)))


class Augmented(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor([index, *draws()])


def with_torch(path, witness):
    """Inside its second epoch, between two halves of an update, with loader workers and plugins that have state."""
    seed()
    model, loader = Net(Config()), DataLoader(Augmented(), batch_size=2, shuffle=True, num_workers=2)
    model.tied.bias.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.125)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    scaler, generator = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=2), torch.Generator()
    ema, tally = pillion.EMA(decay=0.5), Tally()
    plugins = [
        *(ema, tally, pillion.Checkpoint(every=RESUME_POINT, keep=1), pillion.KeepBest(metric="val", mode="min")),
        *(pillion.SkipSpikes(window=3), pillion.Rollback(), pillion.Histograms(every=5, bins=4, include="*norm.bias")),
        *(pillion.EarlyStopping(metric="val", mode="min", patience=2), pillion.Capture(every=2, include="norm")),
    ]

    def state():
        with ema.applied():
            average = described(model.state_dict())
        return {
            "model": model.state_dict(),
            "gradients": {name: each.grad for name, each in model.named_parameters()},
            "moments": optimizer.state_dict()["state"],
            "ema": [average, ema.updates],
            "others": [optimizer.param_groups[0]["lr"], scheduler.last_epoch, scaler.get_scale(), tally.steps],
        }

    with pillion.Run(path, config=Config(), plugins=plugins) as run:
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}
        s = run.track(**parts, generator=generator, total=0)
        for epoch in run.epochs(9):
            for batch in run.batches(loader):
                own = int(torch.randint(1 << 16, (), generator=generator))
                witness.step_begins(run, state, batch.tolist(), draws(), own, s.total, ema.updates)
                s.total += int(batch[0, 0])
                loss = model(batch[:, 1:] / (1 << 16)).square().mean()
                scaler.scale(loss).backward()
                if run.batch % 2:  # the norm of step 8 is a spike only to a window that was restored
                    if run.check(loss, grad_norm=1000.0 if run.step == RESUME_POINT else 1.0):
                        scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                run.log({"loss": loss} if run.step < RESUME_POINT else {}, total=s.total)
            scheduler.step()
            run.score(val=epoch)  # the first is the best, so the third ends the run
            run.log(note=f"epoch {epoch}", picture=pillion.Image(np.eye(2), caption="identity"))
    return {**witness.seen, "end": run.step}


def with_jax(path, witness):
    """Inside its second epoch, whose order comes from a key, with a guarded optimizer and an NNX module."""
    from flax import nnx  # slow to import

    adam, ema = pillion.jax.guard(optax.adam(0.125)), pillion.EMA(of="params", decay=0.5)
    params, module = {"w": jnp.ones((2, 3)), "b": jnp.zeros(3, jnp.bfloat16)}, nnx.Linear(2, 1, rngs=nnx.Rngs(0))

    @jax.jit
    def update(params, moments, x):
        updates, moments = adam.update(jax.tree.map(lambda each: (each * x).astype(each.dtype), params), moments)
        return optax.apply_updates(params, updates), moments

    def state():
        with ema.applied():
            average = dict(s.params)
        inner = optax.tree_utils.tree_get(s.moments, "mu")
        return {"params": s.params, "mu": inner, "key": s.key, "ema": average, "bias": module.bias[...]}

    with pillion.Run(path, plugins=[ema, pillion.Checkpoint(every=RESUME_POINT, keep=1)]) as run:
        s = run.track(params=params, moments=adam.init(params), key=jax.random.key(0), module=module)
        for _ in run.epochs(2):
            s.key, now = jax.random.split(s.key)
            for x in run.batches(np.asarray(jax.random.key_data(now)).view(np.uint8)[:5].tolist()):
                witness.step_begins(run, state, x)
                s.params, s.moments = update(s.params, s.moments, float("nan") if run.step in (2, 8) else 1.0 + x)
                module.bias[...] += 1
                run.log(x=x)
    return {**witness.seen, "skips": pillion.open(path).metric("guard/skips").values[-1]}


class Counting:
    def __init__(self):
        self.position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def in_two_phases(path, witness, mirror=None):
    """In whole numbers throughout, so that the audit of the steps after the resume point holds on any machine."""
    seed()
    plugins = [pillion.Checkpoint(every=RESUME_POINT, keep=1), *([pillion.Mirror(url=mirror)] if mirror else [])]
    with pillion.Run(path, plugins=plugins) as run:
        s = run.track(counts=np.zeros(3, np.int64), rng=np.random.default_rng(0), factor=1)
        for step in run.steps(3):
            s.counts += step
        s.factor, teacher = s.factor * 10, s.counts.tolist()
        for item in run.batches(Counting(), steps=12):
            numbers = item, teacher, int(s.rng.integers(100)), run.once("first")
            witness.step_begins(run, lambda: {"counts": s.counts, "factor": s.factor}, *numbers)
            s.counts += item * s.factor
            run.log(total=int(s.counts.sum()))
    return {**witness.seen, "totals": pillion.open(path).metric("total").values.tolist()}


def sharded_torch(path, witness):
    """Sharded, replicated and per-rank arrays. On one rank, the sharded ones are whole."""
    rank = torch.distributed.get_rank() if (is_group := torch.distributed.is_initialized()) else 0
    seed(rank)
    rows = torch.arange(10.0).reshape(5, 2)
    rows = distribute_tensor(rows, init_device_mesh("cpu", (2,)), [Shard(0)]) if is_group else rows
    model = nn.ParameterDict({"rows": nn.Parameter(rows)})
    optimizer, shared, own = torch.optim.Adam(model.parameters(), lr=0.125), torch.zeros(2), torch.zeros(2)

    def state():
        return {"model": model.state_dict(), "moments": optimizer.state_dict()["state"], "shared": shared, "own": own}

    with pillion.Run(path, plugins=[pillion.Checkpoint(every=RESUME_POINT, keep=1)]) as run:
        run.track(model=model, optimizer=optimizer, shared=shared, own=own)
        for step in run.steps(9):
            witness.step_begins(run, state, draws())
            model["rows"].grad = model["rows"].detach() + 1
            optimizer.step()
            shared += 1
            own += rank + 1
            run.log(index=step)
    return witness.seen


def sharded_jax(path, witness):
    mesh = Mesh(np.array(jax.devices()), "x")
    rows, everywhere = NamedSharding(mesh, PartitionSpec("x")), NamedSharding(mesh, PartitionSpec())
    gathered = jax.jit(lambda tree: tree, out_shardings=everywhere)
    first = jax.jit(
        lambda: {"w": jnp.arange(16.0).reshape(8, 2), "b": jnp.zeros(2)}, out_shardings={"w": rows, "b": everywhere}
    )
    advanced = jax.jit(lambda tree: jax.tree.map(lambda each: each + 1, tree))
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=RESUME_POINT, keep=1)]) as run:
        s = run.track(params=first())
        for step in run.steps(9):
            witness.step_begins(run, lambda: {"params": gathered(s.params)}, s.params["w"].sharding.spec == rows.spec)
            s.params = advanced(s.params)
            run.log(index=step)
    return witness.seen


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


class Point(typing.NamedTuple):
    x: int
    y: int


def plain_values():
    """Every kind of node that a structure can hold."""
    return [
        *(None, True, 1, -(1 << 70), 0.1, float("nan"), float("-inf"), 1 + 2j, "ü", "\udc80", b"\0", bytes(range(64))),
        *(bytearray(b"a"), (1, [2]), {1}, frozenset({2}), range(1, 9, 2), collections.deque([1], maxlen=3)),
        *(list(range(64)), [0.5] * 64, {1: "a", (2, 3): "b"}, collections.OrderedDict(b=1, a=2)),
        *(
            collections.Counter("aab"),
            collections.defaultdict(list, a=[1]),
            {"a.b": np.ones(1), "a": {"b": np.ones(2)}},
        ),
    ]


def objects():
    return [Colour.BLUE, Point(1, 2), Config(5), argparse.Namespace(a=1), pathlib.Path("a/b"), torch.bfloat16]


def arrays():
    base = np.array([[0.5, -0.0, 3.0], [1.0, -2.0, 448.0]])
    usual = ("bool", "uint8", "int64", "float16", "float64", "bfloat16", "float8_e4m3fn", "complex64", "complex128")
    rare = ("int4", "float8_e4m3fnuz")
    return {
        "numpy": {
            **{name: np.abs(base).clip(0, 7).astype(getattr(ml_dtypes, name, name)) for name in usual + rare},
            "scalar": np.float32(2),
            "empty": np.zeros((0, 3)),
            "fortran": np.asfortranarray(base),
        },
        "torch": {
            **{name: torch.tensor(base).abs().clamp(0, 7).to(getattr(torch, name)) for name in usual},
            "transposed": torch.tensor(base).T,
            "scalar": torch.tensor(2**40 + 3),
        },
        "jax": {"weak": jnp.asarray(1.0), "key": jax.random.key(3, impl="rbg"), "int4": jnp.array([-3, 7], jnp.int4)},
    }


def with_every_value(path, fill=False):
    """A finished run. Its large array is there for the longer header that such a file has."""
    with pillion.Run(path, defaults=False) as run:
        s = run.track(values=[], objects=[], arrays={}, large=np.zeros(1 << 20, np.uint8), sparse=[])
        for _ in run.steps(1):
            assert fill, "the run has finished"
            s.values, s.objects, s.arrays, s.sparse = plain_values(), objects(), arrays(), [torch.eye(2).to_sparse()]
            s.large[-1] = 1
            run.log({"nan": float("nan"), "inf": float("inf"), "nested/ü": 0.1})
    return s


def filled_net():
    model = Net(Config(width=2, shape=(3, 4)))
    for index, tensor in enumerate(model.state_dict().values()):
        tensor.copy_(index + torch.arange(tensor.numel()).reshape(tensor.shape))
    return model
