"""What Flax NNX and Equinox models need to be built, counted and put in eval mode."""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from pillion.frameworks.adapter import dotted
from pillion.frameworks.counting import Counted
from pillion.frameworks.jax.trees import NnxAdapter, key_name, raw_value


def seed(argument: str) -> Any:
    """For a constructor whose initial weights are about to be replaced."""
    return sys.modules["flax.nnx"].Rngs(0) if argument == "rngs" and "flax.nnx" in sys.modules else jax.random.key(0)


def evaluating(model: Any) -> Any:
    """The model in eval mode. The one that was passed in stays as it is."""
    if NnxAdapter().accepts(model) and hasattr(model, "eval"):
        model = sys.modules["flax.nnx"].clone(model)
        model.eval()
    elif (equinox := sys.modules.get("equinox")) and isinstance(model, equinox.Module):
        model = equinox.nn.inference_mode(model)
    return model


def counted(model: Any) -> Iterator[Counted]:
    """NNX and Linen say which arrays are parameters. Elsewhere every floating-point array is one."""
    nnx = sys.modules.get("flax.nnx")
    tree = nnx.state(model) if nnx and NnxAdapter().accepts(model) else model
    linen = hasattr(tree, "keys") and {"params", "batch_stats"} <= tree.keys()
    for keys, leaf in jax.tree.leaves_with_path(
        tree, is_leaf=lambda each: bool(nnx and isinstance(each, nnx.Variable))
    ):
        path, trains = tuple(map(key_name, keys)), True
        if nnx and isinstance(leaf, nnx.Variable):
            leaf, trains = raw_value(leaf), isinstance(leaf, nnx.Param)
        if hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type):
            trains = trains and jnp.issubdtype(leaf.dtype, jnp.inexact) and not (linen and path[0] != "params")
            yield Counted(dotted(path), leaf.size, str(leaf.dtype), _devices(leaf), "trainable" if trains else "buffer")


def _devices(leaf: Any) -> tuple[str, ...]:
    if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
        return ("meta",)
    if not isinstance(leaf, jax.Array):
        return ("cpu",)
    devices: list[Any] = list(leaf.sharding.device_set)
    return tuple(f"{each.platform}:{each.id}" for each in sorted(devices, key=lambda each: each.id))
