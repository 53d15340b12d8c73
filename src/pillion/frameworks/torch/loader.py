"""Drives a DataLoader through a stand-in that yields the same batches and can start in the middle of a pass.

All that pillion knows about the private side of `DataLoader` is in this file.
"""

import atexit
import contextlib
import itertools
import multiprocessing
import signal
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from pillion.errors import warn
from pillion.frameworks import generators
from pillion.frameworks.base import Adapter, Context, Planner, SavedObject, Slot, Thunk
from pillion.frameworks.generators import Slots, States
from pillion.frameworks.torch import workers


class Loaders:
    """The drivers of one run."""

    def __init__(self) -> None:
        self._drivers: weakref.WeakKeyDictionary[DataLoader[Any], Driver] = weakref.WeakKeyDictionary()

    def driver(self, data: Any) -> "Driver | None":
        if not _is_drivable(data):
            return None
        if data not in self._drivers:
            self._drivers[data] = Driver(data)
        return self._drivers[data]

    def close(self) -> None:
        for driver in list(self._drivers.values()):
            driver.close()
        self._drivers.clear()


def _is_drivable(data: Any) -> bool:
    return (
        isinstance(data, DataLoader)
        and type(data).__iter__ is DataLoader.__iter__
        and type(data)._get_iterator is DataLoader._get_iterator
        and not isinstance(data.dataset, IterDataPipe | MapDataPipe)
        and not (isinstance(data.dataset, IterableDataset) and data.num_workers == 0)
    )


class _Indices:
    """The stand-in's sampler. It passes each `iter()` on, since a sampler may draw there."""

    def __init__(self) -> None:
        self.source: Callable[[], Iterator[Any]] = lambda: iter(())
        self.on_iter: Callable[[], None] = lambda: None
        self.open = True

    def __iter__(self) -> Iterator[Any]:
        indices = self.source()
        self.on_iter()
        return self._while_open(indices)

    def _while_open(self, indices: Iterator[Any]) -> Iterator[Any]:
        while self.open and (index := next(indices, self)) is not self:
            yield index


