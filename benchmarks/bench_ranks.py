"""A sharded save on two ranks beside `dcp.async_save`, and a simulated commit for many ranks."""

import functools
import json
import os
import shutil
import time

import saving
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from measuring import Target, column, in_turns, record, scratch, sized, timed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from pillion.store import commit, files, manifest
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


def receipt(rank, ranks, arrays):
    file, described = f"model.rank{rank}.safetensors", {"dtype": "float32", "framework": "torch", "layout": "sharded"}
    chunk = {"offset": [rank * 8, 0], "shape": [8, 64], "file": file}
    records = {
        f"layer.{n}": {**described, "shape": [ranks * 8, 64], "chunks": [{**chunk, "key": f"layer.{n}@{rank * 8},0"}]}
        for n in range(arrays)
    }
    structure = {"is": "dict", "value": {key: {"is": "array", "value": key} for key in records}}
    parts = {"model": {"structure": structure, "arrays": records}}
    return json.dumps(
        {"files": {file: {"size": 1 << 30, "checksum": "0"}}, "parts": parts, "nonfinite": [], "features": []}
    )


def simulate(ranks, folder, arrays=1000):
    sent = [receipt(rank, ranks, arrays) for rank in range(ranks)]
    counts = dict.fromkeys(("step", "epoch", "batch", "attempt", "serial", "time"), 1)
    header = {"kind": "resume", **counts, "metrics": {}, "labels": {}, "needs": []}
    began = time.perf_counter()
    with files.without_collection():
        content = commit.describe(header, [json.loads(each) for each in sent], {"event": 0, "offset": 0})
        files.write_durably(folder / manifest.NAME, manifest.seal(content))
    return {"commit": time.perf_counter() - began, "open": timed(lambda: SavedCheckpoint(folder))}


if __name__ == "__main__":
    with scratch() as root:
        torch.multiprocessing.spawn(compare, (root.resolve(),), nprocs=2)
        counts = {"pillion": sized(1024, 16), "an eighth of them": sized(128, 2)}
        samples = in_turns({name: functools.partial(simulate, count, root) for name, count in counts.items()}, 1)
    record("1,024 simulated ranks x 1,000 arrays: commit", column(samples, "commit"))
    record("1,024 simulated ranks: open the manifest", column(samples, "open"))
