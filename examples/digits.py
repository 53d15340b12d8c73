"""A small convolutional net on scikit-learn's digits, with shuffling, loader workers and augmentation.

Kill it whenever you like and run it again: python examples/digits.py runs/digits
"""

import argparse
import random

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

import pillion


class Augmented(Dataset):
    """Draws from all three global generators, in the loader's workers."""

    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index].roll(random.choice((-1, 0, 0, 1)), dims=-1) * np.random.uniform(0.8, 1.2)
        return image + 0.05 * torch.randn_like(image), self.labels[index]


def set_up(epochs):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    digits = load_digits()
    order = torch.randperm(len(digits.target))
    images, labels = torch.tensor(digits.images / 16).float().unsqueeze(1)[order], torch.tensor(digits.target)[order]
    loader = DataLoader(Augmented(images[360:], labels[360:]), batch_size=32, shuffle=True, num_workers=2)
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.25), nn.Linear(512, 10)),
    )
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    return (
        model,
        optimizer,
        torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs),
        loader,
        (images[:360], labels[:360]),
    )


@torch.no_grad()
def evaluate(model, images, labels):
    logits = model.eval()(images)
    return {"loss": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}


def train(path, epochs):
    model, optimizer, scheduler, loader, held_out = set_up(epochs)
    with pillion.Run(path, config={"epochs": epochs}, plugins=[pillion.Checkpoint(every=40)]) as run:
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for _ in run.epochs(epochs):
            model.train()
            for x, y in run.batches(loader):
                optimizer.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                if run.check(loss):
                    optimizer.step()
                run.log(loss=loss)
            scheduler.step()
            run.score(val=evaluate(model, *held_out))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", default="runs/digits")
    parser.add_argument("--epochs", type=int, default=20)
    train(**vars(parser.parse_args()))
