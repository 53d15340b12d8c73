"""`pillion.jax.guard`, and the plugins on JAX state."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState

import pillion
from pillion import EMA, Evaluate, FiniteCheck, Rollback, SkipSpikes
from pillion.frameworks.jax import framework
from pillion.jax import guard
from tests.harness import frozen
from tests.plugins.scripts import INF, NAN, events


def stepper(optimizer):
    def step(params, state, factor):
        loss, gradients = jax.value_and_grad(lambda params: factor * jnp.square(params["w"] - 1).sum())(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    return jax.jit(step, donate_argnums=(0, 1))


def train(path, optimizer, factors, plugins=(), ruined=None):
    """Returns the parameters and the optimizer's state after each step."""
    step, params = stepper(optimizer), {"w": jnp.array([-0.0, 3.0, -2.0])}
    states = []
    with pillion.Run(path, plugins=plugins) as run:
        s = run.track(params=params, opt_state=optimizer.init(params), key=jax.random.key(0))
        for number in run.steps(len(factors)):
            states.append(jax.tree.map(np.array, (s.params, s.opt_state)))
            s.params, s.opt_state, loss = step(s.params, s.opt_state, factors[number])
            s.key = jax.random.fold_in(s.key, 1)
            if number + 1 == ruined:
                s.params = {"w": s.params["w"] * NAN}
            run.log(loss=loss)
    return [*states, jax.tree.map(np.array, (s.params, s.opt_state))]


def test_a_guarded_run_equals_the_plain_one_without_its_bad_batches(tmp_path):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.cosine_decay_schedule(0.01, 30)))
    factors = [1.0] * 3 + [NAN, INF, 1e25] + [1.0] * 15 + [100.0, 1.0]
    params, state = train(tmp_path / "guarded", guard(optimizer), factors)[-1]
    plain = train(tmp_path / "plain", optimizer, [1.0] * 19)[-1]
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, rtol=1e-6), (params, state.inner_state), plain)
    assert [each.step for each in events(tmp_path / "guarded", "skip")] == [4, 5, 6, 22]
    assert pillion.open(tmp_path / "guarded").metric("guard/skips").values[[2, 3, -1]].tolist() == [0, 1, 4]


@pytest.mark.parametrize("options", [{"window": 20, "sigmas": 2}, {"threshold": 3, "norm": INF, "start_after": 30}])
def test_it_skips_what_the_plugin_skips(path, options):
    gradients = np.random.default_rng(0).lognormal(size=(100, 2)).astype(np.float32)
    gradients[50, 0] = NAN
    optimizer = guard(optax.sgd(1.0), **options)
    _, updates = jax.lax.scan(lambda state, each: optimizer.update(each, state)[::-1], optimizer.init(0.0), gradients)
    with pillion.Run(path, plugins=[SkipSpikes(**options)], defaults=False) as run:
        verdicts = [run.check(of=gradients[step]) for step in run.steps(100)]
    assert verdicts == (updates[:, 0] != 0).tolist()
    assert 2 < verdicts.count(False) < 30


def test_no_bad_update_gets_through_however_long_it_goes_on(path):
    with pytest.raises(pillion.Diverged, match=r"(?s)30 steps in a row.*--step 2"):
        train(path, guard(optax.adam(0.1)), [1.0] + [NAN] * 80, [FiniteCheck(patience=30)])
    crash = pillion.open(path).checkpoints()[-1]
    assert (crash.kind, crash.healthy) == ("crash", True)


def test_a_non_finite_update_from_a_finite_gradient_is_skipped_and_keys_survive():
    optimizer = guard(optax.chain(optax.add_noise(0.1, 0.5, key=jax.random.key(0)), optax.scale(INF)))
    state = optimizer.init(jnp.ones(2))
    updates, after = optimizer.update(jnp.ones(2), state)
    assert (updates.tolist(), frozen(after.inner_state)) == ([0, 0], frozen(state.inner_state))


def test_around_multi_steps_40_batches_with_one_skip_make_9_moves_of_the_average(path):
    factors = [NAN if step == 13 else 1.0 for step in range(40)]
    ema = EMA(of="params", decay=0.5)
    states = train(path, guard(optax.MultiSteps(optax.sgd(0.1), 4)), factors, [ema])
    average = states[0][0]["w"]
    for step in (4, 8, 12, *range(17, 41, 4)):
        average = (average + states[step][0]["w"]) / 2
    assert ema.updates == 9
    np.testing.assert_allclose(pillion.open(path).load("ema")["w"], average, rtol=1e-6)


def test_inside_multi_steps_the_error_says_where_the_guard_belongs(path):
    with pytest.raises(pillion.Diverged, match="put pillion.jax.guard around it"):
        train(path, optax.MultiSteps(guard(optax.sgd(0.1)), 2), [1.0, NAN] + [1.0] * 30)


