"""`Loop` needs no generator, and it alone changes the stage."""

import functools
import re
from pathlib import Path

import pytest

import pillion
from pillion.run.cursor import Budget
from pillion.run.loop.loop import END, Batches
from tests import inside, toys
from tests.harness import assert_exact, reference


def with_for(shape, run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    loader = toys.noisy_loader(6)
    for _ in run.epochs(2) if shape == "epochs" else range(1):
        shift = toys.random_batch()[0].mean()
        for item in run.steps(6) if shape == "steps" else run.batches(loader):
            x, y = toys.random_batch() if shape == "steps" else item
            toys.update(run, model, optimizer, (x + shift, y))
            here(run.step)
    return model, optimizer


def with_four_calls(shape, run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    loop, batches = inside.loop(run), Batches(toys.noisy_loader(6), None)

    def drive(budget, batches, body):
        if loop.begin_loop(budget, batches):
            while (item := loop.begin_step()) is not END:
                body(item)
                loop.end_step()
            loop.end_loop()

    def epoch(_):
        shift = toys.random_batch()[0].mean()

        def step(item):
            x, y = toys.random_batch() if shape == "steps" else item
            toys.update(run, model, optimizer, (x + shift, y))
            here(run.step)

        drive(*((Budget("steps", 6), None) if shape == "steps" else (Budget("batches", epochs=1), batches)), step)

    drive(Budget("epochs", epochs=2), None, epoch) if shape == "epochs" else epoch(0)
    return model, optimizer


@pytest.mark.parametrize("shape", ["steps", "batches", "epochs"])
def test_a_run_driven_by_the_four_calls_is_killed_at_every_step_and_resumes_exactly(shape, path):
    expected = reference(functools.partial(with_for, shape))
    assert len(expected.places) >= 3
    assert_exact(functools.partial(with_four_calls, shape), path, expected.places, expected)


def test_nothing_but_the_loop_assigns_the_stage():
    source = Path(pillion.__file__).parent
    writers = {each.name for each in source.rglob("*.py") if re.search(r"\.stage\b[\w., ]* = ", each.read_text())}
    assert writers == {"loop.py"}


def test_a_loop_that_outlives_its_attempt_says_so(path):
    with pillion.Run(path) as run:
        steps = iter(run.steps(5))
        next(steps)
        inside.interrupt(run)
        with pytest.raises(pillion.UsageError, match="has ended. Begin a new loop"):
            next(steps)
