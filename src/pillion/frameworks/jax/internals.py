"""All that pillion uses of the private side of JAX.

Each function says why no public way serves. Where a release has dropped the name, it does without or raises
`Unsupported`. `tests/frameworks/test_internals.py` takes each name away to prove that.
"""

import importlib
from typing import Any

import jax

from pillion.frameworks.versions import needed_to


def coordination() -> tuple[int, int, Any]:
    """This process's rank, the number of ranks, and the key-value store that they met through.

    The store has no public name, and `jax.process_index` would start the backends.
    """
    with needed_to(jax, "reach the other processes"):
        state = importlib.import_module("jax._src.distributed").global_state
        for method in ("key_value_set_bytes", "key_value_try_get_bytes", "key_value_delete"):
            getattr(state.client, method)
        return state.process_id, state.num_processes, state.client


def backends_have_started() -> bool:
    """Every public question about devices starts them. In doubt they have not, and the devices go unrecorded."""
    try:
        return bool(importlib.import_module("jax._src.xla_bridge").backends_are_initialized())
    except (AttributeError, ImportError):
        return False
