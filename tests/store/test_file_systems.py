"""What a cluster's file systems answer, and what is no file system at all."""

import errno
import fcntl
import json
import os
import time
from pathlib import Path

import numpy as np
import pytest

import pillion
from pillion.history.fork import fork
from pillion.store import staging


def train(path, *plugins, steps=2):
    with pillion.Run(path, plugins=list(plugins)) as run:
        s = run.track(w=np.zeros(3))
        for _ in run.steps(steps):
            s.w += 1
    return s.w[0]


def capture_into(url):
    with pillion.capturing(url):
        pass


@pytest.mark.parametrize("form", [str, Path])
@pytest.mark.parametrize(
    "use",
    [
        train,
        pillion.Run.new,
        lambda url: train("run", pillion.TensorBoard(logdir=url)),
        lambda url: pillion.save_model(url, {"w": np.zeros(1)}),
        lambda url: train("run") and fork("run", url, at="latest"),
        capture_into,
    ],
)
def test_a_url_is_refused_where_a_path_is_meant(use, form, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pillion.UsageError, match=r"this is a URL \(s3://.*pillion.Mirror"):
        use(form("s3://bucket/run"))
    assert set(os.listdir()) <= {"run"}


def test_a_colon_may_still_be_in_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert train("runs/12:30:00/a") == train("lr:0.1/a") == 2


def test_a_bucket_that_cannot_rename_a_folder_is_refused_before_the_first_step(path, monkeypatch):
    rename = os.rename

    def like_gcsfuse(source, target):
        if os.path.isdir(source) and os.listdir(source):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        rename(source, target)

    monkeypatch.setattr(os, "rename", like_gcsfuse)
    with pytest.raises(pillion.StorageError, match=r"rename a folder that holds files.*pillion.Mirror"):
        pillion.Run(path).start()
    assert not path.exists()


def test_crays_answer_to_flock_means_that_there_are_no_locks(path, monkeypatch):
    def like_dvs(*_):
        raise OSError(524, "Unknown error 524")

    monkeypatch.setattr(fcntl, "flock", like_dvs)
    assert train(path) == 2


def beat_elsewhere(path, age):
    (path / "heartbeat").write_text(json.dumps({"host": "gone", "pid": 1}))
    os.utime(path / "heartbeat", (time.time() - age,) * 2)


def test_the_lock_of_a_dead_host_is_taken_over_once_its_heartbeat_is_old(path):
    train(path)
    with (path / "lock").open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        beat_elsewhere(path, 60)
        with pytest.raises(pillion.RunLocked):
            train(path)
        beat_elsewhere(path, 86400)
        assert pillion.open(path).status == "finished" and train(path, steps=3) == 3


def test_a_writer_that_was_taken_for_dead_steps_back(path, monkeypatch):
    monkeypatch.setattr("pillion.run.record.writer._BEAT_EVERY", 0)
    warns = pytest.warns(pillion.PillionWarning, match="took this one for dead")
    with warns, pytest.raises(pillion.Paused), pillion.Run(path) as run:
        beat_elsewhere(path, 0)
        for _ in run.steps(6000):
            time.sleep(0.01)
    assert (path / "heartbeat").exists()


@pytest.mark.parametrize(
    ("listed", "group", "limit", "stat"),
    [
        ("0::/slurm/job/step", "slurm/job", "memory.max", "anon 300\nshmem 100\nfile 999\n"),
        (
            "5:cpu:/\n4:memory:/slurm/job/step",
            "memory/slurm/job",
            "memory.limit_in_bytes",
            "total_rss 400\ntotal_shmem 0",
        ),
        ("4:hugetlb,memory:/docker/abc\n0::/", "memory", "memory.limit_in_bytes", "total_rss 0\ntotal_shmem 400"),
    ],
)
def test_the_memory_limit_of_either_kind_of_cgroup_counts(listed, group, limit, stat, tmp_path):
    home = f"sys/fs/cgroup/{group}"
    for name, text in {"proc/self/cgroup": listed, f"{home}/{limit}": "1000\n", f"{home}/memory.stat": stat}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert staging.available_memory(tmp_path) == 600


def test_the_ranks_on_a_host_share_its_memory(monkeypatch):
    monkeypatch.setattr(staging, "available_memory", lambda: 8 << 20)
    assert staging.StagingMemory(1).reserve(2 << 20) and not staging.StagingMemory(8).reserve(2 << 20)
