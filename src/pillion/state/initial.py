"""A fresh start may donate its initial arrays to its first step. A resume does not, and so needs more memory."""

import weakref
from collections import defaultdict
from collections.abc import Iterable

from pillion import console
from pillion.errors import listing
from pillion.frameworks.adapter import dotted
from pillion.frameworks.base import Framework
from pillion.state.encode import Part

_LARGE = 1 << 16


class InitialArrays:
    """The large arrays that a restore cannot fill, as first tracked, for as long as the script refers to them."""

    def __init__(self) -> None:
        self._arrays: dict[Framework, weakref.WeakValueDictionary[str, object]] = defaultdict(
            weakref.WeakValueDictionary
        )
        self.to_free: set[str] = set()
        """What `in_the_way` returned for the restored checkpoint."""

    def add(self, parts: Iterable[Part]) -> None:
        for part in parts:
            for array in part.arrays.values():
                if not array.framework.mutable and array.spec.nbytes >= _LARGE:
                    self._arrays[array.framework].setdefault(dotted(array.path), array.value)

    def in_the_way(self) -> list[str]:
        return [name for framework, arrays in self._arrays.items() for name in framework.crowding(dict(arrays))]

    def free(self, tracked: Iterable[Part]) -> None:
        """Call it as the first new step begins: by then, a run that was never interrupted had lost them too."""
        names, self.to_free = self.to_free, set()
        in_use = {id(array.value) for part in tracked for array in part.arrays.values()} if names else ()
        freed = [
            name
            for framework, arrays in self._arrays.items()
            for name, array in list(arrays.items())
            if name in names and id(array) not in in_use and framework.free(array)
        ]
        if freed:
            console.say(f"to make room, deleted the initial {listing(freed, 3)}, which the first start had donated")
