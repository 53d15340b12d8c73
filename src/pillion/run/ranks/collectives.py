"""`run.score` and `run.mean` over several ranks, which must all come to the same figures."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pillion.frameworks import registry
from pillion.group import Group, gather
from pillion.run.record.metrics import Mean, Sum, to_number


def mean(group: Group, value: Any, name: str, near: Any) -> float:
    own = float(to_number(whole(value), name))
    return average([(numbers[0], 1.0) for numbers in group.exchange([own], near)])


def combine_scores(group: Group, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Averaged over the ranks that give a name, with their weights; a `Sum` is added up. Media stay with rank 0."""
    flat = _flatten(metrics, "")
    terms = {name: term for name, value in flat.items() if (term := _term(value, name))}
    by_rank = gather(group, "run.score", terms)
    combined: dict[str, Any] = {name: value for name, value in flat.items() if name not in terms and group.rank == 0}
    for name in dict.fromkeys(name for each in by_rank for name in each):
        values, weights = zip(*(each[name] for each in by_rank if name in each), strict=True)
        combined[name] = Sum(sum(values)) if None in weights else average(list(zip(values, weights, strict=True)))
    return combined


def _flatten(metrics: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    flat = {}
    for key, value in metrics.items():
        nested = isinstance(value, Mapping) and prefix.count("/") < 64
        flat.update(_flatten(value, f"{prefix}{key}/") if nested else {f"{prefix}{key}": value})
    return flat


def _term(value: Any, name: str) -> tuple[float, float | None] | None:
    if isinstance(value, Sum):
        return float(to_number(whole(value.value), name)), None
    if isinstance(value, Mean):
        return float(to_number(whole(value.value), name)), float(to_number(value.weight, name))
    is_number = not isinstance(value, str) and hasattr(value, "__float__")
    return (float(to_number(whole(value), name)), 1.0) if is_number else None


def average(terms: Sequence[tuple[float, float]]) -> float:
    terms = [(value, weight) for value, weight in terms if weight]
    if len({value for value, _ in terms}) == 1:  # all ranks agree, and rounding must not change that value
        return terms[0][0]
    return sum(value * weight for value, weight in terms) / sum(weight for _, weight in terms) if terms else math.nan


def whole(value: Any) -> Any:
    framework = registry.of_array(value)
    return framework.assemble(value) if framework else value
