"""What differs on a CUDA device: pinned staging memory, a side stream, and numbers that arrive later."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator

import torch

from pillion.frameworks.base import Pending
from pillion.store.dtypes import Bytes

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device of the process


def pin(device: torch.device, memory: Bytes) -> Callable[[], None]:
    """Register the memory in place: torch's own pinned allocator rounds sizes up to a power of two."""
    runtime, address = torch.cuda.cudart(), memory.ctypes.data
    with torch.cuda.device(device):
        failed = int(runtime.cudaHostRegister(address, memory.size, _PORTABLE))

    def unpin() -> None:
        if not failed:
            runtime.cudaHostUnregister(address)

    return unpin


@contextlib.contextmanager
def side_streams(devices: Collection[torch.device]) -> Iterator[None]:
    """Run copies after all work that is queued on each device, and wait for them at the end."""
    streams = [_side_stream(device) for device in devices]
    with contextlib.ExitStack() as stack:
        for stream in streams:
            torch.cuda.synchronize(stream.device)  # the script may have written its state on any stream
            stack.enter_context(torch.cuda.stream(stream))
        yield
    for stream in streams:
        stream.synchronize()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class PendingScalar(Pending):
    __slots__ = ("_copied", "_host")

    def __init__(self, tensor: torch.Tensor) -> None:
        self._host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
        self._host.copy_(tensor.detach(), non_blocking=True)
        self._copied = torch.cuda.Event(blocking=True)
        self._copied.record(torch.cuda.current_stream(tensor.device))

    def ready(self) -> bool:
        return bool(self._copied.query())

    def __float__(self) -> float:
        self._copied.synchronize()
        return float(self._host.item())
