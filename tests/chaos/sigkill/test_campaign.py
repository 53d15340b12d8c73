"""Runs that are killed again and again, at random moments, end as if they never were.

`--long` makes 1,000 kills in ten pieces, of which `-k piece03` picks one. A seed fixes the aims, but not the timing.
"""

import collections
import random

import pytest

from tests.chaos.sigkill import campaign, faults, killer
from tests.chaos.sigkill.loops import Job

PIECES = 10
KILLS_IN_A_PIECE = {"torch": 50, "jax": 38, "ddp": 12}
KILLS_IN_CI = {"torch": 7}
SLOW_TRACKERS = {"torch": ("wandb",), "jax": ("mlflow",), "ddp": ()}
"""Their clients take seconds to start, so they are on in one run of every fifth piece."""


def pytest_generate_tests(metafunc):
    is_long = metafunc.config.getoption("--long")
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(PIECES if is_long else 1), ids="piece{:02}".format)
    if "fault" in metafunc.fixturenames:
        metafunc.parametrize("fault", list(faults.SYMPTOMS)[: None if is_long else 1], ids=lambda each: each.__name__)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kills")


def test_no_kill_changes_what_a_run_leaves(seed, long, folder, record_property):
    chance, missing = random.Random(seed), set(campaign.CRITICAL)
    for loop, kills in (KILLS_IN_A_PIECE if long else KILLS_IN_CI).items():
        more = SLOW_TRACKERS[loop] if seed % 5 == 4 else ()
        while kills > 0:
            places = campaign.killed_run(Job(loop, ("tensorboard", *more)), folder, chance, kills, missing)
            kills, missing, more = kills - len(places), missing - set(places), ()
            record_property("killed run", [loop, *places])
    assert not (long and missing)


def test_a_planted_fault_is_found(fault, folder, monkeypatch):
    monkeypatch.setattr(killer, "LINGERING", 3)
    chance = random.Random(0)
    with pytest.raises(AssertionError, match=faults.SYMPTOMS[fault]):
        for _ in range(10):
            campaign.killed_run(Job("torch", fault=fault), folder, chance, 1, {"save: write"})


def table(runs):
    """Of the places where the kills landed. `make chaos` ends with it."""
    tally = collections.Counter((loop, place) for loop, *places in runs for place in ("runs", *places))
    rows = {place: [tally[loop, place] for loop in KILLS_IN_A_PIECE] for place in killer.ACTIVITIES}
    rows["all kills"] = list(map(sum, zip(*rows.values(), strict=True)))
    rows["runs"] = [tally[loop, "runs"] for loop in KILLS_IN_A_PIECE]
    lines = [("", *KILLS_IN_A_PIECE, "all"), *((name, *counts, sum(counts)) for name, counts in rows.items())]
    return "".join(f"{name:12}" + "".join(f"{each:>7}" for each in rest) + "\n" for name, *rest in lines)
