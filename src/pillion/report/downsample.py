"""Makes a long curve small enough for a page, without losing a spike or a NaN."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

POINTS_PER_BUCKET = 4
"""The most, on average: the lowest, the highest, the mean and one more spike."""

_SPIKE = 8.0
"""Median absolute deviations from the bucket's median: for normal noise, 5.4 standard deviations."""
_MOST_GAPS = 2


def curve(steps: NDArray[Any], values: NDArray[Any], buckets: int) -> dict[str, Any]:
    """`x` and `y` are real points. `means` is there if some were left out, and `gaps` are the non-finite stretches."""
    if (np.diff(steps) < 0).any():
        order = np.argsort(steps, kind="stable")
        steps, values = steps[order], values[order]
    finite = np.isfinite(values)
    found: dict[str, Any] = {"count": len(values), "gaps": _gaps(steps, values, finite, _MOST_GAPS * buckets)}
    x, y = (steps, values) if finite.all() else (steps[finite], values[finite])
    if len(y) > POINTS_PER_BUCKET * buckets:
        size = -(-len(y) // buckets)
        starts = np.arange(0, len(y), size)
        ends = np.minimum(starts + size, len(y))
        means = np.add.reduceat(y / size, starts) * (size / (ends - starts))
        found["means"] = {"x": _integers(x[(starts + ends - 1) // 2]), "y": rounded(means, 5)}
        kept = _telling(y, size, buckets)
        x, y = x[kept], y[kept]
    return {**found, "x": _integers(x), "y": rounded(y, 6)}


def _telling(values: NDArray[Any], size: int, most_spikes: int) -> NDArray[np.intp]:
    """The two ends, each bucket's extremes, and any other value that stands out from its bucket."""
    rows = np.pad(values, (0, -len(values) % size), mode="reflect").reshape(-1, size)
    starts = np.arange(len(rows)) * size
    with np.errstate(all="ignore"):
        distance = np.abs(rows - np.median(rows, axis=1, keepdims=True))
        excess = (distance / np.median(distance, axis=1, keepdims=True)).ravel()[: len(values)]
    last = values[starts[-1] :]  # without its padding
    extremes = [starts[:-1] + rows[:-1].argmin(axis=1), starts[:-1] + rows[:-1].argmax(axis=1)]
    chosen = np.concatenate([*extremes, starts[-1] + [last.argmin(), last.argmax()], [0, len(values) - 1]])
    excess[chosen] = 0
    spikes = np.flatnonzero(excess > _SPIKE)
    largest = np.lexsort((distance.ravel()[spikes], excess[spikes]))[-most_spikes:]
    return np.unique(np.concatenate([chosen, spikes[largest]]))


def _gaps(steps: NDArray[Any], values: NDArray[Any], finite: NDArray[np.bool_], most: int) -> list[list[Any]]:
    """First step, last step, count and first value. Where there are too many, the closest are joined."""
    bad = np.flatnonzero(~finite)
    if not len(bad):
        return []
    apart = np.diff(bad)
    limit = max(np.sort(apart)[-most], 1) if len(apart) >= most else 1
    firsts = np.concatenate([[0], np.flatnonzero(apart > limit) + 1])
    lasts = np.concatenate([firsts[1:], [len(bad)]]) - 1
    return [
        [int(steps[bad[first]]), int(steps[bad[last]]), int(last - first + 1), str(values[bad[first]])]
        for first, last in zip(firsts, lasts, strict=True)
    ]


def shares(counts: list[int], total: int, fewest: int, most: int) -> list[int]:
    """Divide a budget of buckets among curves. What a short one does not need goes to the longer ones."""
    given = [0] * len(counts)
    for rank, at in enumerate(sorted(range(len(counts)), key=counts.__getitem__)):
        needed = -(-counts[at] // POINTS_PER_BUCKET)
        given[at] = max(min(needed, total // (len(counts) - rank), most), fewest)
        total -= min(given[at], needed)
    return given


def spread(count: int, most: int) -> list[int]:
    """Indices at equal distances, the last among them."""
    return sorted(set(np.linspace(count - 1, 0, min(count, most)).round().astype(int).tolist()))


def rounded(values: NDArray[Any], digits: int) -> list[float]:
    """A curve that moves little for its size, such as a count of tokens or a settled loss, gets more digits."""
    moves, sizes = np.abs(np.diff(values / 2)), np.abs(values / 2)
    if (moved := moves > 0).any():
        typical = np.median(moves[moved] / np.maximum(sizes[:-1], sizes[1:])[moved])
        digits = min(max(digits, 3 - int(np.log10(typical))), 17)
    return [float(f"{value:.{digits}g}") for value in values.tolist()]


def _integers(steps: NDArray[Any]) -> list[int]:
    return steps.astype(np.int64).tolist()
