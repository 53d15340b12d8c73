"""Tells the parameters in tracked trees from optimizer state and running statistics."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from pillion.frameworks.adapter import dotted

_BY_NAME = ("opt_state", "batch_stats")
_BY_PACKAGE = ("optax.", "pillion.frameworks.jax.guard.")
_BY_CLASS = {"flax.nnx": "BatchStat", "equinox.nn": "State"}


def others(things: Mapping[str, Any]) -> Iterator[str]:
    """The paths below which no parameter lies."""
    for name, tree in things.items():
        with contextlib.suppress(ValueError):  # a dict whose keys cannot be sorted, which is no tree of JAX's
            for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_other):
                keys = [name, *jax.tree_util.keystr(path, simple=True, separator="\0").split("\0")[: len(path)]]
                named = next((index for index, key in enumerate(keys) if key in _BY_NAME), None)
                if named is not None or _is_other(node):
                    yield dotted(tuple(keys if named is None else keys[: named + 1]))


def _is_other(node: Any) -> bool:
    classes = tuple(getattr(sys.modules[home], name) for home, name in _BY_CLASS.items() if sys.modules.get(home))
    return isinstance(node, classes) or f"{type(node).__module__}.".startswith(_BY_PACKAGE)
