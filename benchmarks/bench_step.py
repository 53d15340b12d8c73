"""An empty step beside Ignite and Lightning, and what the data's position and a look at the script add to it.

Each figure runs from a loop's first step to its last, which leaves out starting and the final save.
"""

import copy
import functools
import logging
import time
import warnings

import lightning
import torch
from ignite.engine import Engine
from measuring import Target, in_turns, record, scratch, silenced, sized
from torch.utils.data import DataLoader

import pillion

STEPS, ROUNDS = sized(30_000, 300), sized(11, 1)


class Clock:
    """The step of every contender. It notes the time at its first and last call."""

    def __init__(self, steps):
        self.steps, self.calls = steps, 0

    def step(self, *_):
        self.calls += 1
        if self.calls == 1:
            self.began = time.perf_counter()
        elif self.calls == self.steps:
            self.per_step = (time.perf_counter() - self.began) / (self.steps - 1)


def plain(items, steps=STEPS):
    clock = Clock(steps)
    for _ in items:
        clock.step()
    return clock.per_step


def with_pillion(loop, steps=STEPS):
    with scratch() as folder, silenced(), pillion.Run(folder / "run") as run:
        return plain(loop(run), steps)


def with_ignite():
    clock = Clock(STEPS)
    engine = Engine(clock.step)
    engine.interrupt_resume_enabled = False  # the faster of its two loops
    engine.run(range(STEPS))
    return clock.per_step


def with_lightning(steps=STEPS // 30):
    """`barebones` turns off logging, checkpoints and the progress bar, and manual optimization the rest."""
    clock = Clock(steps)

    class Empty(lightning.LightningModule):
        def training_step(self, batch):
            clock.step()

        def configure_optimizers(self):
            return None

    module = Empty()
    module.automatic_optimization = False
    with warnings.catch_warnings(action="ignore"):
        lightning.Trainer(barebones=True, max_epochs=1, accelerator="cpu").fit(module, range(steps))
    return clock.per_step


def empty_step():
    contenders = {
        "pillion": lambda: with_pillion(lambda run: run.steps(STEPS)),
        "a generator": lambda: plain(step for step in range(STEPS)),
        "pillion, `run.batches(range(n))`": lambda: with_pillion(lambda run: run.batches(range(STEPS))),
        "Ignite": with_ignite,
        "Lightning, barebones": with_lightning,
    }
    samples = in_turns(contenders, ROUNDS, warm_up=1)
    record("An empty step, default plugins", samples, Target(0.5, "Ignite"), limit="a generator")


def loader_step(steps=STEPS // 10):
    loader = DataLoader(range(8 * steps), batch_size=8, shuffle=True)
    contenders = {
        "pillion": lambda: with_pillion(lambda run: run.batches(loader), steps),
        "the loader alone": functools.partial(plain, loader, steps),
    }
    record("A step over a `DataLoader` of integers", in_turns(contenders, ROUNDS, warm_up=1), limit="the loader alone")


def with_looks(plugins, model, reference, history):
    """The first steps, each of which is followed by a look. The frozen `reference` is not tracked, so it is sampled."""
    optimizer, times = torch.optim.Adam(model.parameters()), []
    with scratch() as folder, silenced(), pillion.Run(folder / "run", plugins=plugins, defaults=False) as run:
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(5):
            history.append((len(history), reference.training))
            times.append(time.perf_counter())
    return (times[-1] - times[1]) / 3  # the first step is also followed by the run's other checks


def look():
    layer = torch.nn.TransformerEncoderLayer(sized(512, 16), 8, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, sized(32, 2))
    held = model, copy.deepcopy(model), [(number, True) for number in range(sized(1_000_000, 100))]
    contenders = {
        "pillion": lambda: with_looks([pillion.ForgottenState()], *held),
        "without `ForgottenState`": lambda: with_looks([], *held),
    }
    work = "A step with a look at a script that holds a million tuples and two models of 100M parameters"
    record(work, in_turns(contenders, sized(5, 1)), Target(0.02), limit="without `ForgottenState`")


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    empty_step()
    loader_step()
    look()
