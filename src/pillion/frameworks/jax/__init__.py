"""JAX, with optax, Flax and Equinox."""

import jax

from pillion.frameworks.versions import require_supported

require_supported(jax)  # before an import below can fail less clearly

from pillion.frameworks.jax.framework import Jax  # noqa: E402

FRAMEWORK = Jax()
