"""JAX's share of `deterministic`."""

import jax

from pillion import console
from pillion.errors import warn
from pillion.frameworks.jax import internals


def say_if_too_late() -> None:
    if internals.backends_have_started():
        late = "pillion.deterministic comes too late for XLA's flags, since JAX has already started."
        if jax.default_backend() == "gpu":
            warn(f"{late} Call it at the top of the script.")
        else:
            console.say(f"{late} They matter only on a GPU.")
