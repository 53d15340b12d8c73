import shlex
import sys

import pytest
import torch
from torch import nn

import pillion
from pillion import Checkpoint, FiniteCheck
from tests.harness import frozen
from tests.plugins.scripts import INF, NAN, backward, events, regressor, ruin, saved, train


def test_a_bad_gradient_is_skipped_and_named(path):
    model, optimizer = regressor()
    with pillion.Run(path) as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(3):
            loss = backward(model)
            if step == 1:
                model[2].bias.grad[0] = INF
            assert run.check(loss) == (step != 1)
            optimizer.step() if step != 1 else None
    assert [(each.step, each.reason) for each in events(path, "skip")] == [
        (2, "the gradient of model.2.bias is not finite")
    ]


def test_only_bad_steps_in_a_row_diverge_and_the_message_says_how_to_replay(tmp_path, monkeypatch):
    path = tmp_path / "my run"
    monkeypatch.setattr(sys, "orig_argv", ["python", "train it.py", "--hf-token", "hunter2"])
    with pytest.raises(pillion.Diverged, match="3 steps in a row") as raised:
        train(path, [FiniteCheck(patience=3)], 20, dict.fromkeys([2, 3, 5, 6, 8, 9, 10, 11], NAN))
    assert shlex.split(str(raised.value).splitlines()[-1]) == [
        *("pillion", "replay", str(path), "--step", "8", "--"),
        *("python", "train it.py", "--hf-token", "***"),
    ]
    assert (pillion.open(path).status, pillion.open(path).step) == ("diverged", 10)


def test_the_last_healthy_checkpoint_survives_ruined_weights(path):
    with pytest.raises(pillion.Diverged, match=r"model\.2\.weight turned non-finite.*resume point is step 30"):
        train(path, [Checkpoint(every=10, keep=3)], 100, after=ruin(35))
    assert [each.step for each in saved(path, "resume")] == [10, 20, 30]
    assert min(train(path, [], 33).keys() - {0}) == 31


def test_a_ruined_buffer_diverges_though_the_loss_stays_finite(path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def script(run):
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(4):
            backward(model)
            optimizer.step()
            model[1].running_var[0] = NAN

    with pytest.raises(pillion.Diverged, match=r"model\.1\.running_var"), pillion.Run(path) as run:
        script(run)


def scaled(path, overflows, steps, *, checks=True, **options):
    model, optimizer = regressor()
    scaler = torch.amp.GradScaler("cpu", **options)
    with pillion.Run(path, plugins=[FiniteCheck(patience=2)]) as run:
        run.track(model=model, optimizer=optimizer, scaler=scaler)
        for step in run.steps(steps):
            model.zero_grad()
            loss = model(torch.randn(8, 4)).square().mean()
            scaler.scale(loss).backward()
            if step < overflows:
                model[0].weight.grad[0, 0] = INF
            if not checks or run.check(loss):
                scaler.step(optimizer)
            scaler.update()
            run.log(loss=loss)
    return scaler.get_scale()


@pytest.mark.parametrize("checks", [True, False])
def test_a_scaler_may_find_its_scale_but_not_overflow_for_ever(tmp_path, checks):
    assert scaled(tmp_path / "settles", 3, 10, checks=checks) == 2**13
    with pytest.raises(pillion.Diverged):
        scaled(tmp_path / "never", INF, 1000, checks=checks)
    assert pillion.open(tmp_path / "never").step == 18


def test_overflows_are_bounded_where_the_scale_hardly_falls(path):
    with pytest.raises(pillion.Diverged):
        scaled(path, INF, 1000, backoff_factor=0.999)
    assert pillion.open(path).step == 42


def with_extras(path, steps, extra):
    model, optimizer = regressor()
    model.extra = nn.ParameterDict({"unused": torch.ones(3), "dead": torch.ones(3), "lone": torch.ones(1)})
    model.forward = lambda inputs: model[2](model[0](inputs)) + extra(model.extra)
    optimizer.add_param_group({"params": model.extra.parameters()})
    with pillion.Run(path) as run:
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(steps):
            if run.check(backward(model)):
                optimizer.step()


@pytest.mark.parametrize("steps", [4, 30])
def test_missing_and_constant_gradients_are_reported_once_in_a_runs_life(path, steps):
    def extra(parameters):
        return 0 * parameters["dead"].sum() + 0 * parameters["lone"]

    with pytest.warns(pillion.PillionWarning) as warned:
        with_extras(path, steps, extra)
    assert len(warned) == 1
    assert "model.extra.unused has been missing" in str(warned[0].message)
    assert "of model.extra.dead has been constant" in str(warned[0].message)
    with_extras(path, steps + 25, extra)


def test_a_layer_behind_one_that_starts_at_zero_is_no_anomaly(path):
    model, optimizer = regressor()
    nn.init.zeros_(model[2].weight)
    before = frozen(model[0])
    with pillion.Run(path) as run:
        run.track(model=model, optimizer=optimizer)
        for _ in run.steps(25):
            if run.check(backward(model)):
                optimizer.step()
    assert frozen(model[0]) != before


def test_a_tree_with_a_lone_element_and_a_none_leaf_passes(path):
    with pillion.Run(path, plugins=[pillion.SkipSpikes()]) as run:
        verdicts = [run.check(of={"scale": torch.ones(1), "frozen": None}) for _ in run.steps(25)]
    assert all(verdicts)
