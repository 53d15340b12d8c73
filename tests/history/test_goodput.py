"""Goodput, on journals whose times are chosen so that the right answer can be worked out by hand."""

import pytest

from pillion.events import End, Position, RolledBack, Saved
from pillion.history import goodput
from pillion.history.outline import Outline
from pillion.store.folder import RunFolder
from tests.history.written import Written


def train(attempt, first, last, began):
    """A second a step."""
    attempt.add(Position(step=first, time=began, epoch=0, batch=0))
    for step in range(first + 1, last + 1):
        attempt.log(step, began + step - first, loss=1.0)


def saved(step, time, blocked=0.0):
    return Saved(step=step, time=time + blocked, checkpoint="", kind="resume", size=1, blocked=blocked, seconds=blocked)


def times(path):
    found = goodput.attempts(Outline(RunFolder(path)))
    return [(each.status, each.kept, each.lost, each.saving, each.other) for each in found], goodput.goodput(found)


def test_set_up_saving_and_steps_computed_twice_are_not_goodput_and_the_time_between_attempts_does_not_count(path):
    with Written(path, time=100) as first:
        first.log(0, 101, before=1.0)
        train(first, 0, 10, 105)
        point = first.resume_point(10)
        first.add(saved(10, 115, blocked=2))
        train(first, 10, 14, 117)
    with Written(path, point, time=500) as abandoned:
        train(abandoned, 10, 12, 505)
    with Written(path, point, time=9000) as last:
        train(last, 10, 20, 9005)
        last.log(20, 9021, test=1.0)
        last.add(End(step=20, time=9022, status="finished"))
    assert times(path) == ([("killed", 10, 4, 2, 5), ("killed", 0, 2, 0, 5), ("finished", 10, 0, 0, 12)], 20 / 50)


@pytest.mark.parametrize(("status", "kept"), [("killed", 6), ("failed", 6), ("finished", 10)])
def test_steps_after_the_last_resume_point_are_lost_as_soon_as_the_run_dies(status, kept, path):
    with Written(path, time=0) as attempt:
        train(attempt, 0, 6, 0)
        attempt.add(saved(6, 6))
        train(attempt, 6, 10, 6)
        attempt.add(*([] if status == "killed" else [End(step=10, time=10, status=status)]))
    assert times(path) == ([(status, kept, 10 - kept, 0, 0)], kept / 10)


def test_steps_that_two_rollbacks_undid_are_lost_once(path):
    with Written(path, time=0) as attempt:
        train(attempt, 0, 20, 0)
        attempt.add(RolledBack(step=8, time=8, to_step=5, reason=""), RolledBack(step=9, time=9, to_step=5, reason=""))
        attempt.add(End(step=20, time=20, status="finished"))
    assert times(path) == ([("finished", 16, 4, 0, 0)], 0.8)


def test_a_loop_that_logs_nothing_is_timed_by_its_last_save(path):
    with Written(path, time=0) as attempt:
        attempt.add(Position(step=0, time=1, epoch=0, batch=0), saved(5, 7, 1), End(step=5, time=10, status="finished"))
    assert times(path) == ([("finished", 6, 0, 1, 3)], 0.6)


def test_a_run_that_has_taken_no_time_has_no_goodput(path):
    with Written(path):
        pass
    assert times(path) == ([("killed", 0, 0, 0, 0)], None)
