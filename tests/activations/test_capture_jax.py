import equinox as eqx
import flax.linen as linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import pillion
from tests.harness import in_child


def lists(path):
    return {name: [value.tolist() for value in values] for name, values in pillion.open_captures(path).items()}


def test_a_function_that_is_already_jitted_records_real_values_and_has_no_callback_when_off(tmp_path):
    traces = []

    @jax.jit
    def double(x):
        traces.append(1)
        pillion.capture(x=x, lazy=lambda: x + 1, constant=np.array(7))
        return 2 * x

    double(jnp.array(0.0))
    for block in range(2):
        traces.clear()
        with pillion.capturing(tmp_path):
            double(double(jnp.array(1.0 + block * 10)))
    assert not traces, "the second block traced again"
    double(jnp.array(5.0))
    assert lists(tmp_path) == {"x": [1, 2, 11, 22], "lazy": [2, 3, 12, 23], "constant": [7] * 4}
    assert "callback" not in double.lower(jnp.array(0.0)).as_text()


def test_a_scope_around_a_jitted_call_is_not_baked_in(tmp_path):
    step = jax.jit(lambda x: pillion.capture(x=x))
    with pillion.capturing(tmp_path):
        for number, name in enumerate(["train", "val", "train"]):
            with pillion.scope(name):
                step(number)
    assert lists(tmp_path) == {"train/x": [0, 2], "val/x": [1]}


def test_values_are_recorded_under_grad_scan_and_sharding(tmp_path):
    def loss(w):
        def layer(x, _):
            pillion.capture(hidden=x)
            return x * w, None

        pillion.capture(tree={"w": w, "label": "text", "key": jax.random.key(3)})
        return jax.lax.scan(layer, jnp.ones(()), length=3)[0]

    sharding = NamedSharding(Mesh(jax.devices(), ("data",)), PartitionSpec("data"))
    rows = jnp.arange(2 * jax.device_count(), dtype=jnp.bfloat16)
    with pillion.capturing(tmp_path):
        assert jax.jit(jax.grad(loss))(2.0) == 12
        jax.jit(lambda x: pillion.capture(rows=x))(jax.device_put(rows, sharding))
    captures = pillion.open_captures(tmp_path)
    assert [float(value) for value in captures["hidden"]] == [1, 2, 4]
    assert (captures["tree"][0]["w"], captures["tree"][0]["label"]) == (2, "text")
    assert captures["rows"][0].dtype == jnp.bfloat16 and captures["rows"][0].tolist() == rows.tolist()


def _equinox():
    model = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    return model, eqx.filter_jit(lambda model, x: model(x)), "layers.0", model.layers[0]


def _nnx():
    model = nnx.Sequential(nnx.Linear(2, 3, rngs=nnx.Rngs(0)), nnx.Sequential(nnx.Linear(3, 1, rngs=nnx.Rngs(1))))
    return model, nnx.jit(lambda model, x: model(x)), "layers.0", model.layers[0]


def _linen():
    model = linen.Sequential([linen.Dense(3), linen.Dense(1)])
    variables = model.init(jax.random.key(0), jnp.ones(2))
    apply, first = jax.jit(model.apply), {"params": variables["params"]["layers_0"]}
    return model, lambda _, x: apply(variables, x), "layers_0", lambda x: linen.Dense(3).apply(first, x)


@pytest.mark.parametrize("make", [_equinox, _nnx, _linen])
def test_submodule_outputs_need_no_edit_to_the_model(tmp_path, make):
    model, forward, name, first = make()
    x, before = jnp.array([1.5, -2.0]), dict(vars(type(model)))
    expected = forward(model, x)
    with pillion.capturing(tmp_path, model=model):
        assert forward(model, x) == expected
    captures = pillion.open_captures(tmp_path)
    assert len(captures) >= 2 and len(captures[name]) == 1
    np.testing.assert_allclose(captures[name][0], first(x), rtol=1e-6)
    assert vars(type(model))["__call__"] is before["__call__"]


def test_a_tree_of_parameters_is_not_a_model(tmp_path):
    with pytest.raises(pillion.PillionError, match="not a dict"), pillion.capturing(tmp_path, model={"w": jnp.ones(1)}):
        pass


def _eight_calls(path):
    @jax.jit
    def step(x):
        for number in range(8):
            wide = jnp.full((200, 200) if number % 2 == 0 else (1, 1), x)
            pillion.capture(number=(wide @ wide.T).sum() + number)

    with pillion.capturing(path):
        step(0.0)
    return lists(path)["number"]


def _on_one_device(path):
    jax.config.update("jax_num_cpu_devices", 1)
    return _eight_calls(path)


def test_call_order_inside_jit_is_kept_on_one_device_and_warned_of_on_several(tmp_path):
    outcome = in_child(_on_one_device, tmp_path / "one")
    assert (outcome.value, outcome.warnings) == (list(range(8)), []), outcome.output
    with pytest.warns(pillion.PillionWarning, match="any order"):
        assert sorted(_eight_calls(tmp_path / "several")) == list(range(8))
