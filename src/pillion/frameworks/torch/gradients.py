"""Which gradients are state: those written since their optimizer last stepped."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from pillion.frameworks.adapter import Planner, Thunk
from pillion.frameworks.torch.internals import write_count
from pillion.frameworks.torch.tensors import require_saved

_SPENT_AT = "_pillion_spent_at"


def mark_spent(parameters: Iterable[torch.Tensor]) -> None:
    # The mark lives and dies with the gradient, so nothing here keeps its memory alive.
    for parameter in parameters:
        if (gradient := parameter.grad) is not None:
            setattr(gradient, _SPENT_AT, write_count(gradient))


def is_spent(gradient: torch.Tensor) -> bool:
    mark = getattr(gradient, _SPENT_AT, None)
    return mark is not None and mark == write_count(gradient)


def training_state(parameters: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Of a spent gradient only its presence is kept: an optimizer treats None and zeros differently."""
    present = {name: parameter.grad for name, parameter in parameters.items() if parameter.grad is not None}
    spent = {name for name, gradient in present.items() if is_spent(gradient)}
    return {
        "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "gradients": {name: gradient.detach() for name, gradient in present.items() if name not in spent},
        "spent": sorted(name for name in spent if not present[name].is_sparse),
    }


def plan_training_state(saved: Mapping[str, Any], parameters: Mapping[str, torch.Tensor], planner: Planner) -> Thunk:
    frozen, spent = set(saved["frozen"]), set(saved["spent"])
    require_saved(saved["gradients"], planner)
    gradients = planner.plan_anew(saved["gradients"], dict(parameters), "grad")

    def restore() -> None:
        written = gradients()
        for name, parameter in parameters.items():
            if parameter.requires_grad == (name in frozen):
                parameter.requires_grad = name not in frozen
            if name in spent:
                parameter.grad = torch.zeros_like(parameter)
                mark_spent([parameter])
            else:
                gradient = written[name].to(parameter.device) if name in written else None
                try:
                    parameter.grad = gradient
                except RuntimeError as error:  # of another shape or dtype
                    raise planner.mismatch(f"does not take its saved gradient ({error})", name) from error

    return restore
