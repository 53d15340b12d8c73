"""Scripts for the Trainer of transformers, with shuffling, augmentation and dropout."""

import random
import tempfile

import datasets
import peft
import torch
import transformers

transformers.GPT2LMHeadModel, transformers.Trainer  # noqa: B018  so that they are imported here, once


def tokens(index):
    """One is masked at random, by each global generator."""
    ids = (torch.arange(6) * (index % 7 + 1) + index) % 16
    ids[random.randrange(6)], ids[int(torch.randint(6, ()))] = 0, 1
    return {"input_ids": ids, "labels": ids}


class Texts(torch.utils.data.Dataset):
    def __init__(self, size=8):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return tokens(index)


def stream(size=10):
    rows = datasets.Dataset.from_dict({"index": list(range(size))}).to_iterable_dataset(num_shards=2)
    return rows.map(lambda row: tokens(row["index"]), remove_columns=["index"])


def shuffled_stream(size=10):
    return stream(size).shuffle(seed=0, buffer_size=3)


def gpt():
    sizes = {"vocab_size": 16, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def lora():
    return peft.get_peft_model(
        gpt(), peft.LoraConfig(r=2, lora_dropout=0.2, task_type="CAUSAL_LM", fan_in_fan_out=True)
    )


class Places(transformers.TrainerCallback):
    def __init__(self, here):
        self.here = here

    def on_epoch_begin(self, args, state, control, **_):
        self.here(f"head {state.global_step}")

    def on_step_end(self, args, state, control, **_):
        self.here(f"step {state.global_step}")

    def on_evaluate(self, args, state, control, **_):
        self.here(f"evaluation {state.global_step}")


def trainer_for(here, *, model=gpt, data=Texts, callbacks=list, kind=transformers.Trainer, **options):
    settings = {
        "use_cpu": True,
        "report_to": "none",
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 1,
        "per_device_train_batch_size": 2,
        "num_train_epochs": 2,
        "learning_rate": 0.02,
        "warmup_steps": 2,
    }
    args = transformers.TrainingArguments(**{"output_dir": tempfile.gettempdir()} | settings | options)
    return kind(model(), args, train_dataset=data(), eval_dataset=Texts(4), callbacks=[Places(here), *callbacks()])


def language_model(run, here, **options):
    trainer = trainer_for(here, **options)
    result = run.fit(trainer)
    logs = [
        {name: each[name] for name in ("step", "epoch", "loss", "eval_loss") if name in each}
        for each in trainer.state.log_history
    ]
    return trainer.model, result.global_step, result.training_loss, logs


def weights_of(script, run, here, **options):
    return script(run, here, **options)[0]


class Distilling(transformers.Trainer):
    """A subclass with a count, and a teacher that follows the model."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher, self.batches = gpt().eval().requires_grad_(False), 0

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        if model.training:
            self.batches += 1
            self.args.max_grad_norm *= 0.9
            self.teacher.lm_head.weight.data.lerp_(model.lm_head.weight.data, 0.3)
        loss = outputs.loss + (outputs.logits - self.teacher(**inputs).logits).square().mean() * self.batches
        return (loss, outputs) if return_outputs else loss


def early_stopping():
    return [transformers.EarlyStoppingCallback(early_stopping_patience=2, early_stopping_threshold=1e9)]
