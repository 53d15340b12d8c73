"""A stand-in for a CUDA device, on which pillion's own device code runs.

To pillion, and to nobody else, every tensor says that it is on the device. Kernels run at once, but a copy to the host
arrives only when the device is waited for or `catch_up` is called. Each wait is noted, with who caused it.
"""

import contextlib
import functools
import sys
import threading
import types

import torch

from pillion.frameworks.torch import cuda, mailbox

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
    """It is also its own one stream, and the runtime."""

    device = torch.device("cpu")

    def __init__(self, patch):
        self.name, self.is_capturing, self.pin_error = "NVIDIA H100", False, 0
        self.generator = Generator()
        self.waits = []
        self.callers = set()
        """The threads that have made a CUDA call."""
        self.last_errors = {}
        """By thread, as CUDA keeps them."""
        self._copies, self._failure = [], None
        self._disguise_tensors(patch)
        self._replace_torch_cuda(patch)

    def catch_up(self):
        while self._copies and not self._failure:
            self._copies.pop(0)()

    def fail(self):
        """A device-side assert: nothing that is still queued happens."""
        self._failure = "CUDA error: device-side assert triggered"

    def synchronize(self, *_):
        self._wait("synchronize")

    def query(self):
        self._wait("query")
        return True

    def cudaHostRegister(self, *_):
        self.last_errors[threading.current_thread()] = self.pin_error
        return self._call(self.pin_error)

    def cudaHostUnregister(self, _):
        return 0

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
            self._copies.append(self._call(functools.partial(copy, target, source.detach().clone())))
            return target

        for name in _READS:
            patch.setattr(torch.Tensor, name, reader(name, getattr(torch.Tensor, name)))
        patch.setattr(torch.Tensor, "copy_", copy_)
        patch.setattr(torch.Tensor, "is_cuda", property(lambda _: _pillion_calls()))
        patch.setattr(torch.Tensor, "is_cpu", property(lambda _: not _pillion_calls()))
        patch.setattr(torch, "empty", lambda *args, pin_memory=False, **options: empty(*args, **options))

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
            **dict.fromkeys(["device", "stream"], contextlib.nullcontext),
        )
        for name in ("cuda", "mailbox", "framework", "hooks"):
            patch.setattr(f"pillion.frameworks.torch.{name}.torch", own)
        patch.setattr(torch.backends.cuda, "is_built", lambda: True)
        patch.setattr(cuda, "_side_stream", functools.cache(cuda._side_stream.__wrapped__))
        patch.setattr(mailbox, "_CAPACITY", 4096)
        patch.setattr(mailbox, "_mailbox", functools.cache(mailbox._Mailbox))
