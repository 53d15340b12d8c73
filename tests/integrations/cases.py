"""Checks that run in the process that has imported the trainers. The tests name them, and import neither library."""

import csv
import math
import signal
from functools import partial

import lightning
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import pillion
from pillion.events import RolledBack, Skip
from tests import harness, toys
from tests.data import kinds
from tests.integrations import hugging, lit, prepared, trials

WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}
lightning_script, trainer_script = lit.regression, hugging.language_model
BY_EPOCH = {"eval_strategy": "epoch"}

SCRIPTS = {
    "lightning": partial(lightning_script, loader=WORKERS),
    "lightning, accumulation and validation within an epoch": partial(
        lightning_script, accumulate_grad_batches=3, val_check_interval=2, num_sanity_val_steps=0, loader=PERSISTENT
    ),
    "lightning, two optimizers": lit.gan,
    "lightning, two optimizers and max_steps": partial(lit.gan, max_steps=12),
    "lightning, mixed precision": lit.mixed_precision,
    "lightning, bfloat16": partial(lightning_script, precision="bf16-mixed"),
    "lightning, stateful callbacks": lit.stateful,
    "lightning, weight averaging": partial(lightning_script, callbacks=lit.swa, max_epochs=4),
    "lightning, a data module that is asked in each epoch": lit.curriculum,
    "lightning, a data module that is asked in every other epoch": partial(
        lit.curriculum, reload_dataloaders_every_n_epochs=2, max_epochs=4
    ),
    "lightning, a stream": partial(lightning_script, train=lambda: DataLoader(kinds.Buffered(), 2)),
    "lightning, a stream in workers": partial(
        lightning_script, train=lambda: DataLoader(kinds.Buffered(), 2, **WORKERS)
    ),
    "lightning, a part of each epoch": partial(lightning_script, limit_train_batches=3, loader=PERSISTENT),
    "lightning, two loaders and max_steps": partial(
        lightning_script, train=lambda: {"a": toys.noisy_loader(8), "b": toys.noisy_loader(6)}, max_steps=7
    ),
    "pytorch_lightning": lit.under_its_old_name,
    "trainer": partial(trainer_script, dataloader_num_workers=2, **BY_EPOCH),
    "trainer, accumulation and evaluation within an epoch": partial(
        trainer_script, gradient_accumulation_steps=3, eval_strategy="steps", eval_steps=1, eval_on_start=True,
        dataloader_num_workers=2, dataloader_persistent_workers=True,
    ),
    "trainer, LoRA and max_steps": partial(trainer_script, model=hugging.lora, max_steps=6, logging_steps=4),
    "trainer, a stream": partial(trainer_script, data=hugging.stream, max_steps=7, gradient_accumulation_steps=2),
    "trainer, a shuffled stream in workers": partial(
        trainer_script, data=hugging.shuffled_stream, max_steps=7, dataloader_num_workers=2
    ),
    "trainer, a subclass that stops early and loads its best": partial(
        trainer_script, kind=hugging.Distilling, callbacks=hugging.early_stopping, eval_strategy="steps", eval_steps=2,
        save_strategy="steps", save_steps=2, load_best_model_at_end=True, output_dir="own",
    ),
    "accelerate, no workers": prepared.accelerated,
    "accelerate": partial(prepared.accelerated, data=partial(toys.noisy_loader, **WORKERS)),
    "accelerate, a seedable sampler": partial(
        prepared.accelerated, data=partial(toys.noisy_loader, **PERSISTENT), use_seedable_sampler=True,
        evaluating=PERSISTENT,
    ),
    "accelerate, a stream": partial(prepared.accelerated, data=lambda: DataLoader(kinds.Buffered(), 2)),
    "fabric": partial(prepared.woven, data=partial(toys.noisy_loader, **WORKERS)),
    "fabric, persistent workers": partial(prepared.woven, data=partial(toys.noisy_loader, **PERSISTENT)),
}  # fmt: skip

