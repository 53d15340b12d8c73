"""`run.check`, `run.score` and `run.mean` over several ranks, which must all come to the same figures."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from pillion.frameworks import registry
from pillion.frameworks.base import Gradient
from pillion.group import Group, gather
from pillion.run.loop.checks import PendingUpdate
from pillion.run.record.metrics import Mean, Sum, to_number
from pillion.state.tracked import Tracked


def mean(group: Group, value: Any, name: str) -> float:
    own = float(to_number(_whole(value), name))
    return _average([(numbers[0], 1.0) for numbers in group.exchange([own])])


def combine_scores(group: Group, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Averaged over the ranks that give a name, with their weights; a `Sum` is added up. Media stay with rank 0."""
    flat = _flatten(metrics, "")
    terms = {name: term for name, value in flat.items() if (term := _term(value, name))}
    by_rank = gather(group, "run.score", terms)
    combined: dict[str, Any] = {name: value for name, value in flat.items() if name not in terms and group.rank == 0}
    for name in dict.fromkeys(name for each in by_rank for name in each):
        values, weights = zip(*(each[name] for each in by_rank if name in each), strict=True)
        combined[name] = Sum(sum(values)) if None in weights else _average(list(zip(values, weights, strict=True)))
    return combined


def _flatten(metrics: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    flat = {}
    for key, value in metrics.items():
        nested = isinstance(value, Mapping) and prefix.count("/") < 64
        flat.update(_flatten(value, f"{prefix}{key}/") if nested else {f"{prefix}{key}": value})
    return flat


def _term(value: Any, name: str) -> tuple[float, float | None] | None:
    if isinstance(value, Sum):
        return float(to_number(_whole(value.value), name)), None
    if isinstance(value, Mean):
        return float(to_number(_whole(value.value), name)), float(to_number(value.weight, name))
    is_number = not isinstance(value, str) and hasattr(value, "__float__")
    return (float(to_number(_whole(value), name)), 1.0) if is_number else None


def _average(terms: Sequence[tuple[float, float]]) -> float:
    terms = [(value, weight) for value, weight in terms if weight]
    if len({value for value, _ in terms}) == 1:  # all ranks agree, and rounding must not change that value
        return terms[0][0]
    return sum(value * weight for value, weight in terms) / sum(weight for _, weight in terms) if terms else math.nan


def _whole(value: Any) -> Any:
    framework = registry.of_array(value)
    return framework.assemble(value) if framework else value


class SharedUpdate(PendingUpdate):
    """Each figure is exchanged when it is first asked for. Equal figures keep the ranks asking in the same order."""

    def __init__(self, group: Group, tracked: Tracked, loss: Any, of: Any, grad_norm: Any) -> None:
        super().__init__(tracked, _whole(loss), of, _whole(grad_norm))
        self._group = group
        self._shares: dict[str, float] = {}
        self._totals: dict[float, float | None] = {}
        self._whole_norms: dict[float, dict[str, float]] = {}

    @cached_property
    def loss(self) -> float | None:
        given = self._loss is not None
        own = float(to_number(self._loss, "The loss given to run.check")) if given else 0.0
        terms = [(value, weight) for value, weight in self._group.exchange([own, float(given)])]
        return _average(terms) if any(weight for _, weight in terms) else None

    def norm(self, order: float = 2) -> float | None:
        """The largest of the ranks' norms, which differ while gradients are accumulated without syncing."""
        if order not in self._totals:
            own = super().norm(order)
            largest = float(np.max(self._group.exchange([-1.0 if own is None else own])))
            self._totals[order] = None if largest < 0 else largest
        return self._totals[order]

    def norms(self, order: float = 2) -> dict[str, float]:
        if order not in self._whole_norms:
            found = dict(super().norms(order))
            if self._shares:
                pieces = np.array(self._group.exchange([found[name] for name in self._shares]))
                weights = np.array(list(self._shares.values())) ** (1 / order)
                found.update(zip(self._shares, (np.linalg.norm(pieces, order, axis=0) * weights).tolist(), strict=True))
            self._whole_norms[order] = found
        return self._whole_norms[order]

    @cached_property
    def _gradients(self) -> list[Gradient]:
        """With each sharded gradient replaced by this rank's piece, where the framework needs that."""
        found = []
        for gradient in super()._gradients:
            framework = registry.of_array(gradient.array)
            if framework and (piece := framework.piece(gradient.array, self._group.size)):
                gradient, self._shares[gradient.name] = gradient._replace(array=piece[0]), piece[1]
            found.append(gradient)
        return found
