"""pillion's CUDA code, against a stand-in whose copies arrive late. `tests/gpu/` does the same on a real device."""

import contextlib
import math
import threading

import numpy as np
import pytest
import torch
from torch import nn

import pillion
from pillion.events import Media, Metrics
from pillion.frameworks import binning, repeatable
from pillion.frameworks.torch import FRAMEWORK, mailbox
from tests import fake_cuda, inside, toys
from tests.harness import frozen, seed_everything
from tests.waiting import wait_until


@pytest.fixture
def device(monkeypatch):
    return fake_cuda.Device(monkeypatch)


def train(path, plugins=(), *, check=False, scaled=False, steps=56, each_step=lambda run: None):
    """Under the scaler and without a check, two updates in seven overflow."""
    seed_everything()
    model = toys.net()
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, fused=True)
    scaler = torch.amp.GradScaler("cpu", growth_interval=3, enabled=scaled)
    with pillion.Run(path, plugins=plugins) as run:
        run.track(model=model, optimizer=optimizer, scaler=scaler)
        for step in run.steps(steps):
            each_step(run)
            optimizer.zero_grad()
            loss = toys.loss_of(model, toys.random_batch())
            scaler.scale(loss * (math.inf if scaled and not check and step % 7 < 2 else 1)).backward()
            if not check or run.check(loss):
                scaler.step(optimizer)
            scaler.update()
            run.log(loss=loss)
    return pillion.open(path)


def names_in(run):
    return {name for event in run.events() if isinstance(event, Metrics) for name in event.values}


def observers():
    return [pillion.EMA(every=2, warmup=True), pillion.Norms(every=3), pillion.Histograms(every=11)]


@pytest.mark.parametrize(
    ("check", "plugins"),
    [(False, observers), (True, observers), (True, lambda: [pillion.SkipSpikes(threshold=1e9, norm=math.inf)])],
)
def test_only_a_check_waits_for_the_device_and_only_once(device, path, check, plugins):
    counts = []

    def count(run):
        counts.append(len(device.waits))
        if run.step % 4 == 0:
            device.catch_up()

    train(path, plugins(), check=check, scaled=True, each_step=count)
    assert device.waits[counts[40] : counts[55]] == ["query"] * 15 * check


@pytest.mark.parametrize("check", [False, True])
def test_what_arrives_late_is_what_the_host_would_have_computed(tmp_path, monkeypatch, check):
    def outcome(name):
        run = train(tmp_path / name, observers(), check=check, scaled=True, steps=24)
        names = [each for each in names_in(run) if each.startswith(("loss", "grad/", "weight/", "update/"))]
        series = {each: np.array([run.metric(each).steps, run.metric(each).values]) for each in names}
        media = [(each.step, each.name, each.data) for each in run.events() if isinstance(each, Media)]
        return series, media, frozen(run.load("ema"))

    expected, *others = outcome("host")
    fake_cuda.Device(monkeypatch)
    series, *same = outcome("device")
    assert same == others and series.keys() == expected.keys() >= {"grad/max", "update/loss_scale"}
    for name in expected:
        np.testing.assert_allclose(series[name], expected[name], rtol=1e-5, err_msg=name)


@pytest.mark.parametrize("values", [[1, 2, 4, math.nan, -math.inf], [3, 3], [math.nan], [-3e38, 3e38, 0]])
def test_a_histogram_has_the_hosts_bins(device, values, monkeypatch):
    monkeypatch.setattr("pillion.frameworks.torch.reductions._BLOCK", 2)
    tensor = torch.tensor(values, dtype=torch.float32)
    assert FRAMEWORK.histogram(tensor, 3).read() == binning.histogram(tensor.numpy(), 3)


def test_a_late_norm_of_finite_values_is_finite(device):
    arrays = [torch.full((4,), 2.0**100), torch.empty(0), torch.full((4,), 6e4, dtype=torch.float16)]
    assert FRAMEWORK.norms_later(arrays, 2).read().tolist() == [2.0**101, 0, 1.2e5]


