"""Finds what optax keeps in tracked trees: injected learning rates, and the counters of `MultiSteps`."""

from collections.abc import Mapping
from typing import Any

import jax

from pillion.frameworks.jax import FRAMEWORK
from pillion.frameworks.jax.trees import key_name
from pillion.store.pending import Pending

_FIELDS = ("learning_rate", "mini_step", "gradient_step")


class Finder:
    """Looks through everything once, and from then on only through the trees in which it found something."""

    def __init__(self, tracked: Mapping[str, Any]) -> None:
        self._tracked = tracked
        self._places = {name: places for name, tree in tracked.items() if (places := _Places(tree)).indices}
        self.accumulates = any("mini_step" in places.indices for places in self._places.values())

    def covers(self, name: str) -> bool:
        return name.partition(".")[0] in self._places

    def updated(self) -> dict[str, bool | Pending]:
        numbers = {name: FRAMEWORK.number(array) for name, array in self._find("mini_step").items()}
        return {name: each if isinstance(each, Pending) else each == 0 for name, each in numbers.items()}

    def figures(self) -> dict[str, Any]:
        rates = {f"lr/{name}": array for name, array in self._find("learning_rate").items()}
        return rates | {f"update/count/{name}": array for name, array in self._find("gradient_step").items()}

    def _find(self, field: str) -> dict[str, jax.Array]:
        found = {}
        for name in [name for name, places in self._places.items() if field in places.indices]:
            leaves = jax.tree.leaves(self._tracked[name])
            if len(leaves) != self._places[name].size:
                self._places[name] = _Places(self._tracked[name])
            arrays = [leaves[index] for index in self._places[name].indices.get(field, ())]
            for index, array in enumerate(arrays):
                if isinstance(array, jax.Array) and not array.is_deleted():
                    found[f"{name}/{index}" if len(arrays) > 1 else name] = array
        return found


class _Places:
    def __init__(self, tree: Any) -> None:
        self.indices: dict[str, list[int]] = {}
        try:
            pairs = jax.tree.leaves_with_path(tree)
        except ValueError:  # a dict whose keys cannot be sorted, which is no tree of JAX's
            pairs = []
        self.size = len(pairs)
        for index, (path, leaf) in enumerate(pairs):
            if isinstance(leaf, jax.Array) and leaf.ndim == 0:
                # The last key of an NNX variable is `value`.
                *parents, field = [name for key in path if (name := key_name(key)) != "value"] or [None]
                if field in _FIELDS and (field != "learning_rate" or parents[-1:] == ["hyperparams"]):
                    self.indices.setdefault(field, []).append(index)