ON_RANKS = {
    "lightning": (
        partial(lightning_script, devices=3, strategy="ddp", train=lambda: toys.noisy_loader(24, **WORKERS)),
        ["batch 0.2", "batch 1.1"],
    ),
    "trainer": (
        partial(SCRIPTS["trainer"], data=partial(hugging.Texts, 22), ddp_backend="gloo"),
        ["step 3", "step 6"],
    ),
    "trainer, a stream with a ragged end": (
        partial(trainer_script, data=partial(hugging.stream, 26), ddp_backend="gloo", max_steps=8),
        ["step 3", "step 5", "step 6"],
    ),
    "accelerate": (partial(prepared.accelerated, data=partial(toys.noisy_loader, 24, **WORKERS)), [1, 5]),
    "fabric": (partial(prepared.woven, data=partial(toys.noisy_loader, 24, **WORKERS), devices=3), [1, 5]),
}  # fmt: skip

SIMPLE = {"lightning": (lightning_script, "val_loss"), "trainer": (partial(trainer_script, **BY_EPOCH), "eval_loss")}


def is_exact(folder, name, stride):
    trials.assert_exact(SCRIPTS[name], folder, stride=stride)


def pauses_at_a_sigterm(folder, name, stride):
    """A pause also finishes its step's evaluation, and so passes those places. So each has a run of its own."""
    script, expected = SCRIPTS[name], harness.reference(SCRIPTS[name])
    if stride > 1:
        return trials.assert_exact(script, folder, stride=stride, how=trials.sigterm, every=100)
    assert harness.attempt(script, folder / "whole").code == 0
    for place in expected.places:
        paused = harness.attempt(script, folder / place, place, how=trials.sigterm, every=100)
        assert (paused.code, paused.warnings) == (128 + signal.SIGTERM, []), f"at {place}:\n{paused.output}"
        last = harness.attempt(script, folder / place, every=100)
        assert (last.value, last.warnings) == (expected.state, []), f"at {place}:\n{last.output}"
        assert trials.curves(folder / place) == trials.curves(folder / "whole"), place


def is_silent_about_a_subset_that_the_next_epoch_draws_anew(folder):
    expected = harness.reference(lit.curriculum)
    first = expected.places.index("batch 2.0")
    for place in expected.places[first - 2 : first + 1]:
        assert harness.attempt(lit.curriculum, folder, place).warnings == []
    last = harness.attempt(lit.curriculum, folder)
    assert (last.value, last.warnings) == (expected.state, [])


def is_exact_on_three_ranks(folder, name, everywhere):
    script, places = ON_RANKS[name]
    trials.assert_exact_on_ranks(script, folder / "run", None if everywhere else places)


def computes_steps_twice_to_the_same_effect(folder, name):
    script, places = SIMPLE[name][0], harness.reference(SIMPLE[name][0]).places
    harness.attempt(script, folder, places[-2], every=5)
    outcome = harness.attempt(script, folder, every=5)
    assert "reproduced exactly" in outcome.output and outcome.warnings == []
    assert pillion.open(folder).metric("loss").steps.tolist() == list(range(1, 9))


def goes_on_with_a_larger_budget(folder, name):
    """From inside an epoch, and then from its end."""
    script = partial(SIMPLE[name][0], **({"lr_scheduler_type": "constant"} if name == "trainer" else {}))
    if name == "trainer":
        script = partial(hugging.weights_of, script, eval_strategy="no")
    for steps in (3, 4, 7):
        outcome = harness.attempt(partial(script, max_steps=steps), folder)
        assert (outcome.code, outcome.warnings) == (0, []), outcome.output
    assert outcome.value == harness.reference(partial(script, max_steps=7)).state


def goes_on_when_a_notebook_calls_it_again(folder, name):
    def cells(run, here):
        with pytest.raises(pillion.Paused):
            SIMPLE[name][0](run, lambda place: place in ("step 2", "batch 0.1") and run.pause())
        return SIMPLE[name][0](run, here)

    outcome = harness.attempt(cells, folder)
    assert (outcome.value, outcome.warnings) == (harness.reference(SIMPLE[name][0]).state, []), outcome.output


