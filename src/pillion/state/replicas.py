"""Finds the arrays that are the same on all ranks, and shares out the writing of them."""

import functools
import heapq
import operator
from collections.abc import Mapping, Sequence

from pillion.group import Group

MOST_WRITERS = 16
"""Ranks that share the writing of what many hold alike. A rank that resumes has to read the table of each."""
_WORTH_A_WRITER = 64 << 20


def choose_writers(group: Group, marks: Mapping[str, str], sizes: Sequence[int]) -> list[int | None]:
    """For each array, the one rank that writes it, or None if every rank writes its own. Sizes come out about even.

    Only rank 0's marks travel. The others answer with one bit for each.
    """
    first = group.broadcast("replicas", marks)
    bits = sum(1 << index for index, (name, mark) in enumerate(first.items()) if marks.get(name) == mark)
    answers, writers = group.collect("replicas", hex(bits)), {}
    if group.rank == 0:
        alike = functools.reduce(operator.and_, (int(each, 16) for each in answers))
        arrays = enumerate(zip(sizes, marks, strict=True))
        shared = sorted((each for index, each in arrays if alike >> index & 1), reverse=True)
        count = min(max(sum(size for size, _ in shared) // _WORTH_A_WRITER, 2), MOST_WRITERS)
        loads = [(0, rank) for rank in range(0, group.size, -(-group.size // count))]  # far apart, so on many nodes
        for size, name in shared:
            load, writers[name] = loads[0]
            heapq.heapreplace(loads, (load + size, writers[name]))
    writers = group.broadcast("replicas", writers)
    return [writers.get(name) for name in marks]
