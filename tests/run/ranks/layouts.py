"""The common ways to train on several ranks, each as a model, its optimizer and one step."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import pillion
from tests.harness import frozen


class Net(nn.Module):
    """Its gradients come in another order than its parameters, and its output depends on its buffers."""

    def __init__(self):
        super().__init__()
        self.last, self.first, self.middle = nn.Linear(24, 12), nn.Linear(12, 48), nn.Linear(48, 24)
        self.register_buffer("centre", torch.zeros(12))

    def forward(self, x, skip=False):
        self.centre = self.centre.lerp(x.detach().flatten(0, -2).mean(0), 0.3)
        hidden = self.first(x - self.centre).relu()
        return self.last(hidden[..., :24] if skip else self.middle(nn.functional.dropout(hidden, 0.2)))


def alike(build, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return build()


def backward(model, step, **options):
    loss = model(torch.randn(2, 12, 12), **options).square().mean()
    loss.backward()
    return loss


class Layout(NamedTuple):
    model: nn.Module
    backward: Callable[..., Any] = backward
    optimizer: Callable[..., Any] = functools.partial(torch.optim.AdamW, lr=0.02)
    window: int = 1
    """Steps whose gradients make one update."""
    also: tuple[tuple[str, Any], ...] = ()


def ddp(**options):
    return Layout(DistributedDataParallel(alike(Net), bucket_cap_mb=0.004, **options))


def without_sync(model, step, **options):
    with contextlib.nullcontext() if step % 2 else model.no_sync():
        return backward(model, step, **options)


def ddp_with_unused_parameters():
    def step(model, step):
        return without_sync(model, step, skip=bool(step % 2))

    return ddp(find_unused_parameters=True)._replace(backward=step, window=2)


def ddp_tracked_from_inside():
    wrapper = ddp().model
    return Layout(wrapper.module, lambda _, step: backward(wrapper, step))


def ddp_frozen_between_steps():
    """As a GAN's critic is."""

    def step(model, step):
        loss = backward(model.requires_grad_(True), step)
        model.requires_grad_(False)
        return loss

    return Layout(ddp().model.requires_grad_(False), step)


def ddp_with_power_sgd():
    model = DistributedDataParallel(alike(Net))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return Layout(model, also=(("hook", pillion.attrs(state)),))


def zero():
    return ddp()._replace(optimizer=lambda each: ZeroRedundancyOptimizer(each, torch.optim.AdamW, lr=0.02))


def fsdp1(**options):
    model = alike(lambda: nn.Sequential(nn.LayerNorm(12), Net()))
    options |= {"auto_wrap_policy": ModuleWrapPolicy([nn.Linear]), "device_id": torch.device("cpu")}
    return Layout(FullyShardedDataParallel(model, **options))


def fsdp2(mesh=None):
    model = alike(Net)
    fully_shard(model.middle, mesh=mesh)
    return Layout(fully_shard(model, mesh=mesh))


def hsdp():
    return fsdp2(init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("replicate", "shard")))


def sequence_parallel():
    """Its norm's gradients are `Partial`, also at a pause inside the window."""
    model = alike(lambda: nn.Sequential(nn.LayerNorm(12), nn.Linear(12, 24), nn.Linear(24, 12)))
    plan = {"0": SequenceParallel(), "1": ColwiseParallel(input_layouts=Shard(1)), "2": RowwiseParallel()}
    return Layout(parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan), window=2)


def tensor_parallel_under_fsdp2():
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("data", "tensor"))
    model = alike(lambda: nn.Sequential(nn.Linear(12, 24), nn.Linear(24, 12)))
    parallelize_module(model, mesh["tensor"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    return Layout(fully_shard(model, mesh=mesh["data"]))


def pipeline():
    """Two stages of unequal length, whose layers have the same names and shapes."""
    half = dist.get_world_size() // 2
    mesh = init_device_mesh("cpu", (2, half), mesh_dim_names=("stage", "data"))
    stage, other = dist.get_rank() // half, (dist.get_rank() + half) % (2 * half)
    model = alike(lambda: nn.Sequential(*(nn.Linear(12, 12) for _ in range(1 + stage))), stage)

    def step(model, _):
        x = torch.randn(4, 12)
        if stage == 0:
            dist.send((hidden := model(x)).detach(), other)
            dist.recv(x := torch.empty(4, 12), other)
            return hidden.backward(x)
        dist.recv(x, other)
        (loss := model(x.requires_grad_()).square().mean()).backward()
        dist.send(x.grad, other)
        return loss

    return Layout(fully_shard(model, mesh=mesh["data"]), step)


LAYOUTS = {
    "ddp": (3, ddp),
    "ddp on four": (4, functools.partial(ddp, gradient_as_bucket_view=True)),
    "ddp, static graph": (3, functools.partial(ddp, static_graph=True)),
    "ddp, no_sync": (3, lambda: ddp()._replace(backward=without_sync, window=2)),
    "ddp, unused parameters": (3, ddp_with_unused_parameters),
    "ddp, tracked from inside": (3, ddp_tracked_from_inside),
    "ddp, frozen between steps": (3, ddp_frozen_between_steps),
    "ddp, PowerSGD": (3, ddp_with_power_sgd),
    "ddp, compiled": (3, lambda: Layout(torch.compile(DistributedDataParallel(alike(Net)), backend="aot_eager"))),
    "zero": (3, zero),
    "fsdp1": (3, fsdp1),
    "fsdp1, original parameters": (3, functools.partial(fsdp1, use_orig_params=True)),
    "fsdp2": (3, fsdp2),
    "hsdp": (4, hsdp),
    "sequence parallel": (3, sequence_parallel),
    "tensor parallel under fsdp2": (4, tensor_parallel_under_fsdp2),
    "pipeline": (4, pipeline),
}


def script(name, run, here, steps=8):
    torch.manual_seed(dist.get_rank())
    model, backward, make_optimizer, window, also = LAYOUTS[name][1]()
    optimizer = make_optimizer(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler, **dict(also))
    for step in run.steps(steps):
        if step % window == 0:
            optimizer.zero_grad()
        loss = backward(model, step)
        if (step + 1) % window == 0 and run.check(loss):
            optimizer.step()
            scheduler.step()
        if step == 3:
            with torch.no_grad():
                model(torch.randn(2, 12, 12))
        here(step)
    return frozen([each.to_local() if hasattr(each, "to_local") else each for each in model.parameters()])
