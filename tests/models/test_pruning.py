"""Readers of a run that saves a newer checkpoint, and prunes theirs, at the worst moments."""

import numpy as np
import pytest

import pillion
from pillion.history.fork import fork
from pillion.store import checkpoint, manifest, streams, tensorfile
from tests.cli.shell import call


def advance(path):
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=1, keep=1)]) as run:
        s = run.track(model=np.zeros(2))
        for _ in run.steps(int(s.model[0]) + 1):
            s.model += 1


def bundle(path, out):
    assert call("bundle", path, "-o", out).code == 0
    return pillion.load_model(out)[0]


READERS = {
    "load": lambda path, out: pillion.open(path).load("model")[0],
    "load_weights": lambda path, out: pillion.load_weights(np.zeros(2), path, part="model").value[0],
    "link": lambda path, out: pillion.load_weights(np.zeros(2), path / "checkpoints/latest").value[0],
    "diff": lambda path, out: pillion.diff(path, np.zeros(2))[0].largest,
    "bundle": bundle,
    "fork": lambda path, out: fork(path, out).step,
}
MOMENTS = {
    "listed": (checkpoint, "checkpoint_paths"),
    "chosen": (manifest, "read"),
    "verified": (streams, "checksum"),
    "opened": (tensorfile.TensorFile, "read_into"),
}


def prune_after(monkeypatch, path, owner, name):
    original = getattr(owner, name)

    def then_prune(*arguments):
        monkeypatch.setattr(owner, name, original)
        result = original(*arguments)
        advance(path)
        return result

    monkeypatch.setattr(owner, name, then_prune)


@pytest.mark.parametrize(
    ("reader", "moment"),
    [
        *((reader, "chosen") for reader in READERS),
        *(("load_weights", each) for each in ("listed", "verified", "opened")),
    ],
)
def test_a_reader_ends_with_one_whole_checkpoint(path, tmp_path, monkeypatch, reader, moment):
    advance(path)
    prune_after(monkeypatch, path, *MOMENTS[moment])
    assert READERS[reader](path, tmp_path / "out") in (1, 2) and pillion.open(path).step == 2


def test_a_checkpoint_that_was_asked_for_is_gone_and_not_damaged(path):
    advance(path)
    first = pillion.open(path).checkpoint()
    advance(path)
    with pytest.raises(pillion.NotFound, match="pruned"):
        pillion.load_weights(np.zeros(2), first)
