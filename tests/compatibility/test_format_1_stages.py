"""Version 0.1 listed only the first of several meshes that hold a `DTensor` of one name. Its files never change."""

from pathlib import Path

from tests.compatibility.stages import on_two_meshes
from tests.harness import folder_state
from tests.ranks import on_ranks, values

FILES = Path(__file__).with_name("format-1-stages")


def test_stages_that_differ_are_refused_on_every_rank(copy):
    before = folder_state(path := copy("stages"))
    for outcome in on_ranks(on_two_meshes, path, are_stages=True, steps=2, size=4):
        assert outcome.code == 1 and "its manifest lists only the first stage's" in outcome.output
    assert folder_state(path) == before


def test_equal_copies_resume(copy):
    outcomes = on_ranks(on_two_meshes, copy("copies"), are_stages=False, steps=2, size=4)
    assert values(outcomes) == [{"rows": [2, 3, 4, 5], "bias": [2, 3, 4, 5]}] * 4
    assert "at step 1" in outcomes[0].output and not outcomes[0].warnings
