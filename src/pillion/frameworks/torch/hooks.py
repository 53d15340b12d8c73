"""PyTorch's share of one run: hooks on optimizers, the loss scaler after a skip, and loader workers."""

import contextlib
import signal
import types
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pillion.errors import listing, warn
from pillion.frameworks import fields, selection
from pillion.frameworks.adapter import Path, dotted
from pillion.frameworks.base import FrameworkHooks, Gradient, Loader
from pillion.frameworks.torch import cuda, internals, loader, mailbox, modules, nesting
from pillion.frameworks.torch.attributes import Attributes
from pillion.frameworks.torch.module_attributes import ModuleAttributes
from pillion.frameworks.torch.parallel import ddp, fsdp, has_joined
from pillion.frameworks.torch.stepping import UpdateCounter
from pillion.store.pending import Pending


class TorchHooks(FrameworkHooks):
    def __init__(self) -> None:
        self.optimizers: dict[str, Any] = {}
        """Without those that another of them holds."""
        self.module_attributes = ModuleAttributes()
        self.optimizer_attributes: dict[int, tuple[Any, Attributes]] = {}
        self.scored: Mapping[int, torch.Tensor] = {}
        """While an evaluation's score is given: the weights that it swapped in, by the ids of the live ones."""
        self._sources: dict[str, torch.nn.Module | torch.Tensor] = {}
        self._scalers: list[torch.amp.GradScaler] = []
        self._names: dict[int, str] = {}
        self._counters: dict[str, UpdateCounter] = {}
        self._loaders = loader.Loaders()
        self._reducers = ddp.Reducers()
        self._tracked_ids: set[int] = set()
        self._sigchld: Any = None
        self._skipped: list[Any] = []

    def watch(self, objects: Mapping[Path, Any]) -> None:
        named = {dotted(path): value for path, value in objects.items()}
        self._watch_optimizers({name: value for name, value in named.items() if nesting.is_optimizer(value)})
        self._scalers = [
            each for each in named.values() if isinstance(each, torch.amp.GradScaler) and each.is_enabled()
        ]
        self._sources = {
            name: source
            for name, value in named.items()
            if (source := value if isinstance(value, torch.Tensor) else modules.unwrap(value)) is not None
        }
        self._names = {}
        self._tracked_ids = {
            id(each.owner if isinstance(each, selection.Attributes) else each) for each in named.values()
        }
        for value in named.values():
            self._loaders.driver(fields.loader_in(value))

    def start(self) -> None:
        for reducer in self._find_reducers().values():
            for state in reducer.counting_hook_states():
                if id(state) not in self._tracked_ids:
                    warn(
                        f"The {type(state).__name__} of DDP's communication hook is not tracked, so a resume will not "
                        "be exact. Before the loop, add: run.track(comm_hook=pillion.attrs(state))"
                    )

    def reducers(self) -> dict[str, Any]:
        return self._reducers.state_dict()

    def load_reducers(self, saved: Mapping[str, Any] | None, restore_again: Callable[[], object]) -> None:
        found = self._find_reducers()
        if saved is None and any(each.will_rebuild() for each in found.values()):
            warn(
                "This checkpoint was written by a pillion that did not save the layout of DDP's buckets. The next step "
                "adds the ranks' gradients in another order, so this resume differs by rounding. Later ones will not."
            )
        pairs = [(each, saved[name]) for name, each in found.items() if saved and name in saved]
        if sum(each.replay(state["order"]) for each, state in pairs):
            restore_again()  # an optimizer may step in a hook of the backward pass
        for each, state in pairs:
            each.set_synced(state["has_synced"])

    def device_array(self) -> Any:
        sources = self._sources.values()
        firsts = (each if isinstance(each, torch.Tensor) else next(each.parameters(), None) for each in sources)
        return next((each for each in firsts if each is not None and not each.is_cpu), None)

    def hidden_generators(self) -> dict[str, str]:
        roots = [(name, each) for name, each in self._sources.items() if isinstance(each, torch.nn.Module)]
        layers = (each for name, root in roots for each in root.named_modules(prefix=name))
        if not (torch.cuda.is_initialized() and (names := [name for name, x in layers if cuda.has_hidden_dropout(x)])):
            return {}
        return {
            f"cuDNN's dropout in {listing(names, 3)}": (
                f"cuDNN keeps the dropout state of {listing(names, 3)} to itself, so a resume will not be exact. At "
                "the top of the script, add: pillion.deterministic()"
            )
        }

    def reseeder(self) -> Callable[[], None] | None:
        return cuda.reseed_hidden_dropout if torch.backends.cuda.is_built() else None

    def updates(self) -> dict[str, Any]:
        return {name: None if counter.is_blind else counter.count for name, counter in self._counters.items()}

    def counter_of(self, optimizer: Any) -> UpdateCounter | None:
        """None unless the optimizer is tracked, by itself or inside a wrapper."""
        counters = self._counters.values()
        return next((each for each in counters if any(member is optimizer for member in each.members)), None)

    def loss_scale(self) -> float | Pending | None:
        return _scale_of(self._scalers[0]) if self._scalers else None

    def parameters(self) -> dict[str, torch.Tensor]:
        """Every tracked parameter, under each of its names."""
        found: dict[str, torch.Tensor] = {}
        for prefix, source in self._sources.items():
            if isinstance(source, torch.Tensor):
                found[prefix] = source
            else:
                fsdp.reshard(source)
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
        names, scales = self._names or self.names(), self._scales() if self._scalers else {}
        fallback = (self.loss_scale() or 1.0) if of is not None and not scales else 1.0
        return [
            Gradient(names.get(key) or f"parameter {index}", fsdp.gradient_of(each), scales.get(key, fallback))
            for index, (key, each) in enumerate(parameters.items())
            if each.requires_grad
        ]

    def skip_update(self, of: Any) -> None:
        if self._scalers:
            judged = (self._parameters_of(of) or {}).keys()
            for optimizer in self._optimizers_with(of):
                if not judged or any(id(each) in judged for each in nesting.parameters(optimizer)):
                    internals.record_overflow(self._scaler_of(optimizer), optimizer)
                    self._skipped.append(optimizer)

    def drop_update(self, optimizer: Any, is_dropped: bool) -> None:
        """A trainer calls `step` whatever a check has said. Without gradients, that changes nothing."""
        if counter := self.counter_of(optimizer):
            counter.is_dropped = is_dropped
        if not is_dropped:
            return
        if self._scalers:  # it has to see the overflow, to lower its scale
            scaler, members = self._scaler_of(optimizer), nesting.nested(optimizer).values()
            if {internals.scaler_stage(scaler, each) for each in members} <= {None, "READY"}:
                scaler.unscale_(optimizer)
        for parameter in nesting.parameters(optimizer):
            parameter.grad = None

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
        self._watch_optimizers({})
        self._loaders.close()
        self._reducers.close()
        if self._sigchld is not None:
            signal.signal(signal.SIGCHLD, self._sigchld)
            self._sigchld = None

    def _find_reducers(self) -> dict[str, ddp.Reducer]:
        return self._reducers.find(self.names()) if has_joined() else {}

    def _watch_optimizers(self, tracked: dict[str, Any]) -> None:
        held = [inner for each in tracked.values() for inner in nesting.held(each).values()]
        for each in held:
            held.extend(nesting.held(each).values())
        covered, before = set(map(id, held)), self._counters
        self.optimizers, self._counters = {}, {}
        for name, optimizer in tracked.items():
            if id(optimizer) in covered:
                continue
            covered.add(id(optimizer))
            self.optimizers[name], old = optimizer, before.get(name)
            if old and list(map(id, old.members)) == list(map(id, nesting.nested(optimizer).values())):
                self._counters[name] = before.pop(name)
            else:
                self._counters[name] = UpdateCounter(name, optimizer, self._before_update)
                self._counters[name].count = old.count if old else 0
        for counter in before.values():
            counter.close()
        alive = {id(member) for counter in self._counters.values() for member in counter.members}
        self.optimizer_attributes = {key: each for key, each in self.optimizer_attributes.items() if key in alive}

    def _before_update(self, name: str, optimizer: Any) -> None:
        if self.before_update:
            self.before_update(name, optimizer)

    def _optimizers_with(self, of: Any) -> list[Any]:
        given = [each for each in (of if isinstance(of, list | tuple) else [of]) if nesting.is_optimizer(each)]
        return given or list(self.optimizers.values())

    def _parameters_of(self, of: Any) -> dict[int, torch.Tensor] | None:
        sources = list(of) if isinstance(of, list | tuple) else [of]
        if of is None:
            sources = list(self.optimizers.values() or self._sources.values())
        found: dict[int, torch.Tensor] = {}
        for source in sources:
            if nesting.is_optimizer(source):
                found |= {id(each): each for each in nesting.parameters(source)}
            elif (module := modules.unwrap(source)) is not None:
                found.update((id(each), each) for each in module.parameters())
            elif isinstance(source, torch.Tensor) and source.requires_grad and source.is_leaf:
                found[id(source)] = source
            else:
                return None
        return found or None

    def _scaler_of(self, optimizer: Any) -> torch.amp.GradScaler:
        """With one scaler per optimizer, they pair up in the order in which they were tracked."""
        counter = self.counter_of(optimizer) if len(self._scalers) == len(self.optimizers) else None
        return self._scalers[list(self.optimizers).index(counter.name) if counter else 0]

    def _scales(self) -> dict[int, float | Pending]:
        scales: dict[int, float | Pending] = {}
        for optimizer in self.optimizers.values():
            scaler = self._scaler_of(optimizer)
            # The scaler knows whichever it was given: the wrapper, or what that wraps.
            stages = {internals.scaler_stage(scaler, each) for each in nesting.nested(optimizer).values()}
            scale = _scale_of(scaler) if stages <= {None, "READY"} else 1.0
            scales.update((id(each), scale) for each in nesting.parameters(optimizer))
        return scales

    def end_step(self) -> None:
        """Where the script skipped `update()` too, the scale would never fall and the next step not be unscaled."""
        for optimizer in self._skipped:
            if internals.scaler_stage(scaler := self._scaler_of(optimizer), optimizer):
                scaler.update()
        self._skipped.clear()


def _scale_of(scaler: torch.amp.GradScaler) -> float | Pending:
    scale = internals.scale_tensor(scaler)
    return mailbox.send(scale.reshape(())) if scale is not None and scale.is_cuda else scaler.get_scale()


def _inside_loader(frame: types.FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") != "torch.utils.data.dataloader":
        frame = frame.f_back
    return frame is not None
