"""A moving average of a module, or of a container of modules and tensors."""

import contextlib
import copy
import functools
import itertools
import operator
import types
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from pillion import rules
from pillion.errors import listing, warn
from pillion.frameworks.averaging import MovingAverage
from pillion.frameworks.selection import Trainable
from pillion.frameworks.torch import distributed, internals, modules, nesting, norms
from pillion.frameworks.torch.parallel import fsdp

Leaves = dict[Any, Any]

_LOOKS = (16, 32)
"""The weights are compared between these steps of a loop, if no update has come by then."""

_ON_TENSORS = types.SimpleNamespace(maximum=lambda number, tensor: tensor.clamp(min=number))
"""As much of NumPy as `rules.ema_weight` needs."""


def trainers(model: Any, optimizers: Mapping[str, Any]) -> list[str]:
    own = {id(each) for each in _parameters(model)}
    return [
        name for name, optimizer in optimizers.items() if any(id(each) in own for each in nesting.parameters(optimizer))
    ]


class Average(MovingAverage):
    """Where only the device knows whether there was an update, it also decides whether the average moves."""

    @property
    def updates(self) -> int:
        return int(self._updates)

    @updates.setter
    def updates(self, count: int) -> None:
        self._updates: Any = count

    def reset(self, model: Any) -> None:
        self._leaves: Leaves = {}
        self._unbounded: set[int] = set()
        """Averages with an infinity in them, such as an attention mask, which `lerp` would turn into NaN."""
        self._counts: dict[str, Any] = {}
        self.updates = 0
        self._match(model)

    def begin(self, model: Any, counts: Mapping[str, Any]) -> None:
        self._match(model)
        self._counts = dict(counts)
        self._mark, self._idle = None if counts else _mark(model), 0

    def is_behind(self, optimizer: str, counts: Mapping[str, Any]) -> bool:
        now, before = counts.get(optimizer), self._counts.get(optimizer)
        if now is None or before is None:
            return False
        return now is not before if isinstance(now, torch.Tensor) else now > int(before)

    def follow(self, model: Any, counts: Mapping[str, Any]) -> None:
        updated: Any
        if any(counts.get(name, 0) is None for name in self._counts):  # its step has gone into a CUDA graph
            self._counts, self._mark = {}, None
        if self._counts:
            # Two optimizers that share a model make one update together.
            rises = [counts[name] > self._counts[name] for name in self._counts if self.is_behind(name, counts)]
            updated = functools.reduce(operator.or_, rises) if rises else False
            self._counts = {name: counts.get(name, 0) for name in self._counts}
            if not (rises or isinstance(self._updates, torch.Tensor) or self._updates):
                self._warn_if_left_behind(model)
        else:
            before, self._mark = self._mark, _mark(model)
            updated = self._mark != before
        if isinstance(updated, torch.Tensor) and self._lies_on(updated.device, live := self._match(model)):
            self._move_if(updated, live)
        elif updated:
            self.updates += 1
            if self.updates % self.recipe.every == 0:
                moves = self.updates // self.recipe.every - 1
                weight = float(rules.ema_weight(np, self.recipe.decay, self.recipe.warmup, moves))
                self._move(self._match(model), weight)

    @contextlib.contextmanager
    def applied(self, model: Any) -> Iterator[Any]:
        live = {key: each for key, each in self._match(model).items() if isinstance(each, torch.Tensor)}
        with torch.inference_mode(False):
            own = {key: each.detach().to(self._leaves[key].device, copy=True) for key, each in live.items()}
        try:
            _assign(live, self._leaves)
            yield model
        finally:
            _assign(_leaves(model)[0], own)

    def state_dict(self) -> Any:
        return _unflatten(self._leaves, self._structure)

    def load_state_dict(self, state: Any) -> None:
        self._leaves, self._structure = _flatten(state)
        self._unbounded = {id(each) for each in self._leaves.values() if _has_infinity(each)}

    def _lies_on(self, device: torch.device, live: Leaves) -> bool:
        leaves = itertools.chain(live.values(), self._leaves.values())
        return all(
            isinstance(each, torch.Tensor) and each.device == device and each.layout is torch.strided for each in leaves
        )

    def _warn_if_left_behind(self, model: Any) -> None:
        self._idle += 1
        if self._idle in _LOOKS:
            before, self._mark = self._mark, _mark(model)
            if before not in (None, self._mark):
                warn(
                    f"The EMA is still at the first weights: the model changes, but step() of {listing(self._counts)} "
                    "has never been called. Track the optimizer that makes the updates, or call its step()."
                )

    @torch.no_grad()
    def _move_if(self, updated: torch.Tensor, live: Leaves) -> None:
        """`_move` to the same bits, with a weight of zero where no move is due."""
        recipe, self._updates = self.recipe, self._updates + updated.long()
        due = updated & (self._updates % recipe.every == 0)
        moves = (self._updates // recipe.every - 1).double()
        weight = due.double() * rules.ema_weight(_ON_TENSORS, recipe.decay, recipe.warmup, moves)
        weights = functools.cache(weight.to)
        for average, value in {id(self._leaves[key]): (self._leaves[key], each) for key, each in live.items()}.values():
            is_bounded, is_weight = id(average) not in self._unbounded, isinstance(value, torch.nn.Parameter)
            average, value = distributed.local(average), distributed.local(value).to(average.dtype)
            if not _is_averaged(value):
                average.copy_(torch.where(due, value, average))
            elif is_bounded and is_weight:
                average.lerp_(value, weights(average.dtype))
            else:  # a skipped step can leave an infinity in a buffer, and zero times that is NaN
                moved = average.lerp(value, weights(average.dtype))
                moved = moved if is_bounded else torch.where(average.isinf(), value, moved)
                average.copy_(torch.where(due, moved, average))

    @torch.no_grad()
    def _move(self, live: Leaves, weight: float) -> None:
        averages, targets, done = [], [], set()
        for key, value in live.items():
            average = self._leaves[key]
            if not isinstance(value, torch.Tensor):
                self._leaves[key] = copy.deepcopy(value)
            elif id(average) in done:  # tied weights
                continue
            elif not _is_averaged(value):
                average.copy_(value)
            elif id(average) in self._unbounded:
                value = value.to(average)
                average.copy_(torch.where(average.isinf(), value, average.lerp(value, weight)))
            elif value.dtype != average.dtype or value.device != average.device:
                average.lerp_(value.to(average), weight)  # one at a time, so that only one is ever copied
            else:
                averages.append(distributed.local(average))
                targets.append(distributed.local(value))
            done.add(id(average))
        if averages:
            internals.lerp_each(averages, targets, weight)

    def _match(self, model: Any) -> Leaves:
        """The live leaves. One that is new or has another shape, as after a change of head, starts its average now."""
        (live, self._structure), before = _leaves(model), self._leaves
        self._leaves, made = {}, dict[int, Any]()
        for key, value in live.items():
            average = before.get(key)
            if not isinstance(value, torch.Tensor):
                average = average if key in before else copy.deepcopy(value)
            elif id(value) in made:
                average = made[id(value)]
            elif not isinstance(average, torch.Tensor) or average.shape != value.shape:
                average = made[id(value)] = self._copy(value, value)
            elif average.device != self._home(value):
                average = made[id(value)] = self._copy(average, value)
            self._leaves[key] = average
        return live

    def _copy(self, values: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
        narrow = live.is_floating_point() and live.element_size() < 4
        with torch.inference_mode(False):
            average = values.detach().to(self._home(live), torch.float32 if narrow else live.dtype, copy=True)
        if _has_infinity(average):
            self._unbounded.add(id(average))
        return average

    def _home(self, live: torch.Tensor) -> torch.device:
        return torch.device("cpu") if self.recipe.offload else live.device


def _is_averaged(value: Any) -> bool:
    inexact = isinstance(value, torch.Tensor) and (value.is_floating_point() or value.is_complex())
    return inexact and value.layout is torch.strided


def _has_infinity(value: Any) -> bool:
    return _is_averaged(value) and bool(distributed.local(value).isinf().any())


def _state(value: Any) -> Any:
    """A module's entries under their saved names, as the tensors themselves, so that ties show."""
    if (module := modules.unwrap(value)) is None:
        return value
    plain = modules.plain_names(module)
    raw = fsdp.local_state(module) | dict(module.named_buffers()) if fsdp.flat_units(module) else None
    entries = {plain(name): each for name, each in (raw or module.state_dict(keep_vars=True)).items()}
    if isinstance(value, Trainable):
        return {name: entries[name] for name in modules.ModuleAdapter().state(value, None)}  # type: ignore[arg-type]
    return {name: each for name, each in entries.items() if not torch.nn.parameter.is_lazy(each)}


def _leaves(model: Any) -> tuple[Leaves, Any]:
    return _flatten(_state(model) if modules.unwrap(model) is not None else internals.pytree().tree_map(_state, model))


def _flatten(tree: Any) -> tuple[Leaves, Any]:
    if type(tree) is dict and all(isinstance(each, torch.Tensor) for each in tree.values()):
        return dict(tree), None  # a module's entries, as nearly always; a tree walk would cost more than a small update
    pytree = internals.pytree()
    pairs, structure = pytree.tree_flatten_with_path(tree)
    return {pytree.keystr(path): leaf for path, leaf in pairs}, structure


def _unflatten(leaves: Leaves, structure: Any) -> Any:
    return dict(leaves) if structure is None else internals.pytree().tree_unflatten(list(leaves.values()), structure)


def _parameters(model: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    for leaf in [model] if modules.unwrap(model) is not None else internals.pytree().tree_leaves(model):
        if (module := modules.unwrap(leaf)) is not None:
            found += module.parameters()
        elif isinstance(leaf, torch.Tensor):
            found.append(leaf)
    return found


def _mark(model: Any) -> bytes:
    """Changes with the parameters, for a model that no tracked optimizer trains."""
    parameters = [each.detach() for each in _parameters(model) if not torch.nn.parameter.is_lazy(each)]
    return norms.norms(parameters, 2).tobytes() + norms.norms(parameters, 1).tobytes()


@torch.no_grad()
def _assign(live: Leaves, values: Leaves) -> None:
    for key, tensor in live.items():
        if isinstance(tensor, torch.Tensor) and key in values:
            tensor.copy_(values[key])
