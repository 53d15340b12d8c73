"""Loops of one's own over what Accelerate and Fabric have prepared."""

import torch
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration
from lightning.fabric import Fabric

from tests import toys


def accelerated(run, here, *, data=toys.noisy_loader, window=3, epochs=2, evaluating=(), **loading):
    config = DataLoaderConfiguration(**loading)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=window, dataloader_config=config)
    model, optimizer = toys.learner()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, data())
    held_out = accelerator.prepare(toys.noisy_loader(2, shuffle=False, **dict(evaluating)))
    run.track(model=model, optimizer=optimizer, scheduler=scheduler, accelerator=accelerator)
    for _ in run.epochs(epochs):
        for batch in run.batches(loader):
            with accelerator.accumulate(model):
                accelerator.backward(loss := toys.loss_of(model, batch))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            run.log(loss=loss)
            here(run.step)
        run.score(held_out=sum(batch[0].sum() for batch in held_out))
    return model, torch.rand(1)


def woven(run, here, *, data=toys.noisy_loader, devices=1, epochs=2):
    fabric = Fabric(accelerator="cpu", devices=devices)
    fabric.launch()
    model, optimizer = fabric.setup(*toys.learner())
    loader, scheduler = fabric.setup_dataloaders(data()), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in run.epochs(epochs):
        for batch in run.batches(loader):
            optimizer.zero_grad()
            fabric.backward(loss := toys.loss_of(model, batch))
            if run.check(loss):
                optimizer.step()
            scheduler.step()
            run.log(loss=loss)
            here(run.step)
    return model, torch.rand(1)
