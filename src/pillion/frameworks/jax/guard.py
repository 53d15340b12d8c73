"""The rules of FiniteCheck and SkipSpikes as an optax transformation."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from pillion import rules
from pillion.errors import UsageError
from pillion.frameworks.jitted import NOT_FINITE, PASSED, SPIKE


class GuardState(NamedTuple):
    inner_state: Any
    step: Any
    """Calls of `update`, skipped or not."""
    skips: Any
    norm: Any
    outcome: Any
    history: Any
    count: Any


def guard(
    optimizer: Any,
    *,
    threshold: float | None = None,
    sigmas: float | None = 6,
    window: int = 128,
    norm: float = 2,
    start_after: int = 0,
) -> Any:
    """Wrap an optax optimizer so that a non-finite or spiking gradient gives a zero update and leaves its state alone.

    The options are those of `SkipSpikes`; with `sigmas=None` only what is not finite is skipped. Put it around
    `optax.MultiSteps`, so that a bad gradient never reaches the accumulator. Track the state: `FiniteCheck` finds the
    counters there, logs them, and raises `Diverged` when the skips go on.

    The metrics are `guard/skips` and `guard/norm`, and `guard2/...` for a second guard. Inside `MultiSteps` it catches
    spikes, but a NaN stays in the accumulator for good and the run diverges.
    """
    if not all(callable(getattr(optimizer, name, None)) for name in ("init", "update")):
        raise UsageError(f"pillion.jax.guard takes an optax optimizer, not a {type(optimizer).__name__}.")
    _require("threshold", threshold, threshold is None or _is_positive(threshold), "a number above zero, or None")
    _require("sigmas", sigmas, sigmas is None or _is_positive(sigmas), "a number above zero, or None")
    _require("norm", norm, _is_positive(norm), "a number above zero")
    _require("window", window, type(window) is int and 2 <= window <= 1_000_000, "a whole number from 2 to a million")
    _require("start_after", start_after, type(start_after) is int and start_after >= 0, "a whole number from 0 up")
    rule = rules.SpikeRule(threshold, sigmas, window, start_after)
    inner = optimizer.gradient_transformation() if isinstance(optimizer, optax.MultiSteps) else optimizer
    inner = optax.with_extra_args_support(inner)

    def init(params: Any) -> GuardState:
        # An array each, so that the state can be donated.
        step, skips, outcome, count = (jnp.zeros((), jnp.int32) for _ in range(4))
        last, history = jnp.zeros((), jnp.float32), jnp.zeros(window, jnp.float32)
        return GuardState(inner.init(params), step, skips, last, outcome, history, count)

    def update(gradients: Any, state: GuardState, params: Any = None, **extra: Any) -> tuple[Any, GuardState]:
        size = _norm(gradients, norm)
        bound = rule.bound(jnp, state.history, state.count, state.step)
        updates, advanced = inner.update(gradients, state.inner_state, params, **extra)
        # A finite gradient can still give a non-finite update, or overflow once the optimizer squares it.
        finite = jnp.isfinite(size) & jnp.isfinite(_norm(gradients, 2)) & _all_finite((updates, extra.get("value")))
        passed = finite & rules.passes(jnp, size, bound)
        history, count = rule.remember(jnp, state.history, state.count, size, bound)
        return jax.tree.map(lambda each: jnp.where(passed, each, jnp.zeros_like(each)), updates), GuardState(
            jax.tree.map(functools.partial(jnp.where, passed), advanced, state.inner_state),
            optax.safe_increment(state.step),
            state.skips + ~passed,
            size,
            jnp.where(passed, PASSED, jnp.where(finite, SPIKE, NOT_FINITE)).astype(jnp.int32),
            history.astype(jnp.float32),
            count,
        )

    return optax.GradientTransformationExtraArgs(init, update)


def find(tree: Any) -> list[Callable[[Any], tuple[Any, Any, Any]]]:
    """For each guard in a tracked value, a function that reads its counters from a later such value."""
    try:
        leaves = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, GuardState))
    except (TypeError, ValueError):  # no JAX tree, such as a dict whose keys cannot be sorted
        return []
    return [functools.partial(_counters, path) for path, leaf in leaves if isinstance(leaf, GuardState)]


def _counters(path: Any, node: Any) -> tuple[Any, Any, Any]:
    for key in path:
        if isinstance(key, jax.tree_util.GetAttrKey):
            node = getattr(node, key.name)
        elif isinstance(node, dict | list | tuple):
            node = node[key.idx if isinstance(key, jax.tree_util.SequenceKey) else key.key]
        else:
            children = jax.tree.leaves_with_path(node, is_leaf=lambda child, parent=node: child is not parent)
            node = dict(children)[key,]
    # NNX wraps each array in a Variable. Under `pmap` or `vmap` they are stacked.
    skips, norm, outcome = (jax.tree.leaves(each)[0] for each in (node.skips, node.norm, node.outcome))
    return (skips, norm, outcome) if skips.ndim == 0 else (skips.max(), norm.max(), outcome.max())


def _norm(tree: Any, order: float) -> jax.Array:
    leaves = [jnp.abs(leaf).astype(jnp.float32) for leaf in jax.tree.leaves(tree) if jnp.size(leaf)]
    if order == math.inf:
        return functools.reduce(jnp.maximum, (leaf.max() for leaf in leaves), jnp.float32(0))
    # Under a high order, moderate values overflow unless they are scaled first.
    scale = jnp.maximum(_norm(tree, math.inf), jnp.finfo(jnp.float32).tiny) if order > 2 else 1
    return scale * sum((((leaf / scale) ** order).sum() for leaf in leaves), jnp.float32(0)) ** (1 / order)


def _all_finite(tree: Any) -> jax.Array:
    return jnp.array([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)], bool).all()


def _is_positive(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and float(value) > 0


def _require(option: str, value: Any, holds: bool, wanted: str) -> None:
    if not holds:
        raise UsageError(f"pillion.jax.guard: {option} takes {wanted}, not {value!r}.")
