"""An `Accelerator` in a loop of one's own."""

import functools

from accelerate import Accelerator

from tests.script.trying import learner, three_starts


def accumulates(run, *, window, tracks):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=window)
    model, optimizer, loader = accelerator.prepare(*learner())
    run.track(model=model, optimizer=optimizer, **({"accelerator": accelerator} if tracks else {}))
    for x in run.batches(loader, epochs=3):
        with accelerator.accumulate(model):
            accelerator.backward(model(x).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    return model


def test_its_place_in_the_window_comes_back(tmp_path):
    whole, first, resumed = three_starts(functools.partial(accumulates, window=4, tracks=True), tmp_path)
    assert resumed == whole and first.warnings == whole.warnings == []


def test_one_that_accumulates_is_named_if_it_is_not_tracked(tmp_path):
    whole, first, resumed = three_starts(functools.partial(accumulates, window=4, tracks=False), tmp_path)
    (warning,) = first.warnings
    assert "run.track(accelerator=accelerator)" in warning and resumed.state != whole.state


def test_one_that_does_not_accumulate_has_nothing_to_track(tmp_path):
    whole, first, resumed = three_starts(functools.partial(accumulates, window=1, tracks=False), tmp_path)
    assert resumed == whole and first.warnings == []
