"""Optimizers that hold others, or keep state outside `state`."""

import copy
import functools

import pytest
import torch
from accelerate import Accelerator
from prodigyopt import Prodigy
from torch.optim import SGD, Adam, Optimizer

import pillion
from pillion.frameworks.torch import nesting
from tests import toys
from tests.frameworks.optimizers import WRAPPERS, Lookahead, Sharp, accelerated, step
from tests.harness import frozen
from tests.plugins.scripts import NAN, backward, events, regressor
from tests.roundtrip import assert_exact_after_pauses


def script(kind, run, here, both=False):
    model = toys.net()
    optimizer = WRAPPERS[kind](model.parameters())
    innermost = list(nesting.nested(optimizer).values())[-1]
    scheduler = torch.optim.lr_scheduler.StepLR(innermost, 3, 0.5)
    run.track(model=model, optimizer=optimizer, scheduler=scheduler, **({"inner": innermost} if both else {}))
    for _ in run.epochs(2):
        for batch in run.batches(toys.noisy_loader(10)):
            optimizer.zero_grad()
            toys.loss_of(model, batch).backward()
            step(optimizer)
            scheduler.step()
            here(run.step)
    return model


@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_resumes_exactly(kind, path):
    assert_exact_after_pauses(functools.partial(script, kind), path, [3, 6])


@pytest.mark.parametrize("kind", ["sam", "sam that relinks", "accelerate"])
def test_the_inner_optimizer_may_be_tracked_too(kind, path):
    assert_exact_after_pauses(functools.partial(script, kind, both=True), path, [3, 6])


@pytest.mark.parametrize("kind", WRAPPERS)
def test_each_update_of_a_wrapper_counts_once_and_moves_the_average(kind, path):
    model, optimizer = regressor(lambda params, lr: WRAPPERS[kind](params))
    ema, expected = pillion.EMA(decay=0.5), model[0].weight.detach().clone()
    with pillion.Run(path, plugins=[ema]) as run:
        run.track(model=model, optimizer=optimizer, expected=expected)
        for index in run.steps(7):
            backward(model)
            if index != 2:
                step(optimizer)
                expected.lerp_(model[0].weight.detach(), 0.5)
    assert ema.updates == 6
    assert torch.equal(pillion.open(path).load("ema")["0.weight"], expected)


def test_a_step_that_accelerate_holds_back_is_no_update(path):
    accelerator, ema = Accelerator(cpu=True, gradient_accumulation_steps=3), pillion.EMA()
    model, optimizer = accelerator.prepare(*regressor())
    with pillion.Run(path, plugins=[ema]) as run:
        run.track(model=model, optimizer=optimizer, accelerator=accelerator)
        for _ in run.steps(6):
            with accelerator.accumulate(model):
                backward(model)
                optimizer.step()
    assert ema.updates == 2


def test_a_wrapper_does_not_store_the_moments_twice(tmp_path):
    def size(name, wrap):
        model = torch.nn.Linear(256, 256)
        optimizer = wrap(Adam(model.parameters()))
        with pillion.Run(tmp_path / name) as run:
            run.track(model=model, optimizer=optimizer)
            for _ in run.steps(1):
                model(torch.ones(256)).sum().backward()
                optimizer.step()
        return events(tmp_path / name, "saved")[-1].size

    assert size("wrapped", accelerated) < 1.1 * size("plain", lambda each: each)


def test_a_link_back_to_the_wrapper_is_not_followed(path):
    model, optimizer = regressor(lambda params, lr: Sharp(params))
    optimizer.inner.owner = optimizer
    assert nesting.nested(optimizer) == {"": optimizer, "inner": optimizer.inner}
    with pillion.Run(path, plugins=[ema := pillion.EMA()]) as run:
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(2):
            backward(model)
            step(optimizer)
    assert ema.updates == 2


