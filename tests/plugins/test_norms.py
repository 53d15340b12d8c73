"""Gradient and weight norms and weight histograms, against the frameworks' own figures."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.training.train_state import TrainState

import pillion
from pillion.events import Media, Metrics
from pillion.jax import guard
from tests import toys
from tests.harness import assert_exact


def monitored(path, *plugins):
    return pillion.Run(path, plugins=plugins, defaults=False)


def at_step(path, step):
    events = [each for each in pillion.open(path).events() if type(each) is Metrics and each.step == step]
    return {name: value for event in events for name, value in event.values.items()}


def sizes(kind, named, order=2):
    named = {name: np.asarray(each, np.float64).ravel() for name, each in named.items()}
    named = {f"/{name}": each for name, each in named.items()} | {"": np.concatenate(list(named.values()))}
    norms = {f"{kind}/norm{name}": np.linalg.norm(each, order) for name, each in named.items()}
    return norms | {f"{kind}/max{name}": np.abs(each).max() for name, each in named.items()}


@pytest.mark.parametrize(("checks", "order"), [(True, 2), (False, 2), (False, 1), (True, math.inf)])
def test_torch_norms_leave_out_buffers_and_count_tied_weights_once(path, checks, order):
    model = toys.net()
    model.register_buffer("mask", torch.full((2,), -math.inf))
    model[4].twin = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    with monitored(path, pillion.Norms(every=1, norm=order)) as run:
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(2):
            optimizer.zero_grad()
            toys.loss_of(model, toys.random_batch()).backward()
            gradients = {f"model.{name}": each.grad.clone() for name, each in model.named_parameters()}
            if checks and run.check():
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            optimizer.step()
    weights = {f"model.{name}": each.detach() for name, each in model.named_parameters()}
    assert at_step(path, 2) == pytest.approx(sizes("grad", gradients, order) | sizes("weight", weights, order), 1e-5)


@pytest.mark.parametrize("checks", [True, False])
def test_the_loss_scale_is_taken_out(path, checks):
    weight = torch.ones(4, requires_grad=True)
    optimizer, scaler = torch.optim.Adam([weight], fused=not checks), torch.amp.GradScaler("cpu")
    with monitored(path, pillion.Norms(per_tensor=False, weights=False)) as run:
        run.track(weight=weight, optimizer=optimizer, scaler=scaler)
        for _ in run.steps(1):
            scaler.scale(3 * weight.sum()).backward()
            assert not checks or run.check()
            scaler.step(optimizer)
            scaler.update()
    assert at_step(path, 1) == {"grad/norm": 6, "grad/max": 3}


def test_two_optimizers_make_one_total_and_a_skipped_update_is_seen(path):
    a, b = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
    first, second = torch.optim.SGD([a], 0.1), torch.optim.SGD([b], 0.1)
    with monitored(path, pillion.Norms(every=1), pillion.FiniteCheck()) as run:
        run.track(a=a, b=b, first=first, second=second)
        for step in run.steps(2):
            for weight, optimizer, slope in ((a, first, 3), (b, second, math.nan if step else 4)):
                (slope * weight).sum().backward()
                if run.check(of=optimizer):
                    optimizer.step()
                optimizer.zero_grad()
    assert (at_step(path, 1)["grad/norm"], at_step(path, 2)["grad/norm/a"]) == (5, 3)
    assert math.isnan(at_step(path, 2)["grad/norm"]) and math.isnan(at_step(path, 2)["grad/max"])


def test_the_schedule_holds_and_waits_for_an_update(path):
    model, optimizer = toys.learner()
    with monitored(path, pillion.Norms(every=4)) as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(9):
            toys.loss_of(model, toys.random_batch()).backward()
            if step % 3 == 2:
                optimizer.step()
    assert pillion.open(path).metric("weight/norm").steps.tolist() == [1, 4, 8]
    assert pillion.open(path).metric("grad/norm").steps.tolist() == [3, 6, 9]


def test_a_norm_that_the_script_has_is_logged_as_it_is(path):
    with monitored(path, pillion.Norms()) as run:
        for _ in run.steps(1):
            run.check(grad_norm=jnp.float32(7))
    assert at_step(path, 1) == {"grad/norm": 7}


def test_jax_gradients_come_from_the_check(path):
    params, gradients = {"w": jnp.ones((2, 2)), "b": jnp.ones(2)}, {"w": jnp.full((2, 2), -2.0), "b": jnp.arange(2.0)}
    with monitored(path, pillion.Norms(weights=False)) as run:
        s = run.track(params=params)
        for _ in run.steps(1):
            run.check(of=gradients)
            s.params = gradients
    assert at_step(path, 1) == pytest.approx(sizes("grad", gradients))


def _optax():
    params = {"w": jnp.arange(3.0)}
    return {"params": params, "adam": guard(optax.adam(0.1)).init(params)}, {"params.w": params["w"]}


def _train_state():
    state = TrainState.create(apply_fn=None, params={"w": jnp.arange(3.0)}, tx=optax.adam(0.1))
    return {"state": state, "more": {"batch_stats": {"mean": jnp.ones(3)}}}, {"state.params.w": state.params["w"]}


def _nnx():
    model = nnx.BatchNorm(3, use_bias=False, rngs=nnx.Rngs(0))
    things = {"model": model, "optimizer": nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)}
    return things, {"model.scale": model.scale[...]}


def _equinox():
    model = eqx.nn.Linear(2, 2, use_bias=False, key=jax.random.key(0))
    return {"model": model, "adam": optax.adam(0.1).init(model)}, {"model.weight": model.weight}


def _numpy():
    return {"w": np.arange(3.0)}, {"w": np.arange(3.0)}


@pytest.mark.parametrize("build", [_optax, _train_state, _nnx, _equinox, _numpy])
def test_weights_are_parameters_and_not_optimizer_state(path, build):
    things, weights = build()
    with monitored(path, pillion.Norms(), pillion.Histograms(bins=5)) as run:
        s = run.track(**things, count=np.zeros(1, int))
        for _ in run.steps(1):
            s.count += 1
    assert at_step(path, 1) == pytest.approx(sizes("weight", weights))
    found = [each.name for each in pillion.open(path).events() if isinstance(each, Media)]
    assert found == [f"weight/histogram/{name}" for name in weights]


def test_histograms_of_the_chosen_weights_are_logged_on_schedule(path):
    model, optimizer = toys.learner()
    with monitored(path, pillion.Histograms(every=3, include="*.0.weight")) as run:
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(6):
            toys.update(run, model, optimizer, toys.random_batch())
    events = [each for each in pillion.open(path).events() if isinstance(each, Media)]
    assert [(each.step, each.name) for each in events] == [(at, "weight/histogram/model.0.weight") for at in (1, 3, 6)]
    counts, edges = np.histogram(model[0].weight.detach().double(), 64)
    assert events[-1].data == {"min": edges[0], "max": edges[-1], "counts": counts.tolist(), "nan": 0, "inf": 0}


def test_a_glob_that_matches_nothing_is_reported(path):
    warns = pytest.warns(pillion.PillionWarning, match="matches no tracked weight. There are: model.0.weight")
    with warns, monitored(path, pillion.Histograms(include="head.*")) as run:
        toys.train(run, 1)


def observed(run, here):
    return toys.over(toys.noisy_loader, run, here, epochs=2)


def test_all_monitors_together_change_no_number(path):
    plugins = [pillion.Checkpoint(every=3), pillion.MetricsTable(), pillion.Progress(every=1)]
    plugins += [kind(every=1) for kind in (pillion.Norms, pillion.Histograms, pillion.Throughput, pillion.SystemStats)]
    assert_exact(observed, path, [4], plugins=plugins)
    steps = [each.step for each in pillion.open(path).events() if getattr(each, "name", "").endswith("4.bias")]
    assert steps == list(range(1, 9))
