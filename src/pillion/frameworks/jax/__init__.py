"""JAX, with optax, Flax and Equinox."""

from pillion.frameworks.jax.framework import Jax

FRAMEWORK = Jax()
