"""A rank dies in the middle of a save, and only one of the others is in a place where it can notice."""

import os
import signal
import threading

import torch
import torch.distributed as dist

import pillion
from pillion.run.ranks import keyvalue
from pillion.store import commit
from tests import inside, ranks


def in_a_ring(rank, path):
    keyvalue.HURRIED_TIMEOUT = 1.5
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=2)]) as run:
        run.track(x=torch.zeros(3))
        for step in run.steps(9):
            if step == 5 and rank == 1:
                inside.wait_for_saves(run)
                commit.commit = lambda *_: threading.Event().wait()
            elif step == 6 and rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            elif step == 6:
                if rank == 2:
                    signal.raise_signal(signal.SIGTERM)  # the launcher's
                dist.recv(torch.zeros(1), src=(rank - 1) % 3)  # no signal handler runs while rank 0 waits here


def test_the_others_leave(path):
    outcomes = [child.wait(timeout=30) for child in ranks.launch(in_a_ring, path, size=3)]
    assert [bool(each.code) for each in outcomes] == [True] * 3
    assert "Rank 1 did not answer" in outcomes[0].output
    assert pillion.open(path).checkpoint("latest").step == 4
