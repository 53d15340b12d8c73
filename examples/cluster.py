"""The digits net under torchrun, with DDP or FSDP2. Every rank runs this same script.

torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/cluster.py runs/cluster --fsdp
"""

import argparse

import digits
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler

import pillion


def train(path, epochs, fsdp):
    dist.init_process_group("gloo")
    model, _, _, single_loader, held_out = digits.set_up(epochs)
    torch.manual_seed(dist.get_rank())  # each rank draws its own dropout and augmentation
    model = fully_shard(model) if fsdp else torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    dataset = single_loader.dataset
    loader = DataLoader(dataset, batch_size=16, sampler=DistributedSampler(dataset), num_workers=1)

    with pillion.Run(path, plugins=[pillion.Checkpoint(every=20)]) as run:
        run.track(model=model, optimizer=optimizer)
        for epoch in run.epochs(epochs):
            loader.sampler.set_epoch(epoch)
            model.train()
            for x, y in run.batches(loader):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                if run.check(loss):  # one verdict for all ranks
                    optimizer.step()
                run.log(loss=loss)
            run.score(val=digits.evaluate(model, *held_out))
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", default="runs/cluster")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--fsdp", action="store_true")
    train(**vars(parser.parse_args()))
