"""Finds the arrays that are the same on all ranks, and shares out the writing of them."""

import heapq
from collections.abc import Mapping, Sequence

import xxhash

from pillion.group import Group
from pillion.state import digests
from pillion.state.encode import LiveArray

_HASH_UP_TO = 1 << 16
_SAMPLE = 4096


def mark(array: LiveArray) -> str:
    """Equal for equal arrays. Hashing a whole model would cost each rank more than its share of the copy.

    So large weights and moments are sampled: training that is not kept in sync differs all over them. Any other array
    is hashed whole.
    """
    if array.role and array.spec.nbytes > _HASH_UP_TO:
        sample = array.framework.sample(array.value, _SAMPLE)
        data = sample() if callable(sample) else sample
    else:
        data = digests.of_arrays([array])[0].to_bytes(8)
    return xxhash.xxh3_64_hexdigest(data + str(array.spec).encode())


def choose_writers(group: Group, marks: Mapping[str, str], sizes: Sequence[int]) -> list[int | None]:
    """For each array, the one rank that writes it, or None if every rank writes its own. Sizes come out about even."""
    by_rank = group.collect("replicas", marks)
    writers = {}
    if group.rank == 0:
        loads = [(0, rank) for rank in range(group.size)]
        for size, name in sorted(zip(sizes, marks, strict=True), reverse=True):
            if all(each.get(name) == marks[name] for each in by_rank):
                load, writers[name] = loads[0]
                heapq.heapreplace(loads, (load + size, writers[name]))
    writers = group.broadcast("replicas", writers)
    return [writers.get(name) for name in marks]
