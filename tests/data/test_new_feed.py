"""A kind of data that is added as `docs/architecture.md` says."""

import json
from typing import ClassVar

import pytest

import pillion
from pillion.data import feeds
from pillion.data.feeds.base import Feed
from tests.chaos.fuzzing import sealing
from tests.harness import folder_state

READ = []


class Tape:
    """Reading is costly, and winding is free."""

    def __iter__(self):
        raise AssertionError("only its feed reads it")


class TapeFeed(Feed):
    method = "tape"
    form: ClassVar = {"wound": int}

    def __init__(self):
        self._wound = 0

    @classmethod
    def of(cls, source):
        return cls() if isinstance(source.data, Tape) else None

    def start(self):
        while self._wound < 10:
            self._wound += 1
            READ.append(self._wound)
            yield self._wound

    def position(self):
        return {"wound": self._wound}

    def resume(self, position, rewind):
        self._wound = position["wound"]
        return self.start(), None


@pytest.fixture
def added():
    READ.clear()
    feeds.FEEDS.insert(0, TapeFeed)
    yield
    if TapeFeed in feeds.FEEDS:
        feeds.FEEDS.remove(TapeFeed)


def play(path, steps):
    with pillion.Run(path, plugins=[pillion.Checkpoint(keep=1)]) as run:
        return list(run.batches(Tape(), steps=steps))


def test_a_run_resumes_from_it_and_reads_nothing_twice(path, added):
    assert play(path, 4) + play(path, 13) == [*range(1, 11), 1, 2, 3] == READ
    assert json.loads((path / "checkpoints/latest/manifest.json").read_text())["features"] == ["feed:tape"]


def test_a_pillion_without_it_reads_the_run_and_refuses_to_resume_it(path, added):
    play(path, 4)
    feeds.FEEDS.remove(TapeFeed)
    before = folder_state(path)
    with pytest.raises(pillion.StorageError, match="method 'tape', which this pillion lacks"):
        play(path, 8)
    assert folder_state(path) == before and pillion.open(path).checkpoint().step == 4


def test_its_form_is_checked(path, added):
    play(path, 4)
    checkpoint = pillion.open(path).checkpoint().path
    manifest = sealing.read_manifest(checkpoint)
    manifest["parts"]["_pillion"]["structure"]["value"]["pass"]["value"]["feed"]["value"]["wound"] = "far"
    sealing.write_manifest(checkpoint, manifest)
    with pytest.raises(pillion.CorruptCheckpoint, match="pass.feed.wound cannot be 'far'"):
        play(path, 8)
