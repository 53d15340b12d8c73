import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import pillion
from pillion.activations import reader
from tests import toys
from tests.harness import assert_exact


def script(run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    for epoch in run.epochs(3):
        for batch in run.batches(toys.noisy_loader()):
            pillion.capture(step=np.array(run.step + 1))
            toys.update(run, model, optimizer, batch)
            here(run.step)
        pillion.capture(step=np.array(-1))
        here(f"tail {epoch}")
    return model


@pytest.mark.parametrize(("every", "steps"), [(4, [4, 8, 12]), ("1 epoch", [5, 9]), ([7, "2 epochs"], [7, 9])])
def test_each_scheduled_step_is_captured_once_across_kills_and_the_numbers_stay(path, every, steps):
    plugins = [pillion.Checkpoint(every=[5, "2 epochs"]), pillion.Capture(every=every, include=["step", "0"])]
    assert_exact(script, path, [4, 7, 8], plugins=plugins)
    captures = pillion.open_captures(path)
    assert captures.steps == captures["0"].steps == [int(value) for value in captures["step"]] == steps
    assert list(captures.at(steps[0])) == ["step", "0"]
    assert captures.at(steps[0])["0"][0].shape == (2, 8)
    with pytest.raises(pillion.PillionError, match=f"Its steps are: {steps[0]}"):
        captures.at(1)


def test_an_empty_file_that_a_kill_left_is_no_loss_once_its_step_is_captured_again(path):
    empty = path / "captures" / "step-00000002" / "0001.capture"

    def train(steps):
        with pillion.Run(path, plugins=[pillion.Capture(every=1)]) as run:
            for step in run.steps(steps):
                pillion.capture(step=np.array(step))

    train(1)
    empty.parent.mkdir()
    empty.touch()
    with pytest.warns(pillion.PillionWarning, match="cut short before its first value"):
        assert pillion.open_captures(path).steps == [1]
    assert len(list(reader.damage(path / "captures"))) == 1
    train(2)
    assert pillion.open_captures(path).steps == [1, 2]
    assert not list(reader.damage(path / "captures"))


def test_a_jitted_step_is_captured(path):
    @jax.jit
    def update(x):
        pillion.capture(x=x)
        return x + 1

    with pillion.Run(path, plugins=[pillion.Capture(every=2)]) as run:
        s = run.track(x=jnp.ones(()))
        for _ in run.steps(5):
            s.x = update(s.x)
    assert [float(value) for value in pillion.open_captures(path / "captures")["x"]] == [2, 4]


def test_several_models_are_told_apart_by_their_tracked_names(path):
    with pillion.Run(path, plugins=[pillion.Capture(every=1, include="*.4")]) as run:
        s = run.track(student=toys.net(), teacher=toys.net())
        for _ in run.steps(1):
            s.teacher(torch.ones(2, 4)) - s.student(torch.ones(2, 4))
    assert list(pillion.open_captures(path)) == ["teacher.4", "student.4"]


def test_a_schedule_that_captures_nothing_warns_once(path):
    plugins = [pillion.Capture(every=1)]
    with pytest.warns(pillion.PillionWarning, match="include=") as caught, pillion.Run(path, plugins=plugins) as run:
        toys.train(run, 3)
    assert len(caught) == 1


def test_a_folder_that_cannot_be_written_does_not_end_training(path):
    plugins = [pillion.Capture(every=1)]
    with pillion.Run(path, plugins=plugins) as run:
        (path / "captures").write_text("in the way")
        with pytest.warns(pillion.PillionWarning, match="Training goes on"):
            toys.train(run, 3)
    assert pillion.open(path).step == 3


def test_two_schedules_in_one_step_leave_compiled_code_compiled(path):
    compiled_calls = []
    model = torch.compile(toys.net(), backend=lambda graph, _: lambda *args: compiled_calls.append(1) or graph(*args))
    plugins = [pillion.Capture(every=2, include="0"), pillion.Capture(every=4, include="4")]
    with pillion.Run(path, plugins=plugins) as run:
        run.track(model=model)
        for _ in run.steps(5):
            model(torch.ones(2, 4))
    assert {name: values.steps for name, values in pillion.open_captures(path).items()} == {"0": [2, 4], "4": [4]}
    assert len(compiled_calls) == 3


def test_a_step_that_an_error_cuts_short_is_not_reported_as_empty(path):
    with pytest.raises(ZeroDivisionError), pillion.Run(path, plugins=[pillion.Capture(every=1)]) as run:
        for _ in run.steps(2):
            pillion.capture(value=1 / 0)
    assert [each.message for each in pillion.open(path).events() if each.type == "notice"] == []