@pytest.mark.parametrize("ready", [True, False])
def test_a_rollback_keeps_the_schedule_and_does_not_depend_on_the_devices_speed(path, monkeypatch, ready):
    monkeypatch.setattr(framework.Jax, "number", lambda self, array: framework._PendingScalar(array))
    monkeypatch.setattr(framework._PendingScalar, "ready", lambda self: ready)
    plugins = [Rollback(every=4), FiniteCheck(patience=3), EMA(of="params")]
    states = train(path, optax.adam(optax.linear_schedule(0.1, 0, 20)), [1.0] * 12, plugins, ruined=6)
    assert [(each.step, each.to_step) for each in events(path, "rollback")] == [(8, 4)]
    (params, (moments, schedule)), (anchored, (anchored_moments, _)) = states[8], states[4]
    assert frozen([params, moments]) == frozen([anchored, anchored_moments])
    assert (moments.count, schedule.count) == (4, 8)
    key = jax.random.key(0)
    for _ in range(12):
        key = jax.random.fold_in(key, 1)
    assert frozen(pillion.open(path).load("key")) == frozen(key)

    late = train(path.with_name("late"), optax.sgd(0.1), [1.0] * 12, [Rollback(), FiniteCheck(patience=3)], ruined=2)
    assert frozen(late[5][0]) == frozen(late[0][0])


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, inputs):
        return self.dropout(self.norm(self.linear(inputs)))


@nnx.jit
def nnx_step(model, optimizer, factor):
    loss, gradients = nnx.value_and_grad(lambda model: factor * jnp.square(model(jnp.eye(2)) - 1).mean())(model)
    optimizer.update(model, gradients)
    return loss


def test_nnx_objects_are_guarded_averaged_evaluated_and_rolled_back(tmp_path):
    transformation = guard(optax.adam(0.1))

    def script(path, every):
        def evaluate():
            with ema.applied():
                noisy = model(jnp.eye(2))
                model.eval()
                return {"noisy": noisy, "kernel": model.linear.kernel[0, 0]}

        model, ema = Net(), EMA(decay=0.5)
        optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)
        with pillion.Run(path, plugins=[ema, Rollback(every=3), Evaluate(fn=evaluate, every=every)]) as run:
            run.track(model=model, optimizer=optimizer)
            for step in run.steps(8):
                run.log(loss=nnx_step(model, optimizer, NAN if step == 1 else 1.0))
                if step == 4:
                    model.linear.kernel[...] *= NAN
        assert (ema.updates, optimizer.step[...], optimizer.opt_state.inner_state[0].count[...]) == (4, 8, 4)
        return pillion.open(path)

    often, never = script(tmp_path / "often", 1), script(tmp_path / "never", 100)
    assert frozen(often.load("model")) == frozen(never.load("model"))
    assert [each.step for each in events(often.path, "skip")] == [2, 6]
    assert jax.tree.structure(often.load("ema")) == jax.tree.structure(often.load("model"))
    assert often.metric("val/kernel").values[-1] == often.load("ema")["linear"]["kernel"][0, 0]


@pytest.mark.parametrize("offload", [False, True])
def test_a_train_state_averages_its_parameters_in_float32_across_a_resume(path, offload):
    step = jax.jit(lambda state: state.apply_gradients(grads={"w": jnp.ones(2, jnp.bfloat16)}), donate_argnums=0)
    optimizer = guard(optax.sgd(1.0))
    for budget in (1, 4):
        state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(2, jnp.bfloat16)}, tx=optimizer)
        with pillion.Run(path, plugins=[ema := EMA(of="state", decay=0.5, every=2, offload=offload)]) as run:
            s = run.track(state=state)
            for _ in run.steps(budget):
                s.state = step(s.state)
    with ema.applied():
        assert frozen(s.state.params) == frozen({"w": jnp.full(2, -2.5, jnp.bfloat16)})
    assert s.state.params["w"].tolist() == [-4, -4]
    assert frozen(pillion.open(path).load("ema")) == frozen({"params": {"w": jnp.full(2, -2.5, jnp.float32)}})
    assert pillion.open(path).metric("guard/skips").steps.tolist() == [1, 2, 3, 4]


def test_an_equinox_model_with_functions_for_leaves_is_averaged(path):
    for budget in (1, 2):
        model = eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(0))
        with pillion.Run(path, plugins=[ema := EMA(decay=0.5, warmup=True)]) as run:
            s = run.track(model=model)
            for _ in run.steps(budget):
                s.model = jax.tree.map(lambda leaf: leaf + 1 if eqx.is_array(leaf) else leaf, s.model)
    with ema.applied():
        np.testing.assert_allclose(s.model.layers[0].bias, model.layers[0].bias + 0.9 + 1.1 * 9 / 11, rtol=1e-6)
        assert s.model(jnp.ones(2)).shape == (1,)


def test_a_bad_option_is_refused():
    with pytest.raises(pillion.PillionError, match="window takes a whole number"):
        guard(optax.sgd(0.1), window=0)
