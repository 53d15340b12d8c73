"""A sharded save on two ranks beside `dcp.async_save`, and one rank's saves among many simulated ones."""

import functools
import json
import multiprocessing
import os
import re
import shutil
import time
from unittest import mock

import saving
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.testing._internal.distributed.fake_pg
from measuring import Target, column, in_turns, record, scratch, silenced, sized, timed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import pillion
from pillion.run.ranks import keyvalue
from pillion.store.checkpoint import SavedCheckpoint

TENSORS = sized(250, 10)


def with_pillion(state, folder):
    def step(s):
        state["0"].add_(1)

    return saving.first_save(folder, {"state": state}, step, idle=TENSORS / 80, ready=dist.barrier)


def with_dcp(stager, group, state, folder):
    began = time.perf_counter()
    future = dcp.async_save(state, checkpoint_id=folder, async_stager=stager, process_group=group)
    blocked = time.perf_counter() - began
    getattr(future, "upload_completion", future).result()
    return {"blocked": blocked, "durable": time.perf_counter() - began}


def compare(rank, root):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{root}/store", rank=rank, world_size=2)
    mesh, group = init_device_mesh("cpu", (2,)), dist.new_group()
    state = {str(n): DTensor.from_local(torch.rand(512, 1024), mesh, [Shard(0)]) for n in range(TENSORS)}
    stager = dcp.staging.DefaultStager(dcp.staging.StagingOptions(False, False, False, False))
    stager.stage(state)  # its buffers are reused from here on

    def turn(contender):
        dist.barrier()
        figures = contender(state, root / "one")
        dist.barrier()
        if rank == 0:
            shutil.rmtree(root / "one")
            os.sync()
        return figures

    contenders = {"pillion": with_pillion, "DCP async": functools.partial(with_dcp, stager, group)}
    samples = in_turns({name: functools.partial(turn, each) for name, each in contenders.items()}, sized(3, 1))
    if rank == 0:
        record("Save 1.05 GB sharded on 2 ranks: loop blocked", column(samples, "blocked"), Target(1, "DCP async"))
        record("On 2 ranks: until durable", column(samples, "durable"), Target(1, "DCP async"))
        over_shard = [extra / (TENSORS << 21) for extra in column(samples, "memory")["pillion"]]
        record("On 2 ranks: extra memory, over a rank's shard", {"pillion": over_shard}, unit="x")
    dist.destroy_process_group()


def other_ranks(port, size, pipe):
    """Says for each of them what rank 0 has just said, and fetches for each what it has broadcast."""
    store = dist.PrefixStore("0/", dist.TCPStore("127.0.0.1", port))
    while message := pipe.recv():
        key, text = message
        for rank in range(1, size):
            if text is None:
                store.get(key)
            else:
                store.set(f"{key}/{rank}", "0:" + re.sub(r"(\.rank0)?\.safetensors", f".rank{rank}.safetensors", text))


def rank_zero(size, folder):
    """A real run on rank 0, whose mesh has that many ranks. The others exist only as their messages in the store."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    dist.init_process_group("fake", store=store, rank=0, world_size=size)
    ours, far_end = multiprocessing.Pipe()
    others = multiprocessing.get_context("spawn").Process(target=other_ranks, args=(store.port, size, far_end))
    others.start()

    class Echoed(keyvalue.KeyValueGroup):
        def collect(self, topic, value):
            number = self._calls[f"collect/{topic}"] + 1
            theirs = "0x0" if topic == "replicas" else value  # each has generators of its own
            ours.send((f"{self._prefix}collect/{topic}/{number}", json.dumps(theirs)))
            return super().collect(topic, value)

        def broadcast(self, topic, value):
            value = super().broadcast(topic, value)
            ours.send((f"{self._prefix}broadcast/{topic}/{self._calls[f'broadcast/{topic}']}", None))
            return value

        def leave(self, reason):
            self._left.set()

    mesh, steps = init_device_mesh("cpu", (size,)), []
    state = {f"layer.{n}": DTensor.from_local(torch.rand(8, 64), mesh, [Shard(0)]) for n in range(sized(1000, 20))}
    run = pillion.Run(folder, plugins=[pillion.Checkpoint(every=10, keep=9)])
    with mock.patch.object(keyvalue, "KeyValueGroup", Echoed), silenced(), run:
        run.track(state=state)
        for _ in run.steps(61):
            began = time.perf_counter()
            state["layer.0"].add_(1)
            time.sleep(sized(0.25, 0.02))
            steps.append((began, time.perf_counter()))
    ours.send(None)
    others.join()
    dist.destroy_process_group()
    saves = [event for event in pillion.open(folder).events() if event.type == "saved"][1:-1]
    paths = [folder / "checkpoints" / each.checkpoint for each in saves]
    return {
        "blocked": [steps[each.step][0] - steps[each.step - 1][1] for each in saves],
        "commit": [each.seconds for each in saves],
        "open": [timed(lambda path=path: SavedCheckpoint(path).part("state", 0)) for path in paths],
    }


if __name__ == "__main__":
    with scratch() as root:
        torch.multiprocessing.spawn(compare, (root.resolve(),), nprocs=2)
        sizes = {"pillion": sized(1024, 64), "on 32 ranks": 32}
        found = {name: rank_zero(size, root / str(size)) for name, size in sizes.items()}

    def of(key):
        return {name: each[key] for name, each in found.items()}

    record("1,024 simulated ranks x 1,000 arrays: loop blocked", of("blocked"), Target(1.25, "on 32 ranks"))
    record("On 1,024 ranks: a repeated save, until durable", of("commit"), Target(1.5))
    record("On 1,024 ranks: a rank opens its share", of("open"), Target(0.2))
