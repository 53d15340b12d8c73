"""What TensorBoard's own readers make of the event files."""

import collections
import functools
import io
import math
import shutil
import sys
import types

import numpy as np
import PIL.Image
import pytest
from tensorboard.backend.event_processing import event_accumulator, event_file_loader, plugin_event_accumulator

import pillion
from pillion.events import Metrics
from pillion.plugins.sinks import sender
from tests import inside, trackers
from tests.harness import attempt
from tests.waiting import wait_until

# As where TensorFlow is not installed. Its import alone would cost more than these tests.
sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")


def read(folder):
    return event_accumulator.EventAccumulator(str(folder), {"scalars": 0}).Reload()


def curve(folder, name):
    return [(each.step, each.value) for each in read(folder).Scalars(name)]


def in_the_files(folder):
    """With no purging at all, which is the least that any reader does."""
    found = collections.defaultdict(list)
    for path in sorted(folder.glob("*tfevents*")):
        for event in event_file_loader.LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                found[value.tag].append((event.step, value.simple_value))
    return found


def test_after_three_kills_there_is_one_curve_with_the_references_values(path):
    expected = trackers.killed_three_times(path, pillion.TensorBoard)
    folder = path / "tensorboard"
    served = plugin_event_accumulator.EventAccumulator(str(folder)).Reload()
    for name, points in expected.items():
        rounded = [(step, np.float32(value)) for step, value in points]
        assert curve(folder, name) == in_the_files(folder)[name] == rounded
        assert [each.step for each in served.Tensors(name)] == [step for step, _ in points]
    assert [step for step, _ in curve(folder, "time/step_p50")] == list(range(1, trackers.STEPS + 1))


def renamed(name, run, here):
    for step in run.steps(220):
        run.log(**{name: 1}, loss=step)
        here(step)


@pytest.mark.usefixtures("only_long")
def test_a_tensorboard_that_is_running_drops_the_abandoned_steps(path):
    folder, plugins = path / "tensorboard", [pillion.Checkpoint(every=200)]
    attempt(functools.partial(renamed, "old"), path, 212, plugins=plugins)
    assert trackers.sync(path.parent, path, "--to", "tensorboard").returncode == 0
    running = plugin_event_accumulator.EventAccumulator(str(folder), {"tensors": 0}).Reload()
    assert running.Tensors("loss")[-1].step == 212
    with next(folder.glob("*tfevents*")).open("ab") as file:
        file.write(b"\x40\0\0\0\0\0\0\0torn record")
    outcome = attempt(functools.partial(renamed, "new"), path, plugins=[*plugins, pillion.TensorBoard()])
    assert outcome.warnings == []
    running.Reload()
    for name, steps in {"loss": range(1, 221), "old": range(1, 201), "new": range(201, 221)}.items():
        assert [each.step for each in running.Tensors(name)] == list(steps)
        assert [step for step, _ in in_the_files(folder)[name]] == list(steps)
    assert pillion.open(path).metric("loss").steps.tolist() == list(range(1, 221))


def test_sync_sends_media_once_and_again_only_if_the_files_are_gone(path):
    trackers.log_everything(path)
    folder, arguments = path.parent / "board", [path, "--to", "tensorboard", "--set", "logdir=board"]
    assert trackers.sync(path.parent, *arguments).stdout == f"{path}: sent 10 events to board\n"
    assert trackers.sync(path.parent, *arguments).stdout == f"{path}: nothing new for board\n"
    assert curve(folder, "loss") == [(1, 0), (2, 1), (3, 2)]
    shutil.rmtree(folder)
    assert "sent 10 events" in trackers.sync(path.parent, *arguments).stdout
    found = read(folder)
    assert curve(folder, "../x") == [(1, 4), (2, 4), (3, 4)] and math.isnan(curve(folder, "nan")[0][1])
    spread = found.Histograms("spread")[0].histogram_value
    assert (spread.bucket_limit, spread.bucket, spread.num) == ([1, 2, 3, 4], [1, 2, 0, 1], 4)
    picture = PIL.Image.open(io.BytesIO(found.Images("../../../../picture")[0].encoded_image_string))
    assert np.array_equal(picture, 255 * np.eye(4))
    assert found.Images("clip")[0].encoded_image_string.startswith(b"GIF")
    assert found.Tensors("sample")[0].tensor_proto.string_val == [f"    {trackers.HOSTILE}".encode()]


def test_a_tracker_that_fails_warns_once_and_catches_up(path):
    (blocked := path.parent / "board").touch()
    warns = pytest.warns(pillion.PillionWarning, match="TensorBoard failed: FileExistsError.*pillion sync")
    with warns as warned, pillion.Run(path, plugins=[pillion.TensorBoard(logdir=blocked)], defaults=False) as run:
        for step in run.steps(4):
            run.log(loss=step)
            if step == 1:
                wait_until(lambda: inside.has_warning_waiting(run))
                blocked.unlink()
    assert len(warned) == 1
    assert curve(blocked, "loss") == [(1, 0), (2, 1), (3, 2), (4, 3)]


def test_a_sender_that_dies_is_replaced(path):
    board = pillion.TensorBoard()
    with pytest.warns(pillion.PillionWarning, match="status -9"), pillion.Run(path, plugins=[board]) as run:
        for step in run.steps(3):
            run.log(loss=step)
            if step == 1:
                wait_until(lambda: list(path.glob("tensorboard/.pillion*")))
                assert "is being sent" in trackers.sync(path.parent, path, "--to", "tensorboard").stderr
                board._process.kill()
                wait_until(lambda: inside.has_warning_waiting(run))
    assert curve(path / "tensorboard", "loss") == [(1, 0), (2, 1), (3, 2)]


def test_a_missing_client_is_refused_before_training_and_leaves_nothing(path, monkeypatch):
    monkeypatch.setattr(pillion.TensorBoard, "package", "no_such_client")
    with pytest.raises(pillion.PillionError, match=r"pip install .pillion\[tensorboard\]"):
        pillion.Run(path, plugins=[pillion.TensorBoard()]).start()
    assert not path.exists()


def test_an_event_that_came_late_does_not_cost_the_resumes_step_its_point(path):
    class Late(pillion.Plugin):
        def on_step(self, run):
            run.record(Metrics(step=run.step - 1, values={"late": 1e300}))

    for steps in (3, 5):
        with pillion.Run(path, plugins=[Late()], defaults=False) as run:
            for step in run.steps(steps):
                run.log(loss=step)
        sender.sync(pillion.TensorBoard(), pillion.open(path), None)
    found = in_the_files(path / "tensorboard")
    assert found["loss"] == [(step + 1, step) for step in range(5)]
    assert found["late"] == [(step, math.inf) for step in range(5)]
