"""Brings small tensors from a CUDA device to the host without a wait, and without a CUDA call on another thread.

The device copies the values into pinned memory, and then a flag beside them. So any thread can tell from plain memory
that they have arrived. Events would not do: to query one during the capture of a graph invalidates the capture.
"""

import ctypes
import functools
import threading
import time
from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pillion.frameworks.torch import cuda
from pillion.store.pending import Pending

_CAPACITY = 1 << 19
"""Numbers that can be on their way at once, flags included. The loop waits if it is further ahead than that."""


def send(tensor: torch.Tensor) -> Pending:
    """It is read as a float64 array, with the values that the tensor has at this point of the current stream."""
    if cuda.is_capturing():  # each replay would write into memory that has long been given to other values
        raise ValueError("a CUDA graph is being captured, so it has no value yet")
    return _mailbox().send(tensor)


class _Parcel(Pending):
    """Its slot holds the flag, and then the values."""

    __slots__ = ("_mailbox", "_shape", "_slot", "_stream", "_values", "error")

    def __init__(
        self, mailbox: "_Mailbox", slot: NDArray[np.float64], shape: tuple[int, ...], stream: torch.cuda.Stream
    ) -> None:
        self._mailbox, self._slot, self._shape, self._stream = mailbox, slot, shape, stream
        self._values: NDArray[np.float64] | None = None
        self.error: str | None = None

    def ready(self) -> bool:
        if self._values is None and self._slot[0]:
            self._collect()
        return self._values is not None

    def is_safe_to_read(self) -> bool:
        return self.ready() or self.error is not None

    def read(self) -> Any:
        while not self.ready():
            if self.error is not None:
                raise RuntimeError(self.error)
            try:
                # Unlike `synchronize`, this need not wait for the work that has been queued since.
                if self._stream.query():
                    self._collect()
            except RuntimeError as error:
                self._mailbox.give_up(str(error))
                if not self.ready():
                    raise
            time.sleep(0)
        return self._values

    def _collect(self) -> None:
        values = self._slot[1:].reshape(self._shape).copy()
        if self._values is None:  # or else another thread was quicker, and the slot may have been used again since
            self._values = values


class _Mailbox:
    """A ring of pinned memory. A slot is used again once its parcel has been collected."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self._pinned = torch.empty(_CAPACITY, dtype=torch.float64, device="cpu", pin_memory=True)
        # Never freed. torch records an event when it frees pinned memory, which after a device-side assert aborts.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._pinned))
        self._memory = self._pinned.numpy()
        self._used = 0
        """Numbers so far, over all laps of the ring."""
        self._on_the_way: deque[tuple[int, _Parcel]] = deque()
        self._sending = threading.RLock()

    def send(self, tensor: torch.Tensor) -> _Parcel:
        stream, values = torch.cuda.current_stream(tensor.device), tensor.detach().double().reshape(-1)
        with self._sending:
            start = self._reserve(size := len(values) + 1)
            first = start % _CAPACITY
            self._memory[first] = 0
            self._pinned[first + 1 : first + size].copy_(values, non_blocking=True)
            self._pinned[first : first + 1].copy_(_flag(stream), non_blocking=True)
            parcel = _Parcel(self, self._memory[first : first + size], tuple(tensor.shape), stream)
            self._on_the_way.append((start, parcel))
        return parcel

    def give_up(self, error: str) -> None:
        """The device has failed. No thread need wait for what is still on its way."""
        for _, parcel in list(self._on_the_way):
            parcel.error = error

    def _reserve(self, size: int) -> int:
        left_in_lap = -self._used % _CAPACITY
        start = self._used + (left_in_lap if left_in_lap < size else 0)
        self._used, earlier = start + size, self._on_the_way
        while earlier and (earlier[0][1].ready() or earlier[0][0] < self._used - _CAPACITY):
            earlier[0][1].read()
            earlier.popleft()
        return start


_mailbox = functools.cache(_Mailbox)


@functools.cache
def _flag(stream: torch.cuda.Stream) -> torch.Tensor:
    """One for each stream, since another might copy it before it is filled."""
    return torch.ones(1, dtype=torch.float64, device=stream.device)