class Driver:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = weakref.ref(loader)
        self.persistent = loader.persistent_workers and loader.num_workers > 0
        self.workers = Slot(self._get_workers, self._set_workers)
        self._count = loader.num_workers
        self._indices = _Indices()
        self._iterator: Any = None
        self._stand_in: DataLoader[Any] | None = None
        self._in_pass = self._unfinished = False
        self._seeder: bytes | None = None
        """The state of the generator that the workers' base seed was drawn from."""
        self._states: dict[int, States] = {}
        self._lost: str | None = None
        self._started_by_script = False
        if self.persistent:
            self._take_over(loader)
        self._finalizer = weakref.finalize(loader, self._shut_down)

    @property
    def loader(self) -> DataLoader[Any]:
        loader = self._loader()
        assert loader is not None
        return loader

    @property
    def sampler(self) -> Any:
        return None if isinstance(self.loader.dataset, IterableDataset) else self.loader._index_sampler

    @property
    def window(self) -> int:
        return self.loader.num_workers * (self.loader.prefetch_factor or 0)

    @property
    def caveat(self) -> str | None:
        if self._count and not getattr(self.loader, "in_order", True):
            return "the loader has in_order=False, so its order depends on timing"
        return self._lost

    def start(self, indices: Callable[[], Iterator[Any]] | None, done: int | None) -> Iterator[Any]:
        self._end_pass()
        loader, sampler = self.loader, self.sampler
        source = indices or (lambda: iter(sampler if sampler is not None else ()))
        if not self.persistent and done is None:
            self._seeder, self._states = None, {}
        self._count, self._indices.open = loader.num_workers, True
        padding = done % self._count if done and self._count and sampler is not None else 0
        if self._iterator is None and (done is not None or self._seeder is not None):
            # torch asks a new loader's sampler twice, where the workers that this one replaces would have asked once.
            prepared = itertools.chain([workers.Padding()] * padding, source())
            self._indices.source = lambda: prepared
        else:
            self._indices.source = source
        self._iterator = iter(self._stand_in) if self._stand_in is not None else self._launch(loader, done is not None)
        self._unfinished, self._in_pass = True, indices is not None or sampler is None
        for _ in range(padding):
            self._receive()
        return self._batches()

    def stop(self) -> None:
        self._in_pass = False
        self._end_pass()

    def close(self) -> None:
        self._finalizer()
        if self.persistent and (loader := self._loader()) is not None:
            vars(loader).pop("_get_iterator", None)
            loader._iterator = None

    def _batches(self) -> Iterator[Any]:
        while delivery := self._receive():
            if not delivery[1].empty:
                yield delivery.pop(0)
        self._unfinished = False

    def _receive(self) -> list[Any] | None:
        delivery = next(self._iterator, None)
        if delivery is not None and (receipt := delivery[1]).changed:
            self._states[receipt.worker] = {**self._states.get(receipt.worker, {}), **receipt.changed}
            if self._started_by_script:
                self._started_by_script = False
                warn(
                    "This DataLoader's persistent workers were started before pillion saw it, so pillion restarted "
                    "them, and what they draw differs from the plain loop's. Resumes stay exact. To keep the plain "
                    "loop's numbers, pass the loader to run.track before the script iterates it."
                )
        return None if delivery is None else list(delivery)

    def _end_pass(self) -> None:
        if not self.persistent:
            self._shut_down()
        elif self._unfinished and self.sampler is None:
            self._lost = "a pass over a stream with persistent workers was left early" if self._states else None
        elif self._unfinished:
            # What was prefetched has advanced the workers' generators, and the next pass goes on from there.
            self._indices.open = False
            while self._receive():
                pass
        self._unfinished = False

    def _launch(self, loader: DataLoader[Any], resuming: bool) -> Iterator[Any]:
        generator = loader.generator
        if self._seeder is not None or resuming:
            generator = torch.Generator(generator.device if generator else "cpu")
            if self._seeder is not None:
                generator.set_state(torch.frombuffer(bytearray(self._seeder), dtype=torch.uint8))
        elif self._count:
            self._indices.on_iter = self._note_seeder  # torch draws the base seed right after its first iter(sampler)
        streamed = self.sampler is None
        if streamed:
            self._indices.on_iter()
        source = (workers.Streamed if streamed else workers.Indexed)(loader, dict(self._states))
        options = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "in_order")
        stand_in = DataLoader(
            source,
            batch_size=None,
            sampler=None if streamed else self._indices,
            collate_fn=workers.unchanged,
            worker_init_fn=source.start_worker,
            generator=generator,
            persistent_workers=self.persistent,
            **{name: getattr(loader, name) for name in options if hasattr(loader, name)},
        )
        self._stand_in = stand_in if self.persistent else None
        with _signals_held(loader):
            iterator = iter(stand_in)
        if self._count:
            # Workers that shrug off SIGTERM would hang multiprocessing's own exit handler, which runs after this one.
            atexit.register(self._shut_down)
        return iterator

    def _note_seeder(self) -> None:
        self._seeder = (self.loader.generator or torch.default_generator).get_state().numpy().tobytes()
        self._indices.on_iter = lambda: None

    def _shut_down(self) -> None:
        iterator, self._iterator, self._stand_in, self._unfinished = self._iterator, None, None, False
        if processes := getattr(iterator, "_workers", None):
            atexit.unregister(self._shut_down)
            if processes[0]._parent_pid == multiprocessing.current_process().pid:
                with contextlib.suppress(RuntimeError):
                    iterator._shutdown_workers()
                    for process in processes:
                        process.kill()
                        process.join()

    def _get_workers(self) -> dict[str, Any] | None:
        if self._seeder is None:
            return None
        left_open = self._unfinished and not self._in_pass and self._states
        lost = "the script left a pass over a loader with persistent workers unfinished" if left_open else self._lost
        return {"count": self._count, "seeder": self._seeder, "states": dict(self._states), "lost": lost}

    def _set_workers(self, state: dict[str, Any] | None) -> None:
        if self._in_pass or state == self._get_workers():
            return
        self._shut_down()
        self._seeder, self._states = (state["seeder"], dict(state["states"])) if state else (None, {})
        if state and state["states"] and state["count"] != self.loader.num_workers:
            self._states = {}
            warn(
                f"The resume is not exact: the loader had num_workers={state['count']} and now has "
                f"{self.loader.num_workers}, so its workers draw other random numbers. The order of samples is kept."
            )
        elif state and state["lost"]:
            warn(f"The resume is not exact: {state['lost']}, so what they draw next is unknown. Finish each pass.")

    def _take_over(self, loader: DataLoader[Any]) -> None:
        """While the run lasts, iterating the loader directly uses these workers too, as it would without pillion."""
        if (running := loader._iterator) is not None:
            seeder = torch.Generator().manual_seed(int(running._base_seed))
            self._seeder, self._started_by_script = seeder.get_state().numpy().tobytes(), True
            running._shutdown_workers()  # type: ignore[attr-defined]
        loader._iterator = None
        vars(loader)["_get_iterator"] = lambda: _DirectPass(self)


class _DirectPass:
    """Takes the place of the iterator that a loader with persistent workers keeps and resets."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._reset()

    def _reset(self, *_: Any) -> None:
        self._batches = self._driver.start(None, None)
        self._driver._in_pass = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._driver.loader)


@contextlib.contextmanager
def _signals_held(loader: DataLoader[Any]) -> Iterator[None]:
    """New workers inherit the mask, which covers the time until they have their own handlers."""
    context = loader.multiprocessing_context or multiprocessing
    # A fork server would keep the mask, and hand it to every later child.
    hold = loader.num_workers and context.get_start_method() != "forkserver"
    before = signal.pthread_sigmask(signal.SIG_BLOCK, workers.PAUSE_SIGNALS if hold else ())
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class LoaderAdapter(Adapter):
    """A loader that the script iterates itself, typically for evaluation: its generators and persistent workers."""

    kind = "torch.loader"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, DataLoader) and not hasattr(value, "state_dict")

    def state(self, value: Any, context: Context) -> Any:
        return generators.read(self._slots(value, context))

    def plan(self, saved: SavedObject, live: Any, planner: Planner) -> Thunk:
        states = planner.plan_anew(saved.state, None)

        def restore() -> Any:
            generators.write(self._slots(live, planner.context), states())
            return live

        return restore

    def _slots(self, loader: DataLoader[Any], context: Context) -> Slots:
        slots = generators.slots_of(generators.owned_by(loader))
        driver = context.companion("torch").loader(loader)
        return slots | ({"workers": driver.workers} if driver and driver.persistent else {})
