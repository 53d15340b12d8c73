"""PyTorch's share of one run: hooks on optimizers, the loss scaler after a skip, and loader workers."""

import contextlib
import signal
import types
from collections.abc import Mapping
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from pillion.frameworks.base import FrameworkHooks, Gradient, Loader, Path, dotted
from pillion.frameworks.torch import distributed, gradients, internals, loader, modules


class TorchHooks(FrameworkHooks):
    def __init__(self) -> None:
        self.optimizers: dict[str, Optimizer] = {}
        self._sources: dict[str, torch.nn.Module | torch.Tensor] = {}
        self._scalers: list[torch.amp.GradScaler] = []
        self._hooks: list[RemovableHandle] = []
        self._names: dict[int, str] = {}
        self._updates: dict[str, int | torch.Tensor] = {}
        self._loaders = loader.Loaders()
        self._sigchld: Any = None
        self._skipped: list[Optimizer] = []

    def watch(self, objects: Mapping[Path, Any]) -> None:
        self._unhook()
        named = {dotted(path): value for path, value in objects.items()}
        self.optimizers = {name: value for name, value in named.items() if isinstance(value, Optimizer)}
        self._scalers = [
            each for each in named.values() if isinstance(each, torch.amp.GradScaler) and each.is_enabled()
        ]
        self._sources = {
            name: source
            for name, value in named.items()
            if (source := value if isinstance(value, torch.Tensor) else modules.unwrap(value)) is not None
        }
        self._names = {}
        for optimizer in {id(each): each for each in self.optimizers.values()}.values():
            before, after = map(torch.compiler.disable, (self._before_update, self._after_update))
            with contextlib.suppress(AttributeError):  # a wrapper may never have called Optimizer.__init__
                self._hooks += [optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after)]
        for value in named.values():
            self._loaders.driver(value)

    def updates(self) -> dict[str, int]:
        return {name: int(self._updates.get(name, 0)) for name in self.optimizers}

    def loss_scale(self) -> float | None:
        return self._scalers[0].get_scale() if self._scalers else None

    def parameters(self) -> dict[str, torch.Tensor]:
        """Every tracked parameter, under each of its names."""
        found: dict[str, torch.Tensor] = {}
        for prefix, source in self._sources.items():
            if isinstance(source, torch.Tensor):
                found[prefix] = source
            else:
                distributed.reshard(source)
                inner = modules.named_parameters(source, remove_duplicate=False)
                found.update((f"{prefix}.{name}", parameter) for name, parameter in inner.items())
        return found

    def names(self) -> dict[int, str]:
        """The first name of each tracked parameter, by its id."""
        self._names = {id(parameter): name for name, parameter in reversed(self.parameters().items())}
        return self._names

    def loader(self, data: Any) -> Loader | None:
        return self._loaders.driver(data)

    def gradients(self, of: Any) -> list[Gradient] | None:
        if (parameters := self._parameters_of(of)) is None:
            return None
        names, scales = self._names or self.names(), self._scales()
        fallback = (self.loss_scale() or 1.0) if of is not None and not scales else 1.0
        return [
            Gradient(names.get(key) or f"parameter {index}", each.grad, scales.get(key, fallback))
            for index, (key, each) in enumerate(parameters.items())
            if each.requires_grad
        ]

    def skip_update(self, of: Any) -> None:
        if self._scalers:
            judged = (self._parameters_of(of) or {}).keys()
            for optimizer in self._optimizers_with(of):
                if not judged or any(
                    id(each) in judged for group in optimizer.param_groups for each in group["params"]
                ):
                    internals.record_overflow(self._scaler_of(optimizer), optimizer)
                    self._skipped.append(optimizer)

    def expect_worker_deaths(self) -> None:
        # torch's SIGCHLD handler raises at any line, even in the middle of an update or a save. That is right only
        # while the script waits for the dead worker.
        handler = signal.getsignal(signal.SIGCHLD)
        if callable(handler) and self._sigchld is None:
            self._sigchld = handler

            def only_inside_loaders(number: int, frame: types.FrameType | None) -> None:
                with contextlib.nullcontext() if _inside_loader(frame) else contextlib.suppress(RuntimeError):
                    handler(number, frame)

            signal.signal(signal.SIGCHLD, only_inside_loaders)

    def close(self) -> None:
        self._unhook()
        self._loaders.close()
        if self._sigchld is not None:
            signal.signal(signal.SIGCHLD, self._sigchld)
            self._sigchld = None

    def _before_update(self, optimizer: Optimizer, *_: Any) -> None:
        if self.before_update:
            self.before_update(self._name_of(optimizer), optimizer)

    def _name_of(self, optimizer: Optimizer) -> str:
        return next(name for name, each in self.optimizers.items() if each is optimizer)

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        # A fused optimizer under a scaler is called even on overflow, and then leaves the weights alone.
        # The count then becomes a tensor, so that only a plugin that reads it waits for the device.
        overflow = getattr(optimizer, "found_inf", None)
        name = self._name_of(optimizer)
        self._updates[name] = self._updates.get(name, 0) + (1 if overflow is None else (overflow == 0).sum())
        for group in optimizer.param_groups:
            gradients.mark_spent(group["params"])

    def _optimizers_with(self, of: Any) -> list[Optimizer]:
        given = [each for each in (of if isinstance(of, list | tuple) else [of]) if isinstance(each, Optimizer)]
        return given or list(self.optimizers.values())

    def _parameters_of(self, of: Any) -> dict[int, torch.Tensor] | None:
        sources = list(of) if isinstance(of, list | tuple) else [of]
        if of is None:
            sources = list(self.optimizers.values() or self._sources.values())
        found: dict[int, torch.Tensor] = {}
        for source in sources:
            if isinstance(source, Optimizer):
                found |= {id(each): each for group in source.param_groups for each in group["params"]}
            elif (module := modules.unwrap(source)) is not None:
                found.update((id(each), each) for each in module.parameters())
            elif isinstance(source, torch.Tensor) and source.requires_grad and source.is_leaf:
                found[id(source)] = source
            else:
                return None
        return found or None

    def _scaler_of(self, optimizer: Optimizer) -> torch.amp.GradScaler:
        """With one scaler per optimizer, they pair up in the order in which they were tracked."""
        tracked = list(self.optimizers.values())
        paired = len(self._scalers) == len(tracked) and optimizer in tracked
        return self._scalers[tracked.index(optimizer) if paired else 0]

    def _scales(self) -> dict[int, float]:
        scales: dict[int, float] = {}
        for optimizer in self.optimizers.values() if self._scalers else ():
            scaler = self._scaler_of(optimizer)
            scale = scaler.get_scale() if internals.scaler_stage(scaler, optimizer) in (None, "READY") else 1.0
            scales.update((id(each), scale) for group in optimizer.param_groups for each in group["params"])
        return scales

    def end_step(self) -> None:
        """Where the script skipped `update()` too, the scale would never fall and the next step not be unscaled."""
        for optimizer in self._skipped:
            if internals.scaler_stage(scaler := self._scaler_of(optimizer), optimizer):
                scaler.update()
        self._skipped.clear()

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _inside_loader(frame: types.FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") != "torch.utils.data.dataloader":
        frame = frame.f_back
    return frame is not None
