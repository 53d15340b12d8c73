"""What a script sees of `Run`: budgets, `break`, crashes, `once`, set-up that runs again, and the start line."""

import sys

import numpy as np
import pytest
import torch

import pillion
from pillion.store.info import saved_behind
from tests import inside, toys
from tests.harness import assert_exact, attempt, frozen, seed_everything


def saved(path):
    return [(each.kind, each.step) for each in pillion.open(path).checkpoints()]


def train(path, steps, **options):
    seed_everything()
    with pillion.Run(path, **options) as run:
        return frozen(toys.train(run, steps))


def test_a_finished_run_does_nothing_with_the_same_or_a_smaller_budget(path, capsys):
    weights = train(path, 10)
    assert "new run in" in capsys.readouterr().err
    names = [each.name for each in pillion.open(path).checkpoints()]
    for budget in (10, 8):
        assert train(path, budget) == weights
        (line,) = capsys.readouterr().err.splitlines()
        assert "has already finished, at step 10 (same code)" in line
        assert [each.name for each in pillion.open(path).checkpoints()] == names
        assert (pillion.open(path).status, pillion.open(path).step) == ("finished", 10)


def test_a_larger_budget_goes_on_as_if_it_had_been_given_at_first(path, tmp_path, capsys):
    train(path, 4)
    assert train(path, 9) == train(tmp_path / "straight", 9)
    assert f"resumed {path} at step 4" in capsys.readouterr().err


