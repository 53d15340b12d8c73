"""`DistributedSampler` deals one order of the samples out in turn, so any number of ranks can take up the rest."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler


def deal_of(batches: Any) -> tuple[int, int] | None:
    """The number of ranks, and the batch size on each. None for other samplers."""
    sampler = batches.sampler if type(batches) is BatchSampler else None
    is_dealt = isinstance(sampler, DistributedSampler) and type(sampler).__iter__ is DistributedSampler.__iter__
    return (int(batches.sampler.num_replicas), int(batches.batch_size)) if is_dealt else None


def rest(batches: Any, seen: int) -> Iterator[list[int]]:
    """This rank's batches, once all ranks together have seen that many samples of the epoch."""
    sampler, alone = batches.sampler, copy.copy(batches.sampler)
    alone.num_replicas, alone.rank = 1, 0
    alone.num_samples = alone.total_size = len(sampler.dataset)
    left = list(alone)[seen:]
    # Like any epoch, it is cut or padded so that all ranks take the same steps.
    size = len(left) + (-(len(left) % sampler.num_replicas) if sampler.drop_last else -len(left) % sampler.num_replicas)
    own = list(itertools.islice(itertools.cycle(left), sampler.rank, size, sampler.num_replicas))
    return iter(BatchSampler(own, batches.batch_size, batches.drop_last))
