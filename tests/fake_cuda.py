"""A stand-in for a CUDA device, on which pillion's own device code runs.

To pillion, and to nobody else, every tensor says that it is on the device. Kernels run at once, but a copy to the host
arrives only when the device is waited for or `catch_up` is called. Each wait is noted, with who caused it.
A copy on a side stream also reads its source only then, so that it sees what the script has written meanwhile.
"""

import contextlib
import functools
import sys
import threading
import types
import weakref

import torch

from pillion.frameworks.torch import cuda, mailbox, spare

_READS = ("item", "tolist", "cpu", "__bool__", "__int__", "__float__")


def _pillion_calls():
    """Whether the function that asks was called by pillion, or by a part of the scaler that reads the device."""
    frame = sys._getframe(2)
    module = frame.f_globals.get("__name__", "")
    return module.startswith("pillion.") or frame.f_code.co_name in ("get_scale", "_get_growth_tracker")


class Generator:
    """With the rule by which torch seeds cuDNN's recurrent dropout."""

    def __init__(self):
        self._offset, self._dropout = 0, None

    def get_state(self):
        return torch.tensor([self._offset]).view(torch.uint8)

    def set_state(self, state):
        self._offset, self._dropout = int(state.view(torch.int64)), None

    def draw(self):
        self._offset += 1
        return self._offset

    def recurrent_dropout(self):
        self._dropout = self._dropout or torch.Generator().manual_seed(self.draw())
        return torch.rand((), generator=self._dropout)


class Device:
    """It is also each of its streams, and the runtime."""

    device = torch.device("cpu")

    def __init__(self, patch):
        self.name, self.is_capturing, self.pin_error = "NVIDIA H100", False, 0
        self.generator = Generator()
        self.waits = []
        self.callers = set()
        """The threads that have made a CUDA call."""
        self.last_errors = {}
        """By thread, as CUDA keeps them."""
        self.free, self.reserved = 8 << 20, {"current": 0, "peak": 0, "freed": 0}
        """Of 8 MiB, and as torch's allocator counts. They change only if a test changes them."""
        self.allocatable = self.free
        self.blocks = []
        """The size of each allocation on a side stream, and a weak reference to it."""
        self.pinned = []
        """The size of each pinned allocation."""
        self._copies, self._failure, self._is_on_side_stream = [], None, False
        self._elsewhere = []
        self._disguise_tensors(patch)
        self._replace_torch_cuda(patch)

    def catch_up(self):
        while self._copies and not self._failure:
            self._copies.pop(0)()

    def queue(self, kernel):
        """Work on another stream of the script's, which a copy overtakes unless the whole device is waited for."""
        self._elsewhere.append(kernel)

    def fail(self):
        """A device-side assert: nothing that is still queued happens."""
        self._failure = "CUDA error: device-side assert triggered"

    def synchronize(self, whole_device=None):
        self.catch_up()
        while whole_device and self._elsewhere:
            self._elsewhere.pop(0)()
        self._wait("synchronize")

    def query(self):
        self._wait("query")
        return True

    def cudaHostRegister(self, *_):
        self.last_errors[threading.current_thread()] = self.pin_error
        return self._call(self.pin_error)

    def cudaHostUnregister(self, _):
        return 0

    def empty_cache(self):
        self._wait("empty_cache")
        self.reserved["freed"] += 1

    @contextlib.contextmanager
    def _side_stream(self, _):
        self._is_on_side_stream = True
        try:
            yield
        finally:
            self._is_on_side_stream = False

    def _call(self, result=None):
        self.callers.add(threading.current_thread().name)
        if self._failure:
            raise RuntimeError(self._failure)
        return result

    def _wait(self, cause):
        self._call()
        self.waits.append(cause)
        self.catch_up()

    def _disguise_tensors(self, patch):
        copy, empty = torch.Tensor.copy_, torch.empty

        def reader(name, real):
            def read(tensor, *args):
                if _pillion_calls():
                    self._wait(f"{name} in {sys._getframe(1).f_code.co_qualname}")
                return real(tensor, *args)

            return read

        def copy_(target, source, non_blocking=False):
            if not (non_blocking and _pillion_calls()):
                return copy(target, source)
            source = source.detach() if self._is_on_side_stream else source.detach().clone()
            self._copies.append(self._call(functools.partial(copy, target, source)))
            return target

        def empty_(*args, pin_memory=False, **options):
            made = empty(*args, **options)
            self.pinned += [made.nbytes] * pin_memory
            if self._is_on_side_stream and not pin_memory:
                if made.nbytes > self.allocatable:
                    raise torch.OutOfMemoryError
                self.blocks.append((made.nbytes, weakref.ref(made.untyped_storage())))
            return made

        for name in _READS:
            patch.setattr(torch.Tensor, name, reader(name, getattr(torch.Tensor, name)))
        patch.setattr(torch.Tensor, "copy_", copy_)
        patch.setattr(torch.Tensor, "is_cuda", property(lambda _: _pillion_calls()))
        patch.setattr(torch.Tensor, "is_cpu", property(lambda _: not _pillion_calls()))
        patch.setattr(torch, "empty", empty_)

    def _replace_torch_cuda(self, patch):
        """In pillion's modules, through a `torch` of their own."""
        own = types.ModuleType("torch")
        own.__getattr__ = functools.partial(getattr, torch)
        own.cuda = types.SimpleNamespace(
            is_initialized=lambda: True,
            is_available=lambda: True,
            init=lambda: None,
            is_current_stream_capturing=lambda: self.is_capturing,
            device_count=lambda: 1,
            current_device=lambda: 0,
            get_device_name=lambda _: self.name,
            default_generators=[self.generator],
            synchronize=self.synchronize,
            **dict.fromkeys(["cudart", "current_stream", "Stream"], lambda *_: self),
            device=contextlib.nullcontext,
            stream=self._side_stream,
            get_allocator_backend=lambda: "native",
            mem_get_info=lambda _: self._call((self.free, 8 << 20)),
            memory_stats_as_nested_dict=lambda _: {"reserved_bytes": {"all": dict(self.reserved)}},
            empty_cache=self.empty_cache,
        )
        for name in ("cuda", "mailbox", "spare", "framework", "hooks"):
            patch.setattr(f"pillion.frameworks.torch.{name}.torch", own)
        patch.setattr(torch.backends.cuda, "is_built", lambda: True)
        patch.setattr(cuda, "side_stream", functools.cache(cuda.side_stream.__wrapped__))
        patch.setattr(spare, "_last_blocks", {})
        patch.setattr(spare, "_SMALLEST_COPY", 1000)
        patch.setattr(mailbox, "_CAPACITY", 4096)
        patch.setattr(mailbox, "_mailbox", functools.cache(mailbox._Mailbox))
