"""The journal keeps every event whatever the disk does, and its index agrees with it."""

import errno
import json
import math
import os
import threading

import pytest

import pillion
from pillion.events import Metrics, Notice, Start
from pillion.store import index, lineage
from tests.history.written import Written


def blocks_of(journal):
    with index.path_of(journal).open("rb") as file:
        return list(index.blocks(file))


def refuse(constant):
    raise AssertionError(constant)


def test_every_line_is_strict_json_and_reads_back(path):
    with Written(path) as attempt:
        attempt.log(1, a=math.nan, b=math.inf, c=-math.inf, d=0.1 + 0.2)
        attempt.add(Notice(step=1, message="two\nlines, and a lone \udc80"), Metrics(step=2, values={"\udc80": 1.0}))
    assert len([json.loads(line, parse_constant=refuse) for line in attempt.path.read_bytes().splitlines()]) == 4
    _, metrics, notice, _ = lineage.read(attempt.path)
    assert repr(metrics.values) == "{'a': nan, 'b': inf, 'c': -inf, 'd': 0.30000000000000004}"
    assert notice.message == "two\nlines, and a lone \\udc80"
    assert pillion.open(path).metric("\\udc80").values.tolist() == [1.0]


def test_a_value_that_its_device_cannot_deliver_is_left_out_of_the_journal_and_the_index(path):
    class Lost:
        def __float__(self):
            raise RuntimeError("device-side assert")

    with Written(path) as attempt:
        attempt.log(1, lost=Lost(), kept=2.0)
    assert repr(list(lineage.read(attempt.path))[-1].values) == "{'kept': 2.0}"
    run = pillion.open(path)
    assert run.metric("kept").values.tolist() == [2.0]
    with pytest.raises(pillion.NotFound):
        run.metric("lost")


def test_threads_append_without_losing_or_mixing_lines(path):
    with Written(path) as attempt:

        def log(name):
            for step in range(500):
                attempt.log(step, **{name: step})
                if step % 50 == 0:
                    attempt.resume_point(step)

        threads = [threading.Thread(target=log, args=(name,)) for name in "abc"]
        for action in ("start", "join"):
            for thread in threads:
                getattr(thread, action)()
    assert all(pillion.open(path).metric(name).values.tolist() == list(range(500)) for name in "abc")
    assert len(list(pillion.open(path).events())) == 1501


def test_what_a_full_disk_refuses_is_written_later_and_indexed_only_then(path, monkeypatch):
    write = os.write

    def full(descriptor, data):
        if len(data) > 30:
            return write(descriptor, data[:10])
        raise OSError(errno.ENOSPC, "No space left on device")

    with Written(path) as attempt:
        attempt.journal._closing.set()  # so that only this thread writes
        attempt.journal._thread.join()
        attempt.log(1, loss=0.5)
        with monkeypatch.context() as patch:
            patch.setattr(os, "write", full)
            with pytest.raises(OSError):
                attempt.resume_point(1)
        assert not index.path_of(attempt.path).exists()
        assert [type(event) for event in lineage.read(attempt.path)] == [Start]
    assert pillion.open(path).metric("loss").values.tolist() == [0.5]
    assert blocks_of(attempt.path)[-1].end == attempt.path.stat().st_size


def test_an_index_that_cannot_be_written_costs_no_event(path):
    with Written(path) as attempt:
        index.path_of(attempt.path).mkdir()
        attempt.log(1, loss=0.5)
        attempt.resume_point(1)
        attempt.log(2, loss=0.25)
    assert pillion.open(path).metric("loss").values.tolist() == [0.5, 0.25]


def test_all_the_history_of_a_checkpoint_has_a_checksum_before_the_run_ends(path):
    with Written(path) as attempt:
        attempt.log(1, loss=0.5)
        _, place = attempt.resume_point(1)
        assert (place["event"], blocks_of(attempt.path)[-1].end) == (2, place["offset"])


def test_reading_backwards_mirrors_reading_forwards_across_long_lines_and_a_torn_one(path):
    with Written(path) as attempt:
        attempt.add(*(Notice(step=step, message="x" * 7**step) for step in range(8)))
    with attempt.path.open("ab") as file:
        file.write(b'{"type":"notice","step":9,"time":1,"message":"torn"}')
    assert list(lineage.read_backwards(attempt.path))[::-1] == list(lineage.read(attempt.path))
    assert next(lineage.read_backwards(attempt.path)).step == 7