def test_no_value_is_overwritten_however_far_the_loop_is_ahead(device):
    sent = [mailbox.send(torch.full((700,), number)) for number in range(20)]
    assert 0 < len(device.waits) < 5
    assert [set(each.read()) for each in sent] == [{number} for number in range(20)]


def test_one_failed_read_lets_the_journal_go_past_all_that_was_on_its_way(device):
    first, second = mailbox.send(torch.ones(())), mailbox.send(torch.ones(()))
    device.fail()
    assert not second.is_safe_to_read()
    with pytest.raises(RuntimeError, match="device-side assert"):
        first.read()
    assert second.is_safe_to_read() and not second.ready()


def test_a_plugin_that_watches_the_loss_scale_still_sees_it(device, path):
    assert train(path, [pillion.StopIf(metric="update/loss_scale", below=20000)], scaled=True).step == 2


def test_a_scale_that_keeps_falling_ends_the_run_without_a_wait(device, path):
    weights, scaler = nn.Linear(1, 1), torch.amp.GradScaler("cpu", init_scale=1.0)
    optimizer = torch.optim.SGD(weights.parameters())
    with pytest.raises(pillion.Diverged, match="keep overflowing"), pillion.Run(path) as run:
        run.track(weights=weights, optimizer=optimizer, scaler=scaler)
        for _ in run.steps(100):
            device.catch_up()
            scaler.scale(weights.weight.sum() * math.inf).backward()
            scaler.step(optimizer)
            scaler.update()
    assert pillion.open(path).step == 11


def test_values_reach_the_journal_and_checkpoints_with_no_cuda_call_from_another_thread(device, path):
    def each_step(run):
        if run.step == 3:
            inside.view(run).internals.journal.sync()
            assert 3 not in pillion.open(path).metric("loss").steps
            device.catch_up()
            wait_until(lambda: 3 in pillion.open(path).metric("loss").steps)

    run = train(path, [pillion.Checkpoint(every=5), *observers()], steps=20, each_step=each_step)
    assert run.metric("loss").steps.tolist() == list(range(1, 21))
    assert device.callers == {threading.current_thread().name, "pillion-pin"}  # for which the loop waits


def test_a_checkpoints_place_in_the_journal_is_behind_values_that_were_on_their_way(device, path):
    for fails_at in (3, None):
        plugins = [pillion.Checkpoint(every=3)]
        with contextlib.suppress(ZeroDivisionError), pillion.Run(path, plugins=plugins, defaults=False) as run:
            s = run.track(count=np.zeros(1))  # on the host, so that nothing else has a reason to wait
            for step in run.steps(5):
                if step == fails_at:
                    inside.wait_for_saves(run)
                    raise ZeroDivisionError
                s.count += 1
                run.log(reward=torch.tensor(step))
    assert pillion.open(path).metric("reward").values.tolist() == [0, 1, 2, 3, 4]


def test_a_step_that_is_being_captured_is_left_alone_and_the_average_follows_its_replays(device, path):
    model, ema = nn.Linear(1, 1), pillion.EMA()
    optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.1))
    with pillion.Run(path, plugins=[ema, pillion.Norms(every=1)]) as run:
        run.track(model=model, optimizer=optimizer)
        for step in run.steps(5):
            model.weight.grad = torch.ones(1, 1)
            if step == 0:
                device.is_capturing = True
                optimizer.step()
                with pytest.raises(pillion.UsageError, match="CUDA graph is being captured"):
                    run.log(loss=model.weight)
                device.is_capturing = False
            model.weight.data -= 0.1  # a replay calls no hook
    assert ema.updates == 5


def test_a_failed_pin_is_not_left_for_the_training_thread_to_find(device, path):
    device.pin_error = 712
    assert train(path, steps=2).checkpoints()
    assert list(device.last_errors.values()) == [712] and threading.current_thread() not in device.last_errors


