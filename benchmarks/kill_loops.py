"""One training job under each tool, for `kill_peers.py`. Each saves every 5 steps, and resumes by itself.

A loop calls `watch.step(n)` as it begins the step after the nth, and its saves run inside `watch.saving`.
"""

from dataclasses import dataclass

import accelerate
import lightning
import torch
import transformers
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

import pillion
from pillion.store import commit

SAVE_EVERY = 5
STEPS_IN_AN_EPOCH = 12
TRAINER = transformers.Trainer  # imported here, and not by each start


@dataclass(frozen=True)
class Job(Dataset):
    noisy: bool = True
    """Augmentation in the loader's workers, and dropout. Without them, only the shuffle is random."""
    width: int = 32
    epochs: int = 3

    def __len__(self):
        return 4 * STEPS_IN_AN_EPOCH

    def __getitem__(self, index):
        sample = torch.arange(index, index + 8.0).sin()
        return sample + 0.1 * self.noisy * torch.randn(8), sample.sum(0, keepdim=True)

    def loader(self, kind):
        return kind(self, batch_size=4, shuffle=True, num_workers=2)

    def learner(self):
        torch.manual_seed(0)
        hidden = nn.Linear(8, self.width), nn.Tanh(), nn.Linear(self.width, self.width), nn.Dropout(0.1 * self.noisy)
        model = nn.Sequential(*hidden, nn.Linear(self.width, 1))
        return model, torch.optim.AdamW(model.parameters())


def loss_of(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def pillion_run(folder, watch):
    commit.commit = watch.saving(commit.commit)
    return pillion.Run(folder, plugins=[pillion.Checkpoint(every=SAVE_EVERY)])


def with_pillion(job, folder, watch):
    (model, optimizer), loader = job.learner(), job.loader(DataLoader)
    with pillion_run(folder, watch) as run:
        run.track(model=model, optimizer=optimizer)
        for batch in run.batches(loader, epochs=job.epochs):
            watch.step(run.step)
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
    return model


class Module(lightning.LightningModule):
    def __init__(self, job, watch):
        super().__init__()
        (self.model, self.optimizer), self.watch = job.learner(), watch.step

    def training_step(self, batch, _):
        self.watch(self.global_step)
        return loss_of(self.model, batch)

    def configure_optimizers(self):
        return self.optimizer


def lightning_trainer(job, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.seed_everything(0, workers=True)
    return lightning.Trainer(max_epochs=job.epochs, deterministic=True, **quiet, **options)


def with_lightning(job, folder, watch):
    """With the stateful loader that its warning asks for, and `save_on_exception`, which covers SIGTERM."""
    newest_three = {"monitor": "step", "mode": "max", "save_top_k": 3}
    saver = ModelCheckpoint(
        folder, every_n_train_steps=SAVE_EVERY, save_last=True, save_on_exception=True, **newest_three
    )
    module, trainer = Module(job, watch), lightning_trainer(job, callbacks=[saver])
    trainer.save_checkpoint = watch.saving(trainer.save_checkpoint)
    trainer.fit(module, job.loader(StatefulDataLoader), ckpt_path="last")
    return module.model


def lightning_with_pillion(job, folder, watch):
    module, trainer = Module(job, watch), lightning_trainer(job, enable_checkpointing=False)
    with pillion_run(folder, watch) as run:
        run.fit(trainer, module, job.loader(DataLoader))
    return module.model


def trainer_with_pillion(job, folder, watch):
    class Trainer(TRAINER):
        def compute_loss(self, model, batch, **_):
            watch.step(self.state.global_step)
            return loss_of(model, batch)

    settings = transformers.TrainingArguments(
        folder.parent / "own", per_device_train_batch_size=4, num_train_epochs=job.epochs, dataloader_num_workers=2,
        save_strategy="no", remove_unused_columns=False, report_to="none", disable_tqdm=True, use_cpu=True,
    )  # fmt: skip
    trainer = Trainer(job.learner()[0], settings, data_collator=default_collate, train_dataset=job)
    with pillion_run(folder, watch) as run:
        run.fit(trainer)
    return trainer.model


class Progress:
    step = epoch = 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def with_accelerate(job, folder, watch):
    """`save_state` and `load_state` with automatic names, the seedable sampler and `skip_first_batches`."""
    accelerate.utils.set_seed(0)
    project = ProjectConfiguration(str(folder), automatic_checkpoint_naming=True, total_limit=3)
    data = DataLoaderConfiguration(use_seedable_sampler=True)
    accelerator, progress = accelerate.Accelerator(project_config=project, dataloader_config=data), Progress()
    model, optimizer, loader = accelerator.prepare(*job.learner(), job.loader(DataLoader))
    accelerator.register_for_checkpointing(progress)
    if any(folder.glob("checkpoints/*")):
        accelerator.load_state()
        project.iteration = progress.step // SAVE_EVERY
    for progress.epoch in range(progress.epoch, job.epochs):  # noqa: B020
        loader.set_epoch(progress.epoch)
        done = progress.step - progress.epoch * STEPS_IN_AN_EPOCH
        for batch in accelerator.skip_first_batches(loader, done) if done else loader:
            watch.step(progress.step)
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, batch))
            optimizer.step()
            progress.step += 1
            if progress.step % SAVE_EVERY == 0:
                watch.saving(accelerator.save_state)()
    return model


def with_torch_save(job, folder, watch):
    """One file, as in PyTorch's tutorial, to which it adds a stateful loader and the state of the generator."""
    (model, optimizer), loader, progress = job.learner(), job.loader(StatefulDataLoader), Progress()
    parts, path = {"model": model, "optimizer": optimizer, "loader": loader, "progress": progress}, folder / "last.pt"
    folder.mkdir(exist_ok=True)
    if path.exists():
        saved = torch.load(path)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["generator"])
    for progress.epoch in range(progress.epoch, job.epochs):  # noqa: B020
        for batch in loader:
            watch.step(progress.step)
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
            progress.step += 1
            if progress.step % SAVE_EVERY == 0:
                state = {name: part.state_dict() for name, part in parts.items()}
                watch.saving(torch.save)(state | {"generator": torch.get_rng_state()}, path)
    return model


LOOPS = {
    "pillion": with_pillion,
    "Lightning with pillion": lightning_with_pillion,
    "Trainer with pillion": trainer_with_pillion,
    "Lightning": with_lightning,
    "Accelerate": with_accelerate,
    "torch.save": with_torch_save,
}
