"""What a device computes in place of sending an array to the host."""

import functools

import jax
import jax.numpy as jnp
import numpy as np


@jax.jit
def checksums(array: jax.Array) -> jax.Array:
    """Two sums of its words, each scrambled with its place. XLA fuses that into one read."""
    words = jax.lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}").astype(jnp.uint32).reshape(-1)
    mixed, sums = words + jnp.arange(words.size, dtype=jnp.uint32) * np.uint32(0x9E3779B1), []
    for factor in (0x85EBCA6B, 0xC2B2AE35, 0x27D4EB2F):
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(factor)
        sums.append(mixed.sum())
    return jnp.stack(sums[1:])


@jax.jit
def extremes(array: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(array).any(), jnp.nan, jnp.abs(array).max())


@functools.partial(jax.jit, static_argnums=1)
def every(array: jax.Array, stride: int) -> jax.Array:
    return array.reshape(-1)[::stride]


@functools.partial(jax.jit, static_argnums=(1, 2))
def norms(arrays: list[jax.Array], order: float, may_overflow: bool) -> jax.Array:
    """A row of two factors for each, whose product may be too large for their dtype."""
    norm = _careful_norm if may_overflow else _plain_norm
    return jnp.stack([norm(_widened(array), order) if array.size else jnp.zeros(2) for array in arrays])


def _plain_norm(values: jax.Array, order: float) -> jax.Array:
    return jnp.stack([jnp.linalg.norm(values, order), 1])


def _careful_norm(values: jax.Array, order: float) -> jax.Array:
    """The powers of finite values can overflow. Both forms are computed, since a branch makes a GPU's host wait."""
    sizes = jnp.abs(values)
    limits = jnp.finfo(sizes.dtype)
    needs_one_read = order <= 2 or order == jnp.inf
    scale = 2.0 ** (limits.maxexp * 5 // 8) if needs_one_read else sizes.max().clip(1, limits.max / 8)
    plain, scaled = jnp.linalg.norm(sizes, order), jnp.linalg.norm(sizes / scale, order)
    return jnp.where(jnp.isinf(plain), jnp.stack([scaled, scale]), jnp.stack([plain, 1]))


@functools.partial(jax.jit, static_argnums=1)
def histogram(array: jax.Array, bins: int) -> tuple[jax.Array, jax.Array]:
    """The range and the counts, as `binning.from_figures` takes them."""
    values = _widened(array)
    finite = jnp.isfinite(values)
    low, high = values.min(where=finite, initial=jnp.inf), values.max(where=finite, initial=-jnp.inf)
    shares = (values / 16 - low / 16) / (high / 16 - low / 16)  # so that the range and its inverse are finite
    places = jnp.nan_to_num(shares * bins).clip(0, bins - 1).astype(jnp.int32)
    places = jnp.where(finite, places, bins + jnp.isinf(values))
    return jnp.stack([low, high]), jnp.bincount(places, length=bins + 2)


def _widened(array: jax.Array) -> jax.Array:
    return array.astype(jnp.promote_types(array.dtype, jnp.float32)).reshape(-1)
