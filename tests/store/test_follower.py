"""What the writer hands to a follower, and puts in the index, is what parsing the journal gives."""

import errno
import math
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pillion.events import Metrics, Notice, Scores
from pillion.store import follower, index, journal, lineage

NAMES = st.sampled_from(["a", "b", '"},{\n%d', "é", "\udc80"])
VALUES = st.dictionaries(NAMES, st.floats() | st.integers(-5, 5) | st.floats(width=32).map(np.float32), max_size=3)
ACTIONS = st.lists(VALUES | st.sampled_from(["scores", "notice", "mark", "flush", "take", "follow"]), max_size=40)


def opened(path):
    return journal.Journal(path, pytest.fail)


def drained(reader):
    return [event for events in iter(reader.take, []) for event in events]


def rows_in(file, blocks):
    return sorted(
        repr((each.type, each.names, row))
        for block in blocks
        for each in block.groups
        for row in zip(*(block.column(file, each, at) for at in range(index.VALUES + len(each.names))), strict=True)
    )


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(ACTIONS)
def test_followers_and_the_index_agree_with_the_file(actions):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(index, "BLOCK_BYTES", 400)
        patch.setattr(follower, "_LONGEST_STRETCH", 900)
        patch.setattr(follower, "_MOST_STRETCHES", 2)
        writer = opened(path := Path(folder, "events.jsonl"))
        seen = {writer.follow(follower.Bell()): []}
        for step, action in enumerate(actions):
            match action:
                case dict():
                    writer.append_metrics(step, step / 7, action)
                case "scores":
                    writer.append(Scores(step=step, values={"a": math.inf}))
                case "notice":
                    writer.append(Notice(step=step, message="so"))
                case "follow":
                    seen[writer.follow(follower.Bell())] = []
                case "take":
                    for reader, events in seen.items():
                        events += reader.take()
                case _:
                    getattr(writer, action)()
        writer.close()
        written = list(lineage.read(path))
        assert len(written) == sum(isinstance(each, dict) or each in ("scores", "notice") for each in actions)
        for reader, events in seen.items():
            assert repr(events + drained(reader)) == repr(written)
        if written:
            rebuilt = index.Builder()
            for line in lineage.lines(path):
                rebuilt.add(line, lineage.parse(line))
            with index.path_of(path).open("rb") as file, path.open("rb") as lines:
                blocks = list(index.blocks(file))
                assert rows_in(file, blocks) == rows_in(None, [rebuilt.finish()])
                assert all(block.matches(lines) and block.end - block.start < 600 for block in blocks)


def test_one_that_keeps_up_parses_no_metrics_and_may_change_what_it_gets(tmp_path, monkeypatch):
    writer = opened(tmp_path / "events.jsonl")
    first, second = (writer.follow(follower.Bell()) for _ in range(2))
    monkeypatch.delattr(lineage, "parse")
    writer.append(Metrics(step=1, time=2.0, values=(logged := {"loss": 0.5})))
    writer.close()
    drained(first)[0].values.clear()
    assert drained(second) == [Metrics(step=1, time=2.0, values={"loss": 0.5})] and logged == {"loss": 0.5}


def test_it_gets_what_a_full_disk_refused_once_that_is_written(tmp_path, monkeypatch):
    def full(descriptor, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(journal, "FLUSH_EVERY", 1000)
    writer = opened(tmp_path / "events.jsonl")
    reader = writer.follow(follower.Bell())
    writer.append(event := Metrics(step=1, time=2.0, values={"loss": 0.5}))
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr("os.write", full)
        writer.flush()
    assert reader.take() == []
    writer.close()
    assert drained(reader) == [event]


def test_a_fast_loop_calls_the_writer_early_and_does_not_wait_for_one_that_is_stuck(tmp_path, monkeypatch):
    reached, free = threading.Event(), threading.Event()

    class OnADevice:
        def __float__(self):
            reached.set()
            free.wait()
            return 1.0

    monkeypatch.setattr(journal, "FLUSH_EVERY", 1000)
    writer = opened(path := tmp_path / "events.jsonl")
    try:
        for step in range(1000):
            writer.append_metrics(step, step / 7, {"loss": OnADevice()})
        assert reached.wait(60)
    finally:
        free.set()
        writer.close()
    assert [event.step for event in lineage.read(path)] == list(range(1000))
