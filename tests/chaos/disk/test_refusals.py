"""ENOSPC, EIO and EACCES at every file operation: once, and from then on."""

import errno
import os
import re
import shutil

import pytest

import pillion
from pillion.events import Media
from pillion.store import lock
from tests.chaos.disk import job
from tests.chaos.disk.interception import CHANGES, Interception

_REFUSED = {
    errno.ENOSPC: CHANGES - {"remove"},
    errno.EACCES: CHANGES - {"write", "sync"} | {"open", "list", "stat", "utime"},
    errno.EIO: CHANGES | {"open", "list", "stat", "utime", "read"},
}


class Refusing(Interception):
    def __init__(self, root, at, code, lasting):
        super().__init__(root)
        self._at, self._code, self._lasting = at, code, lasting
        self._has_begun = False

    def perform(self, operation, function, *args, **kwargs):
        self._has_begun |= operation == self._at
        if operation == self._at or (self._has_begun and self._lasting and operation.kind in _REFUSED[self._code]):
            if function.__name__ == "write" and len(data := bytes(args[1])) > 1 and operation == self._at:
                self._at = operation._replace(count=operation.count + 1)  # a disk that fills takes what fits
                return function(args[0], data[: len(data) // 2])
            raise OSError(self._code, os.strerror(self._code))
        return None if operation.kind == "sync" else function(*args, **kwargs)


@pytest.mark.parametrize("done", [0, 4], ids=["new run", "resume"])
def test_the_cause_is_named_and_nothing_is_lost(done, tmp_path, scratch, long):
    (before := tmp_path / "before").mkdir()
    if done:
        job.train(before / "run", done)
    with Interception(shutil.copytree(before, scratch(), symlinks=True)) as healthy:
        job.train(tmp_path / "scratch/run")
    cases = [
        (operation, code, lasting)
        for operation in healthy.operations
        for code, kinds in _REFUSED.items()
        for lasting in (False, True)
        if operation.kind in kinds
    ]

    def check(case):
        path, cause = shutil.copytree(before, scratch(), symlinks=True) / "run", os.strerror(case[1])
        has_finished = False
        with job.warned() as messages, Refusing(path.parent, *case):
            try:
                assert job.train(path).tobytes() == job.weights_at(job.STEPS).tobytes()
                has_finished = True
            except pillion.PillionError as error:
                messages.append(str(error))
        assert [each for each in messages if cause not in each] == []
        assert not lock.is_held(path)
        assert not list(path.glob("checkpoints/damaged-*"))
        if done or has_finished:
            job.assert_loads(path, job.STEPS if has_finished else done)
        if done:
            assert pillion.open(path).id == pillion.open(before / "run").id
        job.assert_finishes(path)
        assert job.problems(path) == []
        if not messages:
            assert pillion.open(path).checkpoint("best").step == 5
            assert any(isinstance(event, Media) for event in pillion.open(path).events())

    job.check_each(check, cases, None if long else 20)


class Forgetting(Interception):
    """As Linux does: a sync that fails drops what it could not write, and the next one reports success."""

    synced = 0

    def perform(self, operation, function, *args, **kwargs):
        if operation.kind == "sync" and operation.path.endswith("events.jsonl"):
            size = os.fstat(args[0]).st_size
            if operation.count == 2:
                os.ftruncate(args[0], self.synced)
                os.ftruncate(args[0], size)
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            self.synced = size
        return function(*args, **kwargs)


def test_what_a_failed_sync_dropped_is_written_again(path):
    with pytest.warns(pillion.PillionWarning, match=os.strerror(errno.EIO)), Forgetting(path):
        job.train(path)
    job.assert_finishes(path)
    assert job.problems(path) == []


class KeepingAll(Interception):
    def perform(self, operation, function, *args, **kwargs):
        if operation.kind == "rename" and ".tmp-step-0" in operation.path:
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        return function(*args, **kwargs)


def test_checkpoints_that_cannot_be_pruned_are_told_of_once(path):
    with job.warned() as messages, KeepingAll(path):
        job.train(path)
    assert len(messages) == 1
    assert re.match(r"Could not remove \S+/step-\S+: Permission denied", messages[0])
    assert [each.step for each in pillion.open(path).checkpoints()] == [1, 2, 4, 5, 6]
