"""PyTorch behind the framework protocol."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pillion.frameworks import binning
from pillion.frameworks.base import CPU, Framework, FrameworkHooks, Shard, Slot, spread
from pillion.frameworks.torch import cuda, distributed, mailbox, norms, reductions, spare, tensors
from pillion.frameworks.torch.hooks import TorchHooks
from pillion.frameworks.torch.loader import LoaderAdapter
from pillion.frameworks.torch.modules import ModuleAdapter
from pillion.frameworks.torch.optimizers import OptimizerAdapter, ScalerAdapter
from pillion.frameworks.torch.parallel import fsdp, has_joined
from pillion.frameworks.torch.schedulers import SchedulerAdapter
from pillion.frameworks.torch.values import ConstantAdapter, LeafAdapter, SparseAdapter
from pillion.group import Channel
from pillion.store.pending import Pending, derive
from pillion.store.staging import Pin


class Torch(Framework):
    name = "torch"
    adapters = (
        SparseAdapter(),
        LeafAdapter(),
        ModuleAdapter(),
        OptimizerAdapter(),
        SchedulerAdapter(),
        ScalerAdapter(),
        LoaderAdapter(),
        ConstantAdapter(),
    )

    describe = staticmethod(tensors.describe)
    describe_all = staticmethod(tensors.describe_all)
    identity = staticmethod(tensors.identity)
    address = staticmethod(tensors.address)
    to_numpy = staticmethod(tensors.to_numpy)
    build = staticmethod(tensors.build)
    overwrite = staticmethod(tensors.overwrite)
    copy_out = staticmethod(tensors.copy_out)
    fit_in_spare = staticmethod(spare.fitting)
    copy_through_spare = staticmethod(spare.copy_out)

    def is_array(self, value: Any) -> bool:
        return issubclass(type(value), torch.Tensor)

    def is_plain_array(self, array: Any) -> bool:
        return array.layout is torch.strided and not (array.requires_grad and array.is_leaf)

    def checksums(self, array: Any) -> Any:
        return array if array.is_cpu else reductions.checksums(array)

    def extremes(self, array: Any) -> Any:
        return array if array.is_cpu else reductions.extremes(array)

    def clone(self, array: Any) -> Any:
        return array.detach().clone()

    def channel(self) -> Channel | None:
        return distributed.StoreChannel() if has_joined() and torch.distributed.get_world_size() > 1 else None

    def shards(self, array: Any, turn: int | None = None) -> list[Shard] | None:
        if not distributed.is_dtensor(array):
            return None
        is_own = turn is None or distributed.writer(array, turn) == torch.distributed.get_rank()
        return distributed.own_shards(array) if is_own else []

    def writers(self, array: Any, turn: int) -> Collection[int]:
        return () if (rank := distributed.writer(array, turn)) is None else (rank,)

    def spans_ranks(self, array: Any) -> bool:
        return distributed.is_dtensor(array) or hasattr(array, fsdp.SHARDED_OVER)

    def assemble(self, array: Any) -> Any:
        return array.full_tensor() if distributed.is_dtensor(array) else array

    def pin(self, arrays: Sequence[Any]) -> Pin | None:
        device = next((array.device for array in arrays if array.is_cuda), None)
        return functools.partial(cuda.pin, device) if device else None

    def numbers_at_hand(self, values: Collection[Any]) -> list[Any] | None:
        try:
            numbers = [each.item() for each in values if type(each) is torch.Tensor and each.is_cpu]
        except RuntimeError:  # several elements
            return None
        return numbers if len(numbers) == len(values) else None

    def number(self, array: Any) -> float | Pending:
        if distributed.is_dtensor(array):
            if not all(placement.is_replicate() for placement in array.placements):
                raise ValueError(
                    "it is a DTensor whose value needs the other ranks: call .full_tensor() on all of them"
                )
            array = distributed.local(array)
        if array.is_cuda:
            return mailbox.send(array.reshape(()))
        # MPS can abort when a second thread uses it, so the journal's thread must not be left to read the value.
        return float(array.item()) if array.is_cpu or array.is_mps else _Deferred(array.detach().clone())

    def sample(self, array: Any, count: int) -> bytes | Callable[[], bytes]:
        if array.layout is not torch.strided or array.is_nested or array.is_meta or array.is_quantized:
            return b""
        if array.is_cpu:
            return super().sample(array, count)
        values = array.detach().reshape(-1)[:: spread(array.numel(), count)].clone()
        return lambda: tensors.to_numpy(values).tobytes()

    def norms(self, arrays: Sequence[Any], order: float) -> NDArray[np.float64]:
        return (norms.over_ranks if has_joined() else norms.norms)(arrays, order)

    def norms_later(self, arrays: Sequence[Any], order: float) -> NDArray[np.float64] | Pending:
        if all(map(reductions.is_usual_on_cuda, arrays)) and not any(map(self.spans_ranks, arrays)):
            return norms.later(arrays, order)
        return self.norms(arrays, order)

    def histogram(self, array: Any, bins: int) -> dict[str, Any] | Pending:
        if reductions.is_usual_on_cuda(array) and array.numel():
            return derive(binning.from_figures, mailbox.send(reductions.histogram(array, bins)))
        return super().histogram(array, bins)

    def generator(self, value: Any) -> Slot | None:
        return _slot(value.get_state, value.set_state) if isinstance(value, torch.Generator) else None

    def global_generators(self, *, devices: bool) -> dict[str, Slot]:
        slots = {"torch": _slot(torch.default_generator.get_state, torch.default_generator.set_state)}
        if devices and torch.cuda.is_initialized():
            for index, generator in enumerate(torch.cuda.default_generators):
                slots[f"torch.cuda.{index}"] = _slot(generator.get_state, generator.set_state)
        if devices and torch.backends.mps.is_available():
            slots["torch.mps"] = _slot(torch.mps.get_rng_state, torch.mps.set_rng_state)
        return slots

    def is_global_generator(self, value: Any) -> bool:
        return value is torch.default_generator

    def set_global_generator(self, name: str, state: Any) -> None:
        if name.startswith("torch.cuda") and torch.cuda.is_available():
            torch.cuda.init()
        if slot := self.global_generators(devices=True).get(name):
            slot.set(state)

    def hooks(self) -> FrameworkHooks:
        return TorchHooks()

    def devices(self) -> dict[str, Any]:
        found: dict[str, Any] = {"threads": torch.get_num_threads(), "cuda": torch.version.cuda}
        found["cpu_capability"] = torch.backends.cpu.get_cpu_capability()
        if torch.cuda.is_initialized():
            found["cudnn"] = torch.backends.cudnn.version()
            found["gpus"] = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        return found

    def device_kind(self, array: Any) -> str:
        if array.is_cuda:
            return torch.cuda.get_device_name(array.device)
        return CPU if array.is_cpu else array.device.type

    def killed_worker(self, error: BaseException) -> bool:
        return isinstance(error, RuntimeError) and "DataLoader worker (pid" in str(error)


class _Deferred(Pending):
    """A number on a device that cannot be asked whether it is done."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor: torch.Tensor | float = tensor

    def ready(self) -> bool:
        return isinstance(self._tensor, float)

    def read(self) -> float:
        self._tensor = float(self._tensor)
        return self._tensor


def _slot(get: Callable[[], torch.Tensor], put: Callable[[torch.Tensor], Any]) -> Slot:
    def read() -> bytes:
        return get().numpy().tobytes()

    def write(state: bytes) -> None:
        if state != read():  # setting a CUDA generator, even to its own state, reseeds cuDNN's recurrent dropout
            put(torch.frombuffer(bytearray(memoryview(state)), dtype=torch.uint8))

    return Slot(read, write)
