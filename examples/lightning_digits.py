"""A Lightning classifier on scikit-learn's digits. Kill it at any moment, run it again, and it ends the same.

python examples/lightning_digits.py runs/lightning
"""

import argparse

import lightning
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import pillion


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 10))

    def training_step(self, batch):
        pixels, labels = batch
        loss = nn.functional.cross_entropy(self.net(pixels + 0.05 * torch.randn_like(pixels)), labels)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        pixels, labels = batch
        self.log("val_accuracy", (self.net(pixels).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--devices", type=int, default=1)
    args = parser.parse_args()

    lightning.seed_everything(0)
    pixels, labels = load_digits(return_X_y=True)
    train, val = random_split(TensorDataset(torch.tensor(pixels / 16).float(), torch.tensor(labels)), [0.8, 0.2])
    module = Classifier()
    trainer = lightning.Trainer(
        max_epochs=args.epochs, accelerator="cpu", devices=args.devices, logger=False, enable_checkpointing=False
    )

    plugins = [pillion.Checkpoint(every=10), pillion.KeepBest(metric="val_accuracy", mode="max")]
    with pillion.Run(args.folder, plugins=plugins) as run:
        run.fit(trainer, module, DataLoader(train, 32, shuffle=True), DataLoader(val, 128))


if __name__ == "__main__":
    main()
