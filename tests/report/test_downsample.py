import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pillion.report import downsample

pytestmark = pytest.mark.filterwarnings("error")


def test_several_spikes_in_one_bucket_all_survive_in_both_directions():
    values = np.random.default_rng(0).normal(2, 0.01, 100_003)
    spikes = {500: 9.0, 510: 5.0, 520: 3.0, 530: -1.0, 540: 0.5, 100_001: 4.0}
    values[list(spikes)] = list(spikes.values())
    curve = downsample.curve(np.arange(len(values)), values, 100)
    assert spikes.items() <= dict(zip(curve["x"], curve["y"], strict=True)).items()
    assert len(curve["x"]) < 220 and curve["means"]["y"][50] == pytest.approx(2, abs=0.002)


def test_each_nan_keeps_its_step_and_a_streak_is_one_gap():
    values = np.ones(10_000)
    values[[7, 9]], values[5000:] = (math.nan, -math.inf), math.inf
    gaps = downsample.curve(np.arange(1, 10_001), values, 10)["gaps"]
    assert gaps == [[8, 8, 1, "nan"], [10, 10, 1, "-inf"], [5001, 10_000, 5000, "inf"]]


@given(values=st.lists(st.floats(), min_size=1, max_size=200), buckets=st.integers(1, 8))
def test_any_curve_keeps_its_extremes_and_covers_its_nans_within_the_budget(values, buckets):
    curve = downsample.curve(np.arange(len(values)), np.array(values), buckets)
    finite = [value for value in values if math.isfinite(value)]
    assert curve["y"] == pytest.approx([values[step] for step in curve["x"]], rel=1e-5)
    if finite:
        assert {min(finite), max(finite), finite[0], finite[-1]} <= {values[step] for step in curve["x"]}
    for step in (step for step, value in enumerate(values) if not math.isfinite(value)):
        assert any(first <= step <= last for first, last, *_ in curve["gaps"])
    assert sum(gap[2] for gap in curve["gaps"]) == len(values) - len(finite)
    assert len(curve["x"]) <= 4 * buckets + 2 and len(curve["gaps"]) <= 2 * buckets
    assert all(map(math.isfinite, curve["y"] + curve.get("means", {"y": []})["y"]))


def test_a_curve_that_moves_little_for_its_size_keeps_its_movement():
    assert downsample.rounded(np.array([1e9 + 1, 1e9 + 2]), 6) == [1e9 + 1, 1e9 + 2]
    settled = [90_000.0, 12_345.681, 12_345.684, 12_345.682]
    assert downsample.rounded(np.array(settled), 6) == settled


def test_short_curves_leave_their_share_to_long_ones():
    assert downsample.shares([40, 10**6, 10**6], 1010, 5, 4000) == [10, 500, 500]
