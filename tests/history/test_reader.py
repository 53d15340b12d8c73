"""`pillion.open` gives the same history from the index as from the journal, and never drops damage in silence."""

import math
import shutil
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pillion
from pillion.errors import NotFound, PillionError, UsageError
from pillion.events import End, Metrics, Scores, Stats
from pillion.history.outline import Outline
from pillion.store import index, lineage
from tests.harness import flip_byte, folder_state
from tests.history.written import Written, replace_bytes

WINDOWS = st.tuples(st.sampled_from([Metrics, Scores, Stats]), st.dictionaries(st.sampled_from("abc"), st.floats()))


def pairs(run, name):
    series = run.metric(name)
    return list(zip(series.steps.tolist(), map(repr, series.values.tolist()), strict=True))


@pytest.fixture
def resumed(path):
    """Logged to step 6, resumed from step 4, and finished at step 8."""
    with Written(path) as first:
        for step in range(1, 7):
            first.log(step, loss=step + 0.125)
            if step in (2, 4):
                point = first.resume_point(step)
    with Written(path, point) as second:
        for step in range(5, 9):
            second.log(step, loss=step + 0.125)
        second.add(End(step=8, status="finished"))
    return first.path, second.path


LOSSES = [(step, repr(step + 0.125)) for step in range(1, 9)]


@settings(max_examples=40)
@given(attempts=st.lists(st.tuples(st.lists(WINDOWS, max_size=12), st.integers(0, 12)), min_size=1, max_size=3))
def test_metrics_are_those_of_the_history_with_the_index_or_without(attempts, tmp_path_factory):
    path, point, history = tmp_path_factory.mktemp("runs") / "run", None, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "BLOCK_BYTES", 300)
        for windows, saved_after in attempts:
            with Written(path, point) as attempt:
                events = [kind(step=len(history) + at, values=values) for at, (kind, values) in enumerate(windows)]
                attempt.add(*events[:saved_after])
                point = attempt.resume_point(len(history) + saved_after)
                attempt.add(*events[saved_after:])
            whole, history = history + events, history + events[:saved_after]
        for _ in ("with", "without"):
            last = Outline(attempt.folder).last_values()
            for name in {name for event in whole for name in event.values}:
                expected = [(event.step, repr(event.values[name])) for event in whole if name in event.values]
                assert pairs(pillion.open(path), name) == expected
                assert (last[name][0], repr(last[name][1])) == expected[-1]
            assert Outline(attempt.folder).names().keys() == {name for event in whole for name in event.values}
            for each in path.glob("attempts/*/events.index"):
                each.unlink()


def test_no_damage_to_the_index_changes_an_answer(path, resumed):
    indexed = index.path_of(resumed[0])
    sound = indexed.read_bytes()
    for at in range(0, len(sound), 3):
        indexed.write_bytes(sound[:at])
        assert pairs(pillion.open(path), "loss") == LOSSES
        indexed.write_bytes(sound)
        flip_byte(indexed, at)
        assert pairs(pillion.open(path), "loss") == LOSSES


def test_an_index_that_is_ahead_of_the_journal_tells_of_the_cut_and_adds_nothing(path, resumed):
    data = resumed[1].read_bytes()
    resumed[1].write_bytes(data[: data.index(b"7.125")])
    run = pillion.open(path)
    with pytest.warns(pillion.PillionWarning, match="0002/events.jsonl is cut short"):
        assert (pairs(run, "loss"), run.status, run.step) == (LOSSES[:6], "killed", 6)


def test_a_flipped_digit_does_not_reach_a_metric_and_events_warn_of_it(path, resumed):
    replace_bytes(resumed[0], b"1.125", b"1.925")
    assert pairs(pillion.open(path), "loss") == LOSSES
    with pytest.warns(pillion.PillionWarning, match="0001/events.jsonl has a damaged line at byte"):
        assert "1.925" not in repr(list(pillion.open(path).events()))


