"""Wrote `format-1-stages/` under pillion 0.1, as `torchrun --nproc-per-node 4`. It stays as it is."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import pillion


def on_two_meshes(rank, path, are_stages, steps=1):
    """Two stages of a pipeline, which differ, or two copies under data parallelism."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))["inner"]
    rows = torch.arange(4.0) + 10 * (rank // 2) * are_stages
    model = {"rows": distribute_tensor(rows, mesh, [Shard(0)]), "bias": distribute_tensor(rows, mesh, [Replicate()])}
    with pillion.Run(path, defaults=False) as run:
        run.track(model=model)
        for _ in run.steps(steps):
            for each in model.values():
                each += 1
    return {name: each.full_tensor().tolist() for name, each in model.items()}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    on_two_meshes(dist.get_rank(), "stages", are_stages=True)
    on_two_meshes(dist.get_rank(), "copies", are_stages=False)
    dist.destroy_process_group()
