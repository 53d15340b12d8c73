"""A sharded save on two ranks beside `dcp.async_save`, and a simulated commit for many ranks."""

import json
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

import pillion
from pillion.store import commit, files, manifest
from pillion.store.checkpoint import SavedCheckpoint

TENSORS, ROWS, ROUNDS = 250, 1024, 3


def with_pillion(state, folder):
    before = psutil.Process().memory_info().rss
    with pillion.Run(folder, plugins=[pillion.Checkpoint(every=10**9)], defaults=False) as run:
        run.track(state=state)
        for step in run.steps(None):
            state["0"].add_(1)
            if step == 1:
                time.sleep(2)
                dist.barrier()
                run.save()
                began = time.perf_counter()
            elif step == 2:
                blocked = time.perf_counter() - began
                while not (folder / "checkpoints/latest").exists():
                    time.sleep(0.005)
                result = blocked, time.perf_counter() - began, (psutil.Process().memory_info().rss - before) / 1e9
                run.finish()
    return result


def with_dcp(state, folder, stager, group):
    before, began = psutil.Process().memory_info().rss, time.perf_counter()
    future = dcp.async_save(state, checkpoint_id=folder, async_stager=stager, process_group=group)
    blocked, extra = time.perf_counter() - began, psutil.Process().memory_info().rss - before
    getattr(future, "upload_completion", future).result()
    return blocked, time.perf_counter() - began, extra / 1e9


def compare(rank, scratch):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=2)
    mesh, group = init_device_mesh("cpu", (2,)), dist.new_group()
    state = {str(n): DTensor.from_local(torch.rand(ROWS // 2, 1024), mesh, [Shard(0)]) for n in range(TENSORS)}
    stager = dcp.staging.DefaultStager(dcp.staging.StagingOptions(False, False, False, False))
    contenders = {"pillion": with_pillion, "DCP async": lambda *given: with_dcp(*given, stager, group)}
    results = defaultdict(list)
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            dist.barrier()
            results[name].append(contender(state, Path(scratch, "one")))
            dist.barrier()
            if rank == 0:
                shutil.rmtree(Path(scratch, "one"))
                os.sync()
    if rank == 0:
        print(f"{TENSORS * ROWS * 4096 / 1e9:.2f} GB on 2 ranks, median of {ROUNDS}")
        for name, rows in results.items():
            blocked, durable, extra = zip(*rows, strict=True)
            times = f"blocked {statistics.median(blocked):.3f} s, durable {statistics.median(durable):.2f} s"
            print(f"  {name:10} {times}, extra memory {max(extra):.2f} GB a rank")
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
    return json.dumps({"files": {file: {"size": 1 << 30, "checksum": "0"}}, "parts": parts, "nonfinite": []})


def simulate(ranks, folder, arrays=1000):
    sent = [receipt(rank, ranks, arrays) for rank in range(ranks)]
    counts = dict.fromkeys(("step", "epoch", "batch", "attempt", "serial", "time"), 1)
    header = {"kind": "resume", **counts, "metrics": {}, "labels": {}, "needs": []}
    began = time.perf_counter()
    with files.without_collection():
        content = commit.describe(header, [json.loads(each) for each in sent], {"event": 0, "offset": 0})
        files.write_durably(folder / manifest.NAME, manifest.seal(content))
    committed, size = time.perf_counter(), (folder / manifest.NAME).stat().st_size
    SavedCheckpoint(folder)
    times = f"commit {committed - began:.2f} s, open {time.perf_counter() - committed:.2f} s"
    print(f"  {ranks:5} ranks, {ranks * arrays:9,} chunks, {size / 1e6:3.0f} MB: {times}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        torch.multiprocessing.spawn(compare, (os.path.abspath(scratch),), nprocs=2)
        print("Receipts for 1,000 arrays")
        for count in (128, 512, 1024):
            simulate(count, Path(scratch))
