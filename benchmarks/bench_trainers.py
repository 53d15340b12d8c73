"""GPT-2 with Adam under Lightning and under the transformers Trainer: what a save blocks, and what a step costs.

Two runs of GPT-2 differ by more than the 1% in question. So one run under pillion has a clock around everything that
pillion adds to a step, on the training thread. That time is given as a share of the rest of the step. A second row
checks it from outside, with a tiny model, where the difference between two whole runs can be seen.
"""

import contextlib
import functools
import logging
import statistics
import time
import warnings
from unittest import mock

import lightning
import torch
import transformers
from measuring import Target, in_turns, record, scratch, silenced, sized, timed

import pillion
from pillion.run.checkpoints.saver import Saver
from pillion.run.loop.fit import Fit

TINY = {"n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 64, "bos_token_id": 0, "eos_token_id": 0}
BATCH, CONTEXT = sized((4, 128), (1, 8))
SAVES, WARM_UP, STEPS = sized((5, 3, 12), (1, 1, 2))
TINY_STEPS, ROUNDS = sized((600, 5), (40, 1))


def gpt2(**sizes):
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).train()


def texts(steps, context):
    return [{"input_ids": row, "labels": row} for row in torch.randint(64, (steps * BATCH, context))]


class Module(lightning.LightningModule):
    def __init__(self, model, after_step):
        super().__init__()
        self.model, self.after_step = model, after_step

    def training_step(self, batch):
        self.log("loss", loss := self.model(**batch).loss)
        return loss

    def on_train_batch_end(self, *_):
        self.after_step(self.global_step, self.trainer.save_checkpoint)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def with_lightning(folder, model, rows, after_step):
    """Returns the arguments of `run.fit`, and the plain call. `after_step` gets the trainer's own way to save."""
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet)
    module = Module(model, lambda step, save: after_step(step, lambda: save(folder / "own.ckpt")))
    arguments = module, torch.utils.data.DataLoader(rows, BATCH, shuffle=True)
    return (trainer, *arguments), functools.partial(trainer.fit, *arguments)


def with_trainer(folder, model, rows, after_step):
    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            after_step(state.global_step, lambda: trainer._save_checkpoint(model, None))

    settings = transformers.TrainingArguments(
        folder / "own", per_device_train_batch_size=BATCH, num_train_epochs=1, save_strategy="no", save_total_limit=1,
        report_to="none", disable_tqdm=True, use_cpu=True,
    )  # fmt: skip
    trainer = transformers.Trainer(model, settings, train_dataset=rows, callbacks=[Watch()])
    return (trainer,), trainer.train


@contextlib.contextmanager
def clocked(owner, names, seconds):
    """Each call of these methods adds its time to the list."""

    def with_clock(method):
        def call(*args, **kwargs):
            began = time.perf_counter()
            try:
                return method(*args, **kwargs)
            finally:
                seconds.append(time.perf_counter() - began)

        return call

    with mock.patch.multiple(owner, **{name: with_clock(getattr(owner, name)) for name in names}):
        yield


def saves(name, build, folder):
    """They take turns in one run, each after a step in which the other's files have gone to the disk."""
    ours, theirs = [], []

    def after_step(step, save):
        if step % 4 == 2:
            run.save()
        elif step % 4 == 0:
            theirs.append(timed(save))

    arguments, _ = build(folder, gpt2(**sized({}, TINY)), texts(4 * (SAVES + 1), 8), after_step)
    plugins = [pillion.Checkpoint(every=10**6, keep=1)]
    with silenced(), clocked(Saver, ["save"], ours), pillion.Run(folder / "saves", plugins=plugins) as run:
        run.fit(*arguments)
    samples = {"pillion": ours[1:], "its own save": theirs[1:]}
    record(f"{name}: save GPT-2 with Adam, loop blocked", samples, Target(0.2, "its own save"))


def share_of_a_step(name, build, folder):
    added, marks = [], []
    model, rows = gpt2(**sized({}, TINY)), texts(WARM_UP + STEPS, CONTEXT)
    arguments, _ = build(folder, model, rows, lambda *_: marks.append((time.perf_counter(), sum(added))))
    calls = clocked(Fit, ["fetch", "check", "end_step", "log"], added)  # `fetch` includes the loader's own time
    with silenced(), calls, pillion.Run(folder / "steps", plugins=[pillion.Checkpoint(every=10**6)]) as run:
        run.fit(*arguments)
    spans = [(b[0] - a[0], b[1] - a[1]) for a, b in zip(marks[WARM_UP - 1 :], marks[WARM_UP:], strict=False)]
    print(f"A step takes {statistics.median(whole for whole, _ in spans):.2f} s.")
    shares = {"pillion": [100 * own / (whole - own) for whole, own in spans]}
    record(f"{name}: a step of GPT-2 on {BATCH} x {CONTEXT} tokens costs more by", shares, Target(1), unit="%")


def tiny_step(name, build):
    def seconds(is_plain):
        marks = []
        with scratch() as folder, silenced():
            arguments, plain = build(
                folder, gpt2(**TINY), texts(TINY_STEPS, 8), lambda *_: marks.append(time.monotonic())
            )
            if is_plain:
                plain()
            else:
                with pillion.Run(folder / "run") as run:
                    run.fit(*arguments)
        return (marks[-1] - marks[30]) / (len(marks) - 31)

    samples = in_turns({"pillion": lambda: seconds(False), "without pillion": lambda: seconds(True)}, ROUNDS)
    record(f"{name}: a step of a tiny model", samples, limit="without pillion")


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    transformers.logging.disable_progress_bar()
    for name, build in {"Lightning": with_lightning, "Trainer": with_trainer}.items():
        for measure in (saves, share_of_a_step):
            with scratch() as folder:
                measure(name, build, folder)
        tiny_step(name, build)