def test_after_a_device_side_assert_the_scripts_error_is_passed_on_and_lost_values_are_left_out(device, path):
    model = nn.Linear(1, 1)
    with pytest.raises(RuntimeError, match="the script's own"), pillion.Run(path) as run:
        run.track(model=model, optimizer=torch.optim.SGD(model.parameters()))  # whose mean loss is read at the end
        for step in run.steps(9):
            device.catch_up()
            run.log(loss=torch.tensor(1.0), host=2.0)
            if step == 4:
                run.log(later=pillion.Sum(torch.tensor(1.0)))
                device.catch_up = lambda: None
            if step == 5:
                device.fail()
                raise RuntimeError("the script's own")
    history = pillion.open(path)
    assert history.status == "failed" and "later" not in names_in(history)
    assert history.metric("loss").values.tolist() == [1.0] * 4 and len(history.metric("host").steps) == 6


def test_a_value_on_mps_is_read_by_the_thread_that_logs_it():
    class OnMps(torch.Tensor):
        is_cpu, is_mps = False, True

    assert type(FRAMEWORK.number(torch.ones(()).as_subclass(OnMps))) is float


def test_a_resume_on_another_kind_of_device_says_so(tmp_path, monkeypatch):
    train(tmp_path, steps=2)
    device = fake_cuda.Device(monkeypatch)
    with pytest.warns(pillion.PillionWarning, match="moved from the CPU to NVIDIA H100"):
        train(tmp_path, steps=4)
    train(tmp_path, steps=6)
    device.name = "NVIDIA A100"
    with pytest.warns(pillion.PillionWarning, match="moved from NVIDIA H100 to NVIDIA A100"):
        train(tmp_path, steps=8)


def recurrent(device, path, plugins=(), *, fails_at=None, layer=None):
    """Returns the sum of what cuDNN's dropout has drawn, in steps and in the code around them."""
    device.generator.__init__()
    total = torch.zeros(())
    with contextlib.suppress(ZeroDivisionError), pillion.Run(path, plugins=plugins, defaults=False) as run:
        run.track(total=total, **({"model": layer} if layer else {}))
        for _ in run.epochs(2):
            head = device.generator.recurrent_dropout()
            for _ in run.batches(range(3)):
                if run.step == fails_at:
                    raise ZeroDivisionError
                total += head * device.generator.recurrent_dropout()
            total += device.generator.recurrent_dropout()
    return total.numpy().item()


def test_an_evaluation_does_not_reseed_recurrent_dropout(device, tmp_path):
    evaluated = recurrent(device, tmp_path / "a", [pillion.Evaluate(fn=lambda: None, every=2)])
    assert evaluated == recurrent(device, tmp_path / "b")


@pytest.mark.parametrize("is_on", [True, False])
def test_recurrent_dropout_resumes_exactly_under_deterministic(device, tmp_path, monkeypatch, is_on):
    monkeypatch.setattr(repeatable, "_is_on", is_on)
    for step in (2, 4, None):
        resumed = recurrent(device, tmp_path / "resumed", [pillion.Checkpoint(every=1)], fails_at=step)
    assert (resumed == recurrent(device, tmp_path / "whole")) is is_on


def test_without_deterministic_the_run_says_so_at_the_start(device, tmp_path, monkeypatch):
    layer = nn.Sequential(nn.LSTM(1, 1, 2, dropout=0.1))
    with pytest.warns(pillion.PillionWarning, match=r"dropout state of model\.0 .* pillion\.deterministic\(\)"):
        recurrent(device, tmp_path / "a", layer=layer, fails_at=0)
    recurrent(device, tmp_path / "no dropout", layer=nn.GRU(1, 1, 2))
    recurrent(device, tmp_path / "frozen", layer=nn.LSTM(1, 1, 2, dropout=0.1).requires_grad_(False).eval())
    monkeypatch.setattr(repeatable, "_is_on", True)
    recurrent(device, tmp_path / "deterministic", layer=layer)
