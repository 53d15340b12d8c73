"""Drives a DataLoader so that it yields the same batches as ever, and can start in the middle of a pass."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn, Self

import torch
from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe

from pillion.errors import UsageError, warn
from pillion.frameworks import fields, generators
from pillion.frameworks.adapter import Adapter, Context, Planner, SavedObject, Thunk
from pillion.frameworks.base import Slot
from pillion.frameworks.generators import Slots, States
from pillion.frameworks.torch import dealing, internals, pool, workers

_KNOWN_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader.stateful_dataloader")
_PERSISTENT: "weakref.WeakKeyDictionary[DataLoader[Any], Driver]" = weakref.WeakKeyDictionary()
"""A loader has one set of persistent workers, whether `run.batches` or a resumable reads from it."""


class Loaders:
    """The drivers of one run."""

    def __init__(self) -> None:
        self._drivers: weakref.WeakKeyDictionary[DataLoader[Any], Driver] = weakref.WeakKeyDictionary()

    def driver(self, data: Any) -> "Driver | None":
        if not _is_drivable(data):
            return None
        drivers = _PERSISTENT if data.persistent_workers and data.num_workers else self._drivers
        self._drivers[data] = drivers[data] = drivers.get(data) or Driver(data)
        return drivers[data]

    def close(self) -> None:
        for driver in list(self._drivers.values()):
            driver.close()
        self._drivers.clear()


def _is_drivable(data: Any) -> bool:
    if not fields.is_loader(data):
        return False
    if not internals.can_drive_loaders():
        warn(
            f"pillion cannot seek in the DataLoader of torch {torch.__version__}. A resume replays the current pass, "
            "and is not exact with persistent workers. Upgrade pillion."
        )
        return False
    return internals.iterator_home(data) in _KNOWN_LOADERS and not isinstance(data.dataset, IterDataPipe | MapDataPipe)


@dataclass
class _Crew:
    """All that is needed to start the same workers again, as they now are."""

    count: int
    seeder: bytes
    """The state of the generator that their base seed was drawn from."""
    epochs: dict[str, int]
    """Their copy of the dataset keeps the epoch that it had when they started, whatever the script sets later."""
    states: dict[int, States] = field(default_factory=dict)


class Driver:
    def __init__(self, loader: DataLoader[Any]) -> None:
        self._loader = weakref.ref(loader)
        self.workers = Slot(self._get_workers, self._set_workers)
        self.persistent = loader.persistent_workers and loader.num_workers > 0
        self.is_direct = type(loader).__iter__.__module__ in _KNOWN_LOADERS
        self.in_pass = self.has_drawn = False
        self.lost: set[str] = set()
        self._detour: Callable[[], Iterator[Any] | None] | None = None
        self._pool: pool.Pool | None = None
        self._crew: _Crew | None = None
        self._unfinished = self._started_by_script = False
        self._turn = 0
        self._places: dict[int, Any] = {}
        self._next_worker = 0
        if self.persistent:
            self._take_over(loader)
        self._finalizer = weakref.finalize(loader, self._forget)

    @property
    def loader(self) -> DataLoader[Any]:
        loader = self._loader()
        assert loader is not None
        return loader

    @property
    def sampler(self) -> Any:
        return None if isinstance(self.loader.dataset, IterableDataset) else internals.index_sampler(self.loader)

    @property
    def bookmark(self) -> Slot | None:
        asks = self.sampler is None and (hasattr(self.loader, "state_dict") or not self.loader.num_workers)
        return Slot(self._get_bookmark, self._set_bookmark) if asks else None

    @property
    def deal(self) -> tuple[int, int] | None:
        return dealing.deal_of(self.sampler)

    def rest(self, seen: int) -> Iterator[Any]:
        return dealing.rest(self.sampler, seen)

    def start(self, indices: pool.Indices | None = None, done: int | None = None) -> Iterator[Any]:
        self.stop()
        loader, sampler = self.loader, self.sampler
        self._turn += 1
        if done is None:
            self._crew, self._places, self._next_worker = self._crew if self.persistent else None, {}, 0
        if sampler is None:
            indices, padding = lambda: itertools.repeat(workers.Next(self._turn)), self._next_worker
        else:
            indices, padding = indices or sampler.__iter__, (done or 0) % (loader.num_workers or 1)
        if self._pool:
            self._pool.restart(indices)
        elif self._crew or done is not None:
            # torch asks a new loader's sampler twice, where the workers that these replace would have asked once.
            prepared = itertools.chain([workers.Padding()] * padding, indices())
            self._note_crew(prepared)  # if the loader had no workers before
            self._launch(lambda: prepared, pool.seeder_from(self._crew.seeder if self._crew else None, loader))
        else:
            self._launch(lambda: self._note_crew(indices()), loader.generator)
        self._unfinished = True
        return self._batches(self._pool, self._turn)

    @contextlib.contextmanager
    def diverted(self, batches: Callable[[], Iterator[Any] | None]) -> Iterator[None]:
        self._detour = batches
        if not self.persistent:
            internals.replace_iterator(self.loader, lambda: _DirectPass(self))
        try:
            yield
        finally:
            self._detour = None
            if not self.persistent:
                internals.replace_iterator(self.loader, None)

    def iterate(self) -> Iterator[Any]:
        """What `iter(loader)` gives to the script."""
        if (detour := self._detour) and (batches := detour()) is not None:
            return batches
        return self.start() if self.persistent else internals.own_iterator(self.loader)

    def stop(self) -> None:
        self._settle() if self.persistent else self._shut_down()
        self._unfinished = False

    def close(self) -> None:
        self._finalizer()
        if self.persistent and (loader := self._loader()) is not None and _PERSISTENT.get(loader) is self:
            del _PERSISTENT[loader]
            internals.replace_iterator(loader, None)

    def _batches(self, source: pool.Pool | None, turn: int) -> Iterator[Any]:
        count, ended = self.loader.num_workers or 1, set()
        while source and source is self._pool and turn == self._turn and (delivery := source.receive()):
            receipt = delivery.pop()
            self._note(receipt)
            if receipt.error:
                with contextlib.suppress(StopIteration):  # torch lets a dataset end the pass with it
                    receipt.error.reraise()
                return
            if not receipt.empty:
                self._places[receipt.worker], self._next_worker = receipt.place, (receipt.worker + 1) % count
                yield delivery.pop()  # so that no batch lives on here while the next is loaded
            elif receipt.ended:
                self._places[receipt.worker] = receipt.place
                ended.add(receipt.worker)
                if len(ended) == count:
                    return

    def _note(self, receipt: workers.Receipt) -> None:
        self.lost.update(receipt.lost)
        if self._crew and (receipt.states or receipt.worker in self._crew.states):
            self._crew.states[receipt.worker] = receipt.states
            self.has_drawn |= receipt.has_drawn
            if self._started_by_script and self.has_drawn:
                self._started_by_script = False
                warn(
                    "This DataLoader's persistent workers were started before pillion saw it, so pillion restarted "
                    "them, and what they draw differs from the plain loop's. Resumes stay exact. To keep the plain "
                    "loop's numbers, pass the loader to run.track before the script iterates it."
                )

    def _settle(self) -> None:
        """What was prefetched has advanced the workers' generators, and their next pass goes on from there."""
        if self._pool and self._unfinished:
            try:
                receipts = self._pool.prefetched()
            except RuntimeError:  # a worker has died; the error that ends the run is already on its way
                return self._shut_down()
            for receipt in receipts:
                self._note(receipt)

    def _launch(self, indices: pool.Indices, seeder: torch.Generator | None) -> None:
        states, epochs = (dict(self._crew.states), self._crew.epochs) if self._crew else ({}, {})
        source = workers.Source(self.loader, states, dict(self._places), epochs)
        self._pool = pool.Pool(self.loader, source, indices, seeder)

    def _note_crew(self, indices: Iterator[Any]) -> Iterator[Any]:
        """torch draws the base seed right after its first `iter(sampler)`."""
        if self._crew is None and self.loader.num_workers:
            self._crew = _Crew(self.loader.num_workers, pool.seeder_state(self.loader), self._epochs())
        return indices

    def _epochs(self) -> dict[str, int]:
        attributes = getattr(self.loader.dataset, "__dict__", {}) if self.persistent else {}
        return {name: value for name, value in attributes.items() if "epoch" in name and type(value) is int}

    def _shut_down(self) -> None:
        running, self._pool, self._unfinished = self._pool, None, False
        if running:
            running.close()

    def _forget(self) -> None:
        self._shut_down()
        self._crew = None

    def _get_workers(self) -> dict[str, Any] | None:
        if self.persistent and not self.in_pass:
            self._settle()
        return {**vars(self._crew), "states": dict(self._crew.states)} if self._crew else None

    def _set_workers(self, state: dict[str, Any] | None) -> None:
        if not self.in_pass and (state is None or fields.digest(state) != fields.digest(self._get_workers())):
            self._shut_down()
            self._crew = _Crew(**{**state, "states": dict(state["states"])}) if state else None
            if self._crew and self._crew.count != self.loader.num_workers:
                self._crew.count, self._crew.states = self.loader.num_workers, {}

    def _get_bookmark(self) -> dict[str, Any] | None:
        if self._pool and not self.loader.num_workers:
            self._places = {0: self._pool.source.place()}
        if not self._places or any(place is None for place in self._places.values()):
            return None
        return {"workers": self._get_workers(), "places": dict(self._places), "next": self._next_worker}

    def _set_bookmark(self, bookmark: dict[str, Any]) -> None:
        self._shut_down()
        self._set_workers(bookmark["workers"])
        self._places, self._next_worker = dict(bookmark["places"]), bookmark["next"]

    def _take_over(self, loader: DataLoader[Any]) -> None:
        """While the run lasts, iterating the loader directly uses these workers too, as it would without pillion."""
        if (running := internals.kept_iterator(loader)) is not None:
            seeder = torch.Generator().manual_seed(internals.base_seed(running)).get_state().numpy().tobytes()
            self._crew, self._started_by_script = _Crew(loader.num_workers, seeder, self._epochs()), True
            internals.shut_down(running)
        internals.replace_iterator(loader, lambda: _DirectPass(self))


