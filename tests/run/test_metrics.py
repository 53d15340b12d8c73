"""What `run.log` and `run.score` put into the journal."""

import contextlib
import fractions
import math
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import pillion
from pillion import Mean, Sum
from pillion.events import Metrics, Scores


@pytest.fixture
def run(path):
    with pillion.Run(path, defaults=False) as run:
        yield run


def points(run, name):
    run.close()
    series = pillion.open(run.path).metric(name)
    return list(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def test_a_value_is_stamped_with_the_step_in_progress_or_else_the_last_one(run):
    run.log(before=1)
    for _ in run.epochs(2):
        for item in run.batches([10, 20]):
            run.log(inside=item)
        run.score(tail=run.epoch)
    run.log(after=1)
    assert points(run, "before") == [(0, 1)]
    assert points(run, "inside") == [(1, 10), (2, 20), (3, 10), (4, 20)]
    assert points(run, "tail") == [(2, 0), (4, 1)]
    assert points(run, "after") == [(4, 1)]


def test_values_between_two_boundaries_are_averaged_summed_or_weighted(run):
    for step in run.steps(2):
        for value, weight in ((1.0, 3), (torch.tensor(5.0 + step), torch.tensor(1))):
            run.log(mean=value, sum=Sum(value), weighted=Mean(value, weight))
    assert points(run, "mean") == [(1, 3), (2, 3.5)]
    assert points(run, "sum") == [(1, 6), (2, 7)]
    assert points(run, "weighted") == [(1, 2), (2, 2.25)]


def test_a_value_without_weight_does_not_count_even_if_nan(run):
    run.log(some=Mean(math.nan, 0), none=Mean(1.0, 0))
    run.log(some=Mean(2.0, 4))
    assert points(run, "some") == [(0, 2)]
    assert math.isnan(points(run, "none")[0][1])


def test_a_sum_and_a_mean_cannot_share_a_name(run):
    run.log(x=1.0)
    with pytest.raises(pillion.PillionError, match="x was logged both as a Sum and as a mean"):
        run.log(x=Sum(1.0))


def test_nan_and_infinities_are_kept(run):
    values = [math.nan, math.inf, -math.inf, -0.0, 5e-324]
    for step in run.steps(len(values)):
        run.log(x=values[step], mixed=1.0)
        run.log(mixed=values[step])
    assert [repr(value) for _, value in points(run, "x")] == list(map(repr, values))
    assert [repr(value) for _, value in points(run, "mixed")[:2]] == ["nan", "inf"]


def test_a_name_that_both_the_last_step_and_the_tail_log_keeps_both_values_once_across_a_resume(path):
    for pause_at in (2, None):
        with contextlib.suppress(pillion.Paused), pillion.Run(path, defaults=False) as run:
            for _ in run.epochs(2):
                for item in run.batches([10, 20]):
                    run.log(loss=item)
                    if run.step + 1 == pause_at:
                        run.pause()
                run.log(loss=15)
    assert points(run, "loss") == [(1, 10), (2, 20), (2, 15), (3, 10), (4, 20), (4, 15)]


def test_nested_names_are_flattened(run):
    run.log({"a": {"b": {"c": 1}}, 5: 2}, top={1: 3})
    run.score(val={"loss": 4})
    assert [points(run, name)[0][1] for name in ("a/b/c", "5", "top/1", "val/loss")] == [1, 2, 3, 4]


def test_scores_are_told_from_metrics(run):
    run.log(loss=1)
    run.score(accuracy=torch.tensor(0.5))
    run.close()
    found = {type(each): each.values for each in pillion.open(run.path).events() if isinstance(each, Metrics)}
    assert found == {Metrics: {"loss": 1}, Scores: {"accuracy": 0.5}}


def test_any_kind_of_number_is_taken(run):
    ones = [1, True, fractions.Fraction(1), np.float16(1), np.bool_(True), np.ones((1, 1)), jnp.ones(1, jnp.bfloat16)]
    ones += [torch.ones(1, dtype=torch.bfloat16), torch.tensor(True), torch.ones((), requires_grad=True)]
    for step in run.steps(len(ones)):
        run.log(x=ones[step])
    assert [value for _, value in points(run, "x")] == [1] * len(ones)


def _nested(depth):
    return {"x": _nested(depth - 1)} if depth else 1.0


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: None, "x is a NoneType"),
        (lambda: [1, 2], "x is a list"),
        (lambda: 1j, "x is a complex"),
        (lambda: np.complex64(1j), "it is complex"),
        (lambda: torch.tensor(1j), "it is complex"),
        (lambda: 10**400, "x cannot be read as a real number"),
        (lambda: np.array("a"), "x cannot be read as a real number"),
        (lambda: torch.ones(3), r"x has the shape \(3,\).*Histogram"),
        (lambda: np.ones(0), r"x has the shape \(0,\)"),
        (lambda: Mean(1.0, "heavy"), "The weight of x is a str"),
        (lambda: _nested(40), "nested more than 32 levels"),
    ],
)
def test_a_bad_value_is_refused_by_name_and_the_run_goes_on(run, make, message):
    with pytest.raises(pillion.PillionError, match=message):
        run.log(x=make())
    run.log(y=1)
    assert points(run, "y") == [(0, 1)]


def test_logging_inside_jit_is_refused(run):
    with pytest.raises(pillion.PillionError, match="outside any compiled function"):
        jax.jit(lambda x: run.log(x=x))(1.0)


def test_a_numpy_string_is_text(run):
    run.log(x=np.str_("1.5"))
    run.close()
    assert [each.data for each in pillion.open(run.path).events() if each.type == "media"] == [{"text": "1.5"}]


def test_no_graph_is_kept_alive(run):
    class Saved:
        pass

    marker = Saved()
    loss = (torch.ones(3, requires_grad=True) * 2).sum()
    loss.grad_fn.metadata["marker"], alive = marker, weakref.ref(marker)
    run.log(loss=loss, mean=Mean(loss, loss), sum=Sum(loss), values=pillion.Histogram(loss))
    del loss, marker
    assert alive() is None


def test_a_later_change_in_place_does_not_reach_the_log(run):
    total = torch.zeros(())
    for _ in run.steps(3):
        run.log(total=total)
        total += 1
    assert points(run, "total") == [(1, 0), (2, 1), (3, 2)]
