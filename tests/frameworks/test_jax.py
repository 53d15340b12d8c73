"""JAX state: any pytree, with all that decides whether `jit` compiles again."""

import functools
import subprocess
import sys
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.training.train_state import TrainState
from jax.example_libraries import optimizers
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pillion
from pillion.store import streams
from tests.harness import PlainRun, assert_exact, frozen, in_child
from tests.roundtrip import restore, save


def described(tree):
    """The structure, and each leaf's bits, weak type and placement."""
    leaves, structure = jax.tree.flatten(tree)
    traits = [(each.aval, each.committed, each.sharding) if isinstance(each, jax.Array) else None for each in leaves]
    return structure, frozen(leaves), traits


def assert_resumes(script, path, at=6, steps=9):
    expected = described(script(PlainRun(), steps))
    for budget in (at, steps):
        with pillion.Run(path) as run:
            result = script(run, budget)
    assert described(result) == expected


OPTIMIZERS = {
    "multi_steps": optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1)), 4),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(optax.cosine_decay_schedule(0.1, 9)),
    "masked": optax.chain(optax.masked(optax.adam(0.1), {"w": True, "b": False, "none": None}), optax.identity()),
    "partition": optax.partition(
        {"a": optax.sgd(0.1, 0.9), "b": optax.set_to_zero()}, {"w": "a", "b": "b", "none": None}
    ),
}


def initial():
    return {"w": jnp.ones((3, 2)), "b": jnp.zeros(2, jnp.bfloat16), "none": None}


def loss_of(params, key):
    return jnp.square(jax.random.normal(key, (4, 3)) @ params["w"] + params["b"] - 1).mean()


def make_step(optimizer):
    @functools.partial(jax.jit, donate_argnums=(0, 1, 2))
    def step(params, state, key):
        key, now = jax.random.split(key)
        loss, grads = jax.value_and_grad(loss_of)(params, now)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, key, loss

    return step


def with_optax(optimizer, step, run, steps, here=lambda _: None):
    s = run.track(params=initial(), opt_state=optimizer.init(initial()), key=jax.random.key(0))
    for index in run.steps(steps):
        s.params, s.opt_state, s.key, loss = step(s.params, s.opt_state, s.key)
        run.log(loss=loss, corner=s.params["w"][0, 0])
        here(index)
    return s.params, s.opt_state, s.key


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optax_states_with_donation_and_no_second_compilation(name, path):
    step = make_step(OPTIMIZERS[name])
    with_optax(OPTIMIZERS[name], step, PlainRun(), 9)
    compiled = step._cache_size()
    assert_resumes(functools.partial(with_optax, OPTIMIZERS[name], step), path)
    assert step._cache_size() == compiled


def with_example_optimizer(run, steps):
    """Its state is a named tuple that holds tree definitions."""
    init, update, params_of = optimizers.adam(0.1)
    s = run.track(state=init(initial()))
    for step in run.steps(steps):
        s.state = update(step, jax.grad(loss_of)(params_of(s.state), jax.random.key(step)), s.state)
    return s.state


def test_the_optimizers_that_come_with_jax(path):
    assert_resumes(with_example_optimizer, path)


def killed_with_optax(run, here):
    optimizer = OPTIMIZERS["multi_steps"]
    return jax.tree.leaves(with_optax(optimizer, make_step(optimizer), run, 9, here))


def test_real_kills(path):
    assert_exact(killed_with_optax, path, [7], every=3)


def test_a_save_in_flight_keeps_the_values_that_the_next_step_donates(path, monkeypatch):
    go_on, write = threading.Event(), streams.write
    monkeypatch.setattr(streams, "write", lambda *args: go_on.wait(60) and write(*args))
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=3)]) as run:
        s = run.track(x=jnp.zeros(1000))
        for index in run.steps(5):
            before, s.x = s.x, step(s.x)
            assert before.is_deleted()
            if index == 4:
                go_on.set()
    assert pillion.open(path).load("x", at=3).tolist() == [3] * 1000


def test_state_that_was_donated_and_not_replaced_is_named(path):
    with pytest.raises(pillion.PillionError, match="params.w was donated"), pillion.Run(path) as run:
        s = run.track(params={"w": jnp.zeros(3)})
        for _ in run.steps(1):
            jax.jit(lambda tree: jax.tree.map(jnp.cos, tree), donate_argnums=0)(s.params)
    assert pillion.open(path).status == "failed"


