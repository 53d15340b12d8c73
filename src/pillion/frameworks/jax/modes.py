"""Keeps an evaluation from changing how training goes on."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from pillion.frameworks.jax import arrays
from pillion.frameworks.jax.trees import NnxAdapter, mode_flags


@contextlib.contextmanager
def kept(objects: Iterable[Any], things: dict[str, Any]) -> Iterator[None]:
    """Keys on the namespace, and the mode flags and random streams of NNX objects."""
    keys = {name: each.copy() for name, each in things.items() if isinstance(each, jax.Array) and arrays.is_key(each)}
    with contextlib.ExitStack() as undo:
        undo.callback(things.update, keys)
        for root in filter(NnxAdapter().accepts, objects):
            nnx = sys.modules["flax.nnx"]
            undo.callback(nnx.update, root, jax.tree.map(lambda each: each.copy(), nnx.state(root, nnx.RngState)))
            for node, flag in mode_flags(root).values():
                undo.callback(setattr, node, flag, getattr(node, flag))
        yield
