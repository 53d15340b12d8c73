"""A fork is a run of its own, which the same script takes up where the source stood."""

import functools

import numpy as np
import pytest
from torch.optim.lr_scheduler import StepLR

import pillion
from pillion.errors import NotFound, UsageError
from pillion.events import Media
from pillion.history.fork import fork
from tests import inside, toys
from tests.harness import assert_exact, attempt, flip_byte, folder_state, reference


def two_phases(run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    for _ in run.steps(3):
        toys.update(run, model, optimizer, toys.random_batch())
    optimizer.param_groups[0]["lr"] *= 0.5
    offset = model[0].weight.sum().item()
    for _ in run.batches(toys.noisy_loader(), steps=12):
        x, y = toys.random_batch()
        toys.update(run, model, optimizer, (x + offset, y))
        here(run.step)
    return model, optimizer


def scored_in_the_tail(run, here):
    model, optimizer = toys.learner()
    scheduler, loader = StepLR(optimizer, 1, 0.5), toys.noisy_loader()
    run.track(model=model, optimizer=optimizer, scheduler=scheduler)
    for epoch in run.epochs(4):
        for batch in run.batches(loader):
            toys.update(run, model, optimizer, batch)
        scheduler.step()
        run.score(val=[3.0, 1.0, 2.0, 4.0][epoch])
    return model, optimizer


def scored_in_a_step(run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    for step in run.steps(12):
        toys.update(run, model, optimizer, toys.random_batch())
        run.score(val=abs(step - 7.0))
    return model, optimizer


def scored_in_mid_epoch(run, here):
    model, optimizer = toys.learner()
    run.track(model=model, optimizer=optimizer)
    for batch in run.batches(toys.noisy_loader(10), epochs=3):
        toys.update(run, model, optimizer, batch)
        run.score(val=abs(run.step - 7.0))
    return model, optimizer


def keep_best(every):
    return [pillion.KeepBest(metric="val", mode="min"), pillion.Checkpoint(every=every, keep=20)]


def count(path, steps, *, fail_at=None, leave_at=None, every=2):
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=every, keep=20)]) as run:
        s = run.track(total=0)
        for step in run.steps(steps):
            s.total += step
            run.log(total=s.total)
            if step == fail_at:
                raise RuntimeError("out of memory")
            if step == leave_at:
                break
    return s.total


def test_a_fork_of_a_killed_and_resumed_run_ends_like_the_plain_loop(path, tmp_path):
    expected, plugins = reference(two_phases), [pillion.Checkpoint(every=2, keep=20)]
    assert_exact(two_phases, path, [4, 10], expected, plugins=plugins)
    before = folder_state(path)

    point = fork(path, tmp_path / "fork", 8)

    forked = pillion.open(tmp_path / "fork")
    assert (point.step, forked.step, forked.status) == (8, 8, "paused")
    assert forked.id != pillion.open(path).id
    assert forked.metric("loss").steps.tolist() == list(range(1, 9))
    assert [each.step for each in forked.checkpoints()] == [3, 8]
    assert_exact(two_phases, forked.path, [9], expected)
    assert folder_state(path) == before


@pytest.mark.parametrize("script", [scored_in_the_tail, scored_in_a_step, scored_in_mid_epoch])
def test_a_best_checkpoint_without_a_resume_point_becomes_one(script, path, tmp_path):
    plugins = functools.partial(keep_best, 100)
    assert attempt(script, path, plugins=plugins).code == 0
    with pytest.warns(pillion.PillionWarning, match="has a best checkpoint and no resume point"):
        point = fork(path, tmp_path / "fork", "best")
    assert (point.step, point.kind) == (8, "resume")
    assert pillion.open(tmp_path / "fork").metric("val").steps[-1] == 8
    # These scripts do nothing after they score, so nothing is skipped.
    assert_exact(script, tmp_path / "fork", [], plugins=plugins)
    assert pillion.open(tmp_path / "fork").checkpoint("best").step == 8


