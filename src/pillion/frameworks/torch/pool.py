"""A DataLoader's worker processes, started through a stand-in loader that takes its indices from pillion."""

import contextlib
import multiprocessing.util
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from pillion.frameworks.torch import internals, workers

_OPTIONS = ("num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor", "in_order")

Indices = Callable[[], Iterator[Any]]


class _Sampler:
    """Passes each `iter()` on, since the user's sampler may draw there."""

    def __init__(self, indices: Indices) -> None:
        self.indices = indices

    def __iter__(self) -> Iterator[Any]:
        return self.indices()


class Pool:
    """With no workers, it loads in this process."""

    def __init__(self, loader: DataLoader[Any], source: workers.Source, indices: Indices, seeder: Any) -> None:
        self.source, self._sampler, self._pid = source, _Sampler(indices), os.getpid()
        self._stand_in = DataLoader(
            source,
            batch_size=None,
            sampler=self._sampler,
            collate_fn=workers.unchanged,
            worker_init_fn=source.start_worker,
            generator=seeder,
            persistent_workers=loader.persistent_workers,
            **{name: getattr(loader, name) for name in _OPTIONS if hasattr(loader, name)},
        )
        self._iterator: Any = None
        self._at_exit = None
        others = set(multiprocessing.active_children())
        try:
            with _signals_held(loader):
                self._iterator = iter(self._stand_in)
            # Workers that shrug off SIGTERM would hang multiprocessing's exit handler. In a process that it has
            # started, `atexit` would come too late.
            if loader.num_workers:
                self._at_exit = multiprocessing.util.Finalize(None, self.close, exitpriority=20)
        except BaseException:  # such as a pause, which waits for no boundary while a resume catches up
            self.close()
            _kill(set(multiprocessing.active_children()) - others)
            raise

    def restart(self, indices: Indices) -> None:
        self._sampler.indices = indices
        self._iterator = iter(self._stand_in)

    def receive(self) -> list[Any] | None:
        """A batch and its receipt."""
        return next(self._iterator, None)

    def prefetched(self) -> list[workers.Receipt]:
        """Waits for the batches that were asked for, and leaves them to be received."""
        return [each[1] for each in internals.prefetched(self._iterator) if isinstance(each, list)]

    def close(self) -> None:
        processes = internals.worker_processes(self._iterator)
        if processes and self._pid == os.getpid():
            with contextlib.suppress(RuntimeError):  # a worker that has died, which the loop has been told of
                internals.shut_down(self._iterator)
            _kill(processes)
        if self._at_exit:  # last, since a pause may cut this short too
            self._at_exit.cancel()


def _kill(processes: Iterable[Any]) -> None:
    for process in processes:
        with contextlib.suppress(RuntimeError):  # torch's handler of SIGCHLD reports the death
            process.kill()
            process.join()


def seeder_state(loader: DataLoader[Any]) -> bytes:
    return (loader.generator or torch.default_generator).get_state().numpy().tobytes()


def seeder_from(state: bytes | None, loader: DataLoader[Any]) -> torch.Generator:
    generator = torch.Generator(loader.generator.device if loader.generator else "cpu")
    return generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)) if state else generator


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