def skips_no_sample_by_loading_it(folder, name, batches):
    """Batches of one sample, in order."""
    notes, size = folder / "loaded", batches + 6

    def script(run, here):
        if name == "trainer":
            data = partial(trials.Counted, size, notes, hugging.tokens)
            options = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential", "num_train_epochs": 1}
            return trainer_script(run, here, data=data, logging_steps=1000, **options)
        loader = DataLoader(trials.Counted(size, notes, lambda index: kinds.batch([index % 8, 0])), None)
        if name == "lightning":
            return lightning_script(run, here, train=lambda: loader, max_epochs=1)
        loader = DataLoader(loader.dataset, 1, collate_fn=next_of)
        return {"accelerate": prepared.accelerated, "fabric": prepared.woven}[name](
            run, here, data=lambda: loader, epochs=1
        )

    place = {"trainer": f"step {batches}", "lightning": f"batch 0.{batches - 1}"}.get(name, batches - 1)
    assert harness.attempt(script, folder / "run", place, how=trials.sigterm, every=10**6).code == 128 + signal.SIGTERM
    trials.loaded(notes)
    outcome = harness.attempt(script, folder / "run", every=10**6)
    assert (outcome.code, outcome.warnings) == (0, []), outcome.output
    assert trials.loaded(notes) == list(range(batches, size))


def next_of(samples):
    return samples[0]


def works_with_the_plugins(folder, name):
    script, score = SIMPLE[name]

    def plugins():
        watching = [pillion.KeepBest(metric=score, mode="min"), pillion.Norms(every=1), pillion.TensorBoard()]
        return [pillion.Checkpoint(every=1), pillion.EMA(decay=0.5), pillion.SkipSpikes(), *watching]

    logged = trials.assert_exact(script, folder, stride=5, plugins=plugins)
    whole, killed = pillion.open(folder / "whole"), pillion.open(folder / "killed")
    assert harness.frozen(killed.load("ema")) == harness.frozen(whole.load("ema"))
    assert harness.frozen(killed.load("ema")) != harness.frozen(killed.load("model"))
    assert killed.checkpoint("best").step == min(logged[score], key=lambda point: float(point[1]))[0]
    assert [step for step, norm in logged["grad/norm"] if float(norm) > 0] == list(range(1, 9))
    assert list((folder / "killed").rglob("events.out.tfevents*"))


def stops_when_a_plugin_says_so(folder, name):
    script, score = SIMPLE[name]
    stopping = [pillion.EarlyStopping(metric=score, mode="min", patience=1, min_delta=1e9)]
    script = partial(script, **{"num_train_epochs" if name == "trainer" else "max_epochs": 9})
    first, again = (harness.attempt(script, folder / "scores", plugins=stopping) for _ in range(2))
    assert (first.code, first.value[1]) == (0, 8) and "stopped early at step 8" in first.output
    assert again.value == first.value

    def finishing(run, here):
        return script(run, lambda place: place in ("step 2", "batch 0.1") and run.finish())

    assert harness.attempt(finishing, folder / "inside").value[1] == 2


def poisoned(name, bad):
    """Those steps have a loss of NaN."""

    def script(run, here):
        def poison(module, inputs, output):
            is_due = type(module) is torch.nn.Dropout and module.training and run.step + 1 in bad
            return output * math.nan if is_due else None

        with torch.nn.modules.module.register_module_forward_hook(poison):
            return SIMPLE[name][0](run, here)

    return script


