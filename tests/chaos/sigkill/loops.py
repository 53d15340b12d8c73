"""The SIGKILL campaign's training scripts. Every plugin is on, and the data is poisoned so that the guards fire."""

import dataclasses
import hashlib
import os
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from torch import nn
from torch.utils.data import DistributedSampler

import pillion
from tests import toys, trackers
from tests.harness import frozen
from tests.ranks import rank_of

NAN = float("nan")
LOSS_FACTORS = {2: NAN, 7: 1e3, 19: NAN}
"""By step: what FiniteCheck and SkipSpikes have to skip."""
WEIGHT_FACTORS = {9: NAN, 21: NAN}
"""By step: what Rollback has to undo."""
STEPS = 30
WIDTH = 512
"""Enough for what only large arrays get: late copies, threads and direct I/O."""


@dataclasses.dataclass(frozen=True)
class Job:
    loop: str
    """A key of `LOOPS`."""
    trackers: tuple[str, ...] = ()
    fault: Callable[[], None] | None = None

    @property
    def ranks(self):
        return 3 if self.loop == "ddp" else 1


def plugins(job, ema, evaluate):
    sinks = {
        "tensorboard": pillion.TensorBoard,
        "wandb": lambda: pillion.Wandb(mode="offline"),
        "mlflow": lambda: pillion.MLflow(tracking_uri=f"sqlite:///{os.getcwd()}/mlflow.db", experiment="kills"),
    }
    return [
        pillion.Checkpoint(every=3, keep=2),
        pillion.FiniteCheck(patience=3),
        pillion.SkipSpikes(window=4),
        pillion.StopIf(metric="loss", above=1e6, times=5, fail=True),
        pillion.Rollback(every=4),
        ema,
        pillion.Evaluate(fn=evaluate, every=4),
        pillion.Average(into="val/mean", of=["val/loss", "val/noise"]),
        pillion.KeepBest(metric="val/mean", mode="min", k=2),
        pillion.EarlyStopping(metric="val/loss", mode="min", patience=50),
        pillion.Capture(every=5, include="*"),
        pillion.Norms(every=4),
        pillion.Histograms(every=10),
        pillion.Throughput(every=5),
        pillion.MetricsTable(),
        pillion.TimeLimit(after="1 h"),
        pillion.Watchdog(after="1 h"),
        pillion.Mirror(url="mirror"),
        *(sinks[name]() for name in job.trackers),
    ]


def in_torch(job):
    """Epochs with a tail and accumulation, then a phase of steps. Alone, or under DDP."""

    @torch.no_grad()
    def evaluate():
        with ema.applied():
            return {"loss": toys.loss_of(net.eval(), toys.random_batch()), "noise": torch.rand(())}

    def update(batches):
        optimizer.zero_grad()
        inputs, targets = map(torch.cat, zip(*batches, strict=True))
        loss = toys.loss_of(model, (inputs, targets)) * LOSS_FACTORS.get(run.step, 1)
        loss.backward()
        if run.check(loss):
            optimizer.step()
        net[-1].weight.data.mul_(WEIGHT_FACTORS.get(run.step, 1))
        run.log(loss=loss, samples=pillion.Sum(len(inputs)))
        s.seen += len(inputs)

    net = nn.Sequential(nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4), *toys.net())
    model = nn.parallel.DistributedDataParallel(net) if job.ranks > 1 else net
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    sampler = DistributedSampler(range(30 * job.ranks), job.ranks, rank_of())
    first = toys.noisy_loader(30 * job.ranks, sampler=sampler, shuffle=False, num_workers=2, persistent_workers=True)
    second = toys.noisy_loader(16, num_workers=1)
    ema = pillion.EMA(decay=0.8, warmup=True)
    with pillion.Run("run", config={"lr": 0.02}, plugins=plugins(job, ema, evaluate)) as run:
        s = run.track(model=model, optimizer=optimizer, scheduler=scheduler, seen=0)
        for epoch in run.epochs(2):
            sampler.set_epoch(epoch)
            for batches in run.batches(first, accumulate=2):
                update(batches)
            scheduler.step()
            run.log(picture=pillion.Image(net[3].weight), note=f"{s.seen} samples")
        optimizer.param_groups[0]["lr"] *= 0.5
        for batch in run.batches(second, steps=STEPS):
            update([batch])
        run.log(seen=s.seen)
    return net, optimizer, scheduler, s.seen, torch.rand(1)


def in_jax(job):
    """Epochs over a permutation from a tracked key, then a phase of steps, with the guard inside `jit`."""

    def evaluate():
        with ema.applied():
            return {"loss": np.square(s.model["w"]).mean(), "noise": np.random.rand()}

    def loss_of(params, inputs, key, factor):
        hidden = (inputs + 0.1 * jax.random.normal(key, inputs.shape)) @ params["w"] + params["b"].mean(0)
        return factor * jnp.square(hidden - inputs[:, :2]).mean(), hidden

    @jax.jit
    def train_step(params, state, key, inputs, factor, ruin):
        key, noise = jax.random.split(key)
        (loss, hidden), gradients = jax.value_and_grad(loss_of, has_aux=True)(params, inputs, noise, factor)
        updates, state = optimizer.update(gradients, state, params)
        params = optax.apply_updates(params, updates)
        return params | {"w": params["w"] * ruin}, state, key, loss, hidden

    def update(inputs):
        factors = LOSS_FACTORS.get(run.step, 1.0), WEIGHT_FACTORS.get(run.step, 1.0)
        s.model, s.optimizer, s.key, loss, hidden = train_step(s.model, s.optimizer, s.key, inputs, *factors)
        pillion.capture(hidden=hidden)
        run.log(loss=loss)

    data = np.linspace(-1, 1, 128, dtype=np.float32).reshape(32, 4)
    optimizer = pillion.jax.guard(optax.adamw(optax.linear_schedule(0.1, 0.01, STEPS)), window=4)
    params = jax.device_put({"w": np.full((4, 2), 0.5, np.float32), "b": np.zeros((WIDTH**2 // 2, 2), np.float32)})
    ema = pillion.EMA(decay=0.8, warmup=True)
    with pillion.Run("run", config={"lr": 0.1}, plugins=plugins(job, ema, evaluate)) as run:
        s = run.track(model=params, optimizer=jax.jit(optimizer.init)(params), key=jax.random.key(0))
        for _ in run.epochs(2):
            order = np.random.default_rng(np.asarray(jax.random.key_data(s.key))).permutation(len(data))
            for rows in run.batches(np.split(order, 8)):
                update(data[rows])
            run.log(picture=pillion.Image(s.model["w"]), note=f"step {run.step}")
        for _ in run.steps(STEPS):
            update(np.random.rand(4, 4).astype(np.float32))
    return s.model, s.optimizer, s.key, np.random.rand()


LOOPS = {"torch": in_torch, "ddp": in_torch, "jax": in_jax}


def train(job, home):
    """One attempt, with every file that it makes below `home`. Returns a hash of its final state."""
    trackers.settle_in(home, TMPDIR=str(home / "tmp"))
    jax.config.update("jax_compilation_cache_dir", str(home.parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    if job.fault:
        job.fault()
    return hashlib.sha256(repr(frozen(LOOPS[job.loop](job))).encode()).hexdigest()
