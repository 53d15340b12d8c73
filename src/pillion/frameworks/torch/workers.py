"""What runs inside a DataLoader's workers. Each batch travels back with its worker's generator states."""

import contextlib
import multiprocessing
import os
import signal
import threading
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from pillion.frameworks import carried, fields, generators
from pillion.frameworks.generators import Slots, States
from pillion.frameworks.reach import reached_from
from pillion.frameworks.torch import internals

PAUSE_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)

_LONGEST_LIST = 4096
_NOTHING = object()


class Padding:
    """An index that loads nothing. It keeps the batches after it on the workers that they would have had."""


@dataclass
class Next:
    """An index that asks for a stream's next batch. A new `turn` begins the stream again."""

    turn: int


class Receipt:
    """Not a dataclass or a tuple, which torch would walk through when it pins a batch."""

    def __init__(self, worker: int, *, empty: bool, ended: bool) -> None:
        self.worker, self.empty, self.ended = worker, empty, ended
        self.states: States = {}
        """Whatever is no longer as it was when the worker started."""
        self.has_drawn = False
        """Whether any of that is more than a cache."""
        self.lost: list[str] = []
        """The variables that later batches build on, and that cannot be saved."""
        self.place: Any = None
        """A stream's own state, if the loader is of a kind that asks for it."""
        self.error: Any = None
        """What the fetch raised, for the parent to `reraise`."""


class Source(Dataset[Any]):
    """The user's dataset, collate function and `worker_init_fn`, called as the user's loader would call them."""

    def __init__(self, loader: DataLoader[Any], states: dict[int, States], places: dict[int, Any], fixed: Any) -> None:
        self._dataset: Any = loader.dataset
        self._collate, self._init = loader.collate_fn, loader.worker_init_fn
        self._batched = internals.is_batched(loader)
        self._batch_size, self._drop_last = loader.batch_size, loader.drop_last
        self._streamed, self._persistent = isinstance(loader.dataset, IterableDataset), loader.persistent_workers
        self._stateful = hasattr(loader, "state_dict")
        self._saved, self._places, self._fixed = states, places, fixed
        self._worker = 0
        self._fetcher: Any = None
        self._turn: int | None = None
        self._ended = self._in_worker = False
        self._generators: Slots = {}
        self._fields: Slots = {}
        self._carried: dict[str, carried.Carried] = {}
        self._initial: States = {}
        self._unplaced: States = {}
        """The saved states of generators that the dataset has not made yet."""
        self._bookmarks: list[fields.Bookmark | None] = []

    def start_worker(self, worker: int) -> None:
        _leave_signals_to_parent()
        object.__setattr__(get_worker_info(), "dataset", self._dataset)  # users' code must find its own dataset there
        for name, value in self._fixed.items():
            setattr(self._dataset, name, value)
        if self._init:
            self._init(worker)
        self._worker, self._in_worker = worker, True
        reached = reached_from([self._dataset, self._collate])
        self._generators = generators.global_slots() | generators.slots_of(generators.among(reached))
        if self._stateful and not self._streamed:
            self._fields = {f"{path}()": slot for path, slot in fields.keepers(reached).items()}
        if self._streamed and self._persistent:
            self._fields = fields.of_producers(reached, _LONGEST_LIST)
        if self._persistent or self._stateful or not self._streamed:  # any other begins anew, and is replayed
            self._carried = {
                path: each
                for path, each in carried.carried_by(reached).items()
                if ".".join(path.rsplit(":", 1)) not in self._fields
                and not (self._streamed and self._stateful and fields.own_state(each.owner))
            }
            self._fields |= {path: each.slot for path, each in self._carried.items()}
        self._initial = generators.read(self._generators)
        self._initial |= {name: fields.digest(slot.get()) for name, slot in self._fields.items()}
        self._restore()

    def __getitem__(self, request: Any) -> list[Any]:
        try:
            return self._deliver(self._answer(request))
        except Exception:
            if not self._in_worker:
                raise
            delivery = self._deliver(_NOTHING)  # a fetch that fails may have drawn too
            delivery[1].error = internals.wrapped_error(self._worker)
            return delivery

    def place(self) -> tuple[list[Any], bool] | None:
        """Where a stream stands, if it or its iterator keeps a state."""
        marks = [bookmark and bookmark.get() for bookmark in self._bookmarks]
        return (marks, self._fetcher.ended) if any(marks) else None

    def _answer(self, request: Any) -> Any:
        if isinstance(request, Padding):
            return _NOTHING
        if isinstance(request, Next):
            return self._next_of_stream(request.turn)
        if self._fetcher:
            return self._fetcher.fetch(request)
        self._open()
        batch = self._fetcher.fetch(request)
        if self._in_worker:  # some datasets make their generator when they load their first sample
            late = generators.slots_of(generators.owned_by([self._dataset, self._collate]))
            self._generators = late | self._generators
            if self._unplaced:
                self._restore()
                return self._fetcher.fetch(request)
        return batch

    def _restore(self) -> None:
        slots, saved = self._fields | self._generators, self._saved.get(self._worker, {})
        generators.write(slots, saved)
        self._unplaced = {name: state for name, state in saved.items() if name not in slots}

    def _open(self) -> None:
        self._fetcher = internals.fetcher(
            self._dataset, self._collate, streamed=self._streamed, batched=self._batched, drop_last=self._drop_last
        )

    def _next_of_stream(self, turn: int) -> Any:
        with contextlib.ExitStack() as stack:
            if turn != self._turn:
                self._turn = turn
                self._open_stream(stack, *self._places.pop(self._worker, None) or ([None, None], False))
            try:
                return self._fetcher.fetch([None] * self._batch_size if self._batch_size else None)
            except StopIteration:
                self._ended = self._fetcher.ended = True
                return _NOTHING

    def _open_stream(self, stack: contextlib.ExitStack, marks: list[Any], ended: bool) -> None:
        wanted = self._stateful or not self._in_worker
        of_dataset = fields.Bookmark.of(self._dataset) if wanted else None
        if of_dataset and marks[0]:
            stack.enter_context(of_dataset.at(marks[0]))
        self._open()
        iterator = self._fetcher.dataset_iter
        of_iterator = fields.Bookmark.of(iterator) if wanted and iterator is not self._dataset else None
        if of_iterator and marks[1]:
            stack.enter_context(of_iterator.at(marks[1]))
        self._bookmarks, self._ended, self._fetcher.ended = [of_dataset, of_iterator], False, ended

    def _deliver(self, batch: Any) -> list[Any]:
        receipt = Receipt(self._worker, empty=batch is _NOTHING, ended=self._ended)
        receipt.states |= self._unplaced
        for name, slot in self._generators.items():
            if (state := slot.get()) != self._initial.get(name):
                receipt.states[name] = state
        for name, slot in self._fields.items():
            if (state := slot.get()) is not None and fields.digest(state) != self._initial[name]:
                receipt.states[name] = state
        receipt.has_drawn = any(not (each := self._carried.get(name)) or not each.on_demand for name in receipt.states)
        if not self._streamed or (self._persistent and self._ended):
            receipt.lost = [each.label for each in self._carried.values() if each.is_lost()]
        if self._in_worker:
            receipt.place = self.place()
        return [None if receipt.empty else batch, receipt]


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
