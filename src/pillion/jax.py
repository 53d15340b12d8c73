"""The public names that need JAX."""

from pillion.frameworks.jax.guard import guard

__all__ = ["guard"]