def guards_its_updates(folder, name):
    skipped = harness.attempt(poisoned(name, {3}), folder / "skip")
    run = pillion.open(folder / "skip")
    assert skipped.code == 0, skipped.output
    assert [each.step for each in run.events() if type(each) is Skip] == [3]
    assert run.metric("update/count/optimizer").values[-1] == 7
    assert all(each.isfinite().all() for each in run.load("model").values())

    guards = [pillion.FiniteCheck(patience=2), pillion.Checkpoint(every=1)]
    assert "Diverged" in harness.attempt(poisoned(name, {3, 4}), folder / "end", plugins=guards).output
    assert pillion.open(folder / "end").status == "diverged"

    mended = harness.attempt(poisoned(name, {3, 4}), folder / "back", plugins=[*guards, pillion.Rollback()])
    assert (mended.code, mended.value[1]) == (0, 8), mended.output
    assert [each for each in pillion.open(folder / "back").events() if type(each) is RolledBack]


def leaves_lightning_its_logger_and_checkpoints(folder):
    """Each start gets a new folder from the logger. The best model is of the first epoch, and so of the first start."""

    def script(run, here):
        keeping = lightning.pytorch.callbacks.ModelCheckpoint(monitor="step", mode="min")
        own = [keeping, lightning.pytorch.callbacks.LearningRateMonitor()]
        options = {"logger": lightning.pytorch.loggers.CSVLogger(folder), "enable_checkpointing": True}
        lightning_script(run, here, callbacks=lambda: own, log_every_n_steps=1, **options)
        return torch.load(keeping.best_model_path, weights_only=False)["state_dict"]

    expected = harness.reference(script)
    assert harness.attempt(script, folder / "run", "batch 1.1").warnings == []
    resumed = harness.attempt(script, folder / "run")
    assert (resumed.value, resumed.warnings) == (expected.state, [])
    with (folder / "lightning_logs/version_0/metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    for name in ("loss", "mean_loss", "error", "val_loss"):
        assert trials.curves(folder / "run")[name] == [(int(row["step"]) + 1, row[name]) for row in rows if row[name]]


def journals_what_the_trainer_logs_and_saves_only_the_adapter(folder):
    outcome = harness.attempt(partial(trainer_script, model=hugging.lora, **BY_EPOCH), folder)
    run, logs = pillion.open(folder), outcome.value[3]
    for name in ("loss", "eval_loss"):
        assert trials.curves(folder)[name] == [(each["step"], each[name]) for each in logs if name in each]
    assert run.load("model") and all("lora_" in name for name in run.load("model"))


def prepared_optimizers_have_their_rates_and_counts(folder):
    for script, updates in ((prepared.accelerated, 4), (prepared.woven, 8)):
        plugins = [pillion.Checkpoint(every=1), pillion.Throughput(every=1)]
        logged = trials.assert_exact(script, folder / str(updates), stride=8, plugins=plugins)
        assert logged["update/count/optimizer"][-1] == (8, repr(float(updates)))
        assert float(logged["lr/optimizer"][-1][1]) == pytest.approx(0.02 * 0.9 ** (updates - 1))


def warns_of_what_it_cannot_bring_back(folder):
    class Late(lightning.Callback):
        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch:
                self.probe = torch.nn.Linear(1, 1)

    noise = torch.Generator()

    def script(run, here, noise=noise):
        return lightning_script(run, lambda _: torch.rand(1, generator=noise), callbacks=lambda: [Late()])

    late, forgotten = sorted(harness.attempt(script, folder).warnings)
    assert "will not bring back Late.probe" in late and "run.track(noise=noise)" in forgotten


def warns_of_an_edit_of_the_data_that_has_not_come_back(folder):
    class Data(toys.Noisy):
        def __init__(self):
            super().__init__()
            self.transform, self.cache = torch.nn.Identity(), {}

        def __getitem__(self, index):
            self.cache[index] = True
            return tuple(map(self.transform, super().__getitem__(index)))

    def script(run, here, epochs):
        def edit(trainer, module):
            if trainer.current_epoch in epochs:
                vars(trainer.train_dataloader.dataset).update(transform=torch.nn.Tanh(), x=torch.rand(8, 4))

        callbacks = [lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_start=edit)]
        return lightning_script(run, here, train=lambda: DataLoader(Data(), 4), callbacks=lambda: callbacks)

    trials.assert_exact(partial(script, epochs=[0, 1]), folder, stride=5)
    harness.attempt(once := partial(script, epochs=[0]), folder / "once", "batch 1.1")
    (warning,) = harness.attempt(once, folder / "once").warnings
    assert "had changed loaders.0.dataset.x, loaders.0.dataset.transform, which" in warning


