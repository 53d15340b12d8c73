"""The histogram of an array of any framework, as the journal holds it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

BINS = 64
MAX_BINS = 512
"""The most that W&B takes."""

_BLOCK = 1 << 16


def histogram(values: NDArray[Any], bins: int = BINS) -> dict[str, Any]:
    """Finite values go into equal bins from `min` to `max`, and the rest are counted. A constant fills the first bin.

    >>> histogram(np.array([1.0, 2.0, 4.0, np.nan]), bins=3)
    {'min': 1.0, 'max': 4.0, 'counts': [1, 1, 1], 'nan': 1, 'inf': 0}
    """
    flat = values.ravel(order="K")
    low, high, nan, inf = math.inf, -math.inf, 0, 0
    for block in _blocks(flat):
        if not (finite := np.isfinite(block)).all():
            nan, inf, block = nan + int(np.isnan(block).sum()), inf + int(np.isinf(block).sum()), block[finite]
        low, high = min(low, float(block.min(initial=math.inf))), max(high, float(block.max(initial=-math.inf)))
    counts = np.zeros(bins, np.int64)
    if low < high:
        shrink = 1.0 if math.isfinite(high - low) else 0.5  # the distance between finite values can overflow
        for block in _blocks(flat):
            block = block[np.isfinite(block)] if nan or inf else block
            shares = (block * shrink - low * shrink) / (high * shrink - low * shrink)
            counts += np.bincount(np.minimum((shares * bins).astype(np.intp), bins - 1), minlength=bins)
    else:
        counts[0] = flat.size - nan - inf
        low = high = low if counts[0] else 0.0
    return {"min": low, "max": high, "counts": counts.tolist(), "nan": nan, "inf": inf}


def from_figures(figures: NDArray[np.float64]) -> dict[str, Any]:
    """Of one that a device has binned: the least and the greatest finite value, the counts, then NaN's and inf's."""
    low, high = figures[:2].tolist() if figures[0] <= figures[1] else (0.0, 0.0)
    *counts, nan, inf = map(int, figures[2:])
    return {"min": low, "max": high, "counts": counts, "nan": nan, "inf": inf}


def _blocks(flat: NDArray[Any]) -> Iterator[NDArray[np.float64]]:
    """Small enough to stay in the cache, so that a large tensor is never copied whole. Complex values by magnitude."""
    for start in range(0, flat.size, _BLOCK):
        block = flat[start : start + _BLOCK]
        yield (np.abs(block) if block.dtype.kind == "c" else block).astype(np.float64)


def edges(histogram: dict[str, Any]) -> NDArray[np.float64]:
    """One more than there are bins."""
    shares = np.linspace(0, 1, len(histogram["counts"]) + 1)
    low, high = histogram["min"], histogram["max"]
    return low * (1 - shares) + high * shares if low < high else np.full(len(shares), low, np.float64)
