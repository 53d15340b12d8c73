"""The raw memory of generators. Asking one for its state takes up to 100 µs, and comparing its memory less than 1.

The memory is only read, and is never saved as it is. Where it is not laid out as expected, the slow way serves.
"""

import ctypes
import functools
import random
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

_TWISTER_BYTES = 624 * 4 + 4  # its words, and the position among them


def python_stamp(generator: Any) -> Callable[[], Any] | None:
    """None for a subclass, which may keep its state elsewhere."""
    return _python_stamp(generator) if type(generator) is random.Random and _is_layout_known() else None


def python_state(stamp: tuple[bytes, float | None]) -> tuple[Any, ...]:
    """What `getstate` gave when the stamp was taken."""
    position, *words = struct.unpack_from("i624I", stamp[0])
    return random.Random.VERSION, (*words, position), stamp[1]


def _python_stamp(generator: Any) -> Callable[[], Any]:
    memory = _body(generator, random.Random.__mro__[1])
    return lambda: (memory.raw, generator.gauss_next)


@functools.cache
def _is_layout_known() -> bool:
    probe = random.Random(0)
    probe.gauss()
    try:
        return sys.implementation.name == "cpython" and python_state(_python_stamp(probe)()) == probe.getstate()
    except (AttributeError, struct.error):
        return False


def numpy_stamp(generator: Any, otherwise: Callable[[], Any]) -> Callable[[], Any] | None:
    """A `RandomState` holds a spare normal deviate itself, and the rest in its bit generator, which can be replaced."""
    bits = getattr(generator, "_bit_generator", None)
    if type(bits) is not np.random.MT19937 or sys.implementation.name != "cpython":
        return None
    own = _body(generator, np.random.RandomState)
    words = (ctypes.c_char * _TWISTER_BYTES).from_address(bits.ctypes.state_address)
    return lambda: (own.raw, words.raw) if generator._bit_generator is bits else otherwise()


def _body(value: Any, kind: type) -> Any:
    """The fields of a C type, without the reference count. The caller must keep `value` alive."""
    head = object.__basicsize__
    return (ctypes.c_char * (kind.__basicsize__ - head)).from_address(id(value) + head)