def test_a_linen_train_state(path):
    model, optimizer = linen.Dense(2), optax.adam(0.1)

    @jax.jit
    def step(state):
        x = jax.random.normal(jax.random.key(state.step), (4, 3))
        return state.apply_gradients(grads=jax.grad(lambda p: state.apply_fn(p, x).sum() ** 2)(state.params))

    def script(run, steps):
        params = model.init(jax.random.key(0), jnp.ones(3))
        s = run.track(state=TrainState.create(apply_fn=model.apply, params=params, tx=optimizer))
        for _ in run.steps(steps):
            s.state = step(s.state)
        return s.state

    assert_resumes(script, path)
    assert pillion.open(path).load("state")["params"]["params"]["kernel"].shape == (3, 2)


def nnx_model(width=4):
    rngs = nnx.Rngs(0)
    return nnx.Sequential(nnx.Linear(3, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))


def test_nnx_objects_are_restored_in_place_with_their_modes(path):
    adam = optax.adam(0.1)

    @nnx.jit
    def step(model, optimizer, rngs):
        x = jax.random.normal(rngs.data(), (4, 3))
        optimizer.update(model, nnx.grad(lambda model: model(x)[0].sum() ** 2)(model))

    def script(run, steps):
        model, rngs = nnx_model(), nnx.Rngs(data=1)
        optimizer = nnx.Optimizer(model, adam, wrt=nnx.Param)
        run.track(model=model, optimizer=optimizer, rngs=rngs)
        for index in run.steps(steps):
            step(model, optimizer, rngs)
            if index == 3:
                model.layers[1].eval()
        return nnx.state((model, optimizer, rngs))

    assert_resumes(script, path)
    with pytest.raises(pillion.StateMismatch, match=r"model.layers.0.bias is float32\[5\]"):
        restore(path, model=nnx_model(5))


def test_a_split_nnx_state(path):
    save(
        path,
        lambda s: setattr(s, "state", jax.tree.map(lambda x: x + 1, s.state)),
        state=nnx.state(nnx_model(), nnx.Param),
    )
    model = nnx_model()
    state = restore(path, state=nnx.state(model, nnx.Param)).state
    assert (state["layers"][0]["bias"][...].tolist(), model.layers[0].bias[...].tolist()) == ([1] * 4, [0] * 4)


class Net(eqx.Module):
    mlp: eqx.nn.MLP
    norm: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout

    def __init__(self):
        self.mlp = eqx.nn.MLP(3, 2, 4, 1, activation=jax.nn.gelu, key=jax.random.key(0))
        self.norm, self.dropout = eqx.nn.BatchNorm(2, "batch", mode="batch"), eqx.nn.Dropout(0.2)

    def __call__(self, x, state, key):
        y, state = self.norm(self.mlp(x), state)
        return self.dropout(y, key=key), state


def test_equinox_modules_their_state_and_a_copy_that_began_as_none(path):
    optimizer = optax.adam(0.1)

    @eqx.filter_jit
    def step(model, state, opt_state, key):
        def loss(model):
            apply = jax.vmap(model, (0, None, None), (0, None), axis_name="batch")
            y, new_state = apply(jax.random.normal(key, (4, 3)), state, key)
            return y[0].sum(), new_state

        grads, state = eqx.filter_grad(loss, has_aux=True)(model)
        updates, opt_state = optimizer.update(grads, opt_state)
        return eqx.apply_updates(model, updates), state, opt_state

    def script(run, steps):
        model, state = eqx.nn.make_with_state(Net)()
        s = run.track(model=model, state=state, opt_state=optimizer.init(eqx.filter(model, eqx.is_array)), best=None)
        for index in run.steps(steps):
            s.model, s.state, s.opt_state = step(s.model, s.state, s.opt_state, jax.random.key(index))
            if index == 2:
                s.best = eqx.nn.inference_mode(s.model)
        return jax.tree.leaves((s.model, s.state, s.opt_state, s.best))

    assert_resumes(script, path)


def test_keys_weak_types_and_shardings(path):
    mesh = Mesh(np.array(jax.devices()[::-1]).reshape(2, -1), ("a", "b"))

    def things(n):
        keys = [jax.random.key(n, impl=impl) for impl in ("threefry2x32", "rbg", "unsafe_rbg")]
        keys += [jax.random.PRNGKey(n), jax.random.split(jax.random.key(n), 4)]
        weak = [jnp.asarray(n + 0.1), jnp.full((2, 2), n + 0.1), jnp.asarray(n), jnp.float32(n)]
        grid = jnp.arange(16.0).reshape(4, 4) * n
        placed = [jax.device_put(grid, NamedSharding(mesh, spec)) for spec in (P("a", "b"), P(("a", "b")), P())]
        placed += [jax.device_put(keys[-1], NamedSharding(mesh, P("a"))), jax.device_put(grid, jax.devices()[-1])]
        return [*keys, *weak, *placed, jnp.zeros((0, 2), jnp.float8_e4m3fn), jnp.full(2, n, jnp.int4)]

    save(path, things=things(1))
    assert described(restore(path, things=things(0)).things) == described(things(1))
    assert described(pillion.open(path).load("things")) == described(things(1))