@pytest.mark.parametrize("read", [lambda run: run.metric("loss"), lambda run: list(run.events())])
def test_a_damaged_line_without_an_index_is_left_out_with_a_warning(read, path, resumed):
    index.path_of(resumed[0]).unlink()
    replace_bytes(resumed[0], b"3.125", b"\0\0\0\0\0")
    with pytest.warns(pillion.PillionWarning, match="0001/events.jsonl has a damaged line at byte"):
        read(pillion.open(path))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda first, _: shutil.rmtree(first.parent), "lacks all before step 4"),
        (lambda first, _: flip_byte(first, 0), "lacks all before step 4"),
        (lambda first, _: first.write_bytes(first.read_bytes().partition(b"3.125")[0]), "is cut short"),
        (lambda _, second: flip_byte(second, 0), "first line of .*0002"),
    ],
)
def test_a_lost_part_of_the_history_is_named(damage, words, path, resumed):
    damage(*resumed)
    with pytest.warns(pillion.PillionWarning, match=words):
        pillion.open(path).metric("loss")


def test_a_torn_last_line_and_an_event_from_a_newer_pillion_are_no_damage(path, resumed):
    with resumed[1].open("ab") as file:
        file.write(b'{"type":"novel","step":8,"time":1}\n{"type":"metrics","step":9,"ti')
    run = pillion.open(path)
    assert (pairs(run, "loss"), run.status, len(list(run.events()))) == (LOSSES, "finished", 11)


@pytest.mark.parametrize(
    "line",
    [
        b"[1]",
        b"[" * 100_000,
        b'{"type":"metrics","step":1e400,"time":1,"values":{"loss":1}}',
        b'{"type":"metrics","step":9,"time":"NaN","values":{"loss":1}}',
        b'{"type":"metrics","step":9,"time":1,"values":{"loss":null}}',
        b'{"type":"end","step":9,"time":1,"status":"gone"}',
    ],
    ids=range(6),
)
def test_a_line_of_the_wrong_shape_is_damage(line):
    assert lineage.parse(line) is None and not lineage.is_newer(line)


def test_a_run_is_read_whole_at_any_moment_while_it_is_written(path, monkeypatch):
    monkeypatch.setattr(index, "BLOCK_BYTES", 2000)
    lengths, followed, started = [0], [], threading.Event()

    def train():
        with pillion.Run(path, defaults=False, plugins=[pillion.Checkpoint(every=300, keep=1)]) as run:
            s = run.track(weights=np.zeros(3))
            for step in run.steps(None):
                s.weights[:] = step
                run.log(value=step)
                if step == 700:
                    started.set()
                if len(set(lengths)) > 4:
                    run.finish()

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        assert started.wait(60)
        run = pillion.open(path)
        follower = threading.Thread(target=lambda: followed.extend(run.events(follow=True)))
        follower.start()
        while run.status == "running":
            steps, values = run.metric("value")
            assert (steps == np.arange(1, len(steps) + 1)).all() and (values == steps - 1).all()
            assert len(set(run.load("weights"))) == 1
            lengths.append(len(steps))
    finally:
        lengths += range(9)
        trainer.join()
    follower.join()
    assert [event.step for event in followed if type(event) is Metrics] == list(range(1, run.step + 1))
    assert isinstance(followed[-1], End)


def test_reading_writes_nothing_and_errors_name_what_there_is(path):
    with pillion.Run(path, config={"lr": 0.1}, plugins=[pillion.Checkpoint(every=2)]) as run:
        s = run.track(weights=np.zeros(2))
        for _ in run.steps(4):
            s.weights += 1
            run.log(loss=math.nan)
    before, run = folder_state(path), pillion.open(path)
    assert (run.status, run.step, run.config) == ("finished", 4, {"lr": 0.1})
    assert (run.load("weights", 2).tolist(), run.load("weights").tolist()) == ([2, 2], [4, 4])
    assert (run.metric("loss").steps.dtype, run.metric("loss").values.dtype) == (np.int64, np.float64)
    for error, words, call in (
        (NotFound, "Did you mean 'loss'", lambda: run.metric("los")),
        (NotFound, "resume at step 2, resume at step 4", lambda: run.load("weights", 3)),
        (NotFound, "needs the KeepBest", lambda: run.load("weights", "best")),
        (NotFound, "Its parts are: weights", lambda: run.load("model")),
        (UsageError, "at must be", lambda: run.load("weights", "last")),
        (PillionError, "holds no run", lambda: pillion.open(path / "checkpoints")),
    ):
        with pytest.raises(error, match=words):
            call()
    assert folder_state(path) == before
