"""A user's script: `train.py STEPS [assert | out-of-memory]`, alone or under torchrun, on the GPU if it sees one."""

import os
import sys

import torch

import pillion
from tests.gpu import nets

steps, fault = int(sys.argv[1]), "".join(sys.argv[2:])
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
model = nets.Transformer().to(device)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

with pillion.Run("run", plugins=[pillion.Checkpoint(every=5)]) as run:
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(steps):
        tokens = torch.randint(nets.WORDS, (4, 64), device=device)
        if step == 6 and fault == "assert":
            run.log(loss=model.embedding(tokens + nets.WORDS).sum())
            tokens.sum().item()
        if step == 6 and fault == "out-of-memory":
            torch.empty(1 << 50, device=device)
        optimizer.zero_grad()
        (loss := model(tokens)).backward()
        if run.check(loss):
            optimizer.step()
        run.log(loss=loss)
