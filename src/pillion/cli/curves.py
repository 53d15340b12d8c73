"""Curves made of characters."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from rich.text import Text

from pillion import console
from pillion.cli import output

_BARS = "▁▂▃▄▅▆▇█"
_BRAILLE = 0x2800
_DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
_AXIS = 10


def sparkline(stretches: Iterable[ArrayLike], count: int, width: int = 24) -> str:
    """Equal shares of `count` values as the bars of their means, and `!` where one holds a NaN or an infinity."""
    if count < 2:
        return ""
    width, seen = min(width, count), 0
    edges, sums = [count * share // width for share in range(width + 1)], np.zeros(width)
    with np.errstate(all="ignore"):
        for values in map(np.asarray, stretches):
            for share in range(bisect_right(edges, seen) - 1, min(bisect_left(edges, seen + len(values)), width)):
                sums[share] += values[max(edges[share] - seen, 0) : edges[share + 1] - seen].sum()
            seen += len(values)
    means = sums / np.diff(edges)
    finite = np.isfinite(means)
    levels = np.zeros(len(means), int)
    levels[finite] = _scaled(means[finite], len(_BARS))
    return "".join(_BARS[level] if ok else "!" for level, ok in zip(levels, finite, strict=True))


def chart(name: str, steps: ArrayLike, values: ArrayLike, width: int, height: int) -> list[Text]:
    """`height` lines of `width` cells. A column of dots spans its lowest and highest value, so no spike is lost."""
    x, y = np.asarray(steps), np.asarray(values)
    columns, rows = max(width - _AXIS - 1, 4), max(height - 2, 1)
    finite, across = np.isfinite(y), _scaled(x, 2 * columns)
    dots = _dots(across[finite], y[finite], 2 * columns, 4 * rows)
    codes = (dots.reshape(rows, 4, columns, 2) * _DOTS[:, None, :]).sum(axis=(1, 3))
    broken = set((across[~finite] // 2).tolist())
    labels = {rows - 1: y[finite].min(), 0: y[finite].max()} if finite.any() else {}
    lines = [Text.assemble(output.cell(name, "bold", max(width - 14, 4)), "  ", console.number(y[-1]))]
    for row in range(rows):
        line = Text.assemble((f"{console.number(labels[row]) if row in labels else '':>{_AXIS}.{_AXIS}}│", "dim"))
        for column, code in enumerate(codes[row].tolist()):
            if row == 0 and column in broken:
                line.append("!", "red")
            else:
                line.append(chr(_BRAILLE + code) if code else " ", "cyan")
        lines.append(line)
    first, last = f"{x.min():,.0f}", f"{x.max():,.0f}"
    return [*lines, Text(f"{'':{_AXIS + 1}}{first}{last:>{max(columns - len(first), 1)}}", "dim")]


def _dots(across: NDArray[Any], values: NDArray[Any], width: int, height: int) -> NDArray[np.bool_]:
    if not len(values):
        return np.zeros((height, width), bool)
    up = _scaled(values, height)
    low, high = np.full(width, height), np.full(width, -1)
    np.minimum.at(low, across, up)
    np.maximum.at(high, across, up)
    seen = np.flatnonzero(high >= 0)
    between = np.arange(seen[0], seen[-1] + 1)
    line = np.interp(between, seen, (low[seen] + high[seen]) / 2).round().astype(int)
    low[between], high[between] = np.minimum(low[between], line), np.maximum(high[between], line)
    before, after = between[:-1], between[1:]  # a steep stretch would else be loose dots
    low[after], high[after] = np.minimum(low[after], high[before] + 1), np.maximum(high[after], low[before] - 1)
    levels = np.arange(height)[::-1, None]
    return (low <= levels) & (levels <= high)


def _scaled(values: NDArray[Any], levels: int) -> NDArray[np.int64]:
    """From 0 for the lowest value to `levels - 1` for the highest."""
    halves = values / 2  # so that the range of the largest floats does not overflow
    span = np.ptp(halves) if len(halves) else 0
    varies = span > 1e-14 * np.abs(halves).max(initial=0)  # the means of a constant differ by their rounding
    shares = (halves - halves.min()) / span if varies else np.full(len(halves), 0.5)
    return (shares * (levels - 1)).round().astype(np.int64)