class _DirectPass(internals.KeptIterator):
    """Takes the place of the iterator that a loader with persistent workers keeps and resets."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.restart()

    def restart(self) -> None:
        self._batches = self._driver.iterate()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return len(self._driver.loader)

    def state_dict(self) -> NoReturn:
        raise UsageError("pillion keeps this loader's position while the run lasts. Leave out the call of state_dict.")


class LoaderAdapter(Adapter):
    """A loader that the script iterates itself, typically for evaluation: its generators and persistent workers."""

    kind = "torch.loader"

    def accepts(self, value: Any) -> bool:
        return isinstance(value, DataLoader) or fields.is_prepared(value)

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
        if name := fields.epoch_counter_of(loader):
            slots["passes"] = Slot(functools.partial(getattr, loader, name), functools.partial(setattr, loader, name))
        driver = context.hooks_of("torch").loader(fields.loader_in(loader))
        if driver and driver.persistent:
            slots["workers"] = driver.workers
        elif hasattr(loader, "next_iter_state"):
            slots["position"] = _position_of(loader)
        return slots


def _position_of(loader: Any) -> Slot:
    """That of a StatefulDataLoader in the middle of a pass."""

    def get() -> Any:
        return loader.state_dict() if internals.is_in_pass(loader) else loader.next_iter_state

    def put(state: Any) -> None:
        if state is None:
            loader.next_iter_state = None
        elif fields.digest(state) != fields.digest(get()):
            loader.load_state_dict(state)

    return Slot(get, put)
