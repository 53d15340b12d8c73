"""What a kill leaves undone or half done, the next start makes up for."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest

import pillion
from pillion.store import commit
from tests.harness import in_child


def train(path, keep):
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=1, keep=keep)], defaults=False) as run:
        s = run.track(w=np.zeros(2))
        for _ in run.steps(4):
            s.w += 1


def killed_once_the_last_save_is_committed(path):
    commit.point_latest = lambda saved: saved.step == 4 and os.kill(os.getpid(), signal.SIGKILL)
    train(path, keep=2)


def steps_in(path):
    return [each.step for each in pillion.open(path).checkpoints()]


def test_a_kill_before_the_last_pruning_is_made_up_for(path):
    assert in_child(killed_once_the_last_save_is_committed, path).code == -signal.SIGKILL
    assert steps_in(path) == [2, 3, 4]
    train(path, keep=2)
    assert steps_in(path) == [3, 4]
    assert os.readlink(path / "checkpoints" / "latest").startswith("step-00000004")


def killed_before_a_rename(path, suffix):
    replace = Path.replace
    Path.replace = lambda old, new: os.kill(os.getpid(), signal.SIGKILL) if new.suffix == suffix else replace(old, new)
    with pillion.Run(path, defaults=False) as run:
        run.log(picture=pillion.Image(np.eye(2)))


@pytest.mark.parametrize("suffix", [".png", ".json"])
def test_a_file_that_was_half_written_is_swept(suffix, path):
    train(path, keep=2)
    assert in_child(killed_before_a_rename, path, suffix).code == -signal.SIGKILL
    assert list(path.rglob(".tmp-*"))
    train(path, keep=2)
    assert not list(path.rglob(".tmp-*"))


def test_running_a_finished_script_again_deletes_no_resume_point(path):
    train(path, keep=3)
    train(path, keep=1)
    assert steps_in(path) == [2, 3, 4]
