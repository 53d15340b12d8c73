"""Three processes under `jax.distributed`, with two devices each."""

import functools
import signal

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import pillion
from pillion.store import tables
from pillion.store.info import saved_behind
from tests.harness import frozen, sigkill
from tests.ranks import on_ranks, plain, under_pillion, values
from tests.run.ranks.test_torch_ranks import die_in_the_next_save, signal_myself

ADAM = optax.adam(0.1)


def script(steps, run, here):
    mesh = Mesh(np.array(jax.devices()), "x")
    rows, everywhere = NamedSharding(mesh, P("x")), NamedSharding(mesh, P())

    @jax.jit
    def step(params, state, key):
        key, now = jax.random.split(key)
        x = jax.random.normal(now, (3, 12))
        loss, grads = jax.value_and_grad(lambda p: jnp.square(x @ p["w"] + p["b"] - 1).mean())(params)
        updates, state = ADAM.update(grads, state)
        return optax.apply_updates(params, updates), state, key, loss

    params = jax.jit(lambda: {"w": jnp.ones((12, 2)), "b": jnp.zeros(2)}, out_shardings={"w": rows, "b": everywhere})()
    s = run.track(params=params, state=ADAM.init(params), key=jax.random.key(0))
    for index in run.steps(steps):
        s.params, s.state, s.key, loss = step(s.params, s.state, s.key)
        run.log(loss=loss)
        run.check(loss, of=s.params)
        here(index)
    return jax.jit(lambda tree: tree, out_shardings=everywhere)(s.params)


def with_tables(*args, **kwargs):
    tables.FROM_RANKS = 2
    return under_pillion(*args, **kwargs)


def test_kills_and_a_signal_change_nothing_and_one_process_can_go_on(path):
    train = functools.partial(script, 12)
    expected = values(on_ranks(plain, train, size=3, join="jax"))
    for at, how in [(4, sigkill), (7, die_in_the_next_save)]:
        assert on_ranks(under_pillion, train, path, at, how=how, size=3, join="jax")[1].code == -signal.SIGKILL
    on_ranks(with_tables, train, path, 9, how=signal_myself, size=3, join="jax")
    assert pillion.open(path).status == "paused"
    outcomes = on_ranks(under_pillion, train, path, size=3, join="jax")
    assert values(outcomes) == expected and outcomes[0].warnings == []

    weights = saved_behind(pillion.open(path).checkpoints()[-1]).part("params")["arrays"]["w"]
    assert (weights["layout"], [chunk["offset"][0] for chunk in weights["chunks"]]) == ("sharded", [0, 2, 4, 6, 8, 10])
    assert frozen(pillion.open(path).load("params", framework="numpy")) == expected[0]
    assert values(on_ranks(under_pillion, train, path, size=1, join="jax")) == expected[:1]
