"""Checkpoints on a real disk: damage, kills in the middle of a save, full and read-only disks, retention."""

import json
import math
import os
import resource
import shutil
import signal
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

import pillion
from pillion.state import shares
from pillion.store import staging, streams
from pillion.store.checkpoint import SavedCheckpoint
from tests import inside, toys
from tests.harness import flip_byte, frozen, in_child, seed_everything


def steps(path, kind="resume"):
    return [each.step for each in pillion.open(path).checkpoints() if each.kind == kind]


def count(path, budget, each_step=lambda run, s: None, size=4, **options):
    """Returns the step that it started from."""
    with pillion.Run(path, plugins=[pillion.Checkpoint(**{"every": 10, **options})]) as run:
        s = run.track(weights=np.zeros(size))
        first = run.step
        for _ in run.steps(budget):
            s.weights += 1
            each_step(run, s)
    assert s.weights[0] == run.step
    return first


def settle(run):
    inside.wait_for_saves(run)


def test_a_part_is_a_plain_safetensors_file_and_the_manifest_is_ready_for_many_hosts(path):
    with pillion.Run(path) as run:
        model = toys.train(run, 2)
    loaded = safetensors.torch.load_file(path / "checkpoints/latest/model.safetensors")
    assert frozen(loaded) == frozen(model)
    manifest = json.loads((path / "checkpoints/latest/manifest.json").read_text())
    assert [manifest[key] for key in ("format", "features", "hash", "world_size")] == [1, [], "xxh3_64", 1]
    chunk = {"offset": [0, 0], "shape": [8, 4], "file": "model.safetensors", "key": "0.weight"}
    expected = {"dtype": "float32", "shape": [8, 4], "framework": "torch", "layout": "replicated", "chunks": [chunk]}
    assert manifest["parts"]["model"]["arrays"]["0.weight"] == expected
    assert "model.0.weight" in pillion.open(path).load("optimizer")["state"]


def test_a_large_part_is_sharded(path, monkeypatch):
    monkeypatch.setattr(shares, "FILE_BYTES", 100)
    with pillion.Run(path) as run:
        model = toys.train(run, 2)
    assert len(list((path / "checkpoints/latest").glob("model*.safetensors"))) > 2
    assert frozen(pillion.open(path).load("model")) == frozen(model)


def truncate(file):
    os.truncate(file, file.stat().st_size // 2)


@pytest.mark.parametrize("name", ["weights.safetensors", "_pillion.safetensors", "manifest.json"])
@pytest.mark.parametrize("damage", [flip_byte, lambda file: flip_byte(file, 14), truncate, os.unlink])
def test_a_damaged_checkpoint_is_set_aside_and_the_one_before_it_is_used(path, name, damage):
    count(path, 30)
    damage(path / "checkpoints/latest" / name)
    with pytest.warns(pillion.PillionWarning, match=f"{name} is .*set aside.*resumes from step 20"):
        assert count(path, 30) == 20
    assert steps(path) == [10, 20, 30] and len(list(path.glob("checkpoints/damaged-step-00000030-*"))) == 1


def test_a_flipped_byte_anywhere_in_the_manifest_is_detected(path):
    count(path, 1)
    (checkpoint,) = pillion.open(path).checkpoints()
    file = checkpoint.path / "manifest.json"
    for offset in range(0, file.stat().st_size, 7):
        flip_byte(file, offset)
        with pytest.raises(pillion.CorruptCheckpoint):
            SavedCheckpoint(checkpoint.path)
        flip_byte(file, offset)


def test_a_read_error_moves_nothing(path):
    count(path, 20)
    manifest = path / "checkpoints/latest/manifest.json"
    manifest.unlink()
    manifest.mkdir()
    before = sorted(os.listdir(path / "checkpoints"))
    with pytest.raises(pillion.PillionError, match="Could not read .*manifest.json"):
        count(path, 30)
    assert sorted(os.listdir(path / "checkpoints")) == before


def test_checkpoints_that_were_deleted_by_hand_are_missed(path):
    count(path, 20)
    shutil.rmtree(path / "checkpoints")
    with pytest.warns(pillion.PillionWarning, match="was saved and is gone"):
        assert count(path, 20) == 0


@pytest.mark.parametrize("dangling", [False, True])
def test_the_latest_link_is_only_for_people(path, dangling):
    count(path, 20)
    (path / "checkpoints/latest").unlink()
    if dangling:
        (path / "checkpoints/latest").symlink_to("nowhere")
    assert count(path, 30) == 20
    assert (path / "checkpoints/latest").resolve() == pillion.open(path).checkpoints()[-1].path


def killed_while_writing_step_20(path):
    write = streams.write

    def write_half(file, tensors):
        written = write(file, tensors)
        if "step-00000020" in str(file):
            truncate(file)
            os.kill(os.getpid(), signal.SIGKILL)
        return written

    streams.write = write_half
    count(path, 30, keep=1)


def test_a_kill_in_the_middle_of_a_save_leaves_the_one_before_and_no_debris(path):
    assert in_child(killed_while_writing_step_20, path).code == -signal.SIGKILL
    assert (pillion.open(path).status, steps(path)) == ("killed", [10]) and list(path.glob("checkpoints/.tmp*"))
    assert count(path, 30, keep=1) == 10
    assert len(os.listdir(path / "checkpoints")) == 2


def disk_fills(path, until):
    def limit(run, s):
        settle(run)
        size = 1 << 20 if 11 <= run.step < until else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))
        if run.step == 25:
            print("in between:", steps(path), len(os.listdir(path / "checkpoints")))

    tempfile.tempdir = os.environ["TMPDIR"] = "/nonexistent"
    count(path, 40, limit, size=1 << 18)


