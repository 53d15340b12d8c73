"""What differs on a CUDA device: pinned staging memory, a side stream, graph captures and cuDNN's hidden state."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator

import torch

from pillion.store.dtypes import Bytes

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device of the process
_LARGEST_PINNED = 256 << 20
"""torch keeps a pinned block for each power of two that it was asked for, so twice this much can stay pinned."""


def pin(device: torch.device, memory: Bytes) -> Callable[[], None]:
    """Register the memory in place: torch's own pinned allocator rounds sizes up to a power of two.

    CUDA keeps a failure as its thread's last error, which torch would raise at that thread's next kernel. So a thread
    is spent on the call. The caller waits for it, and so cannot begin to capture a graph meanwhile.
    """
    runtime, address, errors = torch.cuda.cudart(), memory.ctypes.data, list[int]()

    def register() -> None:
        with contextlib.suppress(RuntimeError), torch.cuda.device(device):
            errors.append(int(runtime.cudaHostRegister(address, memory.size, _PORTABLE)))

    def unpin() -> None:
        if errors == [0]:
            runtime.cudaHostUnregister(address)

    with contextlib.suppress(RuntimeError):  # with no thread to be had, saves are just slower
        (thread := threading.Thread(target=register, name="pillion-pin", daemon=True)).start()
        thread.join()
    return unpin


@contextlib.contextmanager
def side_streams(devices: Collection[torch.device]) -> Iterator[None]:
    """Run copies after all work that is queued on each device, and wait for them at the end."""
    streams = [side_stream(device) for device in devices]
    with contextlib.ExitStack() as stack:
        for stream in streams:
            torch.cuda.synchronize(stream.device)  # the script may have written its state on any stream
            stack.enter_context(torch.cuda.stream(stream))
        yield
    for stream in streams:
        stream.synchronize()


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload_buffer(like: torch.Tensor) -> torch.Tensor:
    """Host memory to fill the tensor from. For CUDA it is pinned, and torch's allocator reuses it for the next one."""
    if like.is_cuda and like.nbytes <= _LARGEST_PINNED:
        with contextlib.suppress(RuntimeError):  # with none to be had, the copy is just slower
            return torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)
    return torch.empty(like.shape, dtype=like.dtype, device="cpu")


def is_capturing() -> bool:
    """Kernels are then recorded into a CUDA graph, and not run."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_hidden_dropout(module: torch.nn.Module) -> bool:
    """Whether it is a recurrent layer whose dropout cuDNN draws, from a state that nothing can read."""
    if not (isinstance(module, torch.nn.RNNBase) and module.dropout and module.num_layers > 1):
        return False
    # cuDNN has a backward pass only in training mode, so a layer that learns will be in it.
    trains = any(each.is_cuda and (module.training or each.requires_grad) for each in module.parameters())
    return trains and bool(torch.backends.cudnn.enabled)


def reseed_hidden_dropout() -> None:
    """Once a generator has been set, even to its own state, torch seeds cuDNN's dropout from it at the next use."""
    for generator in torch.cuda.default_generators:  # none until CUDA is initialised
        generator.set_state(generator.get_state())
