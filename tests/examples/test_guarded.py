import runpy
from pathlib import Path

import pillion
from tests.harness import in_child

EXAMPLE = Path(__file__).parents[2] / "examples/guarded.py"


def compare(path):
    results = runpy.run_path(str(EXAMPLE))["compare"](path)
    return [{name: value.item() for name, value in result.items()} for result in results.values()]


def test_the_plain_loop_ends_in_nan_and_the_guarded_one_within_a_point_of_the_clean_run(path):
    outcome = in_child(compare, path)
    assert (outcome.code, outcome.warnings) == (0, []), outcome.output
    clean, plain, guarded = outcome.value
    assert repr(plain["loss"]) == "nan"
    assert clean["accuracy"] > 0.95
    assert abs(guarded["accuracy"] - clean["accuracy"]) <= 0.01
    events = list(pillion.open(path).events())
    assert {61, 62, 151, 411, 521} <= {event.step for event in events if event.type == "skip"}
    assert [event.to_step for event in events if event.type == "rollback"] == [300]
