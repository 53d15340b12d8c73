"""NumPy arrays and generators, and Python's `random`. Always active."""

import functools
import random
import re
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pillion.errors import Untrackable
from pillion.frameworks.adapter import MISSING, ArraySpec, SavedArray
from pillion.frameworks.base import Framework, Slot, spread
from pillion.frameworks.numpy import internals
from pillion.store import dtypes

_PYTHON, _NUMPY = (random.seed.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]


class NumPy(Framework):
    name = "numpy"

    def is_array(self, value: Any) -> bool:
        return issubclass(type(value), np.ndarray | np.generic)

    def describe(self, array: Any) -> ArraySpec:
        if array.dtype.name not in dtypes.KNOWN:
            raise Untrackable(f"is an array of {array.dtype}. Track numeric arrays, or a list")
        if type(array).__name__ == "MaskedArray":
            raise Untrackable("is a masked array. Track its data and its mask as two arrays")
        traits: dict[str, Any] = {"scalar": True} if isinstance(array, np.generic) else {}
        if array.flags.f_contiguous and not array.flags.c_contiguous:
            traits["order"] = "F"
        return ArraySpec(array.dtype.name, array.shape, traits)

    def identity(self, array: Any) -> Hashable:
        return id(array)

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return np.asarray(array, array.dtype.newbyteorder("=") if array.dtype.byteorder == ">" else None)

    def build(self, saved: SavedArray, like: Any = MISSING) -> Any:
        array = saved.read()
        if saved.spec.traits.get("scalar"):
            return array[()]
        return np.asfortranarray(array) if saved.spec.traits.get("order") == "F" else array

    def overwrite(self, saved: SavedArray, live: Any) -> Any:
        if isinstance(live, np.generic) or saved.spec.traits.get("scalar") or not live.flags.writeable:
            return self.build(saved)
        if live.flags.c_contiguous and live.dtype.isnative:
            saved.read_into(np.asarray(live))
        else:
            live[...] = saved.read()
        return live

    def sample(self, array: Any, count: int) -> bytes | Callable[[], bytes]:
        values = np.asarray(array).flat[:: spread(array.size, count)]
        if values.dtype.hasobject:  # its bytes are addresses
            return ascii([value for value in values if isinstance(value, str | int | float)]).encode()
        return values.tobytes()

    def generator(self, value: Any) -> Slot | None:
        if isinstance(value, random.Random):
            return None if isinstance(value, random.SystemRandom) else _python_slot(value)
        if isinstance(value, np.random.RandomState):
            return _legacy_slot(value)
        bits = value.bit_generator if isinstance(value, np.random.Generator) else value
        if isinstance(bits, np.random.BitGenerator):
            return _slot(functools.partial(_state_of, bits), functools.partial(_set_state, bits))
        return None

    def is_global_generator(self, value: Any) -> bool:
        return value is _PYTHON or value is _NUMPY

    def global_generators(self, *, devices: bool) -> dict[str, Slot]:
        return {"numpy": _legacy_slot(_NUMPY), "numpy.python": _python_slot(_PYTHON)}


def _python_slot(generator: random.Random) -> Slot:
    stamp = internals.python_stamp(generator)
    return Slot(generator.getstate, generator.setstate, stamp, internals.python_state if stamp else None)


def _legacy_slot(generator: np.random.RandomState) -> Slot:
    slot = _slot(lambda: generator.get_state(legacy=False), generator.set_state)
    return Slot(slot.get, slot.set, internals.numpy_stamp(generator, slot.get))


def _state_of(bits: np.random.BitGenerator) -> Any:
    """`spawn` counts its children in the seed sequence, which `state` leaves out."""
    seeds = bits.seed_seq
    return {**bits.state, "spawned": seeds.n_children_spawned if isinstance(seeds, np.random.SeedSequence) else 0}


def _set_state(bits: np.random.BitGenerator, state: Any) -> None:
    bits.state, seeds = state, bits.seed_seq
    if isinstance(seeds, np.random.SeedSequence) and seeds.n_children_spawned != state["spawned"]:
        settings: Any = {**seeds.state, "n_children_spawned": state["spawned"]}
        np.random.SeedSequence.__init__(seeds, **settings)  # the count has no setter


def _slot(get: Callable[[], Any], put: Callable[[Any], None]) -> Slot:
    return Slot(lambda: _comparable(get()), lambda state: put(_with_arrays(state)))


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _comparable(value) for key, value in state.items()}
    return (state.dtype.str, state.tobytes()) if isinstance(state, np.ndarray) else state


def _with_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _with_arrays(value) for key, value in state.items()}
    if not isinstance(state, tuple):
        return state
    if not re.fullmatch(r"[<>|][a-zA-Z]\d{1,2}", state[0]):  # NumPy would parse anything else as a record type
        raise ValueError("An array in it has no plain dtype.")
    return np.frombuffer(state[1], state[0])


FRAMEWORK = NumPy()
