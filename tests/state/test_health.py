"""Which NaN makes a checkpoint one that is never resumed from."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pillion


def ruined_by(path, things, name, value):
    """What the checkpoint lists as non-finite once `name` has this value."""
    with pillion.Run(path, defaults=False) as run:
        s = run.track(**things)
        for _ in run.steps(1):
            setattr(s, name, value)
    return pillion.open(path).checkpoints()[-1].nonfinite


@pytest.mark.parametrize("library", [np, jnp])
@pytest.mark.parametrize(("first", "later"), [(0.0, math.nan), (0.0, math.inf), (math.inf, math.nan)])
@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_total_or_a_best_score_beside_the_weights_may_hold_anything(path, library, first, later, shape):
    params = {"w": library.zeros((3, 3)), "b": library.zeros(3)}
    moments = optax.adam(0.1).init(params) if library is jnp else None
    things = {"params": params, "moments": moments, "total": library.full(shape, first)}
    assert not ruined_by(path, things, "total", library.full(shape, later))


@pytest.mark.filterwarnings("ignore:Some weights or moments have turned")
@pytest.mark.parametrize(
    ("name", "weights", "listed"),
    [
        ("extra", {"temperature": jnp.zeros(())}, "extra.temperature"),
        ("temperature", jnp.zeros(()), "temperature"),
        ("head", jnp.zeros((2, 2)), "head"),
    ],
)
def test_whatever_an_optimizer_trains_is_watched(path, name, weights, listed):
    trained = {"params": {"w": jnp.zeros((9, 9))}, name: weights}
    things = trained | {"moments": optax.adam(0.1).init(trained)}
    assert list(ruined_by(path, things, name, jax.tree.map(lambda each: each * math.nan, weights))) == [listed]


@pytest.mark.filterwarnings("ignore:Some weights or moments have turned")
@pytest.mark.parametrize("beside", [{}, {"stats": {"mean": np.zeros(2)}}])
def test_bare_arrays_are_the_weights_where_no_tree_is_larger(path, beside):
    assert list(ruined_by(path, {"w": np.zeros(9), **beside}, "w", np.full(9, math.nan))) == ["w"]


@pytest.mark.filterwarnings("ignore:Some weights or moments have turned")
@pytest.mark.parametrize(
    ("written", "listed"), [(1.0, []), (-math.inf, ["params.w"]), (math.nan, ["params.mask", "params.w"])]
)
def test_after_a_resume_a_mask_stays_healthy_and_a_weight_that_turns_does_not(path, written, listed):
    for budget in (2, 6):
        with pillion.Run(path, plugins=[pillion.Checkpoint(every=1, keep=1)], defaults=False) as run:
            s = run.track(params={"w": np.zeros(3), "mask": np.array([0, -math.inf])})
            for step in run.steps(budget):  # by its last step, the checkpoint of the resume is pruned
                s.params["w"][0] = s.params["mask"][0] = written if step == 5 else step
    assert pillion.open(path).checkpoints()[-1].nonfinite == listed
