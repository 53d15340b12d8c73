"""A resume compares the steps that it computes again with the journal."""

import functools
import os
import time

import pytest

import pillion
from pillion.events import Audit
from tests import toys
from tests.harness import attempt


def script(flaw, run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    total = 0.0
    for step in run.steps(20):
        here(step)
        loss = toys.update(run, model, optimizer, toys.random_batch()).item()
        total += loss
        run.log(step_time=time.time())
        if flaw:
            run.log(extra={"local": total, "rounding": loss + os.getpid() * 1e-14}[flaw])
    return model


def audits(path):
    return [event for event in pillion.open(path).events() if isinstance(event, Audit)]


def test_a_healthy_resume_says_how_many_steps_it_reproduced(path):
    healthy = functools.partial(script, None)
    attempt(healthy, path, 17, every=10)
    outcome = attempt(healthy, path, every=10)
    assert "7 steps reproduced exactly" in outcome.output and outcome.warnings == []
    assert [(each.exact, each.steps) for each in audits(path)] == [(True, 7)]


def test_steps_from_before_the_first_checkpoint_are_audited_too(path):
    attempt(functools.partial(script, None), path, 3, every=10)
    assert "3 steps reproduced exactly" in attempt(functools.partial(script, None), path, every=10).output


@pytest.mark.parametrize(
    ("flaw", "config", "cause"),
    [
        ("local", 1, "state that is not tracked"),
        ("rounding", 1, "non-deterministic kernel"),
        ("local", 2, "config changed"),
    ],
)
def test_a_difference_is_reported_with_its_step_metric_size_and_likely_cause(path, flaw, config, cause):
    flawed = functools.partial(script, flaw)
    attempt(flawed, path, 17, every=10, config={"a": 1})
    (warning,) = attempt(flawed, path, every=10, config={"a": config}, allow_change=["a"]).warnings
    assert "at step 11, extra is" in warning and "a difference of" in warning and cause in warning
    assert [(each.exact, each.step) for each in audits(path)] == [(False, 11)]
