"""Lightning scripts, with shuffling, augmentation and dropout."""

import logging
import tempfile

import lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.utils.data import DataLoader

from tests import toys

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


class Places(lightning.Callback):
    def __init__(self, here):
        self.here = here

    def on_train_epoch_start(self, trainer, module):
        self.here(f"head {trainer.current_epoch}")

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.here(f"batch {trainer.current_epoch}.{index}")

    def on_validation_end(self, trainer, module):
        if not trainer.sanity_checking:
            self.here(f"validation {trainer.fit_loop.total_batch_idx}")


class Regressor(lightning.LightningModule):
    """Its weight decay follows the epoch's mean loss, so a slip in Lightning's running totals shows in the weights."""

    def __init__(self):
        super().__init__()
        self.net, self.error = toys.net(), torchmetrics.MeanMetric()

    def training_step(self, batch, index):
        loss = sum(toys.loss_of(self.net, each) for each in (batch.values() if isinstance(batch, dict) else [batch]))
        self.error(loss)
        self.log("loss", loss)
        self.log("mean_loss", loss, on_step=False, on_epoch=True, batch_size=2, sync_dist=True)
        self.log("error", self.error, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", toys.loss_of(self.net, batch), sync_dist=True)

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        total = metrics["mean_loss"] + metrics["error"] + metrics.get("val_loss", 0)
        if self.trainer.max_steps == -1:  # which can end an epoch early
            self.trainer.optimizers[0].param_groups[0]["weight_decay"] = float(total.nan_to_num()) / 100

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "step"}]


class Gan(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.maker, self.judge = nn.Linear(2, 4), toys.net()

    def training_step(self, batch):
        fake = self.maker(torch.randn(2, 2))
        losses = {
            "maker": lambda: self.judge(fake).square().mean(),
            "judge": lambda: (self.judge(fake.detach()) - 1).square().mean() + self.judge(batch[0]).square().mean(),
        }
        for optimizer, (name, loss_of) in zip(self.optimizers(), losses.items(), strict=True):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(loss := loss_of())
            optimizer.step()
            self.untoggle_optimizer(optimizer)
            self.log(name, loss)

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizers = [torch.optim.Adam(each.parameters(), 0.02) for each in (self.maker, self.judge)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5)]


def trainer_for(here, *more, **options):
    options = {"accelerator": "cpu", "max_epochs": 2, "default_root_dir": tempfile.gettempdir(), **QUIET, **options}
    return lightning.Trainer(callbacks=[Places(here), *more], **options)


def fit(run, trainer, module, *data, **more):
    run.fit(trainer, module, *data, **more)
    return module, trainer.global_step, trainer.current_epoch


def regression(run, here, *, loader=(), train=None, callbacks=list, **options):
    train = train() if train else toys.noisy_loader(**dict(loader))
    val = toys.noisy_loader(4, shuffle=False, **dict(loader))
    return fit(run, trainer_for(here, *callbacks(), **options), Regressor(), train, val)


def gan(run, here, **options):
    return fit(run, trainer_for(here, **options), Gan(), toys.noisy_loader())


class Curriculum(lightning.LightningDataModule):
    """Each epoch gets another subset, by a count, the global generator and a generator of its own."""

    def setup(self, stage):
        self.data, self.builds, self.generator = toys.Noisy(16), 0, torch.Generator().manual_seed(1)

    def train_dataloader(self):
        self.builds += 1
        subset = torch.utils.data.Subset(self.data, torch.randperm(16)[: 4 + 2 * self.builds].tolist())
        return DataLoader(subset, 2, shuffle=True, generator=self.generator, collate_fn=self.collate)

    def collate(self, samples):
        """Through `self`, the loader can reach the trainer."""
        return torch.utils.data.default_collate(samples)

    def val_dataloader(self):
        return DataLoader(torch.utils.data.Subset(self.data, torch.randperm(16)[:2].tolist()), 2)


def curriculum(run, here, **options):
    trainer = trainer_for(here, **{"reload_dataloaders_every_n_epochs": 1, "max_epochs": 3} | options)
    return fit(run, trainer, Regressor(), datamodule=Curriculum())


class Meter:
    total = 0.0


class Forgetful(lightning.Callback):
    """It keeps state in each way that needs no method of Lightning's, and all of it reaches the weights."""

    def setup(self, trainer, module, stage):
        module.hparams.heat = 1.0
        self.steps, self.meter, self.shadow, self.noise = 0, Meter(), nn.Linear(8, 1), torch.Generator().manual_seed(2)

    def on_train_epoch_start(self, trainer, module):
        trainer.train_dataloader.dataset.scale *= 0.5

    @torch.no_grad()
    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.steps += 1
        self.meter.total += float(outputs["loss"])
        last = module.net[-1].weight
        self.shadow.weight.lerp_(last, 0.5)
        last.lerp_(self.shadow.weight, 1 / (self.steps + self.meter.total))
        last.add_(torch.randn(1, generator=self.noise) / 100 * module.hparams.heat)

    def on_train_epoch_end(self, trainer, module):
        module.hparams.heat *= 0.5


class Hooked(lightning.Callback):
    calls = 0

    def on_train_batch_end(self, trainer, module, *_):
        self.calls += 1
        module.net[0].bias.data += 0.01 / self.calls

    def on_save_checkpoint(self, trainer, module, checkpoint):
        checkpoint.update(calls=self.calls, unsaved=object())

    def on_load_checkpoint(self, trainer, module, checkpoint):
        self.calls, _ = checkpoint["calls"], checkpoint["unsaved"]


class Scaled(toys.Noisy):
    def __init__(self):
        super().__init__()
        self.scale = 2.0

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x * self.scale, y


def stateful(run, here):
    stopping = callbacks.EarlyStopping("val_loss", patience=2, min_delta=1e9)
    more = [
        Forgetful(),
        Hooked(),
        stopping,
        callbacks.WeightAveraging(),
        callbacks.GradientAccumulationScheduler({1: 2}),
    ]
    trainer = trainer_for(here, *more, max_epochs=9)
    return fit(run, trainer, Regressor(), DataLoader(Scaled(), 2, shuffle=True), toys.noisy_loader(2))


def mixed_precision(run, here):
    """The scale starts so high that the first updates overflow."""
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17, growth_interval=2)
    plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    return regression(run, here, plugins=[plugin], gradient_clip_val=1.0), scaler


def swa():
    return [callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=2, annealing_epochs=1)]


def under_its_old_name(run, here):
    import pytorch_lightning

    class Module(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = toys.net()

        def training_step(self, batch):
            here(self.global_step)
            self.log("loss", loss := toys.loss_of(self.net, batch), on_epoch=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = pytorch_lightning.Trainer(accelerator="cpu", max_epochs=2, **QUIET)
    return fit(run, trainer, Module(), toys.noisy_loader())
