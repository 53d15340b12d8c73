import pytest
import torch

import pillion
from pillion import EMA, Checkpoint, FiniteCheck, Rollback, StopIf
from tests import inside
from tests.harness import flip_byte, frozen
from tests.plugins.scripts import NAN, backward, events, regressor, ruin, saved, train


def rollbacks(path):
    return [(each.step, each.to_step) for each in events(path, "rollback")]


@pytest.mark.parametrize("anchor", [0, 4])
def test_weights_moments_and_the_average_go_back_and_all_else_goes_on(path, anchor):
    model, optimizer = regressor()
    scheduler, seen = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9), {}
    with pillion.Run(path, plugins=[Rollback(every=4), ema := EMA(decay=0.5, warmup=True)]) as run:
        s = run.track(model=model, optimizer=optimizer, scheduler=scheduler, losses=[], total=torch.zeros(()))
        for step in run.steps(8):
            seen[step] = frozen([model, optimizer.state_dict()["state"], s.ema, ema.updates]), torch.rand(1).item()
            loss = backward(model)
            if run.check(loss):
                optimizer.step()
            scheduler.step()
            s.losses.append(step)
            s.total += 1
            model[1].eval()
            ruin(anchor + 2)(run, model, optimizer)
    assert rollbacks(path) == [(anchor + 3, anchor)]
    assert seen[anchor + 3][0] == seen[anchor][0]
    assert len({draw for _, draw in seen.values()}) == 8
    assert (s.losses, s.total, model[1].training) == (list(range(8)), 8, False)
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.01 * 0.9**8)
    assert pillion.open(path).status == "finished"


def test_it_gives_up_after_max_times(path):
    with pytest.raises(pillion.Diverged, match="--step 14"):
        train(path, [Rollback(every=5, max_times=2)], 20, after=ruin(2, 7, 13))
    assert rollbacks(path) == [(3, 0), (8, 5)]


def test_no_anchor_is_taken_while_steps_are_bad_and_anchors_outlive_retention(path):
    plugins = [Rollback(every=2), FiniteCheck(patience=7), Checkpoint(every=1, keep=1)]
    train(path, plugins, 14, after=ruin(5, factor=1e30))
    assert rollbacks(path) == [(12, 4)]
    assert [each.step for each in saved(path, "resume")] == [4, 14]


def test_an_anchor_that_is_finite_but_ruined_is_passed_over_the_second_time(path):
    train(path, [Rollback(every=4), FiniteCheck(patience=2)], 16, after=ruin(8, factor=1e30))
    assert rollbacks(path) == [(10, 8), (12, 4)]


def test_a_finite_blow_up_is_caught_by_stop_if(path):
    train(
        path, [Rollback(every=4), StopIf(metric="loss", above=1e3, times=4, fail=True)], 12, after=ruin(6, factor=1e4)
    )
    assert rollbacks(path) == [(10, 4)]


def test_a_loop_never_ends_on_ruined_weights(path):
    weights = train(path, [Rollback(every=4)], 6, after=ruin(6))
    assert frozen(pillion.open(path).load("model")) == frozen(weights[4])


def test_a_damaged_anchor_gives_way_to_the_one_before(path):
    def after(run, model, optimizer):
        if run.step == 5:
            flip_byte(inside.wait_for_saves(run)[-1].path / "model.safetensors")
        ruin(6)(run, model, optimizer)

    train(path, [Rollback(every=4)], 8, after=after)
    assert rollbacks(path) == [(7, 0)]


def test_each_phase_begins_with_an_anchor(path):
    model, _ = regressor()
    optimizer = torch.optim.Adam(model[2].parameters())
    with pillion.Run(path, plugins=[Rollback(every=100)]) as run:
        run.track(model=model, optimizer=optimizer)
        for budget in (3, 8):
            for _ in run.steps(budget):
                if run.check(backward(model)):
                    optimizer.step()
                ruin(5)(run, model, optimizer)
            if budget == 3:
                optimizer.add_param_group({"params": model[0].parameters()})
    assert rollbacks(path) == [(6, 3)]


def test_gradients_accumulated_from_ruined_weights_are_dropped(path):
    model, optimizer = regressor()
    with pillion.Run(path, plugins=[Rollback(every=100), FiniteCheck(patience=2)]) as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(12):
            loss = model(torch.randn(2, 4)).sum() * (NAN if step in (4, 5) else 1)
            loss.backward()
            run.log(loss=loss)
            if step % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
    assert rollbacks(path) == [(6, 0)]


class Learner:
    def __init__(self):
        (self.model, self.optimizer), self.steps = regressor(), 0

    def state_dict(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict(), "steps": self.steps}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.steps = state["steps"]


def test_a_scripts_own_object_goes_back_to_before_its_moments_existed(path):
    learner = Learner()
    with pillion.Run(path, plugins=[Rollback(), FiniteCheck(patience=1)]) as run:
        run.track(learner=learner)
        for step in run.steps(6):
            run.log(loss=backward(learner.model, NAN if step == 1 else 1))
            learner.optimizer.step()
            learner.steps += 1
    assert (rollbacks(path), learner.steps) == ([(2, 0)], 6)


def test_batch_statistics_ruined_by_a_skipped_batch_go_back_under_a_scaler(path):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))
    model[0].requires_grad_(False)
    optimizer, scaler = torch.optim.Adam(model[1:].parameters(), fused=True), torch.amp.GradScaler("cpu", 64)
    with pillion.Run(path, plugins=[Rollback(every=4), ema := EMA()]) as run:
        run.track(model=pillion.trainable(model), optimizer=optimizer, scaler=scaler)
        for step in run.steps(12):
            optimizer.zero_grad()
            loss = model(torch.randn(8, 4) * (NAN if step == 6 else 1)).square().mean()
            scaler.scale(loss).backward()
            if run.check(loss):
                scaler.step(optimizer)
            scaler.update()
    assert (rollbacks(path), ema.updates, scaler.get_scale()) == ([(7, 4)], 9, 64)
    assert pillion.open(path).load("ema").keys() == pillion.open(path).load("model").keys()
