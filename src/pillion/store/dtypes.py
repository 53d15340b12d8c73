"""The array types that can be stored, and how each looks to safetensors and to NumPy."""

import functools
import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_STANDARD = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    "complex64": "C64",
}
_PAIRS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_ONE_BYTE = (
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "float4_e2m1fn_x2", "int2", "int4", "uint2", "uint4"),
)
KNOWN = frozenset((*_STANDARD, *_PAIRS, *_ONE_BYTE))
_IN_CACHE = 4 << 20


class Finiteness(IntEnum):
    FINITE = 0
    INFINITE = 1
    NAN = 2


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    """Types that NumPy lacks are shown as unsigned integers of their size."""
    if name == "complex32":
        return np.dtype("uint32")
    if name != "bfloat16" and name not in _ONE_BYTE:
        return np.dtype(name)
    import ml_dtypes  # slower to import than NumPy itself

    return np.dtype(getattr(ml_dtypes, name, "uint8"))


def is_shape(sizes: Sequence[Any]) -> bool:
    """Within NumPy's limits. A file's size bounds an array that has elements, but not one that has none."""
    are_counts = len(sizes) <= 64 and all(type(size) is int and size >= 0 for size in sizes)
    return are_counts and math.prod(filter(None, sizes)) < 1 << 58


def as_safetensors(name: str, shape: tuple[int, ...]) -> tuple[str, tuple[int, ...]]:
    """Types that safetensors lacks are stored as pairs of floats, or as bytes."""
    if name in _STANDARD:
        return _STANDARD[name], shape
    return (_STANDARD[_PAIRS[name]], (*shape, 2)) if name in _PAIRS else ("U8", shape)


def is_inexact(name: str) -> bool:
    return "float" in name or name in _PAIRS


def as_bytes(array: NDArray[Any]) -> Bytes:
    """The array's bytes in C order; a view where it already lies that way."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def finiteness(data: Bytes, name: str) -> Finiteness:
    if not data.size or not is_inexact(name):
        return Finiteness.FINITE
    name = _PAIRS.get(name, name)
    if (size := numpy_dtype(name).itemsize) == 1:
        values = data.view(numpy_dtype(name))
        return Finiteness.NAN if np.isnan(values).any() else Finiteness(int(np.isinf(values).any()))
    # As integers, floats of one sign order by magnitude with inf and NaN on top: two reductions, no temporary array.
    sign, infinity = 1 << (8 * size - 1), _infinity(name)
    signed, unsigned, stride, largest = data.view(f"i{size}"), data.view(f"u{size}"), _IN_CACHE // size, 0
    for at in range(0, signed.size, stride):
        largest = max(largest, int(signed[at : at + stride].max()), int(unsigned[at : at + stride].max()) - sign)
    return Finiteness((largest >= infinity) + (largest > infinity))


@functools.cache
def _infinity(name: str) -> int:
    dtype = numpy_dtype(name)
    return int(np.array(np.inf, dtype).view(f"u{dtype.itemsize}"))
