import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
import torch
from flax import nnx
from torch import nn

import pillion
from tests.models.nets import Config, Net


def counts(model):
    found = pillion.summary(model)
    return found.total, found.trainable, found.buffers, found.devices


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_parameters_count_once_and_frozen_ones_do_not_train(device):
    with torch.device(device):
        model = Net(Config())
    model.norm.requires_grad_(False)
    assert (
        counts(model)
        == counts(torch.compile(model, backend="eager"))
        == counts({"net": model} if device == "cpu" else model)
    )
    assert counts(model) == (26, 20, 8, {device: 34})
    assert pillion.summary(model).children == {"embed": (15, 15), "norm": (6, 0), "head": (5, 5)}


def test_two_devices_buffers_only_nothing_and_lazy_are_told_apart():
    assert counts(nn.Sequential(nn.Linear(1, 1), nn.Linear(2, 1, device="meta"))) == (5, 5, 0, {"cpu": 2, "meta": 3})
    assert counts(nn.BatchNorm1d(2, affine=False)) == (0, 0, 5, {"cpu": 5})
    assert counts(nn.ReLU()) == (0, 0, 0, {})
    assert "not initialised yet: weight, bias" in str(pillion.summary(nn.LazyLinear(2)))
    with pytest.raises(pillion.PillionError, match="holds none"):
        pillion.summary("model.safetensors")


def test_jax_models():
    assert counts(nnx.BatchNorm(2, rngs=nnx.Rngs(0))) == (4, 4, 4, {"cpu:0": 8})
    assert counts(eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0)))[:3] == (13, 13, 0)
    variables = {"params": {"w": jnp.ones(3)}, "batch_stats": {"mean": jax.device_put(jnp.ones(2), jax.devices()[1])}}
    assert counts(variables) == (3, 3, 2, {"cpu:0": 3, "cpu:1": 2})
    assert counts(jax.eval_shape(lambda: variables)) == (3, 3, 2, {"meta": 5})