@pytest.mark.parametrize("first", [3, 4])
def test_a_larger_budget_of_steps_goes_on_inside_the_pass(path, tmp_path, first):
    def order(path, steps):
        seed_everything()
        with pillion.Run(path) as run:
            loader = torch.utils.data.DataLoader(range(4), shuffle=True)
            return [item.item() for item in run.batches(loader, steps=steps)], run.epoch, run.batch

    (before, *counts), after = order(path, first), order(path, 10)
    assert counts == [first // 4, first % 4]
    assert (before + after[0], *after[1:]) == order(tmp_path / "straight", 10)


def test_finish_holds_for_the_same_budget_and_not_for_a_larger_one(path):
    def steps(budget):
        with pillion.Run(path) as run:
            return [(step, step == 2 and run.finish())[0] for step in run.steps(budget)]

    assert [steps(10), steps(10), steps(5), steps(12)] == [[0, 1, 2], [], [], list(range(3, 12))]


@pillion.plugin("test_stop_at_three")
class StopAtThree(pillion.Plugin):
    def on_step(self, run):
        if run.step == 3:
            run.stop("three is enough")


def test_an_early_stop_cancels_larger_budgets_and_later_phases(path):
    for budget, expected in ((10, [0, 1, 2]), (20, [])):
        with pillion.Run(path, plugins=[StopAtThree()]) as run:
            assert [*run.steps(budget), *run.steps(50)] == expected
    assert (pillion.open(path).status, saved(path)) == ("finished", [("resume", 3)])


def test_the_end_of_a_phase_is_kept_and_the_code_after_it_sees_it_again(path):
    for _ in range(2):
        with pillion.Run(path, plugins=[pillion.Checkpoint(every=1, keep=1)]) as run:
            s = run.track(count=0)
            for _ in run.steps(3):
                s.count += 1
            assert (s.count, run.step) == (3, 3)
            for _ in run.steps(8):
                s.count += 10
            assert (s.count, run.step) == (53, 8)
        assert saved(path) == [("resume", 3), ("resume", 8)]


def test_a_loop_with_a_changed_budget_takes_up_the_run_where_it_stands(path):
    with pillion.Run(path) as run:
        assert [*run.steps(2), *run.steps(4)] == [0, 1, 2, 3]
    for expected in ([4, 5], []):
        with pillion.Run(path) as run:
            assert list(run.steps(6)) == expected


def test_break_completes_the_step_and_saves_a_final_checkpoint_that_is_not_resumed_from(path):
    for first in (0, 4):
        with pillion.Run(path, plugins=[pillion.Checkpoint(every=4)]) as run:
            s = run.track(count=0)
            steps = []
            for step in run.steps(100):
                steps.append(step)
                s.count += 1
                if step == 5:
                    break
            assert (steps, run.step) == (list(range(first, 6)), 6)
            s.count = -1
        assert saved(path) == [("resume", 4), ("final", 6)]
        assert pillion.open(path).load("count") == 6


@pytest.mark.parametrize("wrap", [iter, enumerate, lambda loop: (item for item in loop)])
def test_break_from_a_pass_whose_iterator_the_script_still_holds(path, wrap):
    with pillion.Run(path) as run:
        for _ in run.epochs(3):
            held = wrap(run.batches(range(10)))
            for _ in held:
                break
    assert (run.step, run.epoch, saved(path)) == (3, 3, [("resume", 3)])


def test_an_exception_passes_through_and_leaves_a_crash_checkpoint_that_is_not_resumed_from(path):
    error = KeyError("mine")

    def script(fail):
        with pillion.Run(path, plugins=[pillion.Checkpoint(every=4)]) as run:
            s = run.track(count=0)
            for _ in run.epochs(2):
                for _ in run.batches(range(5)):
                    s.count += 1
                    run.log(count=s.count)
                    if fail and s.count == 7:
                        raise error
        return s.count

    with pytest.raises(KeyError) as caught:
        script(True)
    run = pillion.open(path)
    assert caught.value is error and error.__context__ is None
    assert (run.status, run.step, saved(path)) == ("failed", 6, [("resume", 4), ("crash", 6)])
    assert (run.load("count"), run.load("count", at=6), run.metric("count").steps[-1]) == (4, 7, 7)
    assert script(False) == 10
    assert run.metric("count").values.tolist() == list(range(1, 11))


def test_exiting_with_zero_is_a_finish(path):
    with pytest.raises(SystemExit), pillion.Run(path) as run:
        sys.exit(len(list(run.steps(0))))
    assert pillion.open(path).status == "finished"


def test_a_save_is_honoured_at_the_next_boundary(path):
    with pillion.Run(path, defaults=False) as run:
        s = run.track(count=0)
        for step in run.steps(5):
            if step == 1:
                run.save()
            s.count += 1
        s.count = 99
        run.save()
    assert saved(path) == [("resume", 2), ("resume", 5), ("final", 5)]
    assert (pillion.open(path).load("count", at=2), pillion.open(path).load("count")) == (2, 99)


def once_everywhere(run, here):
    s = run.track(seen=[])
    for step in run.steps(6):
        if step >= 2 and run.once("inside"):
            s.seen.append(step)
        here(step)
    if run.once("after"):
        run.score(test=0.5)
    return s.seen


def test_once_follows_the_checkpoint_and_what_it_guards_stays_in_the_history(path):
    assert_exact(once_everywhere, path, [2, 3, 5], every=4)
    for _ in range(2):
        assert attempt(once_everywhere, path).value == [2]
        assert pillion.open(path).metric("test").values.tolist() == [0.5]
    with pillion.Run(path) as run:
        assert (run.once("after"), run.once("new"), run.once("new")) == (False, True, False)


def test_a_script_without_a_loop_can_add_a_score_to_a_finished_run(path):
    train(path, 3)
    with pillion.Run(path) as run:
        run.track(model=toys.net())
        run.score(test=0.25)
    assert [each.tolist() for each in pillion.open(path).metric("test")] == [[3], [0.25]]
    assert pillion.open(path).status == "finished"


def with_rate(path, rate, steps, edit=lambda run, optimizer: None):
    model = toys.net()
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with pillion.Run(path, config={"lr": rate}, allow_change=["lr"]) as run:
        run.track(model=model, optimizer=optimizer)
        edit(run, optimizer)
        for _ in run.steps(steps):
            if steps == 8 and run.once("new rate"):
                optimizer.param_groups[0]["lr"] = rate
            toys.update(run, model, optimizer, toys.random_batch())
    return optimizer.param_groups[0]["lr"]


def test_a_new_learning_rate_is_never_overwritten_silently(path):
    with_rate(path, 0.1, 2)
    for steps, expected in ((4, 0.1), (8, 0.01)):
        with pytest.warns(pillion.PillionWarning, match="optimizer.lr is 0.1, not 0.01.*prefer_script"):
            assert with_rate(path, 0.01, steps) == expected
    assert with_rate(path, 0.01, 10) == 0.01


def test_an_edit_between_track_and_the_loop_is_undone_with_a_warning_that_names_it(path):
    def edit(run, optimizer):
        if run.once("new rate"):
            optimizer.param_groups[0]["lr"] = 0.5

    with_rate(path, 0.1, 2)
    with pytest.warns(pillion.PillionWarning, match="changed optimizer.lr between.*run.once"):
        assert with_rate(path, 0.1, 4, edit) == 0.1
    with pillion.Run(path, config={"lr": 0.1}) as run:
        assert run.once("new rate")


def test_a_part_that_is_no_longer_tracked_is_reported(path):
    train(path, 2)
    with pytest.warns(pillion.PillionWarning, match="holds model, optimizer"), pillion.Run(path) as run:
        list(run.steps(3))


def test_steps_that_change_no_tracked_array_are_reported(path):
    weights = np.zeros(3)
    with (
        pytest.warns(pillion.PillionWarning, match="no tracked array has changed"),
        pillion.Run(path, defaults=False) as run,
    ):
        run.track(weights=weights)
        for _ in run.steps(3):
            weights = weights + 1


def test_fresh_moves_the_old_run_aside(path, monkeypatch):
    train(path, 4)
    old = pillion.open(path).id
    monkeypatch.setenv("PILLION_RESUME", "fresh")
    train(path, 2, config={"other": 1})
    assert (pillion.open(path).step, pillion.open(path.with_name("run.old-1")).step) == (2, 4)
    assert pillion.open(path).id != old == pillion.open(path.with_name("run.old-1")).id


def test_must_resumes_and_a_moved_folder_is_the_same_run(path, tmp_path):
    train(path, 4)
    moved = path.rename(tmp_path / "moved é")
    assert train(moved, 8, resume="must") == train(tmp_path / "straight", 8, resume="never")


def test_a_once_that_is_new_to_a_head_that_runs_again_waits_for_the_next_epoch(path):
    def script(edited):
        with pillion.Run(path) as run:
            s = run.track(fired=[])
            for epoch in run.epochs(3):
                if edited and run.once("new"):
                    s.fired.append(epoch)
                for _ in run.batches(range(3)):
                    edited or run.pause()
        return s.fired

    with pytest.raises(pillion.Paused):
        script(False)
    assert script(True) == [1]


def test_code_between_phases_that_may_take_effect_twice_is_reported(path):
    with pillion.Run(path) as run:
        list(run.steps(3)), list(run.steps(6))
    with pytest.warns(pillion.PillionWarning, match="had its effect twice"), pillion.Run(path) as run:
        assert [*run.steps(7), *run.steps(9)] == [6, 7, 8]


def test_a_timed_save_never_falls_between_a_pass_and_its_tail(path):
    with pillion.Run(path, plugins=[pillion.Checkpoint(every="0.000001 ms", keep=99)]) as run:
        for _ in run.epochs(2):
            for _ in run.batches(range(2)):
                pass
            assert saved_behind(inside.wait_for_saves(run)[-1]).manifest["batch"] == 1


def test_another_kind_of_optimizer_inside_the_loop_is_reported(path):
    model, optimizer = toys.learner()
    with pytest.warns(pillion.PillionWarning, match="optimizer became a SGD"), pillion.Run(path) as run:
        s = run.track(optimizer=optimizer)
        for _ in run.steps(1):
            s.optimizer = torch.optim.SGD(model.parameters())


def test_set_up_that_draws_from_a_restored_generator_is_reported(path):
    def script(steps):
        with pillion.Run(path) as run:
            run.track(rng=np.random.default_rng(0)).rng.random()
            list(run.steps(steps))

    script(1)
    with pytest.warns(pillion.PillionWarning, match="changed rng between run.track and its first loop"):
        script(2)


def test_a_head_that_breaks_on_the_weights_of_mid_epoch_does_not_finish_the_run(path):
    def script():
        with pillion.Run(path) as run:
            s = run.track(weights=np.zeros(1024))
            for _ in run.epochs(2):
                if s.weights[0]:
                    break
                for _ in run.batches(range(3)):
                    s.weights += 1
                    run.pause()

    with pytest.raises(pillion.Paused):
        script()
    with pytest.raises(pillion.StateMismatch, match="decides by the weights"):
        script()


def test_a_new_rate_inside_a_tracked_dict_is_not_overwritten_silently(path):
    def script(rate):
        with pillion.Run(path, config={"lr": rate}, allow_change=["lr"]) as run:
            run.track(settings={"lr": rate})
            list(run.steps(1))

    script(1.0)
    with pytest.warns(pillion.PillionWarning, match=r"settings\['lr'\] is 1.0, not 0.1"):
        script(0.1)


def test_a_finish_just_before_a_break_does_not_end_the_next_loop(path):
    with pillion.Run(path) as run:
        for _ in run.steps(5):
            run.finish()
            break
        assert list(run.steps(4 + 5)) == list(range(1, 9))


def test_a_score_under_once_after_a_break_survives_a_rerun(path):
    for _ in range(2):
        with pillion.Run(path) as run:
            next(iter(run.steps(9)))
            if run.once("test"):
                run.score(test=1.0)
        assert pillion.open(path).metric("test").steps.tolist() == [1]


def test_tracking_something_again_between_phases_leaves_it_where_the_first_ended(path):
    for _ in range(2):
        with pillion.Run(path) as run:
            weights = run.track(weights=np.zeros(1)).weights
            for budget, expected in ((2, 2), (5, 5)):
                for _ in run.steps(budget):
                    weights += 1
                run.track(weights=weights)
                assert weights[0] == expected
