"""Those of `added_programs.py` whose libraries take seconds to import. They too stay as they are."""

import lightning
import peft
import torch
import transformers
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer

import pillion
from tests.compatibility.added_programs import Noisy, checkpoint, counted, sgd, whole
from tests.compatibility.programs import draws, seed


def with_accelerate(path, witness):
    """Inside a pass over a prepared loader, one step into a window of two."""
    seed()
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), counted(nn.Linear(2, 1))
    model, optimizer, loader = accelerator.prepare(model, sgd(model), DataLoader(Noisy(22), batch_size=2, shuffle=True))
    with pillion.Run(path, plugins=[checkpoint()]) as run:
        run.track(model=model, optimizer=optimizer, accelerator=accelerator)
        for batch in run.batches(loader, steps=13):
            numbers = whole([batch, *model.parameters()]), accelerator.sync_gradients, draws()
            witness.step_begins(run, lambda: {"model": model.state_dict()}, *numbers)
            with accelerator.accumulate(model):
                accelerator.backward(2 * model(batch).sum())
                optimizer.step()
                optimizer.zero_grad()
            run.log(first=batch[0, 0])
    return witness.seen


class Lit(lightning.LightningModule):
    def __init__(self, width=1):
        super().__init__()
        self.save_hyperparameters()
        self.linear = counted(nn.Linear(2, width))

    def training_step(self, batch):
        self.log("most", batch.sum(), on_step=False, on_epoch=True, reduce_fx="max", batch_size=1)
        self.log("total", batch.sum(), on_step=False, on_epoch=True, reduce_fx="sum", batch_size=1)
        return self.linear(batch).sum()

    def configure_optimizers(self):
        optimizer = sgd(self)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 4, 2.0), "interval": "step"}]


class Batches(lightning.Callback):
    """It has no `state_dict`."""

    def __init__(self, show):
        self.show, self.count = show, 0

    def on_train_batch_start(self, trainer, module, batch, index):
        totals = whole(trainer.callback_metrics.get(name, torch.zeros(1)) for name in ("most", "total"))
        counters = trainer.global_step, trainer.current_epoch, index, self.count
        self.show(*counters, totals, whole([batch, *module.parameters()]), draws())
        self.count += 1


def with_lightning(path, witness):
    """Inside its second epoch, whose running totals show in the third."""
    seed()
    module, loader = Lit(width=2), DataLoader(Noisy(10), batch_size=2, shuffle=True)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    with pillion.Run(path, plugins=[checkpoint()]) as run:
        watch = Batches(lambda *numbers: witness.step_begins(run, lambda: {"model": module.state_dict()}, *numbers))
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[watch], **quiet)
        run.fit(trainer, module, loader)
    return witness.seen


def gpt():
    """Without dropout, whose use of the generator depends on the CPU."""
    sizes = {"vocab_size": 8, "n_positions": 4, "n_embd": 2, "n_layer": 1, "n_head": 2}
    off = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return counted(GPT2LMHeadModel(GPT2Config(**sizes, **off, bos_token_id=0, eos_token_id=0)))


def adapters_of(model):
    return peft.get_peft_model_state_dict(model, save_embedding_layers=False)  # or it may ask the hub


class Texts(Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        ids = torch.tensor([index // 8, index % 8, int(torch.randint(8, ()))])
        return {"input_ids": ids, "labels": ids}


class Counting(Trainer):
    def __init__(self, show, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.show, self.count = show, 0

    def compute_loss(self, model, inputs, **_):
        logged = [each["step"] for each in self.state.log_history]
        counters = self.state.global_step, self.lr_scheduler.last_epoch, self.count
        self.show(*counters, logged, whole([inputs["input_ids"]]), draws())
        self.count += 1
        return model(**inputs).loss


def with_transformers(path, witness):
    """Inside its second epoch. Beside the trainer's model it tracks one with adapters."""
    seed()
    adapted = counted(peft.get_peft_model(gpt(), peft.LoraConfig(r=1, task_type="CAUSAL_LM", fan_in_fan_out=True)))
    quiet = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_strategy": "no", "optim": "sgd"}
    sizes = {"per_device_train_batch_size": 2, "num_train_epochs": 3, "logging_steps": 3, "learning_rate": 0.125}
    model, args = gpt(), transformers.TrainingArguments(str(path.with_name("output")), **quiet, **sizes)

    def state():
        return {"model": model.state_dict(), "adapters": adapters_of(adapted)}

    with pillion.Run(path, plugins=[checkpoint()]) as run:
        run.track(adapted=pillion.trainable(adapted))
        run.fit(
            Counting(lambda *numbers: witness.step_begins(run, state, *numbers), model, args, train_dataset=Texts())
        )
    return witness.seen
