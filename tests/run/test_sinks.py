"""A user's sink gets every event once and in order, whatever it does with its thread."""

import threading

import pytest

import pillion
from pillion.events import Metrics
from pillion.run.record import sinks
from tests.waiting import wait_until


class Collects(pillion.Sink):
    def __init__(self, failures=0):
        self.failures, self.losses, self.free = failures, [], threading.Event()

    def write(self, events):
        self.free.wait()
        if self.failures:
            self.failures -= 1
            raise ConnectionError("https://me:hunter2@tracker/")
        self.losses += [each.values["loss"] for each in events if isinstance(each, Metrics)]


def test_a_failing_sink_warns_once_without_its_password_and_is_offered_the_same_events(path):
    sink = Collects(failures=2)
    sink.free.set()
    with pytest.warns(pillion.PillionWarning) as warned, pillion.Run(path, plugins=[sink], defaults=False) as run:
        for step in run.steps(3):
            run.log(loss=step)
        wait_until(lambda: not sink.failures)
    assert sink.losses == [0, 1, 2]
    assert len(warned) == 1 and "Collects failed (ConnectionError: https://***@tracker/)" in str(warned[0].message)


def test_a_sink_that_hangs_holds_up_neither_the_steps_nor_the_end(path, monkeypatch):
    monkeypatch.setattr(sinks, "CLOSE_PATIENCE", 0.1)
    sink = Collects()
    with pytest.warns(pillion.PillionWarning, match="had not caught up"), pillion.Run(path, plugins=[sink]) as run:
        for step in run.steps(5000):
            run.log(loss=step)
    assert pillion.open(path).status == "finished" and sink.losses == []
    sink.free.set()
