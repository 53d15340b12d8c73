"""A small job that uses every part of a run folder, and what must hold of that folder whatever the disk has done."""

import contextlib
import random
import re
import warnings

import numpy as np

import pillion
from pillion.history.verify import verify
from pillion.store.folder import RunFolder

STEPS = 6
LARGE = 140_000
"""Elements enough for a save to use its threads and to bypass the page cache."""

_SCORES = {1: 2.0, 5: 1.0}


def weights_at(step, size=4):
    weights = np.linspace(0, 1, size)
    for each in range(step):
        _update(weights, each)
    return weights


def _update(weights, step):
    weights += np.sin(weights + step)


def train(path, steps=STEPS, *, size=4, plugins=(), **options):
    """Returns the weights. It saves every second step, and prunes both resume points and a best checkpoint."""
    plugins = [pillion.Checkpoint(every=2, keep=1), pillion.KeepBest(metric="val", mode="min"), *plugins]
    with pillion.Run(path, config={"rate": 0.25}, plugins=plugins, defaults=False, **options) as run:
        s = run.track(weights=weights_at(0, size))
        for step in run.steps(steps):
            _update(s.weights, step)
            pillion.capture(first=s.weights[:2])
            run.log(loss=s.weights[1])
            if step == 0:
                run.log(sample=pillion.File(__file__))
            if step + 1 in _SCORES:
                run.score(val=_SCORES[step + 1])
    return s.weights


def assert_loads(path, at_least, size=4):
    run = pillion.open(path)
    checkpoint = run.checkpoint()
    assert checkpoint.step >= at_least
    assert run.load("weights", framework="numpy").tobytes() == weights_at(checkpoint.step, size).tobytes()


def assert_finishes(path, size=4):
    """The same command ends like a run that nothing has disturbed."""
    assert train(path, size=size).tobytes() == weights_at(STEPS, size).tobytes()
    run = pillion.open(path)
    loss = run.metric("loss")
    assert (run.status, loss.steps.tolist()) == ("finished", list(range(1, STEPS + 1)))
    assert loss.values.tolist() == [weights_at(step, size)[1] for step in loss.steps]
    assert not list(path.rglob(".tmp-*"))


def problems(path):
    return verify(RunFolder(path)).problems


def step_of(name):
    return int(re.match(r"step-([0-9]+)", name)[1])


@contextlib.contextmanager
def warned():
    """Yields a list, which has the messages of pillion's warnings when the block has ended."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            yield messages
        finally:
            messages += [str(each.message) for each in caught if each.category is pillion.PillionWarning]


def check_each(check, cases, most, describe=str):
    """All cases, or a seeded sample of at most so many. Reports every one that fails."""
    assert cases
    chosen = cases if most is None else random.Random(0).sample(cases, min(most, len(cases)))
    failures = []
    for case in chosen:
        try:
            check(case)
        except Exception as error:
            error.add_note(f"In the case {describe(case)}")
            failures.append(error)
    print(f"{len(chosen)} of {len(cases)} cases")
    if failures:
        raise ExceptionGroup(f"{len(failures)} of {len(chosen)} cases failed", failures)