def test_the_sharding_that_the_steps_left_comes_back_and_a_new_mesh_wins(path):
    def on(count, spec):
        return NamedSharding(Mesh(np.array(jax.devices()[:count]), "x"), spec)

    save(path, lambda s: setattr(s, "x", jax.device_put(s.x + 1, on(2, P("x")))), x=jnp.zeros(4))
    assert restore(path, x=jnp.zeros(4)).x.sharding == on(2, P("x"))
    moved = restore(path, x=jax.device_put(jnp.zeros(4), on(4, P("x")))).x
    assert (moved.sharding, moved.tolist()) == (on(4, P("x")), [1] * 4)


def test_64_bit_values_are_never_narrowed_silently(path):
    with (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True):
        save(path, x=jnp.array([2**40 + 3]))
    assert pillion.open(path).load("x").tolist() == [2**40 + 3]
    with pytest.raises(pillion.StateMismatch, match=r"x is int32\[1\], and was saved as int64\[1\]"):
        restore(path, x=jnp.array([0]))


def test_a_changed_tree_is_refused(path):
    save(path, params=initial())
    with pytest.raises(pillion.StateMismatch, match="only in the script: extra"):
        restore(path, params={**initial(), "extra": jnp.ones(1)})


def test_a_new_injected_learning_rate_is_not_overwritten_silently(path):
    def state(rate):
        return optax.inject_hyperparams(optax.sgd)(rate).init(initial())

    save(path, opt_state=state(0.5))
    with pytest.warns(pillion.PillionWarning, match="hyperparams.learning_rate is 0.5, not 0.25"):
        restore(path, opt_state=state(0.25))


def test_logging_does_not_wait_for_the_device_and_survives_donation(path):
    @functools.partial(jax.jit, donate_argnums=0)
    def slow(x):
        matrix = x * jnp.eye(600)
        for _ in range(20):
            matrix = jnp.sin(matrix @ matrix)
        return x + jnp.isfinite(matrix).all()

    with pillion.Run(path) as run:
        x, waited = slow(jnp.zeros(())).block_until_ready(), []
        for _ in run.steps(4):
            waited.append(x.is_ready())
            x = slow(x)
            run.log(loss=x)
    assert not all(waited[1:]) or jax.__version_info__ < (0, 7)  # JAX 0.6 itself waits for a call that donates
    assert pillion.open(path).metric("loss").values.tolist() == [2, 3, 4, 5]


def test_norms_and_histograms_do_not_wait_for_the_device(path, monkeypatch):
    monkeypatch.setattr("pillion.frameworks.jax.framework._is_usual_on_a_device", lambda _: True)

    @jax.jit
    def slow(w):
        matrix = w[0] * jnp.eye(600)
        for _ in range(20):
            matrix = jnp.sin(matrix @ matrix)
        return w + jnp.isfinite(matrix).all()

    plugins, waited = [pillion.Norms(every=1), pillion.Histograms(every=1, bins=2)], []
    with pillion.Run(path, plugins=plugins, defaults=False) as run:
        s = run.track(w=jnp.zeros(1 << 16))
        for _ in run.steps(5):
            waited.append(s.w.is_ready())
            s.w = slow(s.w)
    assert not all(waited[2:])
    assert pillion.open(path).metric("weight/norm").values.tolist() == [256 * each for each in range(1, 6)]
    assert [each.data["max"] for each in pillion.open(path).events() if each.type == "media"] == [1, 2, 3, 4, 5]


READER = """
import sys
sys.modules.update(jax=None, torch=None)
import pillion
run = pillion.open(sys.argv[1])
state = run.load("opt_state")
print(type(run.load("params")["w"]).__name__, run.load("params")["b"].dtype, run.load("key").dtype, state.mini_step)
"""


def test_it_all_loads_without_jax(path):
    optimizer = OPTIMIZERS["multi_steps"]
    with pillion.Run(path) as run:
        with_optax(optimizer, make_step(optimizer), run, 6)
    done = subprocess.run([sys.executable, "-c", READER, path], capture_output=True, text=True)
    assert done.stdout.split() == ["ndarray", "bfloat16", "uint32", "2"], done.stderr


def with_a_deleted_array(path):
    with pillion.Run(path) as run:
        s, gone = run.track(x=jnp.zeros(3)), jnp.ones(())
        gone.delete()
        for _ in run.steps(3):
            s.x += gone.size
        with pytest.raises(Exception, match="has been deleted"):
            run.log(gone=gone)
    return s.x.tolist()


def test_an_array_that_the_script_has_deleted_does_not_crash_the_process(path):
    outcome = in_child(with_a_deleted_array, path)
    assert (outcome.code, outcome.value) == (0, [3, 3, 3]), outcome.output
