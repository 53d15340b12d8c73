"""Three faults in a run on scikit-learn's digits: NaN inputs, a huge loss, and weights that blow up.

The plain loop ends in NaN, and the guarded one does as well as a run without faults: python examples/guarded.py
"""

import argparse
import tempfile

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import pillion

EPOCHS = 30
NAN_INPUTS, HUGE_LOSS, BLOW_UP = (60, 61, 410), (150, 520), (330,)


def set_up(seed):
    torch.manual_seed(seed)
    torch.set_num_threads(1)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images, labels = torch.tensor(digits.data / 16).float()[order], torch.tensor(digits.target)[order]
    loader = DataLoader(TensorDataset(images[500:], labels[500:]), batch_size=48, shuffle=True, drop_last=True)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    return model, torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9), loader, (images[:500], labels[:500])


def backward(model, x, y, step, *, poisoned):
    if poisoned and step in BLOW_UP:
        for parameter in model.parameters():
            parameter.data.mul_(1e30)
    if poisoned and step in NAN_INPUTS:
        x = x * torch.nan
    model.zero_grad()
    loss = F.cross_entropy(model(x), y, label_smoothing=0.1) * (1e6 if poisoned and step in HUGE_LOSS else 1)
    loss.backward()
    return loss


@torch.no_grad()
def evaluate(model, images, labels):
    logits = model(images)
    return {"loss": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}


def plain(seed, *, poisoned):
    model, optimizer, loader, held_out = set_up(seed)
    for step, (x, y) in enumerate(batch for _ in range(EPOCHS) for batch in loader):
        backward(model, x, y, step, poisoned=poisoned)
        optimizer.step()
    return evaluate(model, *held_out)


def guarded(path, seed):
    model, optimizer, loader, held_out = set_up(seed)
    plugins = [
        pillion.SkipSpikes(),
        pillion.Rollback(every=100),
        pillion.Evaluate(fn=lambda: evaluate(model, *held_out), every="1 epoch"),
        pillion.KeepBest(metric="val/loss", mode="min"),
    ]
    with pillion.Run(path, config={"seed": seed}, plugins=plugins) as run:
        run.track(model=model, optimizer=optimizer)
        for x, y in run.batches(loader, epochs=EPOCHS):
            loss = backward(model, x, y, run.step, poisoned=True)
            if run.check(loss):
                optimizer.step()
            run.log(loss=loss)
    return evaluate(model, *held_out)


def compare(path, seed=0):
    return {
        "clean data": plain(seed, poisoned=False),
        "poisoned, plain loop": plain(seed, poisoned=True),
        "poisoned, guarded": guarded(path, seed),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="the guarded run's folder (default: a temporary one)")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name, result in compare(arguments.path or f"{scratch}/guarded", arguments.seed).items():
            print(f"{name:22} loss {result['loss']:.3f}  accuracy {result['accuracy']:.1%}")
