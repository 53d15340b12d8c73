"""Finds, in a run's first checks, the parameters whose gradient is always missing or always the same."""

from dataclasses import dataclass, field

from pillion.errors import listing
from pillion.plugins.view import Check

_CHECKS = 20
_LEAST_SIGHTINGS = 3
"""Behind a layer that starts at zero, as in LoRA, a gradient is rightly zero for a step or two."""


@dataclass
class IdleGradients:
    """It goes by norms that the check has anyway, and looks into a gradient only if its norm never moves."""

    checks: int = 0
    suspects: dict[str, tuple[float | None, int]] = field(default_factory=dict)
    """By name: the norm, or None for no gradient, and how often it was seen."""
    cleared: set[str] = field(default_factory=set)

    @property
    def is_looking(self) -> bool:
        return self.checks < _CHECKS

    def see(self, check: Check) -> None:
        self.checks += 1
        for name, norm in {**dict.fromkeys(check.missing), **check.norms()}.items():
            if name in self.cleared:
                continue
            first, sightings = self.suspects.pop(name, (norm, 0))
            look = norm is not None and sightings + 1 == _LEAST_SIGHTINGS
            if norm != first or (look and not _is_uniform(check, name, norm)):
                self.cleared.add(name)
            else:
                self.suspects[name] = norm, sightings + 1

    def conclude(self) -> str | None:
        missing = [name for name, (norm, _) in self.suspects.items() if norm is None]
        constant = [name for name, (norm, n) in self.suspects.items() if norm is not None and n >= _LEAST_SIGHTINGS]
        self.checks, self.suspects, self.cleared = _CHECKS, {}, set()
        findings = [f"The gradient of {listing(missing, 4)} has been missing at every check."] if missing else []
        findings += [f"The gradient of {listing(constant, 4)} has been constant at every check."] if constant else []
        advice = "See that the loss depends on each such parameter, or freeze it."
        return " ".join([*findings, advice]) if findings else None


def _is_uniform(check: Check, name: str, norm: float | None) -> bool:
    """A lone element says nothing."""
    gradient = check.gradients()[name]
    if all(size <= 1 for size in gradient.shape):
        return False
    try:
        return norm == 0 or bool(gradient.max() == gradient.min())
    except RuntimeError:  # sparse and complex tensors have no order
        return False