def test_a_best_checkpoint_gives_way_to_the_resume_point_of_its_step(path, tmp_path):
    assert attempt(scored_in_the_tail, path, plugins=functools.partial(keep_best, "1 epoch")).code == 0
    assert fork(path, tmp_path / "fork", "best").step == 8
    assert [each.kind for each in pillion.open(tmp_path / "fork").checkpoints()] == ["best", "resume"]


def test_a_fork_rolls_back_to_the_same_anchor_as_its_source(path, tmp_path):
    def train(folder):
        plugins = [pillion.Rollback(every=5), pillion.FiniteCheck(patience=1), pillion.Checkpoint(every=1, keep=20)]
        with pillion.Run(folder, plugins=plugins) as run:
            s = run.track(weights=np.zeros(2))
            for step in run.steps(9):
                s.weights += 1
                run.log(loss=np.nan if step == 7 else 1.0)
        return s.weights.tolist(), [each.to_step for each in pillion.open(folder).events() if each.type == "rollback"]

    expected = train(path)
    fork(path, tmp_path / "fork", 7)
    assert [each.step for each in pillion.open(tmp_path / "fork").checkpoints()] == [0, 5, 7]
    assert train(tmp_path / "fork") == expected and expected[1] == [5]


def test_a_crash_checkpoint_gives_way_to_the_resume_point_before_it(path, tmp_path):
    with pytest.raises(RuntimeError):
        count(path, 10, fail_at=5)
    crash = pillion.open(path).checkpoints()[-1]
    with pytest.warns(pillion.PillionWarning, match="half an update.*at step 4"):
        assert fork(path, tmp_path / "fork", crash).step == 4
    assert count(tmp_path / "fork", 10) == 45


def test_a_crash_before_any_resume_point_cannot_be_forked(path, tmp_path):
    with pytest.raises(RuntimeError):
        count(path, 10, fail_at=1, every=100)
    with pytest.raises(NotFound, match="load_weights"):
        fork(path, tmp_path / "fork", 1)


def test_a_run_that_broke_off_goes_on_after_its_break(path, tmp_path):
    count(path, 10, leave_at=4)
    with pytest.warns(pillion.PillionWarning, match="final checkpoint"):
        fork(path, tmp_path / "fork")
    assert count(tmp_path / "fork", 10) == 45
    assert pillion.open(tmp_path / "fork").metric("total").steps.tolist() == list(range(1, 11))


def test_a_refused_fork_leaves_nothing_and_overwrites_nothing(path, tmp_path):
    count(path, 4)
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken" / "notes").write_text("mine")
    flip_byte(pillion.open(path).checkpoint().path / "_pillion.safetensors")
    before = folder_state(tmp_path)
    for target, error, words in (
        ("taken", UsageError, "already exists"),
        ("run/inner", UsageError, "inside the run"),
        ("new", pillion.CorruptCheckpoint, f"{path}/checkpoints/.*checksum"),
    ):
        with pytest.raises(error, match=words):
            fork(path, tmp_path / target)
    assert folder_state(tmp_path) == before


def test_only_the_media_of_the_history_are_copied_and_never_a_file_outside(path, tmp_path):
    (tmp_path / "private").write_text("not the run's")
    with pillion.Run(path, plugins=[pillion.Checkpoint(every=1, keep=9)]) as run:
        (path / "media").mkdir(exist_ok=True)
        (path / "media" / "link").symlink_to(tmp_path / "private")
        for step in run.steps(2):
            (path / "media" / f"{step}.txt").write_text("text")
            for name in (f"media/{step}.txt", "media/link", "media/../../private", str(tmp_path / "private")):
                inside.view(run).record(Media(step=step + 1, name="f", kind="file", data={"path": name}))
    fork(path, tmp_path / "forks" / "one", 1)
    assert folder_state(tmp_path / "forks" / "one" / "media") == {"0.txt": b"text"}
    assert [each.name for each in (tmp_path / "forks").iterdir()] == ["one"]
