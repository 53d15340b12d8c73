"""`split`: the same training and validation items on every machine and at every start."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pillion.errors import UsageError
from pillion.frameworks import registry


def split(data: Any, val: int | float, *, seed: int = 0) -> tuple[Any, Any]:
    """Return `(train, validation)`. `val` is a number of items, or as a float a share of them.

    Each keeps the order of `data`. Which items go where depends only on the length, `val` and `seed`, so inputs and
    labels can be split by two calls. The global generators are not used.
    """
    if isinstance(data, Mapping | str | bytes) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise UsageError(
            f"split takes a sequence, an array or a map-style dataset, not a {type(data).__name__}. "
            "Split the columns of a mapping one by one, with the same seed."
        )
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 1 << 32:
        raise UsageError(f"seed must be a whole number from 0 to 2**32 - 1, not {seed!r}.")
    count = _count(val, len(data))
    order = np.random.RandomState(seed).permutation(len(data))  # unlike Generator's, its stream never changes
    return _take(data, np.sort(order[count:])), _take(data, np.sort(order[:count]))


def _count(val: Any, length: int) -> int:
    if isinstance(val, numbers.Integral) and not isinstance(val, bool):
        if not 0 <= int(val) <= length:
            raise UsageError(f"val={val} validation items cannot be taken from {length:,}. Ask for 0 to {length:,}.")
        return int(val)
    if isinstance(val, bool) or not isinstance(val, numbers.Real) or not 0 <= float(val) <= 1:
        raise UsageError(f"val must be a number of items, or a share from 0.0 to 1.0, not {val!r}.")
    count = round(float(val) * length)
    return min(max(count, 1), length - 1) if 0 < float(val) < 1 and length > 1 else count


def _take(data: Any, indices: NDArray[np.int64]) -> Any:
    if registry.of_array(data):
        return data[indices]
    if isinstance(data, list | tuple | range):
        items = [data[index] for index in indices.tolist()]
        return tuple(items) if isinstance(data, tuple) else items
    if hasattr(data, "iloc"):
        return data.iloc[indices]
    if hasattr(data, "select") and hasattr(data, "features"):  # a Hugging Face dataset
        return data.select(indices)
    return Subset(data, indices)


class Subset:
    """Some of a dataset's items, loaded on demand."""

    def __init__(self, dataset: Any, indices: NDArray[np.int64]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.dataset[self.indices[index].tolist()]

    def __getitems__(self, indices: list[int]) -> Any:
        wanted = self.indices[indices].tolist()
        if callable(getattr(self.dataset, "__getitems__", None)):
            return self.dataset.__getitems__(wanted)
        return [self.dataset[index] for index in wanted]