def test_a_full_disk_gives_a_warning_and_no_debris_and_saving_goes_on_later(path):
    outcome = in_child(disk_fills, path, 28)
    (warning,) = outcome.warnings
    assert "step-00000020" in warning and "Free some space" in warning
    assert "in between: [10] 2" in outcome.output
    assert (outcome.code, steps(path)) == (0, [10, 30, 40])


def turns_read_only(path):
    if os.geteuid() == 0:  # permissions do not bind root
        count(path.with_name("warm-up"), 1)
        os.setuid(65534)

    def lock(run, s):
        settle(run)
        if run.step == 15:
            (path / "checkpoints").chmod(0o500)

    count(path, 30, lock)


def test_a_read_only_folder_gives_a_warning_and_at_the_last_save_an_error():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)
        path = Path(folder, "run")
        outcome = in_child(turns_read_only, path)
        assert f"StorageError: Could not write the checkpoint {path}/checkpoints/step-00000030" in outcome.output
        assert "step-00000020" in outcome.warnings[0]
        assert (outcome.code, pillion.open(path).status, steps(path)) == (1, "failed", [10])


def test_a_failed_save_is_tried_again_before_the_next_is_due(path, monkeypatch):
    monkeypatch.setattr("pillion.run.checkpoints.saver._FIRST_RETRY", 1e-9)
    write, failures = streams.write, [OSError(5, "Input/output error")]

    def fail_once(file, tensors):
        if failures:
            raise failures.pop()
        return write(file, tensors)

    monkeypatch.setattr(streams, "write", fail_once)
    with pytest.warns(pillion.PillionWarning, match="Input/output error"):
        count(path, 19, lambda run, s: settle(run))
    assert steps(path) in ([11, 19], [12, 19])


@pytest.mark.parametrize("memory", [math.inf, 0])
def test_a_checkpoint_holds_the_state_of_its_own_step_however_late_it_is_written(path, monkeypatch, memory):
    monkeypatch.setattr(staging, "available_memory", lambda: memory)
    go_on, write = threading.Event(), streams.write
    monkeypatch.setattr(streams, "write", lambda *args: (not memory or go_on.wait(60)) and write(*args))
    seed_everything()
    model, optimizer = toys.learner()
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=3)]) as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(5):
            toys.update(run, model, optimizer, toys.random_batch())
            if step == 2:
                expected = frozen([model, optimizer.state[model[0].weight]])
            if step == 4:
                go_on.set()
    run = pillion.open(path)
    assert frozen([run.load("model", at=3), run.load("optimizer", at=3)["state"]["model.0.weight"]]) == expected


def test_retention_keeps_the_newest_and_the_multiples(path):
    count(path, 100, keep=2, keep_every=25)
    assert steps(path) == [25, 50, 75, 90, 100]


def test_an_epochs_last_batch_and_its_end_take_one_place(path):
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=[5, "1 epoch"])]) as run:
        for _ in run.epochs(4):
            list(run.batches(range(5)))
    assert [(each.step, each.epoch) for each in pillion.open(path).checkpoints()] == [(10, 2), (15, 3), (20, 4)]


def test_pruning_spares_a_file_that_pillion_did_not_write(path):
    count(path, 10, keep=1)
    (path / "checkpoints/latest/notes.txt").write_text("mine")
    count(path, 20, keep=1)
    assert steps(path) == [20] and [each.read_text() for each in path.glob("checkpoints/pruned-*/*")] == ["mine"]


def test_a_run_that_has_gone_back_resumes_from_its_newest_checkpoint_not_its_highest(path, tmp_path):
    count(path, 70)
    later = [each.path.rename(tmp_path / each.name) for each in pillion.open(path).checkpoints()]
    with pytest.warns(pillion.PillionWarning, match="is gone"):
        count(path, 10)
    for folder in later:
        folder.rename(path / "checkpoints" / folder.name)
    assert count(path, 20) == 10
    assert steps(path) == [70, 10, 20]


def test_weights_that_turned_non_finite_displace_nothing_and_are_not_resumed_from(path):
    def script(poison):
        with pillion.Run(path, plugins=[pillion.Checkpoint(every=10)], defaults=False) as run:
            s = run.track(weights=np.zeros(2), mask=np.array([0, -np.inf]), last=np.float64(0))
            first = run.step
            for step in run.steps(100):
                s.weights += np.nan if poison and step == 34 else 1
                s.last = np.float64("nan")
        return first

    with pytest.warns(pillion.PillionWarning, match="turned non-finite"):
        script(True)
    assert steps(path) == [10, 20, 30, 100] and pillion.open(path).load("weights")[0] == 30
    with pytest.warns(pillion.PillionWarning, match="weights had turned non-finite.*resumes from step 30"):
        assert script(False) == 30


def test_the_save_timer_counts_from_the_last_save_of_any_kind(path, monkeypatch):
    clock = [0.0]
    fake = type("Time", (), {"monotonic": lambda: clock[0], "time": lambda: clock[0], "sleep": lambda _: None})
    monkeypatch.setattr("pillion.run.checkpoints.saver.time", fake)
    monkeypatch.setattr("pillion.plugins.checkpoint.time", fake)

    def tick(run, s):
        settle(run)
        clock[0] += 60
        if run.step == 13:
            run.save()

    count(path, 30, tick, every="10 min", keep=9)
    assert steps(path) == [10, 14, 24, 30]