def test_counting_goes_on_after_a_step_that_raised(path):
    model, optimizer = regressor()
    with pillion.Run(path, plugins=[ema := pillion.EMA()]) as run:
        run.track(model=model, optimizer=optimizer)
        for index in run.steps(4):
            backward(model)
            if index == 1:
                with pytest.raises(ZeroDivisionError):
                    optimizer.step(lambda: 1 / 0)
            else:
                optimizer.step()
    assert ema.updates == 3


class Bare(Optimizer):
    def __init__(self, params, lr):
        self.param_groups, self.state, self.defaults = [{"params": list(params), "lr": lr}], {}, {}

    def step(self):
        for each in self.param_groups[0]["params"]:
            each.data.sub_(each.grad, alpha=0.01)


def test_an_optimizer_that_takes_no_hooks_is_named_and_the_average_follows_the_weights(path):
    model, optimizer = regressor(Bare)
    with pillion.Run(path, plugins=[ema := pillion.EMA()]) as run:
        with pytest.warns(pillion.PillionWarning, match="updates of optimizer: Bare takes no step hooks"):
            run.track(model=model, optimizer=optimizer)
        for _ in run.steps(3):
            backward(model)
            optimizer.step()
    assert ema.updates == 3


def idle(path, move):
    model, optimizer = regressor(SGD)
    with pillion.Run(path, plugins=[pillion.EMA()]) as run:
        run.track(model=model, optimizer=optimizer)
        for index in run.steps(40):
            move(model, index)


def test_an_average_that_updates_go_around_says_so(tmp_path):
    idle(tmp_path / "set up in its first step", lambda model, index: model[0].bias.data.add_(index == 0))
    with pytest.warns(pillion.PillionWarning, match=r"still at the first weights.*step\(\) of optimizer"):
        idle(tmp_path / "trained by hand", lambda model, index: model[0].bias.data.add_(1))


def rolled_back(path, model, optimizer, look):
    """What `look` gave at the anchor of step 4, and after the rollback that the ruin in step 7 leads to."""
    seen = {}
    with pillion.Run(path, plugins=[pillion.Rollback(every=4), pillion.FiniteCheck(patience=1)]) as run:
        run.track(model=model, optimizer=optimizer)
        for index in run.steps(12):
            seen[index] = copy.deepcopy(look())
            if run.check(backward(model)):
                step(optimizer)
            if index == 5:
                optimizer.param_groups[0]["lr"] = 0.5
            if index == 6:
                model[0].weight.data.fill_(NAN)
    [event] = events(path, "rollback")
    assert event.to_step == 4
    assert frozen(seen[6]) != frozen(seen[4])
    assert optimizer.param_groups[0]["lr"] == 0.5
    return frozen(seen[4]), frozen(seen[event.step])


@pytest.mark.parametrize("wrap", [lambda each: each, accelerated, Lookahead], ids=["plain", "accelerate", "lookahead"])
def test_a_rollback_takes_back_the_step_size_of_prodigy_and_keeps_the_rate(wrap, path):
    model, inner = regressor(Prodigy, lr=1.0, d0=1e-3)

    def look():
        return {key: each for key, each in inner.param_groups[0].items() if key not in ("params", "lr")}

    anchor, after = rolled_back(path, model, wrap(inner), look)
    assert after == anchor
    assert after["k"] == 4


@pytest.mark.parametrize("kind", ["sam", "lookahead", "pair", "fabric"])
def test_a_rollback_reaches_all_that_a_wrapper_holds(kind, path):
    model, optimizer = regressor(lambda params, lr: WRAPPERS[kind](params))

    def look():
        tables = [getattr(each, "state", {}) for each in nesting.nested(optimizer).values()]
        tables.append(getattr(optimizer, "slow", {}))
        return [[table.get(each) for each in model.parameters()] for table in tables], getattr(optimizer, "count", 0)

    anchor, after = rolled_back(path, model, optimizer, look)
    assert after == anchor
