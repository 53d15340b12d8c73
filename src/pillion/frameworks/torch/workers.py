"""What runs inside a DataLoader's workers. Each batch travels back with its worker's generator states."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from pillion.frameworks import generators
from pillion.frameworks.generators import Slots, States

PAUSE_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Padding:
    """An index that loads nothing. It keeps the batches after it on the workers that they would have had."""


@dataclass
class Receipt:
    """Opaque to torch, which would otherwise walk through it when it pins a batch."""

    worker: int
    changed: States
    empty: bool


class _Source:
    """The user's dataset, collate function and `worker_init_fn`, called as the user's loader would call them."""

    def __init__(self, loader: DataLoader[Any], states: dict[int, States]) -> None:
        self.dataset: Any = loader.dataset
        self.collate = loader.collate_fn
        self.init = loader.worker_init_fn
        self.batched = loader.batch_sampler is not None
        self.batch_size, self.drop_last = loader.batch_size, loader.drop_last
        self.states = states
        self.worker = -1
        self.slots: Slots = {}
        self.sent: States = {}

    def start_worker(self, worker: int) -> None:
        _leave_signals_to_parent()
        object.__setattr__(get_worker_info(), "dataset", self.dataset)  # users' code must find its own dataset there
        if self.init:
            self.init(worker)
        self.worker = worker
        owned = generators.owned_by({"dataset": self.dataset, "collate": self.collate})
        self.slots = generators.global_slots() | generators.slots_of(owned)
        generators.write(self.slots, self.states.get(worker, {}))
        self.sent = generators.read(self.slots)

    def deliver(self, batch: Any, *, empty: bool = False) -> list[Any]:
        changed = {name: state for name, slot in self.slots.items() if (state := slot.get()) != self.sent[name]}
        self.sent.update(changed)
        return [batch, Receipt(self.worker, changed, empty)]


class Indexed(_Source, Dataset[Any]):
    def __getitem__(self, indices: Any) -> list[Any]:
        if isinstance(indices, Padding):
            return self.deliver(None, empty=True)
        if not self.batched:
            samples = self.dataset[indices]
        elif getattr(self.dataset, "__getitems__", None):
            samples = self.dataset.__getitems__(indices)
        else:
            samples = [self.dataset[index] for index in indices]
        return self.deliver(self.collate(samples))


class Streamed(_Source, IterableDataset[Any]):
    def __iter__(self) -> Iterator[list[Any]]:
        return self._deliveries(iter(self.dataset))

    def _deliveries(self, samples: Iterator[Any]) -> Iterator[list[Any]]:
        batch = []
        for sample in samples:
            batch.append(sample)
            if len(batch) == (self.batch_size or 1):
                yield self.deliver(self.collate(batch if self.batched else sample))
                batch = []
        if batch and not self.drop_last:
            yield self.deliver(self.collate(batch))
        yield self.deliver(None, empty=True)  # the stream may have drawn since its last batch


def unchanged(delivery: Any) -> Any:
    return delivery


def _leave_signals_to_parent() -> None:
    """A signal to the whole process group must not kill the workers before the parent has reached a boundary."""
    for number in PAUSE_SIGNALS:
        signal.signal(number, lambda *_: None)  # unlike SIG_IGN, this is not passed on to programs that we start
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
