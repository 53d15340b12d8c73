"""With every guard on, a kill changes nothing; with only observers, pillion changes nothing."""

import signal

import jax
import jax.numpy as jnp
import optax
import pytest
import torch

import pillion
from pillion import EMA, Average, EarlyStopping, Evaluate, KeepBest, Rollback, SkipSpikes, StopIf, TimeLimit, Watchdog
from tests import toys
from tests.harness import frozen, history_of, in_child, reference, seed_everything, sigkill, sigkill_once_saved
from tests.plugins.scripts import NAN, events, regressor, saved


def planned(run):
    """A score that stops improving at step 14."""
    return -min(run.step, 14)


def guards(ema, evaluate, every):
    return [
        pillion.Checkpoint(every=every, keep=1),
        pillion.FiniteCheck(patience=3),
        SkipSpikes(window=4),
        StopIf(metric="loss", above=1e4, times=4, fail=True),
        Rollback(every=4),
        ema,
        Evaluate(fn=evaluate, every=2),
        Average(into="val/mean", of=["val/loss", "val/planned"]),
        KeepBest(metric="val/mean", mode="min", k=2),
        KeepBest(metric="val/loss", mode="max"),
        EarlyStopping(metric="val/planned", mode="min", patience=3),
        TimeLimit(after="1 h"),
        Watchdog(after="1 h"),
    ]


def in_torch(path, every, here):
    def evaluate():
        with ema.applied():
            losses = [toys.loss_of(model.eval(), batch) for batch in toys.noisy_loader(4)]
        return {"loss": losses, "planned": planned(run)}

    (model, optimizer), loader, ema = regressor(), toys.noisy_loader(10), EMA(decay=0.8, warmup=True, every=2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
    with pillion.Run(path, plugins=guards(ema, evaluate, every)) as run:
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        for _ in run.epochs(10):
            for batch in run.batches(loader):
                optimizer.zero_grad()
                loss = toys.loss_of(model, batch) * {2: NAN, 6: 1e3}.get(run.step, 1)
                loss.backward()
                if run.check(loss):
                    optimizer.step()
                model[2].weight.data.mul_({9: 1e30, 16: NAN}.get(run.step, 1))
                run.log(loss=loss)
                here(run)
            scheduler.step()


def in_jax(path, every, here):
    def evaluate():
        with ema.applied():
            return {"loss": jnp.square(s.model["w"]), "planned": planned(run)}

    @jax.jit
    def update(params, state, key, factor, blow):
        key, noise = jax.random.split(key)
        loss, gradients = jax.value_and_grad(
            lambda params: factor * jnp.square(params["w"] - jax.random.uniform(noise, (3,))).sum()
        )(params)
        updates, state = optimizer.update(gradients, state)
        return {"w": optax.apply_updates(params, updates)["w"] * blow}, state, key, loss

    jax.config.update("jax_compilation_cache_dir", str(path.parent / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    optimizer = pillion.jax.guard(optax.adam(optax.linear_schedule(0.1, 0, 40)), window=4)
    params, ema = {"w": jnp.array([2.0, 3.0, 4.0])}, EMA(decay=0.8, warmup=True, every=2)
    with pillion.Run(path, plugins=guards(ema, evaluate, every)) as run:
        s = run.track(model=params, optimizer=optimizer.init(params), key=jax.random.key(0))
        for step in run.steps(50):
            factor, blow = {2: NAN, 6: 100.0}.get(step, 1.0), {9: 1e30, 16: NAN}.get(step, 1.0)
            s.model, s.optimizer, s.key, loss = update(s.model, s.optimizer, s.key, factor, blow)
            run.log(loss=loss)
            here(run)


def attempt(script, path, every, at=None, how=None):
    seed_everything()
    script(path, every, lambda run: run.step == at and how(run))
    history = pillion.open(path)
    return {
        "step": history.step,
        "state": [frozen(history.load(part, framework="numpy")) for part in ("model", "optimizer", "ema")],
        "skips": [each.step for each in events(path, "skip")],
        "rollbacks": [(each.step, each.to_step) for each in events(path, "rollback")],
        "best": [
            (each.step, each.labels, frozen(history.load("ema", each, framework="numpy")))
            for each in saved(path, "best")
        ],
        "metrics": history_of(path, ["loss", "guard/skips", "val/loss", "val/mean"]),
    }


@pytest.mark.parametrize(
    ("script", "stop", "rounds"),
    [
        (in_torch, 22, [(1, range(22), sigkill_once_saved), (7, range(1, 22, 3), sigkill)]),
        (in_jax, 20, [(1, [3, 11, 18], sigkill_once_saved), (7, [13, 19], sigkill)]),
    ],
    ids=["torch", "jax"],
)
def test_kills_change_no_weight_skip_rollback_best_or_stop(tmp_path, script, stop, rounds):
    whole = in_child(attempt, script, tmp_path / "whole", 1000)
    assert (whole.code, whole.warnings) == (0, []), whole.output
    assert whole.value["skips"][:2] == [3, 7]
    assert [anchor for _, anchor in whole.value["rollbacks"]] == [8, 16]
    assert whole.value["step"] == stop
    assert len(whole.value["best"]) >= 2
    for every, steps, how in rounds:
        path = tmp_path / f"every-{every}"
        for step in steps:
            killed = in_child(attempt, script, path, every, step, how)
            assert killed.code == -signal.SIGKILL, killed.output
            assert not [each for each in killed.warnings if "non-finite" not in each]
        last = in_child(attempt, script, path, every)
        assert last.value == whole.value, last.output


def plain(run, here, model=None):
    model, optimizer = model or toys.learner()
    run.track(model=model, optimizer=optimizer)
    for _ in run.epochs(3):
        for batch in run.batches(toys.noisy_loader()):
            toys.update(run, model, optimizer, batch)
    return model, optimizer, torch.rand(1)


def test_plugins_that_only_observe_leave_the_weights_of_the_plain_loop(path):
    def evaluate():
        with ema.applied():
            losses = [toys.loss_of(learner[0].eval(), batch) for batch in toys.noisy_loader(4)]
        return {"loss": losses, "planned": -run.step}

    seed_everything()
    learner, ema = toys.learner(), EMA()
    plugins = [each for each in guards(ema, evaluate, 3) if not isinstance(each, SkipSpikes)]
    with pillion.Run(path, plugins=[*plugins, SkipSpikes()]) as run:
        state = plain(run, None, learner)
    assert frozen(state) == reference(plain).state
