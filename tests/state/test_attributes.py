"""`pillion.attrs(obj)` with no names."""

import argparse
import dataclasses
import threading

import numpy as np
import pytest

import pillion
from tests import harness, toys
from tests.data import kinds


class Trainer:
    def __init__(self, run, epsilon=1.0, steps=8):
        self.run, self.lock, self.args = run, threading.Lock(), argparse.Namespace(steps=steps)
        self.model, self.optimizer = toys.learner()
        self.rng, self.epsilon, self.losses, self.previous = np.random.default_rng(0), epsilon, [], None
        self.itself = self

    @property
    def forbidden(self):
        raise AssertionError("a property was run")

    def step(self):
        x, y = toys.random_batch()
        noise = (
            self.epsilon * self.rng.random() + getattr(self, "late", 0) + (self.previous is not None and self.previous)
        )
        self.losses.append(toys.update(self.run, self.model, self.optimizer, (x + noise, y)).item())
        self.epsilon, self.previous = self.epsilon * 0.9, x
        if len(self.losses) == 3:
            self.late = self.losses[0]


def train(run, here=lambda _: None, **options):
    trainer = Trainer(run, **options)
    run.track(trainer=pillion.attrs(trainer))
    for step in run.steps(trainer.args.steps):
        trainer.step()
        here(step)
    return trainer.model, trainer.losses, trainer.args.steps


def test_all_that_can_be_saved_comes_back_also_what_appears_later(path):
    kinds.assert_exact(train, path, [1, 3, 5])


def test_it_says_once_what_it_leaves_out(path):
    output = harness.attempt(train, path).output
    (line,) = [line for line in output.splitlines() if "leaves out" in line]
    assert all(each in line for each in ("attrs(Trainer)", "run (Run)", "lock (lock)", "args", "itself (Trainer)"))
    assert not any(each in line for each in ("model", "epsilon", "rng"))


def test_the_scripts_settings_stay_its_own_and_another_edit_is_reported(path):
    with pillion.Run(path, defaults=False) as run:
        train(run, steps=2)
    edited = pillion.Run(path, defaults=False, config={"epsilon": 0.5}, allow_change=["epsilon"])
    with pytest.warns(pillion.PillionWarning, match="epsilon"), edited as run:
        _, losses, steps = train(run, steps=4, epsilon=0.5)
    assert len(losses) == steps == 4


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0
    options: dict = dataclasses.field(default_factory=lambda: {"rate": 1})
    unset: int = dataclasses.field(init=False)


def test_slots_and_settings_that_training_changes(path):
    for steps in (2, 3):
        thing = Slotted()
        with pillion.Run(path, defaults=False) as run:
            run.track(thing=pillion.attrs(thing))
            for _ in run.steps(steps):
                thing.count, thing.options["rate"] = thing.count + 1, thing.options["rate"] * 2
    assert (thing.count, thing.options, hasattr(thing, "unset")) == (3, {"rate": 8}, False)


def test_it_opens_a_checkpoint_that_was_saved_with_names(path):
    for steps, names in ((2, ["count"]), (3, [])):
        thing = Slotted()
        with pillion.Run(path, defaults=False) as run:
            run.track(thing=pillion.attrs(thing, *names))
            for _ in run.steps(steps):
                thing.count += 1
    assert thing.count == 3


@pytest.mark.parametrize(("thing", "message"), [(Slotted, "takes an instance"), ([1], "Pass it to run.track as it is")])
def test_misuse(thing, message):
    with pytest.raises(pillion.UsageError, match=message):
        pillion.attrs(thing)
