"""Tells the objects that a script built before a loop from those that an epoch's head builds anew."""

import gc
import inspect
from collections.abc import Collection
from typing import Any

_COUNTLESS = ("list", "tuple", "dict", "range", "generator", "ndarray", "Tensor")


class PreexistingObjects:
    """The objects of some types that exist at one moment. It holds them, so that their ids are not used again."""

    def __init__(self, kinds: Collection[str]) -> None:
        variables, frame = [], inspect.currentframe()
        while frame and (frame := frame.f_back):
            variables += [*frame.f_locals.values(), *frame.f_globals.values()]
        found = _of_kinds(variables, kinds)
        if rare := [kind for kind in kinds if kind not in _COUNTLESS]:
            everything = gc.get_objects()
            found += _of_kinds(everything, rare)
            if "Generator" in rare:  # the collector knows torch's only as what others refer to
                found += _of_kinds(gc.get_referents(*everything), rare)
        self._found = {id(each): each for each in found}

    def __contains__(self, value: object) -> bool:
        if id(value) in self._found:
            return True
        frozen = gc.get_freeze_count() and gc.is_tracked(value)  # `gc.freeze()` hides the objects from before it
        return bool(frozen) and not any(each is value for each in gc.get_objects())


def _of_kinds(objects: list[Any], names: Collection[str]) -> list[Any]:
    kinds = {kind for kind in set(map(type, objects)) if kind.__name__ in names}
    return [each for each in objects if type(each) in kinds]