def warns_of_a_new_optimizer_and_of_a_collators_late_generator(folder):
    def switching(run, here):
        def switch(trainer, module):
            trainer.optimizers = [torch.optim.SGD(module.parameters())] if trainer.current_epoch else trainer.optimizers

        callbacks = [lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_start=switch)]
        return lightning_script(run, here, callbacks=lambda: callbacks)

    for place in ("batch 1.2", None):
        (warning,) = harness.attempt(switching, folder / "switch", place).warnings
        assert "a new optimizer" in warning

    class Collator:
        generator = None

        def __call__(self, rows):
            self.generator = self.generator or torch.Generator().manual_seed(0)
            return transformers.default_data_collator(
                [rows[each] for each in torch.randperm(2, generator=self.generator)]
            )

    script = partial(trainer_script, kind=partial(transformers.Trainer, data_collator=Collator()))
    harness.attempt(script, folder / "collator", "step 3")
    assert "the collator makes a generator" in "".join(harness.attempt(script, folder / "collator").warnings)


def refuses_what_cannot_be_exact(folder):
    def nowhere(place):
        pass

    def lightning_with(run, *callbacks, module=lit.Regressor, ckpt_path=None, **options):
        run.fit(lit.trainer_for(nowhere, *callbacks, **options), module(), toys.noisy_loader(), ckpt_path=ckpt_path)

    class ByIterator(lit.Regressor):
        def training_step(self, dataloader_iter):
            pass

    def own_checkpoint(run):
        (trainer := lit.trainer_for(nowhere)).fit(lit.Regressor(), toys.noisy_loader())
        trainer.save_checkpoint(folder / "own.ckpt")
        lightning_with(run, ckpt_path=folder / "own.ckpt")

    def without(owner, attribute, attempt):
        return lambda run: (delattr(owner, attribute), attempt(run))

    def trainer_with(run, train=(), **options):
        run.fit(hugging.trainer_for(nowhere, **options), **dict(train))

    def deepspeed(run):
        (trainer := hugging.trainer_for(nowhere)).is_deepspeed_enabled = True  # a stand-in: it needs a GPU
        run.fit(trainer)

    attempts = {
        "not a Linear": lambda run: run.fit(torch.nn.Linear(1, 1)),
        "ddp_spawn": partial(lightning_with, devices=2, strategy="ddp_spawn"),
        "Build the trainer before pillion.Run": partial(lightning_with, devices=2, strategy="ddp"),
        "LearningRateFinder": lambda run: lightning_with(run, lightning.pytorch.callbacks.LearningRateFinder()),
        "ModelPruning": lambda run: lightning_with(run, lightning.pytorch.callbacks.ModelPruning("l1_unstructured")),
        "dataloader_iter": partial(lightning_with, module=ByIterator),
        "Leave out ckpt_path": own_checkpoint,
        "a Run of its own": lambda run: (lightning_with(run), lightning_with(run)),
        "a part named model": lambda run: (run.track(model=toys.net()), lightning_with(run)),
        "_after_closure": without(lightning.pytorch.plugins.Precision, "_after_closure", lightning_with),
        "_run_epoch": without(transformers.Trainer, "_run_epoch", trainer_with),
        "DeepSpeed": deepspeed,
        "auto_find_batch_size": partial(trainer_with, auto_find_batch_size=True),
        "resume_from_checkpoint=True": partial(trainer_with, train={"resume_from_checkpoint": True}),
    }
    for index, (words, attempt) in enumerate(attempts.items()):
        outcome = harness.attempt(lambda run, _, attempt=attempt: attempt(run), folder / str(index))
        assert outcome.code == 1 and words in outcome.output.splitlines()[-1], outcome.output
        assert outcome.output.splitlines()[-1].startswith("pillion.errors.")
