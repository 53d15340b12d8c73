"""A moving average of a tree, an NNX object or a Flax TrainState. Nothing here waits for the device."""

import contextlib
import functools
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pillion import rules
from pillion.frameworks.averaging import MovingAverage, Recipe
from pillion.frameworks.jax.trees import NnxAdapter


class Average(MovingAverage):
    """An update is whatever changes the parameters, so accumulation and skips inside `jit` need no telling."""

    @property
    def updates(self) -> int:
        return int(self._updates)

    @updates.setter
    def updates(self, count: int) -> None:
        self._updates: Any = np.int32(count)

    def reset(self, model: Any) -> None:
        self._tree = jax.tree.map(self._start, _state(model))
        self.updates = 0

    def begin(self, model: Any, counts: Mapping[str, int]) -> None:
        """A leaf that is new or has another shape, as after a change of head, starts its average now."""
        before = dict(jax.tree.leaves_with_path(self._tree))

        def carry(path: Any, live: Any) -> Any:
            average: Any = before.get(path)
            fits = _is_array(live) and _is_array(average) and average.shape == live.shape
            return self._place(average, live) if fits else self._start(live)

        self._tree = jax.tree.map_with_path(carry, _state(model))
        self._mark = _count(_parameters(model), np.uint32(0), np.int32(0), self.recipe)[0]

    def follow(self, model: Any, counts: Mapping[str, int]) -> None:
        self._mark, self._updates, due, weight = _count(_parameters(model), self._mark, self._updates, self.recipe)
        if self.recipe.offload and not due:  # worth a wait, to spare the transfer
            return
        live, structure = jax.tree.flatten(_state(model))
        averages = jax.tree.leaves(self._tree)
        # A plain number, such as a step count, can become an array in the first step.
        places = [place for place, each in enumerate(live) if _is_array(each) and _is_array(averages[place])]
        arguments = [live[place] for place in places], due, weight
        arguments = jax.device_put(arguments, _cpu()) if self.recipe.offload else arguments
        moved = dict(zip(places, _move([averages[place] for place in places], *arguments), strict=True))
        leaves = [moved[place] if place in moved else self._start(each) for place, each in enumerate(live)]
        self._tree = jax.tree.unflatten(structure, leaves)

    @contextlib.contextmanager
    def applied(self, model: Any) -> Iterator[Any]:
        own = _state(model)
        try:
            yield _with_state(model, jax.tree.map(self._like, self._tree, own))
        finally:
            _with_state(model, own)

    def state_dict(self) -> Any:
        return self._tree

    def load_state_dict(self, state: Any) -> None:
        self._tree = state

    def _start(self, live: Any) -> Any:
        """A copy, since the script's step may donate the original."""
        if not _is_array(live):
            return live
        narrow = jnp.issubdtype(live.dtype, jnp.floating) and live.dtype.itemsize < 4
        return self._place(jnp.array(live, jnp.float32) if narrow else jnp.copy(live), live)

    def _place(self, average: Any, live: Any) -> Any:
        if self.recipe.offload:
            return jax.device_put(average, _cpu())
        return jax.device_put(average, live.sharding) if getattr(live, "committed", False) else average

    def _like(self, average: Any, live: Any) -> Any:
        """A copy, since the next move donates the average."""
        if not _is_array(average):
            return live
        copy = average.astype(live.dtype) if average.dtype != live.dtype else jnp.copy(average)
        return jax.device_put(copy, live.sharding) if self.recipe.offload and isinstance(live, jax.Array) else copy


def _cpu() -> Any:
    return jax.local_devices(backend="cpu")[0]


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray)


def _is_inexact(value: Any) -> bool:
    return _is_array(value) and bool(jnp.issubdtype(value.dtype, jnp.inexact))


def _is_train_state(model: Any) -> bool:
    return all(hasattr(model, name) for name in ("params", "opt_state", "replace"))


def _state(model: Any) -> Any:
    if NnxAdapter().accepts(model):
        nnx = sys.modules["flax.nnx"]
        return nnx.to_pure_dict(nnx.state(model))
    return {"params": model.params} if _is_train_state(model) else model


def _with_state(model: Any, state: Any) -> Any:
    if NnxAdapter().accepts(model):
        nnx = sys.modules["flax.nnx"]
        variables = nnx.state(model)
        nnx.replace_by_pure_dict(variables, state)
        nnx.update(model, variables)
        return model
    return model.replace(**state) if _is_train_state(model) else state


def _parameters(model: Any) -> list[Any]:
    """Without batch statistics, which change in a skipped step too."""
    if NnxAdapter().accepts(model):
        nnx = sys.modules["flax.nnx"]
        tree = nnx.state(model, nnx.Param)
    else:
        tree = _state(model)
        tree = tree["params"] if isinstance(tree, Mapping) and "params" in tree else tree
    return [leaf for leaf in jax.tree.leaves(tree) if _is_inexact(leaf)]


@functools.partial(jax.jit, static_argnums=3)
def _count(parameters: list[jax.Array], before: Any, updates: Any, recipe: Recipe) -> tuple[Any, Any, Any, Any]:
    mark = sum(map(_checksum, parameters), jnp.uint32(0))
    updated = mark != before
    updates = updates + updated
    weight = rules.ema_weight(jnp, recipe.decay, recipe.warmup, updates // recipe.every - 1)
    return mark, updates, updated & (updates % recipe.every == 0), weight


def _checksum(array: jax.Array) -> jax.Array:
    values = array.real.astype(jnp.float32)
    bits = jnp.where(values == 0, 0, jax.lax.bitcast_convert_type(values, jnp.uint32))  # a skip turns -0.0 into 0.0
    mixed = bits * jnp.uint32(0x9E3779B1)
    return ((mixed ^ (mixed >> 15)) * jnp.uint32(0x85EBCA77)).sum(dtype=jnp.uint32)


@functools.partial(jax.jit, donate_argnums=0)
def _move(averages: list[jax.Array], live: list[jax.Array], due: Any, weight: Any) -> list[jax.Array]:
    def moved(average: jax.Array, value: jax.Array) -> jax.Array:
        if jnp.issubdtype(average.dtype, jnp.inexact):
            value = value.astype(average.dtype)
            value = jnp.where(jnp.isinf(average), value, average + weight * (value - average)).astype(average.dtype)
        return jnp.where(due, value, average)

    return list(map(moved, averages, live))
