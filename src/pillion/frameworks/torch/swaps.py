"""Notices an evaluation that puts other weights into a model for its duration, as a schedule-free optimizer's does."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from pillion.frameworks.base import spread
from pillion.frameworks.torch import distributed, internals
from pillion.frameworks.torch.hooks import TorchHooks
from pillion.frameworks.torch.modules import unwrap
from pillion.frameworks.torch.parallel.internals import flat_shard

_SAMPLE = 16
_watches: list["SwapWatch"] = []


def _before_call(module: nn.Module, arguments: Any) -> None:
    """Not a method: a copy or a pickle that the evaluation makes of the model takes its hooks along."""
    if not torch.compiler.is_compiling() and not torch.jit.is_tracing():  # type: ignore[attr-defined]
        for watch in _watches:
            watch.look()


class SwapWatch:
    """Looks at a few elements of each weight as the tracked models are called, and copies weights that were swapped in.

    It writes to nothing. After `watching`, it has either the scored weights, or a `doubt`, or neither.
    """

    def __init__(self, hooks: TorchHooks, objects: Iterable[Any], is_accounted_for: Callable[[], bool]) -> None:
        self._hooks, objects, self._is_accounted_for = hooks, list(objects), is_accounted_for
        self._roots = [module for each in objects if (module := unwrap(each)) is not None]
        weights: list[torch.Tensor] = [each for root in self._roots for each in root.parameters()]
        weights += [each for each in objects if isinstance(each, torch.Tensor)]
        self._weights = list({id(each): each for each in weights if _is_dense(each)}.values())
        self._calls, self._writes = 0, self._write_counts()
        self._first_writes, self._start = self._writes, self._sample()
        self._modes: list[bool] = []
        self._seen: list[torch.Tensor] = []
        self._copies: dict[int, torch.Tensor] = {}
        self._scored: dict[int, torch.Tensor] = {}
        """By the ids of the live parameters and buffers."""
        self.doubt: str | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            _watches.append(self)
            hooks.callback(_watches.remove, self)
            for module in {id(each): each for root in self._roots for each in _entrances(root)}.values():
                hooks.enter_context(internals.calling_before(module, _before_call))
            yield
        if not self._is_accounted_for():
            self._conclude()

    @contextlib.contextmanager
    def saving_scored(self) -> Iterator[None]:
        """A checkpoint that is taken inside the block has the weights that the models were called with."""
        self._hooks.scored = self._scored
        try:
            yield
        finally:
            self._hooks.scored = {}

    def look(self) -> None:
        """Waits for the device, so only after a write or a change of mode, and at each power of two for `.data`."""
        self._calls += 1
        modes, self._modes = self._modes, [root.training for root in self._roots]
        has_changed = modes != self._modes or self._write_counts(_SAMPLE) != self._writes[:_SAMPLE]
        if not (has_changed or self._calls.bit_count() == 1) or len(self._seen) > 2 or self._is_accounted_for():
            return
        with internals.outside_transforms(None):
            self._writes, now = self._write_counts(), self._sample()
            if not any(map(now.equal, self._seen)):
                self._seen.append(now)
            if len(self._seen) == 1 and not now.equal(self._start):
                self._copy(now)

    def _conclude(self) -> None:
        if not self._seen:
            if self._write_counts() != self._first_writes:
                self.doubt = "writes to the weights, and pillion cannot see which of them it runs the model with"
            return
        end = self._sample()
        drift = (end - self._start).abs().sum()  # swapping back may round, and some forward passes write to weights
        if any((each - end).abs().sum() > drift for each in self._seen):
            if len(self._seen) == 1:
                self._scored = self._copies
            else:
                self.doubt = "runs the model with several sets of weights"

    def _copy(self, now: torch.Tensor) -> None:
        """Buffers are copied at each look, since batch statistics may be computed anew for the swapped weights."""
        due = [buffer for root in self._roots for buffer in root.buffers() if _is_dense(buffer)]
        if not self._copies:
            looks = zip(self._weights, now != self._start, self._writes, self._first_writes, strict=True)
            due += [each for each, differs, new, old in looks if each.requires_grad or new != old or differs.any()]
        with torch.inference_mode(False):
            for each in due:
                device = each.device if distributed.is_dtensor(each) else "cpu"
                self._copies[id(each)] = flat_shard(each).detach().to(device, copy=True)

    def _write_counts(self, most: int | None = None) -> list[int | None]:
        return list(map(internals.write_count, self._weights[:most]))

    def _sample(self) -> torch.Tensor:
        """A row for each weight."""
        rows: dict[torch.device, dict[int, torch.Tensor]] = {}
        for index, weight in enumerate(self._weights):
            if size := (local := distributed.local(flat_shard(weight)).detach()).numel():
                places = torch.arange(_SAMPLE, device=local.device) * spread(size, _SAMPLE) % size
                rows.setdefault(local.device, {})[index] = local.take(places).float()
        sample = torch.zeros(len(self._weights), _SAMPLE, dtype=torch.float32, device="cpu")
        for on_device in rows.values():
            sample[list(on_device)] = torch.stack(list(on_device.values())).cpu()
        return sample.nan_to_num(0, 0, 0)


def _is_dense(tensor: torch.Tensor) -> bool:
    plain = type(tensor) in (torch.Tensor, nn.Parameter) or distributed.is_dtensor(tensor)
    usual = tensor.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)
    return plain and usual and tensor.layout is torch.strided and not tensor.is_meta


def _entrances(module: nn.Module, depth: int = 0) -> Iterator[nn.Module]:
    """The model and its main parts, which the script may call by themselves."""
    if isinstance(module, nn.TransformerEncoderLayer | torch.jit.ScriptModule):  # a hook turns off its fused kernel
        return
    yield module
    is_container = isinstance(module, nn.ModuleDict | nn.ModuleList)
    if (is_container or not depth) and not internals.is_compiled(module):
        for child in module.children():
            yield from _entrances(child, depth + (not is_container))
