"""Several ranks as real processes over gloo on loopback, each forked by the crash harness."""

import os
import signal
import socket
import sys
import time

import torch.distributed as dist

import pillion
from tests.harness import Child, PlainRun, frozen, seed_everything, sigkill_once_saved


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _join_torch(rank, size, port):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if os.uname().sysname == "Linux" else "lo0"
    if size > 1:
        dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=size)


def _join_jax(rank, size, port):
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    if size > 1:
        jax.distributed.initialize(f"127.0.0.1:{port}", size, rank, coordinator_bind_address=f"127.0.0.1:{port}")


def _rank(join, rank, size, port, function, args, kwargs):
    {"torch": _join_torch, "jax": _join_jax}[join](rank, size, port)
    seed_everything(rank)
    value = function(rank, *args, **kwargs)
    if size > 1 and join == "torch":
        dist.barrier()
    elif size > 1:
        sys.modules["jax"].distributed.shutdown()
    return value


def launch(function, *args, size=2, join="torch", **kwargs):
    """Calls `function(rank, ...)` on each."""
    port = free_port()
    return [Child(_rank, join, rank, size, port, function, args, kwargs) for rank in range(size)]


def on_ranks(function, *args, **kwargs):
    """Like a launcher, it ends the others when one has been killed."""
    children = launch(function, *args, **kwargs)
    deadline = time.monotonic() + 120
    while any(child.process.is_alive() for child in children) and time.monotonic() < deadline:
        if any(child.process.exitcode == -signal.SIGKILL for child in children):
            break
        time.sleep(0.01)
    for child in children:
        child.process.kill()
    return [child.wait() for child in children]


def plain(rank, script):
    return frozen(script(PlainRun(), lambda _: None))


def under_pillion(rank, script, path, at=None, *, victim=1, how=sigkill_once_saved, every=3, plugins=list):
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=every), *plugins()]) as run:
        return frozen(script(run, lambda label: label == at and victim in (rank, None) and how(run)))


def values(outcomes):
    assert [each.code for each in outcomes] == [0] * len(outcomes), "\n".join(each.output for each in outcomes)
    return [each.value for each in outcomes]


def whole(state):
    """A state dict with its DTensors gathered."""
    return {name: each.full_tensor().detach() if hasattr(each, "full_tensor") else each for name, each in state.items()}


def rank_of():
    return dist.get_rank() if dist.is_initialized() else 0
