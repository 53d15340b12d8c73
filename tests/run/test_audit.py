"""A resume compares the steps that it computes again with the journal."""

import contextlib
import functools
import time

import numpy as np
import pytest

import pillion
from pillion.cli import show
from pillion.events import Audit
from pillion.frameworks import repeatable
from pillion.run.checkpoints.rounding import Rounding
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
            run.log(extra=total)
    return model


def audits(path):
    return [event for event in pillion.open(path).events() if isinstance(event, Audit)]


def test_a_healthy_resume_says_how_many_steps_it_reproduced(path):
    healthy = functools.partial(script, None)
    attempt(healthy, path, 17, every=10)
    outcome = attempt(healthy, path, every=10)
    assert "7 steps reproduced exactly" in outcome.output and outcome.warnings == []
    assert [(each.exact, each.steps) for each in audits(path)] == [(True, 7)]


def until_an_error(path, at):
    with pillion.Run(path, defaults=False, plugins=[pillion.Norms(every=1), pillion.Checkpoint(every=2)]) as run:
        s = run.track(w=np.ones(1))
        for step in run.steps(4):
            run.log(mean=1.0)
            1 / (step != at)
            s.w += 1
            run.log(mean=3.0)


@pytest.mark.parametrize(("errors", "is_killed"), [([3, 2], False), ([2, 3], False), ([2, 3], True)])
def test_a_step_that_an_error_cut_short_is_no_difference(path, errors, is_killed, recwarn):
    """Its means lack their later terms, and its norms the update."""
    for at in errors:
        with pytest.raises(ZeroDivisionError):
            until_an_error(path, at)
        if is_killed:  # as by a launcher, while the crash's checkpoint is written
            journal = max(path.glob("attempts/*/events.jsonl"))
            journal.write_bytes(b"".join(journal.read_bytes().splitlines(keepends=True)[:-1]))
            journal.with_suffix(".index").unlink()
    until_an_error(path, None)
    assert ([str(each.message) for each in recwarn], pillion.open(path).step) == ([], 4)


def test_steps_from_before_the_first_checkpoint_are_audited_too(path):
    attempt(functools.partial(script, None), path, 3, every=10)
    assert "3 steps reproduced exactly" in attempt(functools.partial(script, None), path, every=10).output


@pytest.mark.parametrize(
    ("flaw", "config", "cause"),
    [
        ("local", 1, "state that is not tracked"),
        ("local", 2, "config changed"),
    ],
)
def test_a_difference_is_reported_with_its_step_metric_size_and_likely_cause(path, flaw, config, cause):
    flawed = functools.partial(script, flaw)
    attempt(flawed, path, 17, every=10, config={"a": 1})
    (warning,) = attempt(flawed, path, every=10, config={"a": config}, allow_change=["a"]).warnings
    assert "at step 11, extra is" in warning and "a difference of" in warning and cause in warning
    assert [(each.exact, each.step) for each in audits(path)] == [(False, 11)]


def cut_short(path, end, metrics, **options):
    """A start that fails after step `end`. All but the first resume from step 10."""
    with (
        contextlib.suppress(ZeroDivisionError),
        pillion.Run(path, plugins=[pillion.Checkpoint(every=10)], **options) as run,
    ):
        s = run.track(w=np.zeros(1))
        for step in run.steps(20):
            s.w += 1 / (step < end)
            run.log(metrics(step + 1))


def jitter(size):
    return lambda step: {"loss": 0.7 * (1 + size * (-1) ** step)}


def test_rounding_gets_one_calm_line_in_a_runs_life(path, capsys):
    for size in (0, 1e-7, 2e-7):
        cut_short(path, 18, jitter(size))
    assert capsys.readouterr().err.count("differ by as little as rounding: at step 11, loss is 0.69999993") == 1
    assert [(each.exact, each.step) for each in audits(path)] == [(False, 11)]


@pytest.mark.parametrize(("size", "colour"), [(1e-7, "dim"), (1e-2, "red")])
@pytest.mark.filterwarnings("ignore:The resume is not exact")
def test_only_more_than_rounding_is_shown_as_a_failure(path, monkeypatch, size, colour):
    for each in (0, size):
        cut_short(path, 18, jitter(each))
    cells, cell = [], show.cell
    monkeypatch.setattr(show, "cell", lambda *given, **named: cells.append(given) or cell(*given, **named))
    show.command(str(path))
    assert ("audit", colour) in cells


@pytest.mark.parametrize(
    ("step", "again"),
    [
        pytest.param(11, jitter(1e-4), id="too large"),
        pytest.param(15, lambda step: {"loss": 0.7 + 1e-8 * (step - 10)}, id="a steady drift"),
        pytest.param(16, lambda step: jitter(1e-7 if step < 16 else 1e-2)(step), id="a jump behind rounding"),
        pytest.param(11, lambda step: {"tokens": 10**7 + 1}, id="a count"),
        pytest.param(11, lambda step: {"lr/own": 0.1 + 1e-9}, id="a learning rate"),
        pytest.param(12, lambda step: jitter(1e-7 if step < 12 else np.inf)(step), id="not finite"),
    ],
)
def test_lost_state_is_not_taken_for_rounding(path, step, again):
    cut_short(path, 18, lambda step: {"loss": 0.7, "tokens": 10**7, "lr/own": 0.1})
    with pytest.warns(pillion.PillionWarning, match=f"not exact: at step {step}, .* state that is not tracked"):
        cut_short(path, 18, again)


def test_nothing_is_rounding_once_kernels_are_repeatable_or_the_config_has_changed(path, monkeypatch):
    cut_short(path, 18, jitter(0), config={"a": 1})
    with pytest.warns(pillion.PillionWarning, match="config changed"):
        cut_short(path, 18, jitter(1e-7), config={"a": 2}, allow_change=["a"])
    monkeypatch.setattr(repeatable, "_is_on", True)
    with pytest.warns(pillion.PillionWarning, match="not exact"):
        cut_short(path, 18, jitter(2e-7), config={"a": 2})


def test_on_an_accelerator_only_the_first_step_that_differs_and_the_rates_are_judged():
    rounding = Rounding(11, "loss", on_cpu=False)
    assert rounding.explains(11, "loss", 2.5, 2.5001, 2.5) and rounding.explains(12, "accuracy", 0.5, 0.75, 0.5)
    assert not rounding.explains(11, "loss", 2.5, 2.51, 2.5) and not rounding.explains(19, "lr/adam", 0.1, 0.05, 0.1)
